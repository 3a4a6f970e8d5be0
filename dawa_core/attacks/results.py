"""What the library gives back for an attack, and how a caller follows its progress."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dawa_core.attacks.outcomes import Outcomes
from dawa_core.core.tensors import mean_of
from dawa_core.core.threat import Threat
from dawa_core.support.text import counted

Progress = Callable[[float, str], None]
"""Called with the share done and the stage's name. Raising from it cancels the run."""


def no_progress(done: float, stage: str) -> None:
    """For callers who do not watch."""


def span(progress: Progress, start: float, end: float) -> Progress:
    return lambda done, stage: progress(start + done * (end - start), stage)


def part_of(progress: Progress, index: float, count: float) -> Progress:
    return span(progress, index / count, (index + 1) / count)


@dataclass(frozen=True)
class Provenance:
    """What is needed to repeat a run."""

    defense: str
    weight_hash: str
    images: int
    pixel_hash: str
    settings: dict[str, Any]
    device: str
    """The one that really computed."""
    versions: dict[str, str]
    outputs: str
    """The output layout, as `--outputs` takes it."""


class TargetedCounts(NamedTuple):
    """Of images that are right when clean. Each count is a part of the one before."""

    attacked: int
    broken: int
    """Given any wrong class."""
    reached: int
    """Given their target."""


@dataclass(eq=False, repr=False, kw_only=True)
class AttackResult(Outcomes):
    """An attack's outcomes as the library gives them, on the device of the input."""

    provenance: Provenance

    def __repr__(self) -> str:
        settings, images = self.provenance.settings, counted(self.provenance.images, "image")
        figures = f"robust accuracy {self.robust_accuracy:.1%}"
        if self.black_box_bound:
            figures += " (a black-box bound)"
        figures += f", clean accuracy {self.clean_accuracy:.1%}"
        if self.clean_rejection_rate > 0:
            figures += f", rejected when clean {self.clean_rejection_rate:.1%}"
        lines = [
            f"{settings['attack']} on {self.provenance.defense!r}, {images}, "
            f"{Threat(settings['norm'], settings['eps'])}",
            figures,
        ]
        if self.findings:
            lines.append(f"findings: {', '.join(finding.code for finding in self.findings)}")
        if self.warnings:
            lines.append(counted(len(self.warnings), "warning"))
        return "<" + "\n ".join(lines) + ">"

    @property
    def targeted(self) -> TargetedCounts | None:
        """How many images reached their target, apart from how many broke. None with no target."""
        if (reached := self.details.get("reached_target")) is None:
            return None
        attacked = self.verdict.clean_correct
        counted = attacked, attacked & self.verdict.broken, reached
        return TargetedCounts(*(int(images.sum()) for images in counted))

    @property
    def stage_accuracy(self) -> dict[str, float]:
        """AutoAttack's refereed accuracy after each stage, or under each alone."""
        stages = {k: v for k, v in self.details.items() if k.startswith("accuracy:")}
        return {k.removeprefix("accuracy:"): mean_of(v) for k, v in stages.items()}

    @property
    def adbd(self) -> float | None:
        """RayS's mean distance to the boundary, over the images whose label it ever changed."""
        distances = self.details.get("boundary_distance")
        if distances is None or self.provenance.settings["early_stop"]:
            return None
        return mean_of(distances[distances.isfinite()])
