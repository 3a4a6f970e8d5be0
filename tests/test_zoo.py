"""`robustbench:NAME`, on generated weights. benchmarks/robustbench_zoo.py tries every entry."""

import io
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.models import resnet18

import dawa_core as dawa
from dawa_core.models.zoo import entries as table
from dawa_core.models.zoo import files
from dawa_core.models.zoo.entries import entries, find_entry
from dawa_core.models.zoo.opening import INPUT_SHAPES, NETWORKS

WONG = "robustbench:Wong2020Fast"


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.bn1, self.bn2 = nn.BatchNorm2d(inputs), nn.BatchNorm2d(outputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False)] if stride > 1 else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x):
        return self.conv2(self.bn2(self.conv1(self.bn1(x).relu())).relu()) + self.shortcut(x)


class PreActResNet(nn.Module):
    def __init__(self, classes=10):
        super().__init__()
        self.conv1, self.linear = nn.Conv2d(3, 4, 3, 1, 1, bias=False), nn.Linear(8, classes)
        self.layer1, self.layer2 = nn.Sequential(Block(4, 4, 1)), nn.Sequential(Block(4, 8, 2))

    def forward(self, x):
        return self.linear(self.layer2(self.layer1(self.conv1(x))).mean((2, 3)))


def built(make):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return make().eval()


def as_wong(network, images):
    mean, std = torch.tensor([[0.4914, 0.4822, 0.4465], [0.2471, 0.2435, 0.2616]])[..., None, None]
    return network((images - mean) / std)


def saved(contents):
    torch.save(contents, file := io.BytesIO())
    return file.getvalue()


def put(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(saved(contents))


@pytest.fixture(autouse=True)
def drive(tmp_path, monkeypatch):
    """Stands in for Google Drive, so that no test can reach the real one."""
    replies, asked = [], []

    class Drive(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            status, content, length = replies.pop(0) if replies else (404, b"", 0)
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Drive)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    server.replies, server.asked = replies, asked
    server.address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(files, "_DRIVE", server.address + "/uc?id={}")
    monkeypatch.setattr(files, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv(files.FOLDER_VARIABLE, raising=False)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()


def test_every_row_of_the_table_can_be_used():
    for entry in entries():
        assert find_entry(entry.source) is entry
        assert 0 <= entry.published.robust_accuracy < entry.published.clean_accuracy < 1
        assert bool(entry.network) == bool(entry.file) and entry.crop in INPUT_SHAPES
    assert {entry.network for entry in entries()} == {*NETWORKS, ""}


@pytest.mark.parametrize(
    ("typed", "meant", "eps"),
    [
        ("wong2020fast", "cifar10/Linf/Wong2020Fast", 8 / 255),
        ("imagenet/Wong2020Fast", "imagenet/Linf/Wong2020Fast", 4 / 255),
        ("L2/Rice2020Overfitting", "cifar10/L2/Rice2020Overfitting", 0.5),
        ("CIFAR-100/Rice2020Overfitting", "cifar100/Linf/Rice2020Overfitting", 8 / 255),
        ("Salman2020Do_R18", "imagenet/Linf/Salman2020Do_R18", 4 / 255),
        ("Zhang2019Theoretically", "cifar10/Linf/Zhang2019Theoretically", 0.031),
    ],
)
def test_names(typed, meant, eps):
    entry = find_entry(f"robustbench:{typed}")
    assert (entry.source, entry.published.eps) == (f"robustbench:{meant}", eps)


@pytest.mark.parametrize(
    ("name", "given", "message"),
    [
        ("Wong2020", {}, "The nearest are: Wong2020Fast"),
        ("cifar100/Wong2020Fast", {}, "Give robustbench:cifar10/Linf/Wong2020Fast or"),
        ("Kang2021Stable", {}, "cannot be built here.*Neural ODE"),
        ("Wong2020Fast", {"normalize": "none"}, "--normalize"),
    ],
)
def test_refusals_download_nothing(drive, name, given, message):
    with pytest.raises(dawa.DawaError, match=message):
        dawa.load_defense(f"robustbench:{name}", **given)
    assert drive.asked == []


def test_a_file_that_robustbench_downloaded_is_used(drive, tmp_path, monkeypatch, gallery):
    network, images = built(PreActResNet), gallery[0][:3]
    # RobustBench's network has no last norm, and passes over one that the file holds.
    weights = network.state_dict() | {
        f"bn.{k}": v for k, v in nn.BatchNorm2d(8).state_dict().items()
    }
    put(tmp_path / "models/cifar10/Linf/Wong2020Fast.pt", weights)
    defense = dawa.load_defense(WONG)
    torch.testing.assert_close(defense.logits(images), as_wong(network, images))
    published = defense.published
    assert (published.clean_accuracy, published.robust_accuracy) == (0.8334, 0.4321)
    assert defense.class_names[3] == "cat"

    monkeypatch.setenv(files.FOLDER_VARIABLE, str(tmp_path / "elsewhere"))
    last = {f"module.{key}": tensor for key, tensor in network.state_dict().items()}
    contents = {"best": {key: 2 * tensor for key, tensor in last.items()}, "last": last}
    put(tmp_path / "elsewhere/cifar10/Linf/Andriushchenko2020Understanding.pt", contents)
    defense = dawa.load_defense("robustbench:Andriushchenko2020Understanding")
    torch.testing.assert_close(defense.logits(images), network(images))
    assert drive.asked == []


def test_a_file_of_another_network_is_refused(tmp_path):
    put(tmp_path / "models/cifar10/Linf/Standard.pt", built(PreActResNet).state_dict())
    with pytest.raises(dawa.DawaError, match="is not a WideResNet-28-10"):
        dawa.load_defense("robustbench:Standard")
    put(
        tmp_path / "models/cifar10/Linf/Wong2020Fast.pt",
        built(lambda: PreActResNet(20)).state_dict(),
    )
    with pytest.raises(dawa.DawaError, match="20 outputs"):
        dawa.load_defense(WONG)


def test_a_download_is_kept_only_when_it_is_whole(drive, tmp_path, gallery):
    network, images = built(PreActResNet), gallery[0][:3]
    content, page = saved(network.state_dict()), b"<!DOCTYPE html><html>Quota exceeded</html>"
    for reply in ((200, page, len(page)), (200, content[:500], len(content)), (403, b"", 0)):
        drive.replies.append(reply)
        with pytest.raises(dawa.DawaError, match=r"Cannot download.*save it as .*Wong2020Fast\.pt"):
            dawa.load_defense(WONG)
        assert not list(tmp_path.rglob("*.pt"))
    drive.replies.append((200, content, len(content)))
    for _ in range(2):
        torch.testing.assert_close(dawa.load_defense(WONG).logits(images), as_wong(network, images))
    assert drive.asked == ["/uc?id=1Re--_lf3jCEw9bnQqGkjw3J7v2tSZKrv"] * 4


def test_an_imagenet_entry_sees_a_photo_as_robustbench_does(drive, tmp_path, monkeypatch):
    """With a URL for its file, as XCiT's have, and with the crop of Wong2020Fast."""
    entry = replace(
        find_entry("robustbench:Salman2020Do_R18"),
        file=f"{drive.address}/r18.pth",
        crop=find_entry("robustbench:imagenet/Wong2020Fast").crop,
    )
    monkeypatch.setattr(table, "entries", lambda: (entry,))
    network = built(resnet18)
    content = saved({f"module.model.{key}": each for key, each in network.state_dict().items()})
    drive.replies.append((200, content, len(content)))
    defense = dawa.load_defense(entry.source)
    assert (tmp_path / "torch/hub/checkpoints/r18.pth").is_file()
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (251, 403, 3), np.uint8))
    photo.save(tmp_path / "photo.png")
    theirs = transforms.ToTensor()(transforms.CenterCrop(288)(photo))
    ours = dawa.read_image(tmp_path / "photo.png", defense.input_shape)
    assert torch.equal(ours, theirs)
    normalized = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(theirs)
    torch.testing.assert_close(defense.logits(ours), network(normalized[None])[0])
