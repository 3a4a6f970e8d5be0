"""Settling what the keys cannot reveal, by letting the candidates compete on labelled images."""

import math
from functools import cache
from itertools import product

from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.detection import Setting
from dawa_core.models.checkpoints.evidence import Reading
from dawa_core.models.checkpoints.options import size_text
from dawa_core.models.checkpoints.trials import (
    MAX_DRIFT,
    Trial,
    first_drift,
    fits_far_better,
    run_trial,
)

Variant = dict[str, str]

_FIRST_IMAGES, _REPORTED_IMAGES, _MOST_IMAGES = 32, 256, 2048
# Multiply-adds that one round may cost: some seconds on a CPU. A count of work and not of
# time, so that every machine comes to the same answer.
_ROUND_BUDGET = 2e11
# Augmentation moves the batch norms' records about as far as these are apart.
_SIMILAR = {"cifar10", "cifar10-narrow", "cifar100", "imagenet"}
_LEAST_SIDE_TO_STRIDE = 56
_TINY_IMAGENET_CLASSES = 200
_NO_IMAGES = "There are no labelled images to try it on."


class Search:
    """The best variant of a checkpoint under one reading of its outputs, around `fixed` values."""

    def __init__(self, checkpoint: Checkpoint, reading: Reading, fixed: Variant) -> None:
        self.checkpoint, self.reading, self.fixed = checkpoint, reading, fixed
        self._sample = cache(reading.sample)
        self._trials: dict[tuple[object, ...], Trial] = {}
        self._count = _FIRST_IMAGES
        structures, normalizations = self._structures(), self._normalizations()
        self.best = {"normalize": normalizations[0], **structures[0]}
        self.trial: Trial | None = None
        # Every candidate, and those that the evidence left standing.
        self._tried = [self.best | {"normalize": each} for each in normalizations]
        self._tried += [self.best | each for each in structures]
        self._standing = self._tried
        if reading.images is not None:
            self._run(structures, normalizations)

    def setting(self, name: str) -> Setting:
        value, trial = self.best[name], self.trial
        rivals = [each for each in self._standing if each[name] != value]
        contested = self.is_contested(name)
        if name in ("activation", "stem") and not contested:
            return Setting(value, "The usual one for this family.")
        if trial is None or trial.guesses:
            if name == "activation":
                return Setting(value, "Assumed, as the family's usual one.")
            return Setting(value, self.doubt, needs_confirmation=True)
        result = f"{trial.score} right on {self.data_name}"
        if name == "normalize" and trial.drift is not None and trial.drift > MAX_DRIFT:
            misfit = "but its batch norms saw other inputs in training than any known choice gives"
            return Setting(value, f"It gets {result}, {misfit}.", needs_confirmation=True)
        if name == "activation":
            # Nearly every model has its family's usual one, so a tie does not unseat it.
            rivals = [each for each in rivals if self._looks_better(each)]
        if rivals:
            others = " or ".join(dict.fromkeys(each[name] for each in rivals))
            thin = f"The images of {self.data_name} cannot tell {name} {value} from {others}."
            return Setting(value, thin, needs_confirmation=True)
        if not contested:
            return Setting(value, f"The usual one for this family and data, with {result}.")
        return Setting(value, f"Of those tried, it fits labels and batch norms best: {result}.")

    def is_contested(self, name: str) -> bool:
        return any(each[name] != self.best[name] for each in self._tried)

    @property
    def data_name(self) -> str:
        return self.reading.images.name if self.reading.images else ""

    @property
    def doubt(self) -> str:
        if self.trial is None:
            return _NO_IMAGES
        return f"It gets {self.trial.score} right on {self.data_name}, which may be guessing."

    def _run(self, structures: list[Variant], normalizations: list[str]) -> None:
        plausible = self._plausible(normalizations, structures)
        shapes = self._unbeaten([each | {"normalize": plausible[0]} for each in structures])
        # Jointly from here: a wrong activation can make up for a slightly wrong normalisation.
        # The usual one always gets a hearing, since a frozen batch norm recalls other training.
        entrants = [each for each in normalizations if each in (*plausible, normalizations[0])]
        standing = self._unbeaten([s | {"normalize": n} for s in shapes for n in entrants])
        if (normalize := standing[0]["normalize"]) != plausible[0]:
            again = [each | {"normalize": normalize} for each in structures]
            standing = self._unbeaten(standing + [each for each in again if each not in standing])
        self._standing = self._race(standing)
        self.best = self._standing[0]
        count = max(_FIRST_IMAGES, min(_REPORTED_IMAGES, self._affordable([self.best])))
        self.trial = self._trial(self.best, count)

    def _plausible(self, normalizations: list[str], structures: list[Variant]) -> list[str]:
        """Those that the first batch norm does not rule out."""
        by_size = {each["size"]: each for each in structures}.values()
        drifts = {}
        for normalize in normalizations if len(normalizations) > 1 else ():
            found = [
                first_drift(
                    self.checkpoint.network({"normalize": normalize, **each}),
                    self._sample(self.checkpoint.shape(each), _FIRST_IMAGES),
                )
                for each in by_size
            ]
            drifts[normalize] = min(math.inf if drift is None else drift for drift in found)
        least = min(drifts.values(), default=None)
        kept = {each for each in normalizations if not fits_far_better(least, drifts.get(each))}
        kept |= _SIMILAR if kept & _SIMILAR else set()
        return [each for each in normalizations if each in kept]

    def _race(self, variants: list[Variant]) -> list[Variant]:
        """Give close candidates more images, for as long as that is cheap."""
        assert self.reading.images is not None
        while len(variants) > 1 and self._count < len(self.reading.images.labels):
            more = min(8 * self._count, _MOST_IMAGES, self._affordable(variants))
            if more < 2 * self._count:
                break
            self._count = more
            variants = self._unbeaten(variants)
        return variants

    def _unbeaten(self, variants: list[Variant]) -> list[Variant]:
        left = [each for each in variants if not any(self._beats(v, each) for v in variants)]
        return left or variants

    def _beats(self, one: Variant, other: Variant) -> bool:
        pair = {one["normalize"], other["normalize"]}
        ours, theirs = (self._trial(each, self._count) for each in (one, other))
        return ours.beats(theirs, by_drift=len(pair) == 1 or not pair <= _SIMILAR)

    def _looks_better(self, variant: Variant) -> bool:
        ours, theirs = (self._trial(each, self._count) for each in (self.best, variant))
        return theirs.lead_over(ours) > (0 if theirs.fits_as_well_as(ours) else 2)

    def _trial(self, variant: Variant, count: int) -> Trial:
        assert self.reading.images is not None
        count = min(count, len(self.reading.images.labels))
        key = (count, *sorted(variant.items()))
        if key not in self._trials:
            data = self._sample(self.checkpoint.shape(variant), count)
            self._trials[key] = run_trial(self.checkpoint.network(variant), data)
        return self._trials[key]

    def _affordable(self, variants: list[Variant]) -> int:
        """How many images one round can spend on these."""
        weights = sum(tensor.numel() for tensor in self.checkpoint.weights.values())
        cost = 0.0
        for variant in variants:
            _, height, width = self.checkpoint.shape(variant)
            halvings = ("strided" in variant["stem"]) + ("pooled" in variant["stem"])
            # In these families, the average weight is used at about a tenth of the pixels.
            cost += weights * height * width / 4**halvings / 10
        return int(_ROUND_BUDGET / cost)

    def _normalizations(self) -> list[str]:
        if "normalize" in self.fixed:
            return [self.fixed["normalize"]]
        if self.checkpoint.channels != 3:
            return ["none", "mnist", "half"]
        is_cifar100 = len(self.reading.class_names) == 100
        usual = self.checkpoint.family.normalizations
        return [each for each in usual if each != "cifar100" or is_cifar100]

    def _structures(self) -> list[Variant]:
        family = self.checkpoint.family
        options = {
            "size": self._sizes(),
            "stem": family.stems,
            "activation": family.activations,
            "shortcut": family.shortcuts or ("activated",),
        } | {name: (value,) for name, value in self.fixed.items() if name != "normalize"}
        structures = [dict(zip(options, each, strict=True)) for each in product(*options.values())]
        return [each for each in structures if "stem" in self.fixed or self._may_occur(each)]

    def _may_occur(self, structure: Variant) -> bool:
        """A strided CIFAR stem is rare: not worth a question, unless this may be Tiny ImageNet."""
        if structure["stem"] != "strided":
            return True
        is_large = min(self.checkpoint.shape(structure)[1:]) >= _LEAST_SIDE_TO_STRIDE
        is_tiny_imagenet = len(self.reading.class_names) == _TINY_IMAGENET_CLASSES
        return is_large and (is_tiny_imagenet or self.reading.images is not None)

    def _sizes(self) -> tuple[str, ...]:
        usual, native = self.checkpoint.family.size, self.reading.native_size()
        if native is None or min(native) < 4 or max(native) > max(128, 2 * usual):
            return (str(usual),)
        sizes = [size_text(native), str(usual)]
        # Images are usually scaled to suit a stem made for ImageNet, but not to suit a small one.
        return tuple(dict.fromkeys(reversed(sizes) if usual == 224 else sizes))
