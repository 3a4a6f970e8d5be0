"""Look at a model before attacking it, and build the view of it that attacks can work on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dawa_core.attacks.job import Job
from dawa_core.audit.adapters import GradientWatch, Inset, LogOutputs, StraightThrough
from dawa_core.audit.draws import own_draws
from dawa_core.audit.opening.race import Opening, Race
from dawa_core.audit.opening.view import View
from dawa_core.audit.opening.words import opening_finding
from dawa_core.backends.prepared import Network, Prepared
from dawa_core.backends.probing import Behaviour, behaviour
from dawa_core.backends.wrappers import EOT_DRAWS
from dawa_core.core.calling import SafeCall
from dawa_core.core.findings import Finding
from dawa_core.core.memory import Forgetful
from dawa_core.core.referee import FRESH_DRAWS
from dawa_core.core.row_draws import draws_by_row
from dawa_core.support.errors import ModelError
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
    rows: Tensor
    """The images on the first few of which the model was inspected."""
    job: Job
    """As the audit attacks it: the model has its disguises off."""
    second_tries: dict[str, Job]
    """Other gradients that may be as good a guide, by the name of their stage."""
    opening: Opening
    scale: float
    """Its logits' size against the usual, so that α can ignore it."""
    has_gradient: bool
    findings: list[Finding]

    @property
    def c(self) -> float:
        """For α, on logits of this size."""
        return _SHARPNESS / self.scale


def inspect(job: Job, rows: Tensor) -> Inspection:
    given, findings = job.model, []
    probe = given.real.probe
    with GradientWatch() as watch:
        outputs = job.referee.call.seeded("inspection").in_batches(probe)

    as_given = replace(
        given,
        real=_as_logits(given.real),
        smooth=given.smooth and _as_logits(given.smooth),
        surrogate=given.surrogate and _as_logits(given.surrogate),
    )
    unaided = replace(as_given, smooth=None, surrogate=None)
    aided, aimed_at = bool(given.smooth or given.surrogate), as_given.smooth or as_given.real
    helped = as_given.surrogate is not None and as_given.surrogate.behaviour.gradient_flows
    missing = None if aimed_at.behaviour.gradient_flows else _how_it_is_missing(aimed_at.behaviour)
    opening = Opening()
    if len(rows):
        opening = Race(job, rows, as_given if helped or not missing else None).run()

    def through(view: View) -> Prepared:
        smooth = given.real.inside(view.of, view.layout)
        return replace(unaided, smooth=smooth, own_draws=own_draws(given.real, view))

    model, has_gradient = as_given, True
    if opening.view:
        model = through(opening.view)
        findings.append(opening_finding(opening, missing))
    elif missing:
        if helped:
            action = "Followed the surrogate's gradient (BPDA)."
        elif _recovers_gradient(ramped := aimed_at.inside(StraightThrough), aimed_at.behaviour):
            model = replace(unaided, smooth=ramped)
            action = "Treated rounding and the like as the identity on the way back (BPDA)."
        else:
            has_gradient, action = False, f"Found no network inside to follow. {ONLY_A_BOUND}"
        findings.append(Finding("zero-gradient", missing, action, is_bound=not has_gradient))
    guide = model.smooth or model.real
    if guide.behaviour.gradient_flows and not model.surrogate and _nan_at_the_ends(guide):
        model = replace(model, smooth=guide.inside(Inset))
        evidence = "The gradient is NaN where a pixel is exactly 0 or 1."
        findings.append(Finding("non-finite", evidence, "Took it a millionth further inside."))

    spread = guide.behaviour.logits.double().std(1).nanmedian().nan_to_num().item() or _USUAL_SPREAD
    if not opening.view:
        findings += _about_the_scores(outputs, spread)
    # Votes can hide the draws on clean images, and still turn on them at the boundary.
    if randomized := given.randomized or bool(opening.view and guide.plain.varies(probe[:1])):
        findings.append(_randomized(job.referee.call, probe, outputs))
    if forgetful := [each for each in job.defense.network.modules() if isinstance(each, Forgetful)]:
        findings.append(_stateful(has_reset=forgetful[0].reset is not None))
    if watch.count:
        findings.append(_optimizes(watch.count, is_opened=opening.anatomy is not None))

    second_tries = {}
    for view in opening.second_best:
        name = "Another view of the core" if view else "The gradient as it is given"
        second_tries[name] = through(view) if view else as_given
    if aided and not opening.view and unaided.real.behaviour.gradient_flows:
        second_tries["The model's own gradient"] = unaided
    by_row = randomized and not aided and draws_by_row(given.real.plain, probe[0])

    def job_on(model: Prepared) -> Job:
        return replace(job, model=replace(model, randomized=randomized, draws_by_row=by_row))

    return Inspection(
        rows=rows,
        job=job_on(model),
        second_tries={name: job_on(other) for name, other in second_tries.items()},
        opening=opening,
        scale=spread / _USUAL_SPREAD,
        has_gradient=has_gradient,
        findings=findings,
    )


def _as_logits(network: Network) -> Network:
    return network.inside(LogOutputs) if _are_probabilities(network.behaviour.logits) else network


def _stateful(has_reset: bool) -> Finding:
    if has_reset:
        return Finding("stateful", "It was given a reset.", "Called that before each query.")
    return Finding(
        "stateful",
        "Queries changed its weights, or its answer to a later query.",
        "Put back what each query changed, so that an attack meets the model as it was found.",
    )


def _optimizes(backward_passes: int, is_opened: bool) -> Finding:
    action = f"Its gradient may mislead. {ONLY_A_BOUND}"
    if is_opened:
        action = "Let it run as it does, and passed the gradient straight through its steps."
    evidence = f"A forward pass ran {counted(backward_passes, 'backward pass', 'backward passes')}."
    return Finding("inference-optimization", evidence, action, is_bound=not is_opened)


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


def _randomized(call: SafeCall, probe: Tensor, outputs: Tensor) -> Finding:
    change = (call.seeded("again").in_batches(probe) - outputs).nan_to_num().abs().max()
    by = f"by up to {change:.2g}" if change else "now and then"
    return Finding(
        "randomized",
        f"Two calls on the same input differed {by}.",
        f"Averaged each gradient over {EOT_DRAWS} draws (EOT), and scored each image "
        f"over at least {FRESH_DRAWS} fresh ones.",
    )


def _are_probabilities(outputs: Tensor) -> bool:
    rows = outputs[outputs.isfinite().all(1)]
    return bool(len(rows) and (rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-3).all())


def _nan_at_the_ends(network: Network) -> bool:
    gradient = behaviour(network.exact, network.probe[:1].round()).gradient
    return gradient is not None and bool(gradient.isnan().any())


def _recovers_gradient(network: Network, own: Behaviour) -> bool:
    try:
        found = network.behaviour
    except ModelError:  # A cast to integers may have been meant for indexing.
        return False
    tolerance = 1e-4 * own.logits.nan_to_num().abs().max().item()
    same_logits = torch.allclose(found.logits, own.logits, atol=tolerance, equal_nan=True)
    return found.gradient_flows and same_logits
