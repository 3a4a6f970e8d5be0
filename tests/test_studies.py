"""What the pages compute and say, without a browser."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from PIL import Image
from toys import EPS, GREY, linear, trap

import dawa_core as dawa
from dawa_core import State
from dawa_core.attacks.results import no_progress
from dawa_core.bench.recorded import measured
from dawa_core.core.threat import Threat
from dawa_core.views.attack.frames import Frames, Scene
from dawa_core.views.audit import inflation, inside
from dawa_core.views.benchmark.words import not_measured
from dawa_core.views.budget.pairs import NamedFile, check_pairs
from dawa_core.views.budget.study import restart_both_ways
from dawa_core.views.hard_label.study import Probe, contest
from dawa_core.views.hard_label.words import contest_verdict
from dawa_core.views.sentence import Vocabulary
from dawa_core.views.sink import figures
from dawa_core.views.sink.opening import opening_sample
from dawa_core.views.sink.study import Duel, compare, hand_over
from dawa_core.views.sink.words import account, story
from dawa_core.views.subjects import DefenseRef, Sample, gallery_samples

FLAGSHIP, UNDEFENDED = (DefenseRef(n, n) for n in ("cifar10/pgd-at+ducat", "cifar10/undefended"))


@dataclass(frozen=True)
class Given:
    """Stands in for a DefenseRef."""

    defense: dawa.Defense

    def open(self):
        return self.defense


def duel(defense, label=0, attacks=("autoattack", "dawa")):
    ref = Given(defense)
    (seen,) = compare(Duel(ref, attacks), Sample.of(ref, "grey", GREY, label), no_progress)
    for attempt in seen.attempts:  # Each case must also draw.
        figures.logit_trace(attempt, figures.logit_range(seen.attempts), seen.words)
    figures.decision_map(seen), figures.alignment(seen), figures.margin_plane(seen)
    return seen


def test_the_folded_prediction_is_spelled_out(flagship):
    assert Vocabulary.of(flagship).spell_out(13) == "Output 13, the dummy of “cat”, folds to “cat”."


@pytest.mark.parametrize(
    ("defense", "label", "said"),
    [
        (trap(), 0, "AutoAttack stopped in the dummy sink"),
        (trap(), 1, "Already misclassified"),
        (trap(lift=80, dummy_at=1.1), 0, "skipped an image that was already in the sink"),
        (trap(lift=200), 0, "Both attacks broke it"),
        (trap(lift=5), 0, "held against both"),
        (dawa.Defense(linear(2, (1, 2, 2), seed=1), 2), 0, "no dummy classes"),
    ],
)
def test_the_explanation_fits_the_case(defense, label, said):
    if not defense.input_shape:
        defense.module[1].bias.data[0] += 0.01
    assert said in story(duel(defense, label)).plain


def test_the_stages_the_hand_over_and_the_cure():
    seen = duel(trap())
    autoattack = seen.attempts[0]
    assert autoattack.stages == {
        "APGD-CE": State.SINK,
        "APGD-T": None,
        "FAB-T": None,
        "Square": None,
    }
    assert account(autoattack, seen)["Real answer"] == "“cat”: still right"
    after = next(hand_over(Duel(Given(trap())), seen.sample, seen.stuck, no_progress)).attempt
    assert torch.equal(after.steps[0].image, autoattack.end.image)
    assert after.state == State.BROKEN
    assert max(step.linf for step in after.steps) <= EPS + 1e-6
    assert (
        duel(trap(), attacks=("autoattack", "autoattack-folded")).attempts[1].state == State.BROKEN
    )


def test_a_break_that_autoattack_threw_away_is_told():
    ref = Given(trap())
    sample = Sample.of(ref, "grey", GREY, 0)
    # Its random start alone breaks the trap for some seeds, and it then moves on to the sink.
    for seed in range(40):
        trace = dawa.trace_attack(ref.defense, GREY, 0, "autoattack", seed=seed)
        if any(step.broken for step in trace) and trace.result.robust:
            break
    (seen,) = compare(Duel(ref, seed=seed), sample, no_progress)
    assert "threw it away" in story(seen).detail


def test_the_opening_sample_and_its_decision_map_against_the_model(flagship):
    sample = gallery_samples(FLAGSHIP)[next(opening_sample(FLAGSHIP))]
    (seen,) = compare(Duel(FLAGSHIP), sample, no_progress)
    assert [attempt.state for attempt in seen.attempts] == [State.SINK, State.BROKEN]
    plane = seen.decision_map

    def image_at(x, y):
        return sample.image + x * plane.basis[0] + y * plane.basis[1]

    for row in range(0, len(plane.ys), 4):
        for column in range(0, len(plane.xs), 4):
            output = flagship.module(
                image_at(plane.xs[column], plane.ys[row]).clamp(0, 1)[None]
            ).argmax()
            state = {sample.label: State.TRUE, sample.label + 10: State.SINK}.get(
                int(output), State.BROKEN
            )
            assert (plane.outputs[row][column], plane.states[row][column]) == (output, state)
    for attempt in seen.attempts:
        end = plane.locate(attempt.end)
        assert torch.allclose(image_at(*end), attempt.end.image, atol=1e-5)
    for point in plane.budget:
        assert (image_at(*point) - sample.image).abs().max().item() == pytest.approx(EPS, abs=1e-6)

    here, there = seen.attempts[1].steps[:2]
    leaf = here.image.clone().requires_grad_()
    margin = flagship.layout.margin(flagship.logits(leaf)[None], torch.tensor([sample.label]))
    cosine = torch.cosine_similarity(
        (there.image - here.image).flatten(), -torch.autograd.grad(margin, leaf)[0].flatten(), 0
    )
    assert seen.attempts[1].alignment[0] == pytest.approx(cosine.item(), abs=1e-3)


def test_the_faulty_restarts_drift_and_the_right_ones_do_not(flagship, gallery):
    images, labels = (part[:4] for part in gallery)
    shown = restart_both_ways(flagship, images, labels, Threat(), 20, 0, no_progress)
    for number in (1, 2, 3, 4):
        assert (shown.drifting[number - 1].verdict.linf / EPS).tolist() == pytest.approx(
            [number] * 4, abs=0.2
        )
    last = shown.drifting[-1].verdict
    assert (last.linf > 10 * EPS).all()
    assert (last.claimed.all(), last.in_budget.any(), last.broken.any()) == (True, False, False)
    assert all((result.images - images).abs().max() <= EPS + 1e-6 for result in shown.bounded)


@pytest.mark.parametrize("rounded", [True, False])
def test_rounding_makes_the_undefended_model_falsely_robust(rounded):
    probe = Probe(
        replace(UNDEFENDED, disguise="rounding" * rounded),
        Threat(),
        1000 if rounded else 50,
        naive=False,
    )
    (outcome,) = contest(probe, no_progress)
    assert ("falsely robust" in contest_verdict(outcome, probe).headline) is rounded
    if rounded:
        assert outcome.white_box["pgd"].robust_accuracy > 0.75
        assert outcome.rays.robust_accuracy < 0.5


def test_a_search_that_is_too_weak_is_not_taken_for_sound_gradients():
    probe = Probe(replace(UNDEFENDED, disguise="rounding"), Threat(), 5, naive=True)
    (outcome,) = contest(probe, no_progress)
    assert (
        contest_verdict(outcome, probe).headline == "The gradients are masked, and RayS missed it."
    )


def test_a_disguise_lifts_autoattack_and_not_the_audit(monkeypatch):
    ref = replace(UNDEFENDED, disguise="reversed-margin")
    samples = gallery_samples(UNDEFENDED)[:2]
    monkeypatch.setattr(inflation, "gallery_samples", lambda _: samples)
    monkeypatch.setattr(inflation, "_STAGES", {"apgd-ce": "stage 1"})
    (found,) = inflation.inflation(ref, Threat(), 0, no_progress)
    assert found.plain.left == {"AutoAttack, stage 1": 0, "Audit": 0}
    assert found.disguised.left["AutoAttack, stage 1"] > found.disguised.left["Audit"] == 0
    (profiles,) = inside.look_inside(ref, samples[0], Threat(), 0, no_progress)
    assert profiles.inside.promised < 0 < profiles.outside.promised
    assert profiles.inside.margins[0] > 0 > profiles.inside.margins[-1]


def test_frames_are_computed_only_when_asked_for_and_are_bounded():
    scene = Scene(FLAGSHIP, gallery_samples(FLAGSHIP)[0], "dawa", Threat(), 5, 0, 2.0, 0.75)
    run = Frames(scene)
    run.advance(2, 60)
    assert (len(run.frames), run.done) == (2, False)
    run.advance(6, 60)
    assert (len(run.frames), run.done) == (6, True)
    with pytest.raises(dawa.DawaError, match="at most"):
        Frames(Scene(**vars(scene) | {"steps": 10**6}))


def test_our_own_resizing_is_not_blamed_on_an_attack(tmp_path, gallery):
    small = (gallery[0][0] * 255).round().byte().permute(1, 2, 0).numpy()
    large = small.repeat(2, 0).repeat(2, 1)
    for name, pixels in (("large", large), ("small", small)):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
        np.savez(tmp_path / f"{name}.npz", images=pixels[None], labels=[3])
    for kind in ("png", "npz"):
        files = [(NamedFile(n, tmp_path / n),) for n in (f"large.{kind}", f"small.{kind}")]
        with pytest.raises(dawa.DawaError, match="had to be resized"):
            next(check_pairs(UNDEFENDED, *files, "cat", Threat(eps=1 / 255), no_progress))
        checked = next(check_pairs(UNDEFENDED, *files, "cat", Threat(eps=0.3), no_progress))
        assert checked.verdict.in_budget.all()


def test_the_benchmark_page_says_when_it_shows_something_else():
    line = measured(FLAGSHIP.name)
    assert not_measured(line, FLAGSHIP.name, "8/255", "Linf") == ""
    assert "do not cover mine.pt" in not_measured(line, "mine.pt", "", "Linf")
    assert "3/255" in not_measured(line, FLAGSHIP.name, "3/255", "Linf")
    assert "on the Audit page" in not_measured(line, FLAGSHIP.name, "", "L2")
