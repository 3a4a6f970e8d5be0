"""Is each `robustbench:NAME` the function that RobustBench's own code computes, from image files?

    pip install --no-deps --target /tmp/rb robustbench==1.1.1 torchdiffeq geotorch
    PYTHONPATH=/tmp/rb python benchmarks/robustbench_zoo.py --out zoo.json

Nothing is downloaded. For each entry, RobustBench's code builds the architecture, whose generated
weights are saved where RobustBench keeps that entry's file. Its `load_model` and its transform
then answer for three image files, and so do we. WideResNets are built shallow and narrow, which
changes no layer's kind. Entries that are in `--out` already are not tried again.
"""

import argparse
import json
import os
import re
import socket
import sys
import tempfile
import types
import warnings
from collections import Counter
from contextlib import redirect_stdout
from functools import wraps
from importlib.util import find_spec, module_from_spec
from inspect import signature
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.models.swin_transformer import SwinTransformer
from torch import nn
from torchvision.datasets.folder import pil_loader
from torchvision.models import ResNet50_Weights, resnet50

import dawa_core as dawa
from dawa_core.data.fitting import to_pillow
from dawa_core.data.gallery import load_gallery
from dawa_core.data.robustbench import robustbench_numbers
from dawa_core.models.zoo.entries import entries
from dawa_core.models.zoo.files import FOLDER_VARIABLE

SAME, SAYS_SO, OTHER = OUTCOMES = ("The same", "Says that it cannot be built", "Differs")
SMALL = {"depth": 16, "widen_factor": 2, "width": 2, "depth_configs": [2, 2, 2]}
SMALL["channel_configs"] = [16, 32, 64, 48]
SMALL_RA = {"depth": [2, 2, 2], "stage_width": [24, 48, 96], "stem_width": 12}
# Wide with odd margins, tall, and smaller than any crop.
PHOTO_SIZES = ((501, 375), (333, 500), (200, 151))
# Far above float32 rounding, and below what a slightly wrong mean or deviation changes.
TOLERANCE = 1e-4


def import_robustbench():
    """Without its own __init__, which imports its attacks, and with small WideResNets."""
    sys.modules["robustbench"] = module_from_spec(find_spec("robustbench"))
    sys.modules["pkg_resources"] = types.ModuleType("pkg_resources")  # setuptools has dropped it.
    from robustbench import data, model_zoo, utils
    from robustbench.model_zoo import architectures

    for family in (
        architectures.wide_resnet.WideResNet,
        architectures.paf_wide_resnet.PAF_WideResNet,
        architectures.dm_wide_resnet.DMWideResNet,
        architectures.robust_wide_resnet.RobustWideResNet,
        architectures.robust_resnet.PreActResNet,
    ):
        family.__init__ = made_small(family.__init__, SMALL)
    wide = architectures.robustarch_wide_resnet.NormalizedWideResNet
    wide.__init__ = made_small(wide.__init__, SMALL_RA)
    return types.SimpleNamespace(data=data, zoo=model_zoo, utils=utils)


def made_small(initialise, sizes):
    @wraps(initialise)
    def small(*arguments, **options):
        bound = signature(initialise).bind(*arguments, **options)
        bound.apply_defaults()
        bound.arguments.update({name: sizes[name] for name in sizes.keys() & bound.arguments})
        initialise(*bound.args, **bound.kwargs)

    return small


def image_files(folder):
    """For each data set, three files."""
    pictures = [to_pillow(pixels) for pixels in load_gallery("cifar10").pixels[:3]]
    small, photos = [], []
    for number, (picture, size) in enumerate(zip(pictures, PHOTO_SIZES, strict=True)):
        small.append(folder / f"{number}.png")
        picture.save(small[-1])
        photos.append(folder / f"{number}.JPEG")
        grain = Image.effect_noise(size, 60).convert("RGB")
        Image.blend(picture.resize(size), grain, 0.3).save(photos[-1])
    return {"cifar10": small, "cifar100": small, "imagenet": photos}


def generated(model, images):
    """With weights under which every layer matters."""
    for weight in model.parameters():
        if weight.ndim == 1:  # Many start at 0 or 1, which would hide a misplaced layer.
            weight += 0.1 * torch.randn_like(weight)
    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.BatchNorm2d)]
    for layer in norms:
        layer.train().momentum = 1
    if norms:
        model(images.flip(3))
    return model.eval()


def write_file(rb, entry, theirs, images, folder):
    """Where RobustBench looks for it. Returns the file, and where RobustBench would fetch it."""
    in_timm = f"{entry.name}_{entry.data}_{entry.norm}".lower().replace("-", "_")
    path, origin = folder / entry.data / entry.norm / f"{entry.name}.pt", theirs["gdrive_id"]
    if timm.is_model(in_timm):
        model = timm.create_model(in_timm)
        origin = rb.zoo.architectures.xcit.default_cfgs[in_timm]["url"]
    elif entry.name == "Standard_R50":
        model, origin = resnet50(), ResNet50_Weights.IMAGENET1K_V1.url
    else:
        model = theirs["model"]()
    model = generated(model, images)
    if "://" in origin:
        path = Path(torch.hub.get_dir(), "checkpoints", origin.rpartition("/")[2])
    inner = getattr(model, "model", model)  # Its normalisation is added after training.
    weights = inner.state_dict()
    if isinstance(inner, SwinTransformer):
        weights = {with_first_swin_name(key): tensor for key, tensor in weights.items()}
    if entry.name == "Andriushchenko2020Understanding":
        weights = {"last": weights, "best": theirs["model"]().state_dict()}
    elif "://" not in origin:
        # Without these, each side has to know the normalisation by itself.
        weights = {key: each for key, each in weights.items() if key not in ("mu", "sigma")}
        weights = {"state_dict": {f"module.{key}": each for key, each in weights.items()}}
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(weights, path)
    return path, origin


def with_first_swin_name(key):
    key = re.sub(r"layers\.(\d)\.downsample", lambda m: f"layers.{int(m[1]) - 1}.downsample", key)
    return key.replace("head.fc.", "head.")


def judge(rb, entry, files, folder):
    data, threat = rb.zoo.enums.BenchmarkDataset(entry.data), rb.zoo.enums.ThreatModel(entry.norm)
    if not entry.network:
        try:
            dawa.load_defense(entry.source)
        except dawa.DawaError as error:
            return SAYS_SO if "cannot be built" in str(error) else OTHER, str(error)
        return OTHER, "It loads."
    torch.manual_seed(0)
    transform = rb.data.get_preprocessing(data, threat, entry.name, None)
    images = torch.stack([transform(pil_loader(file)) for file in files])
    path, origin = write_file(
        rb, entry, rb.zoo.model_dicts[data][threat][entry.name], images, folder
    )
    expected = rb.utils.load_model(entry.name, folder, entry.data, entry.norm)(images)
    defense = dawa.load_defense(entry.source, device="cpu")
    path.unlink()
    ours = torch.stack([dawa.read_image(file, defense.input_shape) for file in files])
    if origin != entry.file:
        return OTHER, f"Its file is {origin}."
    if not torch.equal(ours, images):
        return OTHER, "Its pixels differ."
    # Against what tells the images apart, since untrained logits have much in common.
    apart = float((defense.logits(ours) - expected).norm() / (expected - expected.mean(0)).norm())
    return SAME if apart < TOLERANCE else OTHER, f"{apart:.1e}"


def check_lists(rb):
    theirs = {
        (data.value, threat.value, name)
        for data, by_threat in rb.zoo.model_dicts.items()
        for threat, models in by_threat.items()
        for name in models
        if threat.value in ("Linf", "L2")
    }
    assert theirs == {(entry.data, entry.norm, entry.name) for entry in entries()}
    listed = Path(rb.data.__file__).parent / "helper_files/imagenet_test_image_ids.txt"
    numbers = re.findall(r"val_([0-9]+)", listed.read_text())
    assert [int(number) for number in numbers] == robustbench_numbers()


def refuse_network(*arguments, **options):
    raise OSError("A generated file is not where it was looked for.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="A pattern, such as cifar10/Linf/Ding2020MMA.")
    parser.add_argument("--out", type=Path, help="A JSON file of the outcomes, to resume from.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    socket.socket.connect = socket.getaddrinfo = refuse_network
    check_lists(rb := import_robustbench())
    done = json.loads(arguments.out.read_text()) if arguments.out and arguments.out.exists() else {}
    counts = {}
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        os.environ[FOLDER_VARIABLE] = os.environ["TORCH_HOME"] = scratch
        files = image_files(Path(scratch))
        for entry in (entry for entry in entries() if re.search(arguments.only, entry.source)):
            if entry.source not in done:
                with redirect_stdout(None):  # Some constructors print.
                    done[entry.source] = judge(rb, entry, files[entry.data], Path(scratch))
                print(entry.source, *done[entry.source], file=sys.stderr)
                if arguments.out:
                    arguments.out.write_text(json.dumps(done, indent=1))
            counts.setdefault(f"{entry.data} {entry.norm}", Counter())[done[entry.source][0]] += 1
    print("| List | Entries |", " | ".join(OUTCOMES), "|\n| --- | ---: | ---: | ---: | ---: |")
    for name, count in counts.items():
        print(f"| {name} | {count.total()} |", " | ".join(str(count[o]) for o in OUTCOMES), "|")
    sys.exit(any(count[OTHER] for count in counts.values()))


if __name__ == "__main__":
    main()
