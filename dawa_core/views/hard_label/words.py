"""What the Hard label page says."""

from dawa_core.attacks.registry import ATTACKS
from dawa_core.core.layout import State
from dawa_core.support.text import counted
from dawa_core.views.hard_label.study import Contest, Descent, Probe
from dawa_core.views.sentence import NOT_A_PROOF, Sentence, Vocabulary, price_of_rejection

_MASKED = {"zero-gradient", "misleading-gradient", "rough-gradient", "black-box-stronger"}
SIGN_PATTERN = (
    "The sign pattern as it refines",
    "RayS moves every pixel up or down by the same radius. It flips ever smaller blocks of signs, "
    "and keeps a flip that brings a wrong label nearer. Each colour channel is bright where it "
    "moves up.",
)


def contest_verdict(contest: Contest, probe: Probe) -> Sentence:
    total, left = len(contest.rays.robust), int(contest.rays.robust.sum())
    rays = (
        f"RayS, with labels alone and {counted(probe.queries, 'query', 'queries')} an image, "
        f"leaves {left}"
    )
    price = price_of_rejection(probe.defense.open().layout, contest.rays.clean_rejection_rate)
    audit = f"The audit leaves {int(contest.audit.robust.sum())}."
    if contest.audit.black_box_bound:
        audit += " That is only a bound, which may be loose."
    if not contest.white_box:
        detail = f"{rays} of {total}. {audit}{price}"
        return Sentence(None, "The model has no gradient to compare with.", detail)
    name, best = min(contest.white_box.items(), key=lambda item: int(item[1].robust.sum()))
    standing = int(best.robust.sum())
    detail = (
        f"The best white-box attack, {ATTACKS[name].title}, leaves {standing} of {total} images "
        f"standing. {rays}.{price}"
    )
    model = "Behind its disguise, this model" if probe.defense.disguise else "This model"
    # On a randomized model, the referee's draws alone can part two equal attacks.
    if left < standing and contest.rays.verdict.breaks(best.verdict).any():
        why = " An attack that knows less should never do better: the gradients mislead."
        return Sentence(State.BROKEN, f"{model} is falsely robust.", detail + why)
    if not standing:
        return Sentence(State.BROKEN, f"{model} is not robust, and its gradients say so.", detail)
    if masked := next((f for f in contest.audit.findings if f.code in _MASKED), None):
        why = f" {audit} It found that {masked.title.lower()}."
        return Sentence(State.BROKEN, "The gradients are masked, and RayS missed it.", detail + why)
    if contest.audit.black_box_bound:
        return Sentence(None, "The gradients may be masked.", f"{detail} {audit}")
    detail += f" {audit} It found nothing wrong with the gradient."
    return Sentence(State.TRUE, "No sign of masked gradients.", f"{detail} {NOT_A_PROOF}")


def adbd_remark(contest: Contest, probe: Probe) -> str:
    distances = contest.rays.details.get("boundary_distance")
    never = 0 if distances is None else int(distances.isinf().sum())
    if never == int(contest.rays.verdict.clean_correct.sum()):
        return "RayS changed no image's label, so there is no ADBD."
    apart = f" {counted(never, 'image')} that it never flipped stand apart." if never else ""
    adbd = probe.threat.format(contest.rays.adbd or 0)
    return (
        f"ADBD, the mean distance to a wrong label, is {adbd}. Misclassified images count 0.{apart}"
    )


def descent_remark(descent: Descent, probe: Probe, words: Vocabulary) -> str:
    if not descent.result.verdict.clean_correct:
        return "It is not right even when clean: distance 0. Pick another image."
    if not descent.radii:
        return "No direction that RayS tried changed its label."
    last = descent.snapshots[-1][0]
    if last.linf <= probe.threat.limit and descent.result.robust:
        at = probe.threat.format(last.linf)
        return f"RayS met wrong labels {at} away, but by luck: most fresh draws are right."
    found = (
        f"The nearest wrong label, {words.quoted(last.prediction)}, is "
        f"{probe.threat.format(last.linf)} away"
    )
    if last.linf > probe.threat.limit:
        return f"{found}, outside ε."
    return f"{found}. RayS came within ε at query {int(descent.result.success_at):,}."
