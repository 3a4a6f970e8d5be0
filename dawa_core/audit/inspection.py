"""Look at a model before attacking it, and build the view of it that attacks can work on."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dawa_core.attacks.job import Job
from dawa_core.audit.adapters import GradientWatch, Inset, LogOutputs, StraightThrough
from dawa_core.audit.draws import draws_by_row
from dawa_core.audit.opening.race import Opening, Race
from dawa_core.audit.opening.words import opening_finding
from dawa_core.backends.probing import Behaviour, behaviour
from dawa_core.backends.tuning import Tuner
from dawa_core.backends.wrappers import EOT_DRAWS
from dawa_core.core.calling import SafeCall
from dawa_core.core.defense import Defense
from dawa_core.core.findings import Finding
from dawa_core.core.referee import FRESH_DRAWS
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream
from dawa_core.support.text import counted

# The standard deviation of an image's logits, on models that are trained as usual.
_USUAL_SPREAD = 2.0
_ORDINARY_SPREADS = (0.05, 50.0)
# α's c. With DAWA's 2, the search settles visibly short of where a class and its dummy tie.
_SHARPNESS = 6.0
ONLY_A_BOUND = (
    "Ran attacks that need no true gradient on every survivor. The figure is a black-box bound, "
    "and the real one may be far lower. The model in torch, or a surrogate, would tighten it."
)


@dataclass(frozen=True)
class Inspection:
    adapted: Defense
    """The model with its disguises off."""
    second_tries: dict[str, Defense]
    """Other gradients that may be as good a guide, by the name of their stage."""
    opening: Opening
    scale: float
    """Its logits' size against the usual, so that α can ignore it."""
    randomized: bool
    draws_by_row: bool
    has_gradient: bool
    needs_black_box: bool
    findings: list[Finding]

    @property
    def c(self) -> float:
        """For α, on logits of this size."""
        return _SHARPNESS / self.scale

    def adapt(self, job: Job) -> Job:
        """The job as the audit attacks it."""
        return replace(
            job, defense=self.adapted, randomized=self.randomized, draws_by_row=self.draws_by_row
        )


_inspections: weakref.WeakKeyDictionary[Tuner, Inspection] = weakref.WeakKeyDictionary()


def inspect(job: Job) -> Inspection:
    """Made once for all the jobs that share a tuner."""
    if job.tuner not in _inspections:
        _inspections[job.tuner] = _inspect(job)
    return _inspections[job.tuner]


def _inspect(job: Job) -> Inspection:
    defense, probe, findings = job.defense, job.tuner.probe, []
    with GradientWatch() as watch:
        outputs = defense.logits(probe, RandomStream("inspection"))

    def behave(module: nn.Module) -> Behaviour:
        return job.tuner.tuned(module).behaviour

    def as_logits(module: nn.Module | None) -> nn.Module | None:
        if module is None or not _are_probabilities(behave(module).logits):
            return module
        return LogOutputs(module)

    def guided(smooth: nn.Module | None, surrogate: nn.Module | None = None) -> Defense:
        return Defense(module, surrogate=surrogate, smooth=smooth, outputs=defense.layout)

    module = as_logits(defense.module) or defense.module
    smooth, surrogate = as_logits(defense.smooth), as_logits(defense.surrogate)
    aided, own = (smooth or surrogate) is not None, behave(smooth or module)
    helped = surrogate is not None and behave(surrogate).gradient_flows
    as_given = guided(smooth, surrogate)
    opening = Race(job, as_given if own.gradient_flows or helped else None).run()
    missing = None if own.gradient_flows else _how_it_is_missing(own)
    has_gradient = True
    if opening.view:
        smooth, surrogate = opening.view, None
        findings.append(opening_finding(opening, missing))
    elif missing:
        through = StraightThrough(smooth or module)
        if helped:
            action = "Followed the surrogate's gradient (BPDA)."
        elif _recovers_gradient(through, probe, own.logits):
            smooth, surrogate = through, None
            action = "Treated rounding and the like as the identity on the way back (BPDA)."
        else:
            has_gradient, action = False, f"Found no network inside to follow. {ONLY_A_BOUND}"
        findings.append(Finding("zero-gradient", missing, action))
    guide = job.tuner.tuned(smooth or module)
    if guide.behaviour.gradient_flows and not surrogate and _nan_at_the_ends(guide.call, probe):
        smooth = Inset(smooth or module)
        evidence = "The gradient is NaN where a pixel is exactly 0 or 1."
        findings.append(Finding("non-finite", evidence, "Took it a millionth further inside."))

    spread = guide.behaviour.logits.double().std(1).nanmedian().nan_to_num().item() or _USUAL_SPREAD
    if not opening.view:
        findings += _about_the_scores(outputs, spread)
    # Votes can hide the draws on clean images, and still turn on them at the boundary.
    inside = opening.view and Defense(opening.view, outputs=opening.view.layout)
    if randomized := job.randomized or bool(inside and inside.is_randomized(probe[:1])):
        findings.append(_randomized(defense, probe, outputs))
    if watch.count:
        passes = counted(watch.count, "backward pass", "backward passes")
        action = "Let it run as it does, and passed the gradient straight through its steps."
        action = action if opening.anatomy else f"Its gradient may mislead. {ONLY_A_BOUND}"
        findings.append(Finding("inference-optimization", f"A forward pass ran {passes}.", action))

    by_row = randomized and not aided
    by_row = by_row and draws_by_row(job.tuner.untuned, probe[0], job.tuner.batcher.size)

    second_tries = {}
    for view in opening.second_best:
        name = "Another view of the core" if view else "The gradient as it is given"
        second_tries[name] = guided(view) if view else as_given
    if aided and not opening.view and behave(module).gradient_flows:
        second_tries["The model's own gradient"] = guided(None)
    return Inspection(
        adapted=guided(smooth, surrogate),
        second_tries=second_tries,
        opening=opening,
        scale=spread / _USUAL_SPREAD,
        randomized=randomized,
        draws_by_row=by_row,
        has_gradient=has_gradient,
        needs_black_box=not has_gradient or bool(watch.count and not opening.anatomy),
        findings=findings,
    )


def _how_it_is_missing(own: Behaviour) -> str:
    if own.gradient is not None and own.gradient.isnan().any():
        return "It is NaN, or zero."
    return own.no_gradient or "It is exactly zero."


def _about_the_scores(outputs: Tensor, spread: float) -> Iterator[Finding]:
    if _are_probabilities(outputs.cpu()):
        evidence = "Every output is at least 0, and each row sums to 1."
        yield Finding("softmax-output", evidence, "Attacked their logarithm.")
    if not _ORDINARY_SPREADS[0] <= spread <= _ORDINARY_SPREADS[1]:
        yield Finding(
            "logit-scale",
            f"An image's logits have a standard deviation of {spread:.3g}; 1 to 5 is usual.",
            "Used margin losses, and an α, that ignore the scale.",
        )


def _randomized(defense: Defense, probe: Tensor, outputs: Tensor) -> Finding:
    change = (defense.logits(probe, RandomStream("again")) - outputs).nan_to_num().abs().max()
    by = f"by up to {change:.2g}" if change else "now and then"
    return Finding(
        "randomized",
        f"Two calls on the same input differed {by}.",
        f"Averaged each gradient over {EOT_DRAWS} draws (EOT), and scored each image "
        f"over {FRESH_DRAWS} fresh ones.",
    )


def _are_probabilities(outputs: Tensor) -> bool:
    rows = outputs[outputs.isfinite().all(1)]
    return bool(len(rows) and (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-3).all())


def _nan_at_the_ends(call: SafeCall, probe: Tensor) -> bool:
    gradient = behaviour(call, probe[:1].round()).gradient
    return gradient is not None and bool(gradient.isnan().any())


def _recovers_gradient(module: nn.Module, probe: Tensor, logits: Tensor) -> bool:
    try:
        found = behaviour(SafeCall(module), probe)
    except (DawaError, IndexError):  # A cast to integers may have been meant for indexing.
        return False
    tolerance = 1e-4 * logits.nan_to_num().abs().max().item()
    same_logits = torch.allclose(found.logits, logits, atol=tolerance, equal_nan=True)
    return found.gradient_flows and same_logits
