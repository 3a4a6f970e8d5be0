"""The one table in which each reading is scored once, on the same images."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dawa_core.core.layout import REJECT, Layout
from dawa_core.models.outputs.readings import Known, Reading, fitted_readings
from dawa_core.models.outputs.responses import Responses
from dawa_core.support.errors import DawaError

LEAST_IMAGES = 10
_BY_CHANCE = 1e-3
_FAR, _CLEAR = 3, 2  # Standard errors.
# On the bundled models, the median dummy correlates with its class at 0.8 or more. Pair five
# classes of a plain net with their look-alikes, and the weakest pair stays near 0.6 or under.
_TWIN_CORRELATION, _COPY_CORRELATION = 0.72, 0.995
_TWIN_SHARE, _SURE_SHARE, _REJECT_SHARE = 0.4, 0.95, 0.45


@dataclass(frozen=True, eq=False)
class WeighedReading:
    reading: Reading
    responses: Responses
    is_sink_certain: bool = False
    """The model has more outputs than its known number of classes."""

    @property
    def layout(self) -> Layout:
        return self.reading.layout

    @cached_property
    def labels(self) -> Tensor:
        return self.responses.labels + self.reading.shift

    @cached_property
    def meanings(self) -> Tensor:
        outputs = [REJECT if meaning is None else meaning for meaning in self.layout.outputs]
        return torch.tensor(outputs, device="cpu")

    @cached_property
    def predictions(self) -> Tensor:
        return self.meanings[self.responses.winner]

    @cached_property
    def is_right(self) -> Tensor:
        return self.predictions == self.labels

    @property
    def right(self) -> int:
        return int(self.is_right.sum())

    @property
    def score(self) -> str:
        return f"{self.right} of {len(self.labels)}"

    @property
    def accuracy(self) -> float:
        return self.right / len(self.labels)

    @property
    def has_few_classes(self) -> bool:
        """So few that each may have a look-alike that the set lacks, as a car has the truck."""
        return len(self.labels.unique()) < 5

    @cached_property
    def is_caught(self) -> Tensor:
        """Whether the image is right, and a dummy of its class or a reject is next to win."""
        return self.is_right & (self._is_next(self.labels) | self._is_next(REJECT))

    @cached_property
    def points(self) -> Tensor:
        """For each image: one if it is right, and one more if a credible sink catches it."""
        is_credible = self.shows_sink or (self.is_sink_certain and not self.reading.is_fitted)
        return self.is_right.float() + self.is_caught if is_credible else self.is_right.float()

    @cached_property
    def guesses(self) -> bool:
        """Whether as many would be right, often enough, if the predictions ignored the images."""
        from scipy.special import bdtrc  # Slow to import, and needed only here.

        accepted, count = self.predictions != REJECT, self.layout.num_classes
        labels, predictions = self.labels[accepted], self.predictions[accepted]
        shares = [each.bincount(minlength=count) / len(labels) for each in (predictions, labels)]
        # With one class in the set, only the number of classes says what chance is.
        matching = float(shares[0] @ shares[1]) if len(labels.unique()) > 1 else 0
        return not bdtrc(self.right - 1, len(labels), max(matching, 1 / count)) < _BY_CHANCE

    @cached_property
    def shows_sink(self) -> bool:
        """Whether it has a sink, whose rejects act as rejects and whose dummies as dummies."""
        layout = self.layout
        return (
            layout.has_sink
            and len(self.labels) >= LEAST_IMAGES
            and (not layout.rejects or self._shows_rejects())
            and (not layout.has_dummies or self._shows_dummies())
        )

    @property
    def is_shown(self) -> bool:
        """Whether the images bear out all of it, beyond its being the best of those tried."""
        if self.guesses or (self.layout.has_sink and not self.shows_sink):
            return False
        return not self.reading.is_fitted or (
            self._shows_order() and bool((self._twin_correlations > _TWIN_CORRELATION).all())
        )

    def is_far_ahead_of(self, other: "WeighedReading") -> bool:
        """Judged on the images on which the two differ."""
        gains, luck = self.points - other.points, 0
        if self.reading.is_fitted:  # Each output that was fitted can win one image by chance.
            luck = int((self.meanings != other.meanings)[self.responses.winner.unique()].sum())
        elif self.right > other.right and other.guesses and not self.guesses:
            return True
        # To overlook a sink or a shift ruins the figure, so less evidence will do for these.
        well_above_chance = self.accuracy > 3 / self.layout.num_classes
        is_shifted = self.reading.shift < other.reading.shift and well_above_chance
        needed = _CLEAR if is_shifted or (self.shows_sink and not other.layout.has_sink) else _FAR
        return bool(gains.sum() - luck > needed * gains.norm())

    def _is_next(self, meaning: Tensor | int) -> Tensor:
        rivals = self.responses.challengers
        return ((self.meanings[rivals] == meaning) & (rivals != self.responses.winner)).any(0)

    @cached_property
    def _twin_correlations(self) -> Tensor:
        pairs = [(own, each) for own, *dummies in self.layout.outputs_by_class for each in dummies]
        columns = torch.tensor(pairs, dtype=torch.long, device="cpu").view(-1, 2)
        return self.responses.profiles[:, columns].prod(2).sum(0)

    def _shows_rejects(self) -> bool:
        """The same outputs take over from every class."""
        shares = self.responses.takeover_shares[..., self.layout.rejects].sum(2).clamp(max=1)
        # Among few classes, an ordinary one is often the nearest to all the others.
        chance = 1 / shares.shape[1]
        on_the_whole = shares.mean(1).max() > chance + _REJECT_SHARE * (1 - chance)
        return chance < 1 and bool(on_the_whole or shares.amin(1).max() > 0.5)

    def _shows_dummies(self) -> bool:
        """Each rises and falls with its class, and takes over from it."""
        correlations, count = self._twin_correlations.sort().values, self.layout.num_classes
        if correlations[0] > _COPY_CORRELATION:
            return True
        # A class that the images lack can pass for the dummy of one class, but not of each.
        if min(map(len, self.layout.outputs_by_class)) == 1:
            return False
        share = self._is_next(self.labels)[self.is_right].float().mean()
        if len(correlations) > count or (self.reading.is_fitted and not self.is_sink_certain):
            # Pairs that were picked for their likeness, or so many, prove less.
            are_alike = bool(correlations[count // 8] > _TWIN_CORRELATION and share > _TWIN_SHARE)
            return are_alike and (self.is_sink_certain or not self.has_few_classes)
        are_alike = bool(correlations.median() > _TWIN_CORRELATION)
        return bool(share > (_TWIN_SHARE if are_alike else _SURE_SHARE))

    def _shows_order(self) -> bool:
        """No two classes could as well be swapped."""
        count, accepted = self.layout.num_classes, self.predictions != REJECT
        if self.layout.outputs[:count] == tuple(range(count)):
            return True
        cells = (self.labels * count + self.predictions)[accepted]
        confusion = cells.bincount(minlength=count * count).view(count, count)
        kept, swapped = confusion.diag() + confusion.diag()[:, None], confusion + confusion.T
        return bool((kept - swapped > _CLEAR * (kept + swapped).sqrt()).fill_diagonal_(True).all())


@dataclass(frozen=True)
class Table:
    rows: list[WeighedReading]
    """The dullest first."""
    best: WeighedReading
    """The dullest, unless another is far ahead of it."""


def weigh(responses: Responses, readings: list[Reading], known: Known, fits: bool = True) -> Table:
    """Score the readings and, with `fits`, those that are fitted to these very images."""
    if fits and not isinstance(known, Layout):
        readings = readings + fitted_readings(responses, readings, known)
    rows = [
        WeighedReading(reading, responses, is_sink_certain=known is not None)
        for reading in readings
    ]
    if not rows:
        raise DawaError(f"{responses.width} outputs for {known} classes need images of each class.")
    if known is None:
        # Outputs that no image needs are classes that the set lacks, unless they show otherwise.
        rows = [row for row in rows if not row.layout.has_sink or row.shows_sink]
    best = rows[0]
    for row in rows[1:]:
        if row.is_far_ahead_of(best):
            best = row
    return Table(rows, best)
