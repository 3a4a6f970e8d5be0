"""Finding an image on which the sink fools AutoAttack."""

from collections.abc import Callable, Iterator

from dawa_core.attacks.results import Progress, no_progress
from dawa_core.attacks.run import run_attack
from dawa_core.views.sentence import SINK_STATES
from dawa_core.views.sink.study import Duel
from dawa_core.views.subjects import (
    DefenseRef,
    Sample,
    gallery_samples,
    quick_trials,
    telling_samples,
)

_CHOOSING = "Choosing an image"
_CANDIDATES = 4
"""The best of a quick trial are attacked alone, as on a page, since a batch starts otherwise."""


def opening_sample(ref: DefenseRef, progress: Progress = no_progress) -> Iterator[int]:
    """The gallery image on which the Sink page opens."""
    if ref.is_bundled and ref.open().layout.has_sink:
        yield false_win_place(Duel(ref), gallery_samples(ref), progress)
    else:
        yield telling_samples(ref)[0]


def false_win_place(
    duel: Duel,
    samples: tuple[Sample, ...],
    progress: Progress,
    suits: Callable[[Sample], bool] = lambda _: True,
) -> int:
    """An image that AutoAttack drives into the sink and, if there is one, that DAWA breaks.

    That it `suits` the caller matters more than that DAWA breaks it.
    """
    progress(0, _CHOOSING)
    trials = quick_trials(duel.defense, samples, duel.threat, duel.seed)

    def promise(place: int) -> tuple[int, ...]:
        trial = trials[place]
        return trial.is_right, trial.starts_true, trial.sinks, trial.is_broken, trial.success_at

    ranked = sorted(range(len(samples)), key=promise, reverse=True)
    merits: dict[int, tuple[bool, bool]] = {}
    for number, place in enumerate(ranked[:_CANDIDATES]):
        sample, watch = samples[place], _while_trying(number, progress)
        # AutoAttack never attacks an image that starts in the sink.
        if trials[place].starts_true and _ends_in_sink(duel, sample, watch):
            merits[place] = suits(sample), _dawa_breaks(duel, sample, watch)
            if all(merits[place]):
                break
    return max(merits, key=lambda place: merits[place], default=ranked[0])


def overrated_place(duel: Duel, samples: tuple[Sample, ...], progress: Progress) -> int | None:
    """An image that AutoAttack leaves in the sink, attacked or not, and that DAWA breaks."""
    trials = quick_trials(duel.defense, samples, duel.threat, duel.seed)
    broken = [place for place, trial in enumerate(trials) if trial.is_broken]
    broken.sort(key=lambda place: trials[place].starts_true and not trials[place].sinks)
    for number, place in enumerate(broken[:_CANDIDATES]):
        sample, watch = samples[place], _while_trying(number, progress)
        if _ends_in_sink(duel, sample, watch) and _dawa_breaks(duel, sample, watch):
            return place
    return None


def _while_trying(candidate: int, progress: Progress) -> Progress:
    """The quick trial counts as one candidate more."""
    return lambda *_: progress((candidate + 1) / (_CANDIDATES + 1), _CHOOSING)


def _ends_in_sink(duel: Duel, sample: Sample, progress: Progress) -> bool:
    """After AutoAttack's first stage, and so for good."""
    defense, settings = duel.defense.open(), duel.settings("autoattack")
    settings |= {"version": "custom", "stages": ["apgd-ce"]}
    result = run_attack(defense, sample.image, sample.label, **settings, progress=progress)
    return int(result.verdict.state) in SINK_STATES


def _dawa_breaks(duel: Duel, sample: Sample, progress: Progress) -> bool:
    defense, settings = duel.defense.open(), duel.settings("dawa")
    return not run_attack(defense, sample.image, sample.label, **settings, progress=progress).robust
