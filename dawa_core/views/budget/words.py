"""The words of a budget check."""

import math

from torch import Tensor

from dawa_core.core.layout import REJECT, State
from dawa_core.core.tensors import mean_of
from dawa_core.core.threat import NORM_SYMBOLS, Threat
from dawa_core.core.verdict import Verdict
from dawa_core.support.text import counted
from dawa_core.views.budget.study import Demonstration
from dawa_core.views.sentence import Sentence, price_of_rejection


def has_no_verdict(verdict: Verdict) -> Tensor:
    """An image with NaN or infinity is no image, and such an output is no answer."""
    return ~verdict.distance.isfinite() | verdict.non_finite


def check_verdict(verdict: Verdict, threat: Threat) -> Sentence:
    total, is_finite = counted(len(verdict.distance), "image"), verdict.distance.isfinite()
    far, judged = is_finite & (verdict.distance > threat.limit), ~has_no_verdict(verdict)
    claimed, refereed = mean_of(~verdict.claimed[judged]), mean_of(verdict.accuracy[judged])
    detail = f"Claimed accuracy {claimed:.1%}, refereed {refereed:.1%}."
    if not judged.any():
        detail = "NaN or infinity leaves no pair with a verdict."
    elif not judged.all():
        detail += f" NaN or infinity leaves {counted(int((~judged).sum()), 'pair')} out of both."
    if verdict.clean_rejection.any() or (verdict.state == State.REJECTED).any():
        detail += f" The defense rejects {verdict.clean_rejection.mean():.1%} of the clean images."
    if verdict.in_budget.all():
        return Sentence(State.TRUE, f"Every one of {total} is within {threat}.", detail)
    faults = []
    if far.any():
        faults.append(f"Over budget: {int(far.sum()):,} of {total}.")
        detail = (
            f"The furthest is {threat.format(float(verdict.distance[far].max()))} away, at "
            f"{threat}. {detail} The referee judges each image once it is pulled back into ε."
        )
    if not is_finite.all():
        faults.append(f"With NaN or infinity: {int((~is_finite).sum()):,} of {total}.")
    if unclamped := int((~verdict.in_budget & ~far & is_finite).sum()):
        faults.append(f"With values that are not in [0, 1]: {unclamped:,} of {total}.")
    return Sentence(State.OUTSIDE, " ".join(faults), detail)


def check_rows(
    verdict: Verdict,
    labels: Tensor,
    names: list[str],
    threat: Threat,
    files: list[str] | None = None,
) -> list[list[str]]:
    rows = [["Image", "Label", NORM_SYMBOLS[threat.norm], "Budget", "Claimed", "Refereed"]]
    columns = labels, verdict.distance, verdict.in_budget, verdict.claimed, verdict.robust
    no_verdict = has_no_verdict(verdict)
    for number, values in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
        label, distance, in_budget, claimed, robust = values
        budget = "within" if in_budget else "not in [0, 1]"
        if distance > threat.limit:
            excess = (distance - threat.eps) * threat.scale
            budget = f"over by {excess:.3g}{'/255' if threat.norm == 'Linf' else ''}"
        refereed = "holds" if robust else "broken"
        if verdict.state[number] == State.REJECTED:
            refereed = "holds: rejected"
        if not verdict.clean_correct[number]:
            rejected = verdict.clean_prediction[number] == REJECT
            refereed = f"{'rejected' if rejected else 'wrong'} when clean"
        outcomes, how_far = ["broken" if claimed else "holds", refereed], threat.format(distance)
        if no_verdict[number]:
            outcomes = ["no verdict", "not finite"]
        if not math.isfinite(distance):
            how_far, budget = "none", "NaN or infinity"
        name = files[number] if files else str(number)
        rows.append([name, names[label], how_far, budget, *outcomes])
    return rows


def check_states(verdict: Verdict) -> list[State]:
    return [State.TRUE if within else State.OUTSIDE for within in verdict.in_budget]


def drift_verdict(shown: Demonstration, threat: Threat) -> Sentence:
    drifted, bounded = shown.drifting[-1].verdict, shown.bounded[-1].verdict
    over, total = int((~drifted.in_budget).sum()), len(drifted.in_budget)
    figures = (
        f"It claims {drifted.claimed_accuracy:.0%} accuracy; {over} of its {total} images are over "
        "budget. Restarts centred on the original reach "
        f"{threat.format(float(bounded.distance.max()))} at most, and leave "
        f"{bounded.robust_accuracy:.0%}."
    ) + price_of_rejection(shown.layout, float(bounded.clean_rejection.mean()))
    if not over:
        return Sentence(State.TRUE, "The faulty attack has not left the budget yet.", figures)
    furthest = float(drifted.distance.max())
    headline = (
        f"After {counted(len(shown.drifting), 'round')}, the faulty attack is "
        f"{threat.format(furthest)} from the original: {furthest / threat.eps:.1f} times its "
        "budget."
    )
    return Sentence(State.OUTSIDE, headline, figures)
