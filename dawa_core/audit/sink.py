"""The finding that conventional attacks end in a dummy or reject output."""

from torch import Tensor

from dawa_core.attacks.results import AttackResult
from dawa_core.core.findings import Finding
from dawa_core.core.layout import State, is_safe

_SINK_ACTION = "Attacked the folded margin, which pushes down every safe output together."


def sink_finding(result: AttackResult, positions: Tensor, states: Tensor) -> Finding | None:
    """From the states in which a conventional attack left the images at those places."""
    standing = int(is_safe(states).sum())
    if not (sunk := standing - int((states == State.TRUE).sum())):
        return None
    left = int(result.robust.cpu()[positions].sum())
    points = 100 * result.clean_accuracy * (standing - left) / len(states)
    evidence = (
        f"Of {len(states)} images that are right when clean, a short conventional attack left "
        f"{standing} standing, {sunk} of them in the sink. The audit left {left}, so the "
        f"conventional figure is about {points:.0f} points too high."
    )
    if len(states) == 1:
        return one_image_sank("A short conventional attack", State(int(states)), bool(left))
    return Finding("dummy-sink", evidence, _SINK_ACTION)


def one_image_sank(attack: str, state: State, held: bool) -> Finding:
    outcome = "found no break either" if held else "broke the image"
    sink = "the reject output" if state == State.REJECTED else "the dummy of the true class"
    evidence = f"{attack} settled for {sink}. The audit {outcome}."
    return Finding("dummy-sink", evidence, _SINK_ACTION)
