"""Watching one image: trace_attack for the attacks here, record_attack for anybody's."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dawa_core.attacks.base import IN_MEMORY, Attack, Steps
from dawa_core.attacks.candidates import Candidates
from dawa_core.attacks.gradient import GradientAttack
from dawa_core.attacks.job import Job
from dawa_core.attacks.recorder import Recorder
from dawa_core.attacks.registry import make_attack
from dawa_core.attacks.results import AttackResult, Progress, no_progress
from dawa_core.attacks.steps import MAX_STEPS, Step, Subject
from dawa_core.attacks.sweep import Sweep
from dawa_core.backends.model import Model
from dawa_core.core.calling import FunctionModule
from dawa_core.core.defense import Defense
from dawa_core.core.goal import DEFAULT_C, Goal
from dawa_core.core.tensors import as_batch, check_range, working_copy
from dawa_core.core.threat import Threat
from dawa_core.support.devices import Device
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream


class Trace:
    """An iterator of `Step`s. It keeps none of them."""

    def __init__(
        self,
        job: Job,
        attack: Attack,
        progress: Progress = no_progress,
        start: Tensor | None = None,
        max_steps: int = MAX_STEPS,
    ) -> None:
        if len(job) != 1:
            raise DawaError(f"A trace follows one image, not {len(job)}. Use run_attack.")
        attack.check(job)
        self.job, self.attack, self._started = job, attack, time.perf_counter()
        c = attack.c if isinstance(attack, GradientAttack) else DEFAULT_C
        with job.computing():
            image, label = job.data.pixels, job.data.labels
            self._found = Candidates.of(image)
            self.subject = Subject(attack.threat, image, label, c, start, max_steps)
            self._steps = attack.trace(job, self.subject, progress)
        self._finished = False

    def __repr__(self) -> str:
        name, defense = self.attack.name, self.job.defense.name
        return f"Trace({name!r} on {defense!r}, {self.attack.threat}, seed {self.attack.seed})"

    def again(self) -> "Trace":
        """The same trace, from its start."""
        return Trace(self.job, self.attack, no_progress, self.subject.start, self.subject.max_steps)

    def __iter__(self) -> "Trace":
        return self

    def __next__(self) -> Step:
        # Entered for each step: a mode held across a yield would leak to the caller.
        with self.job.computing():
            try:
                return next(self._steps)
            except StopIteration as end:
                if end.value is not None:
                    self._finished = True
                    if self.job.clean.attackable:
                        self._found.merge(end.value, self.job.everything)
                raise

    @cached_property
    def model(self) -> Model:
        """Whose logits the steps show: on a randomized defense, a mean over its `passes`."""
        with self.job.computing():
            if isinstance(self.attack, GradientAttack):
                return self.attack.guide(self.job)
            return self.job.model.real_model(self.attack.seed)

    @cached_property
    def clean(self) -> Step:
        """The original image, as iteration -1."""
        return self.describe(self.job.data.pixels, -1, "clean")

    @cached_property
    def result(self) -> AttackResult:
        """The refereed outcome, as `run_attack` gives it. Asking for it finishes the trace."""
        for _ in self:
            pass
        if not self._finished:
            raise DawaError("This trace stopped on an error, so it has no result.")
        job, attack = self.job, self.attack
        with job.computing():
            sweep = Sweep(attack.name, job, attack.threat, attack.seed, IN_MEMORY)
            outcomes = sweep.judge(job.everything, self._found)
        outcomes.seconds = time.perf_counter() - self._started
        attack.conclude(job, outcomes)
        return attack.result(job, outcomes)

    def describe(self, image: Tensor, iteration: int, stage: str) -> Step:
        """Any image as a step of this trace."""
        with self.job.computing():
            images, layout = working_copy(as_batch(image), self.job.device), self.model.layout
            if self.job.model.randomized or layout != self.job.defense.layout:
                goal = Goal.of(layout, self.job.data.labels.to(images.device))
                logits = self.model.ask(images, goal).logits
            else:
                logits = self.job.defense.logits(images)
            return self.subject.describe(iteration, stage, images, logits, layout)


def trace_attack(
    defense: Defense,
    image: Tensor,
    label: Any,
    attack: str = "dawa",
    eps: float | str | None = None,
    steps: int = 100,
    seed: int = 0,
    *,
    norm: str = "Linf",
    device: Device = None,
    start: Tensor | None = None,
    progress: Progress = no_progress,
    max_steps: int = MAX_STEPS,
    **options: Any,
) -> Trace:
    """Attack one image, one real iteration for each step taken, and on past a success.

    AutoAttack is recorded whole when the first step is asked for, and then replayed.

    Args:
        defense: The model to attack.
        image: One image in [0, 1].
        label: Its true class.
        attack: Any name that `run_attack` takes, but for "audit".
        eps: The budget. The default is 8/255 for L∞.
        steps: Iterations of each run of a gradient attack.
        seed: For the random start, and for a randomized model's draws.
        norm: "Linf" or "L2", or "L1" for AutoAttack.
        device: Where to compute. The default is the accelerator, if there is one.
        start: Replaces a gradient attack's random start.
        progress: Called with the share done and the stage's name, by AutoAttack and RayS.
        max_steps: About how many iterates to keep of each of AutoAttack's stages.
        **options: The attack's own, as for `run_attack`.
    """
    chosen = make_attack(attack, eps, norm, seed, steps, **options)
    job = Job.of(defense, image, label, device)
    if start is not None:
        if not isinstance(chosen, GradientAttack):
            raise DawaError(f"{attack} chooses its own start. Leave out start=.")
        with job.computing():
            start = as_batch(start, tuple(job.data.pixels.shape[1:]), "start images")
            check_range(start, "start images")
            start = working_copy(start[:1], job.device)
    return Trace(job, chosen, progress, start, max_steps)


@dataclass(frozen=True, kw_only=True)
class _Recorded(Attack):
    function: Callable[[nn.Module, Tensor, Tensor], Tensor]

    def trace(self, job: Job, subject: Subject, progress: Progress) -> Steps:
        """The function runs now, and the steps are a replay."""
        (originals, labels, _), layout = job.batch(), job.defense.layout
        found, recorder = Candidates.of(originals), Recorder(subject, layout)

        def forward(images: Tensor) -> Tensor:
            logits = job.model.real.plain(images)
            recorder.note(images, logits)
            (found.gradients if images.requires_grad else found.queries).add_(len(images))
            return layout.fold(logits, labels.expand(len(images))) if self.sees_sink else logits

        model = FunctionModule(forward)
        # Libraries look for a parameter to learn the device.
        model.anchor = nn.Parameter(originals.new_zeros(()), requires_grad=False)
        true_outputs = labels.clone() if self.sees_sink else layout.first_output(labels)
        with torch.enable_grad(), RandomStream("recorded", self.seed).active():
            returned = self.function(model, originals.clone(), true_outputs)
        returned = as_batch(returned, tuple(originals.shape[1:]), "attack's images")
        found.images = working_copy(returned[:1], originals.device)

        def replay() -> Steps:
            yield from recorder.steps()
            return found

        return replay()


def record_attack(
    defense: Defense,
    image: Tensor,
    label: Any,
    attack: Callable[[nn.Module, Tensor, Tensor], Tensor],
    eps: float | str | None = None,
    seed: int = 0,
    *,
    norm: str = "Linf",
    folded: bool = False,
    max_steps: int = MAX_STEPS,
) -> Trace:
    """Run anybody's attack on one image, and trace each input that it gives the model.

    Args:
        defense: The model to attack. The attack runs on its device.
        image: One image in [0, 1].
        label: Its true class.
        attack: `attack(model, images, labels)` returns the attacked images.
        eps: The budget that the referee holds it to. The default is 8/255 for L∞.
        seed: For the global random generators while it runs.
        norm: "Linf", "L2" or "L1".
        folded: Whether it sees one logit for each class, instead of the model's own.
        max_steps: About how many iterates to keep.
    """
    threat = Threat.of(eps, norm)
    recorded = _Recorded(
        name="recorded", threat=threat, seed=seed, sees_sink=folded, function=attack
    )
    job = Job.of(defense, image, label, getattr(defense, "device", None))
    return Trace(job, recorded, max_steps=max_steps)
