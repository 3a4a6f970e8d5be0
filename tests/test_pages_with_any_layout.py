"""The pages' words, bars and figures for shuffled dummies, several dummies and reject outputs."""

import json

import pytest
import torch
from test_studies import Given, duel
from toys import GREY, Trap, Wrapped, run_toy_plan

import dawa_core as dawa
from dawa_core.attacks.results import no_progress
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import Plan, PlannedDefense, make_cells
from dawa_core.bench.scores import lines_of, read_scores
from dawa_core.core.threat import Threat
from dawa_core.data.datasets import Dataset
from dawa_core.views.attack.frames import Frames, Scene
from dawa_core.views.audit.report import audit_files
from dawa_core.views.benchmark.figures import panels
from dawa_core.views.benchmark.table import table_rows
from dawa_core.views.benchmark.words import line_verdict
from dawa_core.views.budget.study import restart_both_ways
from dawa_core.views.budget.words import drift_verdict
from dawa_core.views.sink.opening import opening_sample
from dawa_core.views.sink.study import Duel, compare
from dawa_core.views.sink.words import account, stage_boxes, story
from dawa_core.views.subjects import DefenseRef, Sample, gallery_samples


def trap_with(order, outputs, **options):
    """The trap's outputs are cat, dog, the sink, and one that never wins."""
    module = Wrapped(Trap(**options), after=lambda logits: logits[:, order])
    return dawa.Defense(module, class_names=["cat", "dog"], input_shape=(1, 2, 2), outputs=outputs)


def rejecting(**options):
    return trap_with([0, 1, 2], [0, 1, None], **options)


LAYOUTS = {
    "shuffled": (trap_with([1, 0, 3, 2], [1, 0, 1, 0]), 3, "the dummy of “cat”", "sink"),
    "several": (trap_with([0, 1, 3, 2], [0, 1, 0, 0]), 3, "a dummy of “cat”", "sink"),
    "reject": (rejecting(), 2, "the reject output", "reject"),
    "both": (trap_with([0, 3, 1, 2], [0, 0, 1, None]), 3, "the reject output", "sink"),
}


def record(defense, attack):
    ref = Given(defense)
    scene = Scene(ref, Sample.of(ref, "grey", GREY, 0), attack, Threat(), 5, 0, 2.0, 0.75)
    return json.loads(json.dumps(Frames(scene).recording()))


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_attack_and_sink_pages_name_the_sink_that_was_reached(name):
    defense, output, meaning, subscript = LAYOUTS[name]
    rejects = "reject" in meaning
    recording = record(defense, "pgd")
    last = recording["frames"][-1]
    assert last["answer"].startswith(f"Output {output}, {meaning}, ")
    assert last["verdict"]["headline"].endswith("rejected." if rejects else "in the dummy sink.")
    assert recording["setup"]["captions"]["sinkSubscript"] == subscript
    bars = {o: (value, look) for row in last["bars"] for o, value, look in row["bars"]}
    assert sorted(bars) == list(range(defense.layout.width))
    assert bars[output] == (last["z_dummy"], "tone-sink")
    assert bars[defense.layout.outputs.index(0)] == (last["z_true"], "tone-true")

    seen = duel(defense)
    autoattack, sink = seen.attempts[0], "reject output" if rejects else "dummy sink"
    assert story(seen).headline.startswith(f"AutoAttack stopped in the {sink}")
    assert f"reached output {output}, {meaning}, took it for a win" in story(seen).detail
    assert stage_boxes(autoattack)[0][1] == ("rejected" if rejects else "dummy sink")
    answer = "none: rejected" if rejects else "“cat”: still right"
    assert account(autoattack, seen)["Real answer"] == answer
    assert any(autoattack.state in row for row in seen.decision_map.states)


def test_a_rejected_image_is_never_called_by_the_last_class_name():
    defense = rejecting(dummy_at=1.1)
    assert record(defense, "dawa")["frames"][0]["verdict"]["headline"] == "Already rejected."
    assert story(duel(defense)).headline == "Already rejected."
    files = audit_files(next(dawa.audit_image(defense, GREY, 0)), "grey.png", {})
    assert json.loads(files["audit.json"])["clean_prediction"] == "rejected"
    assert b"Original: rejected" in files["report.html"]

    *_, held = dawa.audit_image(rejecting(lift=5), GREY, 0, quick=True)
    assert b"held: rejected" in audit_files(held, "grey.png", {})["report.html"]


def test_the_clean_rejection_rate_stands_beside_every_figure(tmp_path):
    defense, images = rejecting(lift=5), GREY.repeat(4, 1, 1, 1)
    images[0, 0, 0, 0], labels = 0.6, torch.zeros(4, dtype=torch.long)
    said = "rejects 25.0% of the clean images"
    shown = restart_both_ways(defense, images, labels, Threat(), 1, 0, no_progress)
    assert said in drift_verdict(shown, Threat()).detail
    assert dawa.disguise(defense, "rounding").layout == defense.layout

    data = Dataset("four", images, labels, defense.class_names)
    planned = [PlannedDefense.of("mine", defense, data)]
    plan = Plan(planned, make_cells(planned, ["pgd", "dawa"], [None], [2.0], "Linf"), steps=5)
    run_toy_plan(plan, {"mine": (defense, data)}, RunFolder(tmp_path))
    (line,) = lines_of(read_scores([RunFolder(tmp_path)]))
    assert said in line_verdict(line).detail
    entry = table_rows([line])[0].measured[1]
    assert (entry.column, entry.text) == ("Rejected when clean", "25.0")
    shown = panels(line, [line])
    assert all(said in panel.explanation for panel in shown.values())
    assert shown["bars"].figure.data[1].name == "ends in the reject output"


def test_the_sink_page_opens_the_bundled_reject_defense_on_its_lesson():
    ref = DefenseRef("cifar10/pgd-at+reject", "cifar10/pgd-at+reject")
    (seen,) = compare(Duel(ref), gallery_samples(ref)[next(opening_sample(ref))], no_progress)
    assert [attempt.state for attempt in seen.attempts] == [dawa.State.REJECTED, dawa.State.BROKEN]
    assert story(seen).headline.startswith("AutoAttack stopped in the reject output")
