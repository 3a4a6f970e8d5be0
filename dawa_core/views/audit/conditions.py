"""The Audit page's plot of a model that takes several decisions: each margin along one attack."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dawa_core.attacks.job import Job
from dawa_core.attacks.results import Progress, no_progress
from dawa_core.audit.conditions import ConditionSearch
from dawa_core.audit.deciding import conditions_of
from dawa_core.audit.inspection import inspect
from dawa_core.core.threat import Threat
from dawa_core.views import style
from dawa_core.views.style import Panel
from dawa_core.views.subjects import DefenseRef, Sample


@dataclass(frozen=True)
class ConditionRun:
    """A margin is positive while that condition goes the attack's way."""

    margins: list[list[float]]
    """By condition and step, the voters first."""
    voters: int
    target: str
    broke: bool


def follow_the_conditions(
    ref: DefenseRef, sample: Sample, threat: Threat, seed: int, progress: Progress
) -> Iterator[ConditionRun | None]:
    """The run that breaks the image or else the first. None if there is nothing to follow."""
    progress(0, "Following each decision")
    job, run = Job.of(ref.open(), sample.image, sample.label), None
    with job.computing():
        if job.clean.attackable.all() and (model := conditions_of(inspect(job, job.order), seed)):
            search = ConditionSearch(job, model, threat, job.batch())
            for _, ascent in search.runs(no_progress):
                assert ascent.goal.targets is not None
                target = job.defense.class_names[int(ascent.goal.targets)]
                answers = [answer for _, _, answer in ascent]
                margins = torch.cat([answer.logits for answer in answers]).T.tolist()
                if (broke := bool(answers[-1].broken)) or run is None:
                    run = ConditionRun(margins, len(model.decisions.voters), target, broke)
    yield run


def conditions_panel(run: ConditionRun) -> Panel:
    lines = []
    for place, margins in enumerate(run.margins):
        is_gate = place >= run.voters
        name = f"Gate {place - run.voters + 1}" if is_gate else f"Head {place + 1}"
        # Each has its own units, so each is drawn against its own largest value.
        largest = max(map(abs, margins)) or 1
        shares = [margin / largest * (1 if is_gate else -1) for margin in margins]
        colour = style.SERIES[place % len(style.SERIES)]
        dash = {"dash": "dot" if is_gate else "solid"}
        lines.append(style.line(list(range(len(shares))), shares, name, colour, line=dash))
    said = [f"One attack, aimed at “{run.target}”. A head names that class once it is below 0."]
    if len(run.margins) > run.voters:
        said.append("A gate notices nothing while it stays above 0.")
    said.append("The model falls at the last step." if run.broke else "The model holds.")
    figure = style.new_figure(
        lines,
        height=260,
        shapes=[style.level(0, "")],
        xaxis={"title": {"text": "step"}},
        yaxis={"range": [-1.1, 1.1], "title": {"text": "margin, against its largest"}},
    )
    return Panel("Each decision along the attack", " ".join(said), figure)
