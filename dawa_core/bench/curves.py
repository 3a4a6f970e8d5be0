"""Accuracy against ε, from each image's smallest breaking distance."""

import math
from collections.abc import Sequence

import numpy as np

from dawa_core.bench.scores import Score

_POINTS = 200
_SHOWN_QUANTILE = 0.95


def has_curve(score: Score) -> bool:
    return score.outcomes.smallest_eps is not None


def _smallest_eps(score: Score) -> np.ndarray:
    assert score.outcomes.smallest_eps is not None
    return score.outcomes.smallest_eps.numpy()


def accuracy_at(score: Score, eps: float) -> float:
    """At 0 this is the clean accuracy, and at the audit's own ε its figure.

    On a randomized model an image counts with its share of right draws, as in those two figures.
    """
    verdict = score.outcomes.verdict
    clean, attacked = verdict.clean_accuracy.numpy(), verdict.accuracy.numpy()
    standing, own = _smallest_eps(score) > eps, score.cell.eps
    if eps < own:
        shares = np.where(standing | (eps == 0), clean, attacked)
    else:
        shares = attacked * (standing | (eps == own))
    return round(float(shares.mean(dtype=np.float64)), 6)


def breaking_distances(score: Score) -> np.ndarray:
    """For each image that is right when clean. NaN for the others."""
    distances, right = _smallest_eps(score), score.outcomes.verdict.clean_correct.numpy()
    return np.where(right & (distances > 0), distances, np.nan)


def budgets_to_show(scores: Sequence[Score]) -> list[float]:
    """From 0 to where nearly every image has broken, through the audits' own ε."""
    distances = np.concatenate([breaking_distances(score) for score in scores])
    found, own = distances[np.isfinite(distances)], [score.cell.eps for score in scores]
    last = max(float(np.quantile(found, _SHOWN_QUANTILE)) if len(found) else 0, 1.25 * max(own))
    return sorted({*np.linspace(0, last or 1, _POINTS + 1).tolist(), *own})


def median_distance(score: Score) -> float:
    """Over the images that are right when clean. Infinite if most never broke."""
    distances = breaking_distances(score)
    return math.nan if np.isnan(distances).all() else float(np.nanmedian(distances))
