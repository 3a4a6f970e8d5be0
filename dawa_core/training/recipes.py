"""The training schedules, and the settings of one run."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from dawa_core.support.errors import DawaError
from dawa_core.training.objectives import find_method
from dawa_core.training.optimizers import Muon, Optimizer, Sgd

TRAINING_EPS = 8 / 255


@dataclass(frozen=True)
class Phase:
    epochs: int
    attack_steps: int
    attack_step_size: float
    learning_rate: float
    rate_factor: Callable[[float], float]
    """Share of the phase done -> share of the learning rate."""
    eps_ramp: float = 0.0
    """Share of the phase over which the attack's ε grows from zero."""
    trains_sink: bool = False

    def as_data(self) -> dict[str, object]:
        """With the schedule as its values, at the start, middle and end of each epoch."""
        moments = [epoch + part for epoch in range(self.epochs) for part in (0.01, 0.5, 0.99)]
        factors = [self.rate_factor(moment / self.epochs) for moment in moments]
        return {**vars(self), "rate_factor": factors}


@dataclass(frozen=True)
class Recipe:
    architecture: str
    optimizer: type[Optimizer]
    first: Phase
    late: Phase
    late_without_sink: bool
    """Whether a method with no sink runs the late phase too, on its own loss."""
    as_published: bool
    """No images held out, and MART with its authors' attack and separate passes."""
    half_precision: bool
    """Wherever the hardware is faster in it."""
    batch_size: int = 128


def _trapezoid(done: float) -> float:
    return min(done / 0.05, 1, (1 - done) / 0.7)


def _published(plateau: int, half_precision: bool) -> Recipe:
    """The rate falls to a tenth after the plateau, and again after the late phase's first epoch."""
    first = plateau + 4
    return Recipe(
        architecture="resnet18-bottleneck",
        optimizer=Sgd,
        first=Phase(first, 10, 2 / 255, 0.1, lambda done: 1 if done <= plateau / first else 0.1),
        late=Phase(26, 10, 2 / 255, 0.001, lambda done: 10 if done <= 1 / 26 else 1),
        late_without_sink=True,
        as_published=True,
        half_precision=half_precision,
    )


RECIPES = {
    "quick": Recipe(
        architecture="compact",
        optimizer=Muon,
        first=Phase(10, 2, 5 / 255, 0.03, _trapezoid, eps_ramp=0.2),
        late=Phase(2, 4, 3 / 255, 0.02, _trapezoid),
        late_without_sink=False,
        as_published=False,
        half_precision=True,
    ),
    "paper": _published(plateau=100, half_precision=False),
    "paper-short": _published(plateau=46, half_precision=True),
}


@dataclass(frozen=True)
class TrainingSettings:
    """What the user chose. `None` takes the recipe's value."""

    method: str
    recipe: str = "quick"
    architecture: str | None = None
    epochs: int | None = None
    dummy_epochs: int | None = None
    dummy_rate: float | None = None
    start_from: Path | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        has_sink = find_method(self.method).sink is not None
        if self.recipe not in RECIPES:
            raise DawaError(f"Unknown recipe {self.recipe!r}. Choose from {', '.join(RECIPES)}.")
        for name in ("epochs", "dummy_epochs", "dummy_rate"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise DawaError(f"{_flag(name)} must be above zero, not {value}.")
        for name in ("dummy_epochs", "dummy_rate", "start_from"):
            if getattr(self, name) and not has_sink:
                raise DawaError(
                    f"{_flag(name)} needs a +ducat or +reject method, not {self.method}."
                )
        if self.architecture and (self.architecture == "self-ensemble") != (
            self.method == "self-ensemble"
        ):
            raise DawaError("The self-ensemble method and architecture go only with each other.")
        for name in ("epochs", "architecture"):
            if getattr(self, name) and self.start_from:
                raise DawaError(f"--start-from replaces the first phase: leave out {_flag(name)}.")

    def phases(self) -> list[Phase]:
        recipe = RECIPES[self.recipe]
        has_sink = find_method(self.method).sink is not None
        first = replace(recipe.first, epochs=self.epochs or recipe.first.epochs)
        late = replace(
            recipe.late,
            epochs=self.dummy_epochs or recipe.late.epochs,
            learning_rate=self.dummy_rate or recipe.late.learning_rate,
            trains_sink=has_sink,
        )
        if self.start_from:
            return [late]
        return [first, late] if has_sink or recipe.late_without_sink else [first]

    def resolved(self) -> dict[str, object]:
        """What the method's and the recipe's names stand for in this run, as plain data."""
        recipe = RECIPES[self.recipe]
        constants = {name: n for name, n in vars(recipe.optimizer).items() if name.isupper()}
        return {
            "architecture": self.architecture or recipe.architecture,
            "optimizer": {"kind": recipe.optimizer.__name__, **constants},
            "phases": [phase.as_data() for phase in self.phases()],
            "loss weights": find_method(self.method).weights(),
            "ε": TRAINING_EPS,
            "batch size": recipe.batch_size,
            "precision": recipe.half_precision,
            "split": recipe.as_published,
        }

    def command(self, data: str, validate_on: str | None, out: Path) -> str:
        """The command for this run. Folders are left out, since cards are shared."""
        words = ["dawa", "train"]
        options = {**vars(self), "data": data, "validate_on": validate_on, "out": out}
        for name, value in options.items():
            if value is not None:
                words += [_flag(name), value.name if isinstance(value, Path) else str(value)]
        return shlex.join(words)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
