"""Absent classes, labels from 1 and other names give the right figure or a true question."""

import json
import random
import re
import shlex
import warnings

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from toys import run_in_process, seeded

import dawa_core as dawa
from dawa_core.data.datasets import Dataset
from dawa_core.data.fitting import to_pillow
from dawa_core.data.gallery import load_gallery
from dawa_core.models.loading import open_defense
from dawa_core.models.outputs.check import check_default_layout

PLAIN = [*range(10)]
NETS = {"plain": PLAIN, "dummies": PLAIN * 2, "reject": [*PLAIN, None]}
NAMES = [f"kind_{letter}" for letter in "abcdefghij"]
RAW = {"normalize": "none", "size": "8"}
# Each of the first five classes has a look-alike among the others, as CIFAR-10's cat has the dog.
KINDS = torch.randn(5, 192, generator=seeded(0))[[0, 1, 2, 3, 4, 3, 2, 4, 0, 1]]
PROTOTYPES = 0.8 * KINDS + 0.6 * torch.randn(10, 192, generator=seeded(1))
LABELS = torch.arange(10).repeat(20)
NOISE = 3 * torch.randn(200, 192, generator=seeded(2))
PIXELS = (127.5 + 5 * (PROTOTYPES[LABELS] + NOISE)).round().byte().view(-1, 3, 8, 8)


def network(outputs):
    """A dummy is its class's output, a little lower and turned. A reject wins if none is high."""
    layer = nn.utils.skip_init(nn.Linear, 192, len(outputs)).requires_grad_(False)
    turns = 0.2 * torch.randn(len(outputs), 192, generator=seeded(3))
    for output, meaning in enumerate(outputs):
        weight, bias = turns[output], 3.0
        if meaning is not None:
            is_dummy = output != outputs.index(meaning)
            weight, bias = PROTOTYPES[meaning] + is_dummy * turns[output], -0.3 * is_dummy
        layer.weight[output], layer.bias[output] = weight, bias - 0.5 * weight.sum()
    return nn.Sequential(nn.Flatten(), layer).eval()


def accuracy(rows):
    return (network(PLAIN)(PIXELS[rows] / 255).argmax(1) == LABELS[rows]).double().mean().item()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Each net as a file that says nothing about its outputs."""
    paths = {name: tmp_path_factory.mktemp(name) / "net.pt" for name in NETS}
    with warnings.catch_warnings(action="ignore"):
        for name, path in paths.items():
            torch.jit.trace(network(NETS[name]), PIXELS[:2] / 255).save(path)
    return paths


def folders(root, rows, name_of, change=lambda picture: picture):
    for row in rows.nonzero()[:, 0].tolist():
        (folder := root / str(name_of(int(LABELS[row])))).mkdir(parents=True, exist_ok=True)
        change(to_pillow(PIXELS[row])).save(folder / f"{row}.png")
    return root


def table(root, pixels, labels):
    (root / "images").mkdir()
    for row, image in enumerate(pixels):
        to_pillow(image).save(root / f"images/im{row}.png")
    lines = [f"im{row},{label}\n" for row, label in enumerate(labels.tolist())]
    (root / "labels.csv").write_text("ImageId,TrueLabel\n" + "".join(lines))
    return root / "labels.csv"


def audit(defense, data, *flags):
    """The audit's record, or else the line that it stopped with."""
    own = ["--normalize", "none", "--size", "8"] if str(defense).endswith(".pt") else []
    command = ["audit", "--quick", "--json", "--eps", "1/255", "--defense", defense, "--data", data]
    status, printed, said = run_in_process(*command, *own, *flags)
    return json.loads(printed) if status == 0 else said.splitlines()[-1]


def assert_plain(record, clean):
    assert record["clean_accuracy"] == pytest.approx(clean)
    assert "dummy-sink" not in [finding["code"] for finding in record["findings"]]


def test_five_of_ten_classes_under_the_users_own_names(files, tmp_path):
    data = folders(tmp_path, LABELS < 5, NAMES.__getitem__)
    question = audit(files["plain"], data)
    assert re.search(
        r"names 5 classes, .* have 10\. Name them all.* --classes names.txt$", question
    )
    assert_plain(audit(files["plain"], data, "--classes", ",".join(NAMES)), accuracy(LABELS < 5))


def test_five_of_ten_classes_by_number_are_not_paired_with_their_look_alikes(files, tmp_path):
    data = folders(tmp_path, LABELS < 5, str)
    assert_plain(audit(files["plain"], data, "--classes", "cifar10"), accuracy(LABELS < 5))


def test_nine_of_ten_classes_make_no_reject(files, tmp_path):
    data = table(tmp_path, PIXELS[LABELS < 9], LABELS[LABELS < 9])
    question = audit(files["plain"], data)
    assert question.endswith("Confirm or correct: --classes 10")
    assert ",reject" not in question
    assert_plain(audit(files["plain"], data, "--classes", "10"), accuracy(LABELS < 9))


def test_labels_from_one_to_ten(files, tmp_path):
    data = table(tmp_path, PIXELS, LABELS + 1)
    assert_plain(audit(files["plain"], data), accuracy(LABELS >= 0))
    assert "count from 1" in audit(files["plain"], data, "--classes", "cifar10")


def test_labels_from_one_with_the_last_class_absent(tmp_path, undefended):
    gallery = load_gallery("cifar10")
    some = gallery.take((gallery.labels < 9).nonzero()[:15, 0])
    data = table(tmp_path, some.pixels, some.labels + 1)
    assert re.search("seem to count from 1.* @minus1", audit("cifar10/undefended", data))
    right = undefended.predict(some.images()) == some.labels
    assert_plain(audit("cifar10/undefended", f"{data}@minus1"), right.double().mean().item())


def test_a_background_class_that_the_labels_leave_out():
    defense = dawa.Defense(network([9, *range(9)]), 10)
    with pytest.raises(dawa.DawaError, match=r"leave out a first class.* @plus1"):
        dawa.run_audit(defense, PIXELS[LABELS < 9] / 255, LABELS[LABELS < 9])


def test_photos_that_were_squashed_and_not_cropped(files, tmp_path):
    def widened(picture):
        return picture.resize((192, 128), Image.Resampling.NEAREST)

    data = folders(tmp_path, LABELS >= 0, str, widened)
    detection = open_defense(files["plain"], data=data, **RAW)[1]
    assert detection.settings["crop"].value == "none"
    assert detection.clean_accuracy > 0.8


def random_set(seed):
    """Some of the classes, numbered from 0 or from 1, or under names in any order."""
    draw = random.Random(seed)
    kept = torch.tensor(sorted(draw.sample(PLAIN, draw.choice([2, 3, 5, 5, 8, 9, 9, 10, 10]))))
    if draw.random() < 0.4:
        kept = torch.arange(len(kept))
    rows = torch.isin(LABELS, kept)
    if draw.random() < 0.6:
        labels = LABELS[rows] + draw.choice([0, 1])
        return rows, Dataset("set", PIXELS[rows], labels, [*map(str, range(labels.max() + 1))])
    names = draw.sample(NAMES, 10) if draw.random() < 0.5 else NAMES
    own = sorted(names[label] for label in kept)
    labels = torch.tensor([own.index(names[label]) for label in LABELS[rows]])
    return rows, Dataset("set", PIXELS[rows], labels, own)


def safe_outputs(layout, labels):
    """For each image, the outputs that do not break it. Every figure follows from these."""
    return dawa.Layout.of(layout).safe(labels)


def assert_no_invented_sink(message, net):
    for text in re.findall(r"--outputs ([0-9r][-,0-9reject]*[0-9t])", message):
        proposed, true = dawa.Layout.of(text), dawa.Layout.of(NETS[net])
        assert sorted(proposed.outputs_by_class) == true.outputs_by_class, message


@pytest.mark.parametrize("net", NETS)
def test_a_file_on_any_such_set_gets_the_right_figure_or_a_question(files, net):
    """A user who confirms every proposal, and does as the questions say."""
    settled = 0
    for seed in range(40):
        (rows, data), given = random_set(seed), {}
        for _ in range(3):
            try:
                defense = dawa.load_defense(files[net], data=data, **RAW, **given)
                seen = dawa.load_dataset(data, class_names=defense.class_names)
                check_default_layout(defense, seen.images, seen.labels)
            except dawa.DawaError as error:
                assert_no_invented_sink(str(error), net)
                if "@minus1" in str(error) and "Confirm" not in str(error):
                    data = Dataset("set", data.pixels, data.labels - 1, data.class_names[:-1])
                    continue
                words = shlex.split(str(error).partition("Confirm or correct:")[2])
                if not words or {"names.txt", "LIST"} & set(words):
                    break
                given |= dict(zip((word[2:] for word in words[::2]), words[1::2], strict=True))
            else:
                expected = safe_outputs(NETS[net], LABELS[rows])
                assert torch.equal(safe_outputs(defense.layout, seen.labels), expected), seed
                settled += 1
                break
    assert settled >= 24  # Asking about everything would be no answer either.


@pytest.mark.parametrize("net", NETS)
def test_a_module_on_any_numbered_set_gets_the_right_figure_or_a_stop(net):
    for seed in range(60):
        rows, data = random_set(seed)
        for classes in {len(NETS[net]), 10} - ({10} if net == "reject" else set()):
            defense = dawa.Defense(network(NETS[net]), classes, input_shape=(3, 8, 8))
            if not data.class_names[0].isdigit() or data.labels.max() >= classes:
                continue  # Refused before any check.
            expected = safe_outputs(NETS[net], LABELS[rows])
            if torch.equal(safe_outputs(defense.layout, data.labels), expected):
                check_default_layout(defense, data.images, data.labels)
                continue
            with pytest.raises(dawa.DawaError, match="contradict") as stop:
                check_default_layout(defense, data.images, data.labels)
            assert_no_invented_sink(str(stop.value), net)
            assert ("count from 1" in str(stop.value)) == (data.labels[0] != LABELS[rows][0]), seed


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


@pytest.mark.parametrize("classes", [21_000, 10_500])
def test_21000_outputs_need_no_more_memory_than_their_logits(classes):
    weights = torch.randn(classes, 48, generator=seeded(0)).repeat(21_000 // classes, 1)
    labels = torch.arange(1, 41) * 250
    images = (0.5 + 0.05 * weights[labels]).view(-1, 3, 4, 4)
    defense = dawa.Defense(lambda x: (x.flatten(1) - 0.5) @ weights.T, classes, None, (3, 4, 4))
    with LargestTensor() as largest:
        check_default_layout(defense, images.__getitem__, labels)
        proposal = dawa.infer_outputs(defense, images, labels, classes)
    assert largest.values <= 4 * len(labels) * 21_000
    assert sum(map(len, {id(row): row for row in proposal.clean}.values())) <= 41 * 21_000
    assert (proposal.layout, proposal.clean[250][250]) == (defense.layout, 1)
