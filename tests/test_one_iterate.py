"""Every sentence, mark and picture agrees with the iterate that it describes."""

import base64
import json
import re
from dataclasses import dataclass, replace
from functools import cache

import pyautoattack
import pytest
import torch
from toys import Wrapped

import dawa_core as dawa
from dawa_core import State
from dawa_core.attacks.results import no_progress
from dawa_core.backends import prepared
from dawa_core.bench.recorded import measured
from dawa_core.core import referee
from dawa_core.core.threat import Threat
from dawa_core.data.images import encode_png, read_image
from dawa_core.ui import recorded
from dawa_core.views.attack.frames import Frames, Scene
from dawa_core.views.audit.report import audit_files, audit_values
from dawa_core.views.audit.study import audit_sample
from dawa_core.views.benchmark.table import table_rows
from dawa_core.views.benchmark.words import line_verdict, recorded_outcome
from dawa_core.views.sink import figures, study
from dawa_core.views.sink.words import account, story, what_happened
from dawa_core.views.subjects import (
    DefenseRef,
    Sample,
    gallery_samples,
    telling_samples,
    wrong_samples,
)


@dataclass(frozen=True)
class Noisy(DefenseRef):
    """Behind input noise: randomized, at a fraction of the self-ensemble's cost."""

    @cache  # noqa: B019 - there is one, for the whole session
    def open(self):
        inner = super().open()
        module = Wrapped(inner.module, lambda images: images + 0.03 * torch.randn_like(images))
        return dawa.Defense(module, class_names=inner.class_names, input_shape=inner.input_shape)


def bundled(name, kind=DefenseRef):
    return kind(name, name)


DUMMIES, PLAIN = bundled("cifar10/mart+ducat"), bundled("cifar10/undefended")
RANDOMIZED, FLAGSHIP = bundled("cifar10/undefended", Noisy), bundled("cifar10/pgd-at+ducat")
KINDS = [DUMMIES, PLAIN, RANDOMIZED]
every_kind = pytest.mark.parametrize("ref", KINDS, ids=["dummies", "plain", "randomized"])
STEPS = 2
PHRASES = {
    State.TRUE: "on the true class",
    State.SINK: "in the dummy sink",
    State.BROKEN: "on a wrong class|became|not surely broken|too close to call",
}


@pytest.fixture(autouse=True)
def _few_draws(monkeypatch):
    monkeypatch.setattr(referee, "FRESH_DRAWS", 4)
    monkeypatch.setattr(prepared, "EOT_DRAWS", 3)


def read(step, label, names):
    """The state and the class, from the raw logits and by none of the product's code."""
    output = int(step.logits.argmax())
    name = names[output % len(names)]
    if name != names[label]:
        return State.BROKEN, name
    return State.TRUE if output == label else State.SINK, name


def record(ref, place, attack="dawa", steps=STEPS, target=None):
    sample = gallery_samples(ref)[place]
    scene = Scene(ref, sample, attack, Threat(), steps, 0, 2.0, 0.75, target)
    frames, steps_seen = Frames(scene), []
    make_frame = frames._frame
    frames._frame = lambda step, said: steps_seen.append(step) or make_frame(step, said)
    recording = frames.recording()
    by_iteration = {step.iteration: step for step in steps_seen}
    shown = [recording["setup"]["clean"], *recording["frames"]]
    return [(frame, by_iteration[frame["iteration"]]) for frame in shown], frames


@every_kind
def test_each_frame_of_each_gallery_image_describes_its_own_iterate(ref):
    names, states = ref.open().class_names, set()
    for place, sample in enumerate(gallery_samples(ref)):
        pairs, frames = record(ref, place)
        assert [frame["iteration"] for frame, _ in pairs] == list(range(-1, STEPS + 1))
        for frame, step in pairs:
            state, name = read(step, sample.label, names)
            tone, headline, detail = frame["verdict"].values()
            states.add(state)
            assert base64.b64decode(frame["image"].partition(",")[2]) == encode_png(step.image)
            assert frame["tone"] == f"tone-{state.name.lower()}"
            assert tone in (frame["tone"], "tone-none")
            assert frame["answer"].startswith(f"Output {int(step.logits.argmax())}, ")
            assert f"“{name}”" in frame["answer"]
            assert {int(n) for n in re.findall(r"[Ii]teration (\d+)", headline)} <= {step.iteration}
            is_hopeless = headline == "Already misclassified."
            assert is_hopeless == (place in wrong_samples(ref))
            said = {s for s, words in PHRASES.items() if re.search(words, f"{headline} {detail}")}
            assert said == (set() if is_hopeless and step.iteration < 0 else {state})
            for named in re.findall(r"(?:became|class,) “(.+?)”", f"{headline} {detail}"):
                assert named == name
            assert frame["success"] == ("became" in headline)
            for row in frame["bars"]:
                for output, value, _ in row["bars"]:
                    assert (row["name"], value) == (names[output % len(names)], step.logits[output])
        held = "It held" in pairs[-1][0]["verdict"]["headline"]
        assert held == bool(frames.trace.result.robust)
    assert states == {State.TRUE, State.BROKEN, *[State.SINK] * (ref is DUMMIES)}


@pytest.mark.parametrize("place", [11, 13])
def test_a_run_that_held_is_said_to_end_where_its_last_iterate_is(place):
    pairs, frames = record(FLAGSHIP, place, steps=100)
    (frame, last), label = pairs[-1], gallery_samples(FLAGSHIP)[place].label
    state, _ = read(last, label, frames.words.names)
    assert re.match(f"It held .* ends {PHRASES[state]}", frame["verdict"]["headline"])
    lowest = min((step for _, step in pairs[1:]), key=lambda step: step.margin)
    assert f"at iteration {lowest.iteration}: {lowest.margin:.2f}" in frame["verdict"]["detail"]


def test_a_target_is_shown_and_missing_it_is_not_called_a_success():
    ref, outcomes = PLAIN, set()
    for target in (0, 1, 2, 4, 5, 6, 7, 8, 9):
        pairs, frames = record(ref, 0, steps=5, target=target)
        assert frames.setup()["captions"]["target"] == f"Target: {frames.words.names[target]}"
        for frame, step in pairs:
            if frame["success"]:
                outcomes.add(hit := step.prediction == target)
                assert ("was missed" in frame["verdict"]["headline"]) != hit
                assert ("broke it" in frame["verdict"]["headline"]) == hit
    assert outcomes == {True, False}


def test_a_defense_opens_on_an_image_that_it_gets_right():
    ref = bundled("cifar100/pgd-at")
    samples = gallery_samples(ref)
    wrong = {n for n, s in enumerate(samples) if ref.open().predict(s.image) != s.label}
    assert wrong_samples(ref) == wrong
    assert set(telling_samples(ref)[-len(wrong) :]) == wrong


@dataclass(frozen=True)
class ShortDuel(study.Duel):
    def settings(self, attack):
        short = {"steps": STEPS}
        if "autoattack" in attack:
            short = {"version": "custom", "stages": ["apgd-ce"]}
        return super().settings(attack) | short


@pytest.fixture
def quickly(monkeypatch):
    """AutoAttack's first stage with few iterations, and a coarse map."""
    evaluate = pyautoattack.AutoAttack.run_standard_evaluation

    def briefly(attack, *arguments, **options):
        attack.apgd.n_iter, attack.apgd.n_restarts = 4, 1
        return evaluate(attack, *arguments, **options)

    monkeypatch.setattr(pyautoattack.AutoAttack, "run_standard_evaluation", briefly)
    monkeypatch.setattr(study, "_MAP_SIDE", 3)


@pytest.mark.filterwarnings("ignore::dawa_core.DawaWarning")
@pytest.mark.parametrize(
    ("ref", "attacks"),
    [
        (DUMMIES, ("autoattack", "autoattack-folded")),
        (PLAIN, ("autoattack", "dawa")),
        (RANDOMIZED, ("pgd", "pgd")),
    ],
    ids=["dummies", "plain", "randomized"],
)
def test_each_gallery_mark_agrees_with_the_sink_page_that_it_opens(ref, attacks, quickly):
    duel, names = ShortDuel(ref, attacks), ref.open().class_names
    *_, marks = study.gallery_outcomes(duel, no_progress)
    for place, sample in enumerate(gallery_samples(ref)):
        (seen,) = study.compare(duel, sample, no_progress)
        assert ("Already" in story(seen).headline) == (place in wrong_samples(ref))
        for attempt in seen.attempts:
            assert marks[attempt.title][place] == attempt.state
            if seen.randomized or not seen.right_when_clean:
                continue  # Their words name no iterate.
            said, at = what_happened(attempt, seen), {s.iteration: s for s in attempt.steps}
            state, name = read(attempt.end, sample.label, names)
            assert attempt.state == state
            assert account(attempt, seen)["Real answer"].startswith(f"“{name}”")
            assert ("broke it" in said) == (state == State.BROKEN)
            claims = re.findall(r"iteration (\d+)(?:, as|: the answer is now) “(.+?)”", said)
            assert bool(claims) == (state == State.BROKEN)
            for iteration, named in claims:
                assert read(at[int(iteration)], sample.label, names) == (State.BROKEN, named)


def test_the_hand_over_is_drawn_on_a_plane_that_holds_its_break(quickly):
    duel = ShortDuel(FLAGSHIP, ("pgd", "dawa"))
    breaks = 0
    for sample in gallery_samples(FLAGSHIP)[:8]:
        (seen,) = study.compare(duel, sample, no_progress)
        if not seen.stuck:
            continue
        (handed,) = study.hand_over(study.Duel(FLAGSHIP), sample, seen.stuck, no_progress)
        cells, *traces = figures.decision_map(seen, handed).figure.data
        ends = {trace.name: trace for trace in traces}
        for attempt in (seen.stuck_attempt, handed.attempt):
            end = ends[f"{attempt.title} ends"]
            column = (torch.tensor(cells.x) - end.x[0]).abs().argmin()
            row = (torch.tensor(cells.y) - end.y[0]).abs().argmin()
            assert cells.z[row][column] == attempt.state
        if (breaks := breaks + (handed.attempt.state == State.BROKEN)) == 2:
            return
    pytest.fail("Fewer than two hand-overs broke their image.")


def test_the_audit_names_the_class_of_the_png_that_it_gives():
    defense, sample = FLAGSHIP.open(), gallery_samples(FLAGSHIP)[12]
    audit = next(audit_sample(FLAGSHIP, sample, Threat.of(None, "L2"), 0, "standard", no_progress))
    files, shown = audit_files(audit, "dog.png", {}), audit_values(audit)
    png = read_image(files["adversarial.png"], (3, 32, 32))
    name = defense.class_names[defense.predict(png)]
    assert shown["sentence"].detail.endswith(f"to “{name}”.")
    assert torch.equal(shown["pictures"][1][0], png)
    assert shown["pictures"][1][1] == f"Adversarial: {name}"
    assert json.loads(files["audit.json"])["prediction"] == name


def test_an_unlabelled_image_with_no_steady_answer_is_not_called_misclassified():
    @dataclass(frozen=True)
    class Dice:
        def open(self):
            return dawa.Defense(lambda x: x.flatten(1)[:, :1] + torch.rand(len(x), 50), 50)

    sample = Sample.of(Dice(), "grey", torch.full((1, 2, 2), 0.5), None)
    shown = audit_values(next(audit_sample(Dice(), sample, Threat(), 0, "standard", no_progress)))
    assert shown["sentence"].headline == "No steady answer to attack."
    assert len(re.findall(r"\d+%", " ".join([shown["sentence"].detail, *shown["remarks"]]))) == 1
    assert len(shown["pictures"]) == 1


def test_a_partial_run_is_not_called_the_worst_case_over_all_its_attacks():
    whole = measured(FLAGSHIP.name)
    partial = replace(whole, scores=[replace(whole.score("pgd"), others_unfinished=True)])
    assert "all its attacks" in line_verdict(whole).plain
    assert "all its attacks" not in line_verdict(partial).plain
    assert "A partial run" in line_verdict(partial).headline
    assert [row.measured[-1].text for row in table_rows([whole, partial])] == ["", "so far"]


def test_the_recorded_outcome_of_each_image_is_the_runs_own():
    score = measured(FLAGSHIP.name).score("autoattack")
    said = [recorded_outcome(score, row).headline for row in range(len(score.planned.images))]
    assert ["held against AutoAttack" in one for one in said] == score.outcomes.robust.tolist()


@pytest.mark.parametrize(("label", "opened"), [(3, {"sample": 0}), (5, {"label": "dog"})])
def test_a_benchmark_image_opens_with_the_label_that_its_run_gave_it(label, opened, monkeypatch):
    score, chosen = measured(FLAGSHIP.name).score("dawa"), {}
    score = replace(score, planned=replace(score.planned, labels=[label]))
    monkeypatch.setattr(recorded.view, "update", chosen.update)
    monkeypatch.setattr(recorded.samples, "adopt", lambda *given: chosen.update(label=given[2]))
    monkeypatch.setattr(recorded.shell, "page", str)
    monkeypatch.setattr(recorded.st, "switch_page", lambda page, **_: chosen.update(page=page))
    recorded.open_image(score, "mine", FLAGSHIP, 0, gallery_samples(FLAGSHIP)[0].image)
    made = {name: value for name, value in chosen.items() if value is not None}
    assert made == {"page": "attack", "defense": "mine", "recorded": 0, **opened}


def test_a_budget_beyond_any_image_is_refused():
    with pytest.raises(dawa.DawaError, match="more than any two images"):
        Threat.of("1e300", "L2")
