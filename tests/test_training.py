import json
import subprocess
from math import exp, log

import numpy as np
import pytest
import safetensors.torch
import torch
from toys import ROOT, command, random_images, run_command, seeded

import dawa_core as dawa
from dawa_core.data.datasets import load_dataset
from dawa_core.models.architectures import build_network
from dawa_core.models.storage import read_card
from dawa_core.training import objectives
from dawa_core.training.batches import crop_and_flip
from dawa_core.training.recipes import TrainingSettings
from dawa_core.training.trainer import Trainer

CLEAN, ATTACKED = [0.5, 0.1, 0.3, 0.1], [0.2, 0.25, 0.5, 0.05]
LABEL = torch.tensor([0])
SOFT_CE = (-0.75 * log(0.5) - 0.25 * log(0.3) - log(0.5)) / 2
KL = sum(p * log(p / q) for p, q in zip(CLEAN, ATTACKED, strict=True))
# The dummy, at 0.5, is the strongest rival.
MART_TERMS = -log(1 - 0.5) + 6 * (1 - 0.5) * KL


def logits(*rows):
    return torch.tensor(rows).log() + 3


@pytest.mark.parametrize(
    ("method", "dummy_phase", "expected"),
    [
        ("undefended", False, -log(0.2)),
        ("pgd-at", False, -log(0.2)),
        ("pgd-at", True, SOFT_CE),
        ("mart", False, -log(0.2) + MART_TERMS),
        ("mart", True, SOFT_CE + MART_TERMS),
    ],
)
def test_objectives_by_hand(method, dummy_phase, expected):
    loss = objectives.OBJECTIVES[method].loss(logits(CLEAN), logits(ATTACKED), LABEL, dummy_phase)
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
    loss = objectives.OBJECTIVES["consistency"].loss(*batch, dummy_phase)
    assert loss.item() == pytest.approx(base + js, abs=1e-5)


def test_each_predictor_of_the_ensemble_has_its_own_loss():
    predictions = logits(CLEAN, ATTACKED)[None]
    loss = objectives.OBJECTIVES["self-ensemble"].loss(predictions[:0], predictions, LABEL, False)
    assert exp(-loss.item()) == pytest.approx(0.5 * 0.2)


def test_augmentation_only_shifts_and_mirrors():
    image = random_images(1, (1, 8, 8), low=0.1)
    padded = torch.nn.functional.pad(image, (1,) * 4)[0]
    crops = [padded[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)]
    allowed = {tuple(c.flatten().tolist()) for crop in crops for c in (crop, crop.flip(2))}
    made = crop_and_flip(image.expand(300, -1, -1, -1), seeded(0))
    assert {tuple(one.flatten().tolist()) for one in made} == allowed


def test_the_paper_recipe_is_the_published_one():
    first, late = TrainingSettings("pgd-at+ducat", "paper").phases()
    assert (first.epochs, late.epochs, late.dummy) == (105, 25, True)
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


@pytest.mark.parametrize("method", objectives.METHODS)
def test_every_method_learns_and_writes_a_file_that_loads(method, shades, tmp_path):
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
