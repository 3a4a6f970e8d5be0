"""Which of the cascade's pairs get which runs. benchmarks/cascade_study.py tests the thresholds."""

from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Literal

from dawa_core.attacks.moves import DampedMove, Move, PaperMove

_ALL = 2**31


@dataclass(frozen=True)
class Round:
    name: str
    steps: int
    """With none, it takes one gradient for each pair, to see what that promises."""
    closeness: float = inf
    """A pair takes part while its gap is under this share of its drop."""
    move: Move = field(default_factory=PaperMove)
    start: Literal["best", "random", "clean"] = "best"
    exact: bool = False
    """In float32 and with a sharper α, for margins within rounding of the boundary."""
    best: int = _ALL
    """It takes only this many of each image's pairs, the closest."""
    newcomers: int = 0
    """If set, it takes only this many of each image's untried pairs, those that promise most."""
    ranks: slice = field(default_factory=lambda: slice(None))
    """Which of each image's targets, the likeliest being 0."""
    needs_reject: bool = False
    """It runs only on a model that can reject."""
    at_once: bool = False
    """All its pairs run side by side, so that no chunk decides which of them breaks an image."""
    restarts: int = 0
    """So many of each image's first pairs take long steps instead, each from its own start."""


ROUNDS = [
    Round("Likeliest targets", 4, move=DampedMove(), start="random", newcomers=2),
    Round("Other targets", 0, newcomers=_ALL),
    Round("Other targets", 3, move=DampedMove(0.6), newcomers=2),
    Round("Other targets", 3, 0.6, DampedMove(0.6), newcomers=3),
    Round("Promising targets", 8, 0.4, DampedMove(0.5), best=4),
    Round("Close margins", 20, 0.08, PaperMove(), start="random", best=2),
    Round("Closest margins", 30, 0.03, DampedMove(0.4), exact=True, best=2),
]
# Long steps and random starts are what a detector notices, so above they can all end in rejection,
# with a gap that says nothing. Short steps from the clean image stay under its threshold.
_past_detector = partial(Round, "Past the detector", move=PaperMove(0.25), needs_reject=True)
ROUNDS += [
    _past_detector(30, start="clean", ranks=slice(1)),
    _past_detector(10, start="clean", ranks=slice(1, None)),
    _past_detector(30, 0.5),
    _past_detector(80, 0.1, exact=True),
]

CONVERGENCE = Round("Convergence check", 20, 0, PaperMove(0.5))
LONGER = [Round("Longer runs", *each) for each in ((100, 1), (200, 0.3), (400, 0.1))]
