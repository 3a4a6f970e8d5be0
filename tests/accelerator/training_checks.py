"""Training on the stand-in accelerator."""

import pytest
from stand_in import COUNT
from stand_in_graphs import Graph
from training_toys import tiny_trainer

from dawa_core.models.storage import read_card
from dawa_core.training.objectives import METHODS

# Each method with a sink runs its plain method as its first phase.
EVERY_OBJECTIVE = ["undefended", "self-ensemble", *(m for m in METHODS if "+" in m)]


@pytest.fixture(autouse=True)
def _on_the_stand_in(monkeypatch):
    monkeypatch.delenv("DAWA_DEVICE")
    monkeypatch.delenv("DAWA_GRAPHS", raising=False)


def finish(trainer):
    list(trainer.run())
    card = read_card(trainer.out)
    return card.weight_hash, card.history


@pytest.mark.parametrize("recipe", ["quick", "paper-short"])
@pytest.mark.parametrize("method", EVERY_OBJECTIVE)
def test_no_step_waits_and_a_step_is_one_graph(method, recipe, tmp_path, monkeypatch):
    monkeypatch.setenv("DAWA_GRAPHS", "1")
    trainer, within_epochs, last = tiny_trainer(monkeypatch, tmp_path, method, recipe), [], None
    for progress in trainer.run():
        now = COUNT["waits"], Graph.replays, COUNT["convolutions"]
        if last and not progress.epoch_report:
            within_epochs.append(tuple(a - b for a, b in zip(now, last, strict=True)))
        last = None if progress.epoch_report else now
    assert set(within_epochs) == {(0, 1, 0)}


@pytest.mark.parametrize("recipe", ["quick", "paper-short"])
def test_graphs_and_a_kill_change_no_weight(recipe, tmp_path, monkeypatch):
    def begin(folder):
        return tiny_trainer(monkeypatch, tmp_path / folder, "mart+ducat", recipe)

    def killed_and_resumed(folder):
        steps = begin(folder).run()
        next(step for step in steps if step.epoch_report)
        next(steps)
        steps.close()
        resumed = begin(folder)
        assert len(resumed.state.history) == 1
        return finish(resumed)

    expected = finish(begin("plain"))
    assert killed_and_resumed("killed") == expected
    monkeypatch.setenv("DAWA_GRAPHS", "1")
    assert killed_and_resumed("replayed") == expected


@pytest.mark.parametrize(("recipe", "in_float16"), [("paper-short", True), ("paper", False)])
def test_the_card_names_the_attacks_precision(recipe, in_float16, tmp_path, monkeypatch):
    trainer = tiny_trainer(monkeypatch, tmp_path, "pgd-at", recipe)
    before = COUNT["images in torch.float16"]
    finish(trainer)
    assert (COUNT["images in torch.float16"] > before) == in_float16
    assert ("float16" in read_card(trainer.out).notes["Precision"]) == in_float16


def test_a_set_that_would_fill_the_card_stays_on_the_cpu_and_trains_alike(tmp_path, monkeypatch):
    expected = finish(tiny_trainer(monkeypatch, tmp_path / "moved", "pgd-at"))
    monkeypatch.setattr("dawa_core.training.batches.own_memory", lambda _: 100)
    trainer = tiny_trainer(monkeypatch, tmp_path / "left", "pgd-at")
    assert trainer.at_hand.pixels.is_cpu
    assert finish(trainer) == expected
