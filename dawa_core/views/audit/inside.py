"""The Audit page's lesson on disguises: one image's margin, outside and inside."""

from collections.abc import Iterator
from dataclasses import dataclass

import plotly.graph_objects as go
import torch
from torch import Tensor

from dawa_core.attacks.gradient import Dawa
from dawa_core.attacks.job import Job
from dawa_core.attacks.results import Progress, no_progress
from dawa_core.audit.inspection import inspect
from dawa_core.audit.walks import falling_margin
from dawa_core.backends.model import Model
from dawa_core.core.goal import Goal
from dawa_core.core.threat import Threat
from dawa_core.views import style
from dawa_core.views.style import Panel
from dawa_core.views.subjects import DefenseRef, Sample

_POINTS, _STEPS = 81, 10


@dataclass(frozen=True)
class Profile:
    """A margin at even steps from the clean image to an attacked one."""

    margins: list[float]
    promised: float
    """Its change over the whole way, as the gradient at the clean image has it."""


@dataclass(frozen=True)
class Profiles:
    outside: Profile
    inside: Profile


def look_inside(
    ref: DefenseRef, sample: Sample, threat: Threat, seed: int, progress: Progress
) -> Iterator[Profiles | None]:
    """None if the audit attacks the model as it is."""
    progress(0, "Looking inside")
    job = Job.of(ref.open(), sample.image, sample.label)
    with job.computing():
        inspection = inspect(job, job.order)
        profiles = _profiles(job, inspection.job, threat, seed) if inspection.opening.view else None
    yield profiles


def _profiles(job: Job, opened: Job, threat: Threat, seed: int) -> Profiles:
    batch = job.batch()
    attack = Dawa(threat=threat, seed=seed, steps=_STEPS, eot=1, early_stop=False)
    change = attack.search(opened, batch, no_progress).images - batch.originals
    shares = torch.linspace(0, 1, _POINTS, device=change.device).view(-1, 1, 1, 1)
    way: Tensor = batch.originals + shares * change

    def profile(model: Model, has_gradient: bool) -> Profile:
        goal, promised = Goal.of(model.layout, batch.labels.expand(_POINTS)), 0.0
        if has_gradient:
            falling = model.ask(batch.originals, goal[:1], falling_margin).gradient
            assert falling is not None
            promised = -float((falling.nan_to_num(0, 0, 0) * change).sum())
        return Profile(model.ask(way, goal).margin.tolist(), promised)

    outside = profile(job.model.one_draw(seed), not job.model.no_gradient)
    return Profiles(outside, profile(opened.model.guide(seed, eot=1), True))


def profile_panels(profiles: Profiles) -> dict[str, Panel]:
    outside, inside = profiles.outside, profiles.inside
    return {
        "outside": Panel(
            "Outside: the model's own margin",
            "On the straight way from the clean image to an attacked one. "
            + ("Attacks trust the dotted line." if outside.promised else "Its gradient is zero."),
            _profile_figure(outside, style.SERIES[2]),
        ),
        "inside": Panel(
            "Inside: the core's margin",
            "The same way, read at the network. The audit follows this gradient.",
            _profile_figure(inside, style.SERIES[1]),
        ),
    }


def _profile_figure(profile: Profile, colour: str) -> go.Figure:
    shares = [n / (_POINTS - 1) for n in range(_POINTS)]
    start, low, high = profile.margins[0], min(*profile.margins, 0), max(*profile.margins, 0)
    room = 0.25 * (high - low) or 1
    promise = [start, start + profile.promised]
    return style.new_figure(
        [
            style.line(shares, profile.margins, "Margin", colour, hoverinfo="y"),
            style.line([0, 1], promise, "The gradient's promise", style.GREY, line={"dash": "dot"}),
        ],
        height=260,
        xaxis={"tickvals": [0, 1], "ticktext": ["clean", "attacked"], "range": [-0.02, 1.12]},
        yaxis={"range": [low - room, high + room], "title": {"text": "margin, broken below 0"}},
    )
