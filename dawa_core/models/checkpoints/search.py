"""Settling what the keys cannot reveal, by letting the choices compete on labelled images.

One setting is varied at a time. Its usual value stands until another beats it, and those that
it does not beat in turn are its rivals. No variant is run twice on the same images.
"""

from functools import partial
from itertools import product

import torch

from dawa_core.data.datasets import Dataset, read_listing
from dawa_core.models.checkpoints.architecture import Variant
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.choices import choices_for
from dawa_core.models.checkpoints.evidence import Evidence
from dawa_core.models.checkpoints.trials import (
    Trial,
    count_multiply_adds,
    fits_far_better,
    run_network,
)
from dawa_core.models.outputs.readings import Known, Reading
from dawa_core.models.outputs.responses import Responses
from dawa_core.models.outputs.table import Table, weigh

_FIRST_IMAGES, _REPORTED_IMAGES, _MOST_IMAGES = 32, 256, 2048
# Multiply-adds that one trial may cost: some seconds on a CPU. A count of work and not of
# time, so that every machine comes to the same answer.
_TRIAL_BUDGET = 1e11
_USES_OF_A_WEIGHT = 100  # For one image: 50 in a CIFAR ResNet-18, and 160 in ResNet-50.
# Augmentation moves the batch norms' records about as far as these are apart.
_SIMILAR = {"cifar10", "cifar10-narrow", "cifar100", "imagenet"}


class Search:
    """The best variant of a checkpoint around `fixed` values."""

    def __init__(self, checkpoint: Checkpoint, evidence: Evidence, fixed: Variant) -> None:
        self.checkpoint, self.evidence = checkpoint, evidence
        self.choices = choices_for(checkpoint, evidence, fixed)
        self.best = {name: values[0] for name, values in self.choices.items()}
        self.data_name = evidence.images.name if evidence.images else ""
        self._samples: dict[tuple[object, ...], Dataset] = {}
        self.table = self._search(evidence.readings, evidence.known) if evidence.images else None
        """The best variant's readings, on as many images as are reported."""
        if self.table and (best := self.table.best).reading.is_fitted:
            # Under the usual readings, the labels told the variants apart badly or not at all.
            self.table = self._search([best.reading], best.layout)

    @property
    def affordable(self) -> int:
        """How many images one trial may take."""
        network, shape = self.checkpoint.network(self.best), self.checkpoint.shape(self.best)
        hidden = _USES_OF_A_WEIGHT * self.checkpoint.architecture.hidden_parameters
        cost = hidden or count_multiply_adds(network, shape, self.checkpoint.device) or 1
        return max(_FIRST_IMAGES, int(_TRIAL_BUDGET / cost))

    @property
    def doubt(self) -> str | None:
        """Why the images settle nothing, if they do not."""
        if self.table is None:
            return "There are no labelled images to try it on."
        result = f"It gets {self.table.best.score} right on {self.data_name}"
        return f"{result}, which may be guessing." if self.table.best.guesses else None

    def sample(self, variant: Variant, count: int) -> Dataset:
        assert self.evidence.images is not None
        if (key := (variant["size"], variant.get("crop"), count)) not in self._samples:
            shape = self.checkpoint.shape(variant)
            self._samples[key] = read_listing(self.evidence.images, None, shape, count)
        return self._samples[key]

    def trial(self, variant: Variant, count: int = _REPORTED_IMAGES) -> Trial:
        count = min(count, self._most)
        if (key := (*variant.items(), count)) not in self._trials:
            data, network = self.sample(variant, count), self.checkpoint.network(variant)
            parts, drift = run_network(network, data, self.checkpoint.device)
            table = self._weigh(Responses.of(data.labels, torch.cat(parts)))
            self._trials[key] = Trial(table.best, drift)
        return self._trials[key]

    def rivals(self, name: str, only_better_looking: bool) -> list[str]:
        rivals = []
        for other in (self.best | {name: value} for value in self.choices[name]):
            if other == self.best or self._winner(self.best, other) == self.best:
                continue
            ours, theirs = self.trial(self.best, _MOST_IMAGES), self.trial(other, _MOST_IMAGES)
            looks_better = theirs.lead_over(ours) > (0 if 0 < theirs.drift <= ours.drift else 2)
            # Two crops are one function on images that need none.
            differs = not ours.losses.equal(theirs.losses)
            if differs and (looks_better or not only_better_looking):
                rivals.append(other[name])
        return rivals

    def plausible(self, normalizations: tuple[str, ...]) -> set[str]:
        """Those that the first batch norm does not rule out, at the size that suits each best."""
        drifts: dict[str, float] = {}
        for name, size in product(normalizations, self.choices["size"]):
            variant = self.best | {"normalize": name, "size": size}
            network, data = self.checkpoint.network(variant), self.sample(variant, _FIRST_IMAGES)
            _, drift = run_network(network, data, self.checkpoint.device, only_to_first_norm=True)
            drifts[name] = min(drift, drifts.get(name, drift))
        return {name for name in drifts if not fits_far_better(min(drifts.values()), drifts[name])}

    def _search(self, readings: list[Reading], known: Known) -> Table:
        assert self.evidence.images is not None
        self._weigh = partial(weigh, readings=readings, known=known, fits=False)
        self._most = min(len(self.evidence.images.labels), self.affordable, _MOST_IMAGES)
        self._trials: dict[tuple[object, ...], Trial] = {}
        usual, *others = self.choices["normalize"]
        kept = self.plausible((usual, *others))
        kept |= _SIMILAR if kept & _SIMILAR else set()
        # The usual one always gets a hearing, since a frozen batch norm recalls other training.
        self.choices["normalize"] = usual, *(each for each in others if each in kept)
        # With two settings wrong, no single change may beat guessing, so the first round follows
        # any hint. Later rounds let one setting make up for another no longer.
        for follows_hints in (True, False, False):
            for name in self.choices:
                if name != "head":  # It changes the predictions too little for labels to judge.
                    self.best = self._best_for(name, follows_hints)
        # Outputs are fitted only now, since a fit can make up for a wrong variant.
        responses = self.trial(self.best).row.responses
        return weigh(responses, self.evidence.readings, self.evidence.known)

    def _best_for(self, name: str, follows_hints: bool) -> Variant:
        best, *others = (self.best | {name: value} for value in self.choices[name])
        for other in others:
            winner = self._winner(best, other)
            if winner is None and follows_hints:
                ours, theirs = self.trial(best, _FIRST_IMAGES), self.trial(other, _FIRST_IMAGES)
                winner = other if ours.row.guesses and theirs.drift < ours.drift else None
            best = winner or best
        return best

    def _winner(self, one: Variant, other: Variant) -> Variant | None:
        """Close ones get more images, for as long as that is cheap."""
        pair = {one["normalize"], other["normalize"]}
        by_drift = len(pair) == 1 or not pair <= _SIMILAR
        for count in (_FIRST_IMAGES, _REPORTED_IMAGES, _MOST_IMAGES):
            ours, theirs = self.trial(one, count), self.trial(other, count)
            if ours.beats(theirs, by_drift):
                return one
            if theirs.beats(ours, by_drift):
                return other
            if ours.row.guesses and theirs.row.guesses and count > _FIRST_IMAGES:
                break
        return None
