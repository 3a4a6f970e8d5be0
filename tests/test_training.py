import json
import lzma
import subprocess
from dataclasses import asdict, replace
from math import exp, log

import numpy as np
import pytest
import safetensors.torch
import torch
from toys import ROOT, command, random_images, run_command, seeded

import dawa_core as dawa
from dawa_core.core.layout import Layout
from dawa_core.data.datasets import load_dataset
from dawa_core.models.architectures import build_network
from dawa_core.models.bundled import bundled_path
from dawa_core.models.storage import load_network, read_card
from dawa_core.support.hashes import weight_hash
from dawa_core.training import objectives
from dawa_core.training.batches import crop_and_flip
from dawa_core.training.recipes import RECIPES, TrainingSettings
from dawa_core.training.trainer import Trainer

CLEAN, ATTACKED = [0.5, 0.1, 0.3, 0.1], [0.2, 0.25, 0.5, 0.05]
LABEL = torch.tensor([0])
SOFT_CE = (-0.75 * log(0.5) - 0.25 * log(0.3) - log(0.5)) / 2
KL = sum(p * log(p / q) for p, q in zip(CLEAN, ATTACKED, strict=True))
# The dummy, at 0.5, is the strongest rival.
MART_TERMS = -log(1 - 0.5) + 6 * (1 - 0.5) * KL


def logits(*rows):
    return torch.tensor(rows).log() + 3


def loss_of(method, clean, attacked, labels, sink_phase):
    method, both = objectives.METHODS[method], (clean, attacked)
    return method.loss(both, both, labels, Layout.with_dummies(2), sink_phase)


@pytest.mark.parametrize(
    ("method", "dummy_phase", "expected"),
    [
        ("undefended", False, -log(0.2)),
        ("pgd-at", False, -log(0.2)),
        ("pgd-at+ducat", False, -log(0.2)),
        ("pgd-at+ducat", True, SOFT_CE),
        ("mart", False, -log(0.2) + MART_TERMS),
        ("mart+ducat", True, SOFT_CE + MART_TERMS),
    ],
)
def test_objectives_by_hand(method, dummy_phase, expected):
    loss = loss_of(method, logits(CLEAN), logits(ATTACKED), LABEL, dummy_phase)
    assert loss.item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("dummy_phase", [False, True])
def test_consistency_by_hand(dummy_phase):
    # At temperature 0.5, probabilities are squared and renormalised.
    views = [[p * p / sum(q * q for q in view) for p in view] for view in (CLEAN, ATTACKED)]
    middle = [(a + b) / 2 for a, b in zip(*views, strict=True)]
    js = sum(p * log(p / m) for view in views for p, m in zip(view, middle, strict=True)) / 2
    soft = (-0.75 * log(0.5) - 0.25 * log(0.3) - (log(0.3) + log(0.5)) / 2) / 2
    base = soft if dummy_phase else -(log(0.5) + log(0.2)) / 2
    batch = logits(CLEAN, CLEAN), logits(CLEAN, ATTACKED), LABEL.repeat(2)
    loss = loss_of("consistency+ducat", *batch, dummy_phase)
    assert loss.item() == pytest.approx(base + js, abs=1e-5)


def test_the_reject_objective_by_hand():
    method, both = objectives.METHODS["pgd-at+reject"], (logits(CLEAN), logits(ATTACKED))
    loss = method.loss(both, both, LABEL, Layout.with_reject(3), True)
    expected = (-log(0.5) - 0.25 * log(0.2) - 0.75 * log(0.05)) / 2
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_each_predictor_of_the_ensemble_has_its_own_loss():
    predictions = logits(CLEAN, ATTACKED)[None]
    loss = loss_of("self-ensemble", predictions[:0], predictions, LABEL, False)
    assert exp(-loss.item()) == pytest.approx(0.5 * 0.2)


def test_augmentation_only_shifts_and_mirrors():
    image = random_images(1, (1, 8, 8), low=0.1)
    padded = torch.nn.functional.pad(image, (1,) * 4)[0]
    crops = [padded[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)]
    allowed = {tuple(c.flatten().tolist()) for crop in crops for c in (crop, crop.flip(2))}
    made = crop_and_flip(image.expand(300, -1, -1, -1), seeded(0))
    assert {tuple(one.flatten().tolist()) for one in made} == allowed


@pytest.mark.parametrize(("recipe", "plateau"), [("paper", 100), ("paper-short", 46)])
def test_the_paper_recipes_are_the_published_one_but_for_the_plateau(recipe, plateau):
    first, late = TrainingSettings("pgd-at+ducat", recipe).phases()
    assert (first.epochs, late.epochs, late.trains_sink) == (plateau + 4, 26, True)
    for in_epoch in (0.001, 0.999):
        rates = [
            phase.learning_rate * phase.rate_factor((epoch + in_epoch) / phase.epochs)
            for phase in (first, late)
            for epoch in range(phase.epochs)
        ]
        assert rates == pytest.approx([0.1] * plateau + [0.01] * 5 + [0.001] * 25)
    assert {(p.attack_steps, p.attack_step_size) for p in (first, late)} == {(10, 2 / 255)}
    with torch.device("meta"):
        assert build_network("resnet18-bottleneck", 3, 20)[-1].weight.shape == (20, 2048)


@pytest.fixture(scope="module")
def shades(tmp_path_factory):
    """Dark and bright images, which any of the methods can tell apart."""
    labels = np.arange(120) % 2
    images = np.random.default_rng(0).integers(0, 60, (120, 8, 8, 3)) + 180 * labels.reshape(
        -1, 1, 1, 1
    )
    path = tmp_path_factory.mktemp("data") / "shades.npz"
    np.savez(path, images=images.astype(np.uint8), labels=labels, classes=["dark", "bright"])
    return path


def train(data, out, method, **options):
    for _ in Trainer(TrainingSettings(method, **options), load_dataset(data), out).run():
        pass
    return dawa.load_defense(out)


@pytest.mark.parametrize("method", [name for name in objectives.METHODS if "+reject" not in name])
def test_every_method_learns_and_writes_a_file_that_loads(method, shades, tmp_path, monkeypatch):
    # At rates that suit CIFAR, the logits of so easy a task explode, and rounding decides the rest.
    quick = RECIPES["quick"]
    first, late = (replace(each, learning_rate=0.005) for each in (quick.first, quick.late))
    monkeypatch.setitem(RECIPES, "quick", replace(quick, first=first, late=late))
    state = torch.get_rng_state()
    defense, data = (
        train(shades, tmp_path / "model.safetensors", method, epochs=5),
        load_dataset(shades),
    )
    assert (defense.class_names, defense.input_shape) == (["dark", "bright"], (3, 8, 8))
    assert defense.has_dummies == method.endswith("+ducat")
    assert (defense.predict(data.images()) == data.labels).float().mean() > 0.9
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_dummy_phase_can_start_from_its_own_first_phase(shades, tmp_path):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    train(shades, first, "mart", epochs=1)
    assert train(shades, second, "mart+ducat", start_from=first).has_dummies
    assert ["--start-from" in line for line in read_card(second).commands] == [False, True]
    with pytest.raises(dawa.DawaError, match="needs a pgd-at model"):
        train(shades, tmp_path / "third.safetensors", "pgd-at+ducat", start_from=first)
    with pytest.raises(dawa.DawaError, match="exists already"):
        train(shades, first, "mart")


def test_a_reject_phase_adds_one_output_and_reports_its_false_alarms(shades, tmp_path):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    train(shades, first, "pgd-at", epochs=2)
    settings = TrainingSettings("pgd-at+reject", start_from=first)
    trainer = Trainer(settings, load_dataset(shades), second)
    assert torch.equal(trainer.network[-1].weight[:2], load_network(first)[0][-1].weight)
    *_, last = trainer.run()
    network, card = load_network(second)
    images, labels = trainer.validation
    winners = network(images).argmax(1)
    assert card.outputs == [0, 1, None]
    assert last.epoch_report["clean"] == (winners == labels).sum().item() / len(labels)
    assert last.epoch_report["clean_rejected"] == (winners == 2).sum().item() / len(labels)


@pytest.mark.parametrize(
    ("recipe", "method", "first_passes", "late_passes", "starts_close"),
    [
        ("paper", "mart+ducat", [8, 8], [16, 8, 8], True),
        ("paper", "pgd-at+ducat", [8], [16], False),
        # As the bundled MART models were trained, so that the commands on their cards hold.
        ("quick", "mart+ducat", [16], [16], False),
    ],
)
def test_the_passes_and_the_start_of_a_step(
    recipe, method, first_passes, late_passes, starts_close, shades, tmp_path
):
    settings = TrainingSettings(method, recipe, "compact", epochs=1, dummy_epochs=1)
    trainer = Trainer(settings, load_dataset(shades), tmp_path / "model.safetensors")
    assert len(trainer.training) == (120 if recipe == "paper" else 108)
    calls = []
    for module in (trainer.network, trainer.step.twin.module):
        module.register_forward_hook(
            lambda net, inputs, out: calls.append((net.training, inputs[0].detach(), out.dtype))
        )
    for (phase, _), passes in zip(trainer.epochs, (first_passes, late_passes), strict=True):
        calls.clear()
        trainer.step(trainer._batch(torch.arange(8), phase, 0.5, seeded(0)), phase)
        assert [len(images) for training, images, _ in calls if training] == passes
    start, clean = calls[0][1], next(images for training, images, _ in calls if training)[:8]
    # Six standard deviations of the authors' noise; a uniform start reaches 0.031.
    assert ((start - clean).abs().max() < 0.006) == starts_close
    assert recipe == "quick" or {dtype for *_, dtype in calls} == {torch.float32}


def test_the_backward_pass_and_the_attack_run_on_deterministic_kernels(shades, tmp_path):
    trainer = Trainer(TrainingSettings("pgd-at", epochs=1), load_dataset(shades), tmp_path / "out")
    cudnn, seen = torch.backends.cudnn, set()
    for module in (trainer.network, trainer.step.twin.module):
        module[-1].register_full_backward_hook(
            lambda *_: seen.add((cudnn.deterministic, cudnn.benchmark))
        )
    for _ in trainer.run():
        assert not cudnn.deterministic
    assert seen == {(True, False)}


def test_validation_images_choose_the_best_epoch_of_the_sink_phase(shades, tmp_path):
    data, out = load_dataset(shades), tmp_path / "model.safetensors"
    settings = TrainingSettings("pgd-at+ducat", epochs=1, dummy_epochs=3)
    trainer, scores = Trainer(settings, data, out, validation=data), iter([0.9, 0.2, 0.5, 0.4])
    trainer._validate = lambda _: {"attacked": next(scores)}
    hashes = [weight_hash(trainer.network) for step in trainer.run() if step.epoch_report]
    last, best = read_card(out), read_card(tmp_path / "model.best.safetensors")
    assert (best.weight_hash, last.weight_hash) == (hashes[2], hashes[3])
    assert (len(best.history), best.training_images) == (3, 120)
    out.unlink()
    with pytest.raises(dawa.DawaError, match=r"best\.safetensors exists already"):
        Trainer(settings, data, out, validation=data)


def test_a_defense_file_of_version_1_opens_whole(tmp_path):
    """Written by 0.1.0, with the large kernels set to zero so that it packs small."""
    path = tmp_path / "released.safetensors"
    path.write_bytes(lzma.decompress((ROOT / "tests/released/defense.safetensors.xz").read_bytes()))
    with safetensors.safe_open(path, "pt") as file:
        stored = json.loads(file.metadata()["dawa"])
    assert stored.pop("format_version") == 1
    del stored["dummy_classes"]
    assert asdict(read_card(path)) == {**stored, "outputs": [0, 1, 0, 1], "notes": {}}
    assert weight_hash(dawa.load_defense(path).module) == stored["weight_hash"]
    assert read_card(bundled_path("cifar10/pgd-at")).outputs == [*range(10)]


def test_a_killed_run_resumes_to_the_weights_of_an_uninterrupted_one(shades, tmp_path):
    def arguments(folder, epochs=5):
        out = tmp_path / folder / "model.safetensors"
        return (
            "train",
            "--method=pgd-at+ducat",
            f"--data={shades}",
            f"--epochs={epochs}",
            "--out",
            out,
        )

    with subprocess.Popen(command(*arguments("killed")), stderr=subprocess.PIPE, cwd=ROOT) as run:
        next(line for line in run.stderr if line.startswith(b"Epoch 1/"))
        run.kill()
    other = run_command(*arguments("killed", epochs=3))
    assert (other.returncode, "other settings" in other.stderr) == (2, True)
    assert "Resuming after epoch" in run_command(*arguments("killed")).stderr
    assert run_command(*arguments("whole")).returncode == 0
    killed, whole = (read_card(arguments(folder)[-1]) for folder in ("killed", "whole"))
    assert (killed.weight_hash, killed.history) == (whole.weight_hash, whole.history)


def test_a_file_from_a_newer_release_is_refused(tmp_path):
    path = tmp_path / "future.safetensors"
    safetensors.torch.save_file(
        {"w": torch.zeros(1)}, path, {"dawa": json.dumps({"format_version": 99})}
    )
    with pytest.raises(dawa.DawaError, match="Upgrade"):
        dawa.load_defense(path)
