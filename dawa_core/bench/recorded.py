"""The runs that ship with the product."""

from functools import cache

from dawa_core.bench.folder import RunFolder
from dawa_core.bench.scores import Line, Score, lines_of, read_scores
from dawa_core.core.threat import Threat
from dawa_core.models.bundled import BUNDLED, LARGE
from dawa_core.support.paths import ASSETS

COLLECTIONS = {"test": "1,000 test images", "gallery": "the gallery"}


def recorded_folders(collection: str) -> list[RunFolder]:
    return [RunFolder(f.parent) for f in sorted((ASSETS / "runs" / collection).glob("*/run.json"))]


@cache
def recorded_scores(collection: str = "test") -> list[Score]:
    """The paper's own network leads."""
    order, scores = [LARGE, *BUNDLED], read_scores(recorded_folders(collection))
    return sorted(scores, key=lambda score: order.index(score.cell.defense))


def measured(name: str) -> Line | None:
    """What a bundled defense scored on the recorded 1,000 test images at 8/255."""
    lines = lines_of(recorded_scores())
    return next((line for line in lines if (line.defense, line.threat) == (name, Threat())), None)
