"""An unfinished training run goes on only as it began, and no model replaces another."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from toys import ROOT

from dawa_core import DawaError
from dawa_core.data.datasets import load_dataset
from dawa_core.models import architectures
from dawa_core.models.storage import read_card
from dawa_core.training import objectives, recipes, resume, step, trainer
from dawa_core.training.optimizers import Muon
from dawa_core.training.recipes import TrainingSettings

# Release 0.1.0 wrote both checkpoints after the first epoch of `begin`, with this tiny network.
RELEASED = ROOT / "tests" / "released" / "training"
LOSSES_OF_THE_RELEASE = [2.0181, 1.41282, 2.33108]


@pytest.fixture(autouse=True)
def _tiny_and_in_float32(monkeypatch):
    tiny = partial(architectures._compact, (2, 2, 2))
    monkeypatch.setitem(architectures.ARCHITECTURES, "tiny", tiny)
    monkeypatch.setattr(step, "has_fast_bfloat16", lambda _: False)


def begin(folder, recipe="quick", seed=0, name="model.safetensors", validation=None):
    settings = TrainingSettings("mart+ducat", recipe, "tiny", epochs=2, dummy_epochs=1, seed=seed)
    data = load_dataset(RELEASED / "shades.npz")
    return trainer.Trainer(settings, data, folder / name, validation=validation)


def stop_after_an_epoch(folder):
    steps = begin(folder).run()
    next(progress for progress in steps if progress.epoch_report)
    steps.close()
    return folder / "model.safetensors.resume"


def test_a_quick_run_of_version_1_ends_as_its_release_would_have(tmp_path):
    shutil.copy(RELEASED / "quick.pt", tmp_path / "model.safetensors.resume")
    resumed = begin(tmp_path)
    assert len(resumed.state.history) == 1
    list(resumed.run())
    losses = [epoch["loss"] for epoch in read_card(resumed.out).history]
    # Another processor rounds otherwise, which can turn the sign of a pixel's step.
    assert losses == pytest.approx(LOSSES_OF_THE_RELEASE, rel=2e-3)


def test_a_paper_run_of_version_1_is_refused_and_kept(tmp_path):
    stored = shutil.copy(RELEASED / "paper.pt", tmp_path / "model.safetensors.resume")
    with pytest.raises(DawaError, match=r"0\.1\.0, which had two paper recipes: finish it with"):
        begin(tmp_path, "paper")
    assert stored.read_bytes() == (RELEASED / "paper.pt").read_bytes()


def with_late_phase(**changes):
    quick = recipes.RECIPES["quick"]
    return recipes.RECIPES | {"quick": replace(quick, late=replace(quick.late, **changes))}


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (resume, "__version__", "9.0", "finish it with that release"),
        (recipes, "RECIPES", with_late_phase(attack_steps=9), "other phases"),
        (recipes, "RECIPES", with_late_phase(rate_factor=lambda _: 1), "other phases"),
        (recipes, "TRAINING_EPS", 4 / 255, "other ε"),
        (objectives, "MART_WEIGHT", 5.0, "other loss weights"),
        (Muon, "MOMENTUM", 0.8, "other optimizer"),
    ],
)
def test_a_changed_recipe_or_release_is_refused_and_loses_nothing(
    owner, name, value, message, tmp_path
):
    stored = stop_after_an_epoch(tmp_path)
    before = stored.read_bytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, value)
        with pytest.raises(DawaError, match=message):
            begin(tmp_path)
    assert stored.read_bytes() == before
    assert len(begin(tmp_path).state.history) == 1


def test_a_second_run_on_one_output_is_refused_from_the_start(tmp_path):
    first = begin(tmp_path, validation=load_dataset(RELEASED / "shades.npz"))
    for seed, name in ((1, first.out.name), (0, first.out.name), (1, first.best_out.name)):
        with pytest.raises(DawaError, match="Another run is training"):
            begin(tmp_path, seed=seed, name=name)
    list(first.run())
    with pytest.raises(DawaError, match="exists already"):
        begin(tmp_path, seed=1)
    assert read_card(first.out).seed == 0
    assert set(tmp_path.iterdir()) == {first.out, first.best_out}


def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_model(tmp_path):
    first = begin(tmp_path)
    first.out.write_text("somebody's")
    with pytest.raises(DawaError, match="Move that file away"):
        list(first.run())
    assert first.out.read_text() == "somebody's"
    first.out.unlink()
    second = begin(tmp_path)
    assert list(second.run()) == []
    assert torch.equal(second.network[-1].weight, first.network[-1].weight)
    assert len(read_card(second.out).history) == 3
