"""What the Benchmark page says about its table."""

from collections.abc import Sequence

from dawa_core.bench.plan import Plan
from dawa_core.bench.published import SOURCE
from dawa_core.bench.scores import Line, Score
from dawa_core.core.layout import State
from dawa_core.core.threat import Threat
from dawa_core.models.bundled import LARGE
from dawa_core.support.errors import DawaError
from dawa_core.support.release import build
from dawa_core.support.text import counted
from dawa_core.views.benchmark.table import TableRow
from dawa_core.views.sentence import STATE_WORDS, Sentence, price_of_rejection

ENDINGS = {state.name.lower(): STATE_WORDS[state] for state in (State.BROKEN, *State)}
ENDINGS["clean"] = "not right when clean"


def ending(score: Score, row: int) -> str:
    """A key of `ENDINGS`."""
    if not score.outcomes.verdict.clean_correct[row]:
        return "clean"
    return State(int(score.outcomes.verdict.state[row])).name.lower()


def recorded_outcome(score: Score, row: int, changed: Sequence[str] = ()) -> Sentence:
    """`changed` names the settings in which the page's live run is not the benchmark's."""
    verdict = score.outcomes.verdict
    state, prediction = State(int(verdict.state[row])), int(verdict.prediction[row])
    if ending(score, row) == "clean":
        said = "this image was not right even when clean"
    elif state == State.BROKEN:
        said = f"{score.title} broke this image, as “{score.planned.class_names[prediction]}”"
    elif state == State.NON_FINITE:
        said = f"{score.title} met NaN or infinity on this image"
    else:
        said = f"this image held against {score.title} ({STATE_WORDS[state]})"
    detail = (
        "Below is a new, live run on this image alone. Its rounding and random draws differ from "
        "the batch's, so a close case can end otherwise."
    )
    if changed:
        detail = (
            f"Below is a live run with other settings ({', '.join(changed)}), so it can end "
            "otherwise."
        )
    return Sentence(state, f"In the benchmark run, {said}.", detail)


def line_verdict(line: Line) -> Sentence:
    worst = line.worst_case
    headline = f"{line.defense} keeps at most {worst.value:.1%} at {line.threat}."
    attacks = "all its attacks"
    if line.is_partial:
        headline = f"A partial run: so far, {headline}"
        attacks = f"what has finished ({', '.join(score.title for score in line.scores)})"
    detail = (
        f"That is the worst case over {attacks} on {counted(line.images, 'image')} "
        f"(95% interval {worst.low:.1%} to {worst.high:.1%}); "
        f"clean, it gets {line.clean.value:.1%}."
    )
    detail += price_of_rejection(line.scores[0].planned.layout, line.clean_rejection_rate)
    if line.black_box_bound:
        detail += " The audit gave only a black-box bound, which may be loose."
    if line.is_partial:
        return Sentence(None, headline, f"{detail} The rest of the run may lower it.")
    blind = line.score("autoattack") or line.score("pgd")
    if (
        blind
        and blind.planned.layout.has_sink
        and blind.robust.value > worst.value
        and blind.in_sink
    ):
        where = "in the sink" if blind.planned.layout.has_dummies else "rejected"
        gap = 100 * (blind.robust.value - worst.value)
        detail += (
            f" {blind.title} leaves {blind.robust.value:.1%}, {gap:.1f} points too many, and "
            f"{blind.in_sink / blind.robust.value:.0%} of its survivors are {where}."
        )
        return Sentence(State.SINK, headline, detail)
    return Sentence(State.TRUE if worst.value else State.BROKEN, headline, detail)


def made_by_another_release(plan: Plan) -> str:
    """What to say above a stored run that this program did not compute. Else nothing."""
    if plan.build == build():
        return ""
    return f"These figures were computed by {plan.maker}, whose attacks may differ from today's."


def not_measured(line: Line, defense: str, eps: str, norm: str) -> str:
    """Why the page shows this line and not the one that the visitor chose elsewhere, if so."""
    try:
        threat = Threat.of(eps or None, norm)
    except DawaError:
        threat = line.threat
    if defense != line.defense:
        return f"These results do not cover {defense[:80]}. Measure it with New run."
    if threat != line.threat and (eps or norm != line.threat.norm):
        how = "with New run" if norm == "Linf" else "on the Audit page, with a data set"
        return f"These results do not cover {threat}. Measure it {how}."
    return ""


def table_notes(lines: list[Line], rows: list[TableRow]) -> str:
    said = ["Accuracy in %, with its 95% interval. Click a figure to see its images."]
    if any(line.score("autoattack") for line in lines):
        said.append("AutoAttack is re-scored with the folded prediction.")
    if any(line.can_reject for line in lines):
        said.append("An attacked image that is rejected counts as held; a clean one does not.")
    if any(line.delta is not None for line in lines):
        said.append("Δ is AutoAttack minus DAWAᵐᵗ.")
    if any(row.published for row in rows):
        said.append(f"Published rows are {SOURCE}.")
        said.append(
            f"{LARGE} has that network, trained on a shortened schedule. Our other models are far "
            "smaller."
        )
    return " ".join(said)
