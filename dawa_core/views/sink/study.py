"""Two attacks on one image, and the geometry of where they went."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dawa_core.attacks.autoattack import STAGES, AutoAttack
from dawa_core.attacks.gradient import GradientAttack
from dawa_core.attacks.registry import ATTACKS
from dawa_core.attacks.results import AttackResult, Progress, part_of
from dawa_core.attacks.run import run_attack
from dawa_core.attacks.steps import Step
from dawa_core.attacks.trace import Trace, trace_attack
from dawa_core.core.goal import Goal
from dawa_core.core.layout import State
from dawa_core.core.threat import Threat
from dawa_core.support.batching import chunk_size
from dawa_core.support.hashes import pixel_hash, seeded_generator
from dawa_core.support.random_streams import RandomStream
from dawa_core.views.sentence import SINK_STATES, Vocabulary
from dawa_core.views.subjects import DefenseRef, Sample, gallery_samples

_STEPS_PER_STAGE = 128
_MAP_SIDE = 39
_MAP_VALUES = _MAP_SIDE**2 * 3 * 32 * 32
"""Pixel values that the decision map may push through the model."""
_MARKS_AT_A_TIME = 5


def is_within_budget(step: Step) -> bool:
    return step.state not in (State.OUTSIDE, State.NON_FINITE)


@dataclass(frozen=True)
class Duel:
    """Two attacks, and the settings that they share."""

    defense: DefenseRef
    attacks: tuple[str, str] = ("autoattack", "dawa")
    threat: Threat = Threat()  # noqa: RUF009 - frozen
    seed: int = 0
    version: str = "standard"

    def settings(self, attack: str) -> dict[str, Any]:
        options = {"version": self.version} if "version" in ATTACKS[attack].options else {}
        common = {"eps": self.threat.eps, "norm": self.threat.norm, "seed": self.seed}
        return {"attack": attack, **common, **options}


@dataclass(frozen=True)
class Attempt:
    """What one attack did."""

    attack: str
    title: str
    steps: list[Step]
    end: Step
    """The image that it returned, with its iteration if it was one of the recorded iterates."""
    result: AttackResult
    alignment: list[float | None]
    """The cosine between the step that leaves each iterate and the way down the folded margin."""

    @property
    def is_autoattack(self) -> bool:
        return isinstance(ATTACKS[self.attack], AutoAttack)

    @property
    def is_dawa(self) -> bool:
        attack = ATTACKS[self.attack]
        return isinstance(attack, GradientAttack) and attack.uses_alpha

    @property
    def counts_the_sink(self) -> bool:
        """Whether it takes any output but the true class's own for a success, and stops."""
        return self.is_autoattack and not ATTACKS[self.attack].sees_sink

    @property
    def state(self) -> State:
        """Of the image that it returned, by the referee."""
        return State(int(self.result.verdict.state))

    @property
    def held(self) -> bool:
        return bool(self.result.robust)

    @property
    def claims_success(self) -> bool:
        """By the attack's own standard."""
        return not (self.result.self_reported_accuracy if self.is_autoattack else self.held)

    @property
    def first_break(self) -> Step | None:
        breaks = (s for s in self.steps if (s.broken if self.is_autoattack else s.first_success))
        return next(breaks, None)

    @property
    def first_claim(self) -> Step | None:
        """The first iterate that the attack itself counted as a success."""
        if not self.counts_the_sink:
            return self.first_break
        return next((s for s in self.steps if s.broken or s.state in SINK_STATES), None)

    @property
    def stages(self) -> dict[str, State | None]:
        """AutoAttack's stages, each with how it left the image, or None if it never ran."""
        ran = int(self.result.details.get("stages_run", 0))
        outcomes = [*[State.TRUE] * (ran - 1), self.state][:ran]
        names = [STAGES[stage] for stage in self.result.stage_accuracy]
        return {name: outcomes[n] if n < ran else None for n, name in enumerate(names)}


@dataclass(frozen=True)
class DecisionMap:
    """The plane through the clean image and the two attacks' end points."""

    basis: Tensor
    """Two orthonormal directions. Coordinates are L2 lengths along them."""
    xs: list[float]
    ys: list[float]
    states: list[list[int]]
    outputs: list[list[int]]
    budget: list[tuple[float, float]]
    """The outline of the part within ε."""
    origin: Tensor

    def locate(self, step: Step) -> tuple[float, float]:
        x, y = (self.basis * (step.image - self.origin)).sum((1, 2, 3)).tolist()
        return x, y


@dataclass(frozen=True)
class SideBySide:
    sample: Sample
    words: Vocabulary
    threat: Threat
    clean: Step
    attempts: list[Attempt]
    decision_map: DecisionMap
    randomized: bool

    @property
    def right_when_clean(self) -> bool:
        return bool(self.attempts[0].result.verdict.clean_correct)

    @property
    def stuck_attempt(self) -> Attempt | None:
        """The first attack other than DAWA that the image withstood, if DAWA can take over."""
        others = (a for a in self.attempts if a.held and not a.is_dawa)
        return next(others, None) if self.threat.norm in ATTACKS["dawa"].norms else None

    @property
    def stuck(self) -> Sample | None:
        """That attack's end point, named by its title."""
        if (attempt := self.stuck_attempt) is None:
            return None
        end = attempt.end.image
        return replace(self.sample, name=attempt.title, image=end, pixels=pixel_hash(end))


@dataclass(frozen=True)
class HandOver:
    attempt: Attempt
    decision_map: DecisionMap
    """Through its start and its end. On the comparison's map, the end would lie off the plane."""


def compare(duel: Duel, sample: Sample, progress: Progress) -> Iterator[SideBySide]:
    attempts = []
    for side, attack in enumerate(duel.attacks):
        watch = part_of(progress, side, 3)
        trace = _begin(duel, sample, attack, progress=watch)
        attempts.append(_follow(trace, ATTACKS[attack].title, watch))
    words, randomized = Vocabulary.of(duel.defense.open()), trace.job.model.randomized
    ends = [_furthest(attempt, sample.image) for attempt in attempts]
    plane = map_plane(trace, ends, part_of(progress, 2, 3))
    yield SideBySide(sample, words, duel.threat, trace.clean, attempts, plane, randomized)


def hand_over(duel: Duel, sample: Sample, stuck: Sample, progress: Progress) -> Iterator[HandOver]:
    """DAWA, started from where another attack ended."""
    trace = _begin(duel, sample, "dawa", start=stuck.image)
    attempt = _follow(trace, f"DAWA after {stuck.name}", part_of(progress, 0, 2))
    ends = [stuck.image, attempt.end.image]
    yield HandOver(attempt, map_plane(trace, ends, part_of(progress, 1, 2)))


def _begin(duel: Duel, sample: Sample, attack: str, **more: Any) -> Trace:
    options: dict[str, Any] = duel.settings(attack) | more | {"max_steps": _STEPS_PER_STAGE}
    return trace_attack(duel.defense.open(), sample.image, sample.label, **options)


def _follow(trace: Trace, title: str, progress: Progress) -> Attempt:
    steps: list[Step] = []
    for step in trace:
        steps.append(step)
        if isinstance(trace.attack, GradientAttack):
            progress(min(1, len(steps) / trace.attack.steps), title)
    result = trace.result
    same = (step for step in reversed(steps) if torch.equal(step.image, result.adversarial))
    end = next(same, None) or trace.describe(result.adversarial, -1, "returned")
    return Attempt(trace.attack.name, title, steps, end, result, _alignment(trace, steps))


def _alignment(trace: Trace, steps: list[Step]) -> list[float | None]:
    cosines: list[float | None] = [None] * len(steps)
    # Across a gap in the recording, or from one stage to the next, there is no single step.
    moves = [
        n
        for n, (here, there) in enumerate(pairwise(steps))
        if there.iteration == here.iteration + 1 and there.stage == here.stage
    ]
    job, size = trace.job, chunk_size(trace.job.data.pixels, trace.job.device)
    for part in (moves[start : start + size] for start in range(0, len(moves), size)):
        here, there = (torch.stack([steps[n + ahead].image for n in part]) for ahead in (0, 1))
        with job.computing():
            model = job.model.guide(trace.attack.seed)
            goal = Goal.of(model.layout, job.data.labels.to(job.device).expand(len(part)))
            gradient = model.ask(here.to(job.device), goal, _lower_margin).gradient
        assert gradient is not None
        found = F.cosine_similarity((there - here).flatten(1), gradient.cpu().flatten(1), eps=1e-20)
        for n, cosine in zip(part, found.nan_to_num().tolist(), strict=True):
            cosines[n] = cosine
    return cosines


def _lower_margin(logits: Tensor, goal: Goal) -> Tensor:
    return -goal.layout.margin(logits, goal.labels)


def map_plane(trace: Trace, ends: list[Tensor], progress: Progress) -> DecisionMap:
    """Each cell is one call of the untouched model, on that point clipped to [0, 1]."""
    original, defense, threat = trace.clean.image, trace.job.defense, trace.subject.threat
    basis = _plane([end - original for end in ends])

    angles = torch.linspace(0, 2 * math.pi, 181)
    around = torch.stack([angles.cos(), angles.sin()], 1)
    lengths = [threat.distance(torch.tensordot(a, basis, 1)[None], 0 * original) for a in around]
    budget = around * (threat.eps / torch.cat(lengths))[:, None]
    reach = 1.25 * budget.abs().max().item() or 1.0
    side = min(_MAP_SIDE, max(9, math.isqrt(_MAP_VALUES // original.numel()))) // 2 * 2 + 1
    # An end point may be a hair past the boundary, so each is the centre of a cell.
    centres = torch.stack([(basis * (end - original)).sum((1, 2, 3)) for end in ends])
    xs, ys = (_grid(reach, side, exact) for exact in centres.T)
    states, outputs, draws = [], [], RandomStream("map")
    for number, y in enumerate(ys):
        progress(number / len(ys), "Drawing the decision map")
        row = (original + xs.view(-1, 1, 1, 1) * basis[0] + y * basis[1]).clamp(0, 1)
        logits = defense.logits(row, draws)
        states.append(defense.layout.state(logits, trace.subject.labels.expand(len(xs))).tolist())
        outputs.append(logits.argmax(1).tolist())
    return DecisionMap(
        *(basis, xs.tolist(), ys.tolist(), states, outputs),
        budget=[(x, y) for x, y in budget.tolist()],
        origin=original,
    )


def _grid(reach: float, side: int, exact: Tensor) -> Tensor:
    points = torch.cat([torch.linspace(-reach, reach, side), exact])
    return points.round(decimals=6).unique()


def _furthest(attempt: Attempt, original: Tensor) -> Tensor:
    """Its end point. An attack that gave up returns the original, so then its best attempt."""
    within = [step for step in attempt.steps if is_within_budget(step)]
    if within and torch.equal(attempt.end.image, original):
        return min(within, key=lambda step: step.margin).image
    return attempt.end.image


def _plane(directions: list[Tensor]) -> Tensor:
    """Gram-Schmidt, with noise standing in for a direction that is zero or adds nothing."""
    noise = torch.randn(2, *directions[0].shape, generator=seeded_generator("plane")).sign()
    basis: list[Tensor] = []
    for direction in [*directions, *noise]:
        for unit in basis:
            direction = direction - (direction * unit).sum() * unit
        if direction.norm() > 1e-5 and len(basis) < 2:
            basis.append(direction / direction.norm())
    return torch.stack([*basis, 0 * basis[0]][:2])


def gallery_outcomes(duel: Duel, progress: Progress) -> Iterator[dict[str, list[State]]]:
    """Where each attack leaves each gallery image, a few more images at a time.

    Each image is attacked alone, as `compare` does it: a batch rounds and draws otherwise.
    """
    samples = gallery_samples(duel.defense)
    marks: dict[str, list[State]] = {attack: [] for attack in duel.attacks}
    for number, sample in enumerate(samples, 1):
        watch = part_of(progress, number - 1, len(samples))
        for attack, states in marks.items():
            states.append(State(int(_outcome(duel, sample, attack, watch).verdict.state)))
        if number % _MARKS_AT_A_TIME == 0 or number == len(samples):
            yield {ATTACKS[attack].title: list(states) for attack, states in marks.items()}


def _outcome(duel: Duel, sample: Sample, attack: str, progress: Progress) -> AttackResult:
    def watch(_: float, stage: str) -> None:
        progress(0, "Marking the gallery")

    defense = duel.defense.open()
    if defense.is_randomized(sample.image[None]):  # Only a trace draws as a trace does.
        watch(0, "")
        return _begin(duel, sample, attack, progress=watch).result
    return run_attack(defense, sample.image, sample.label, **duel.settings(attack), progress=watch)
