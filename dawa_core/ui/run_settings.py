"""What a page asks of a run, and the `dawa bench` arguments that do it."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from dawa_core.core.threat import Threat
from dawa_core.models.checkpoints.options import SETTINGS, flag
from dawa_core.support.errors import DawaError
from dawa_core.views.audit.report import eps_argument
from dawa_core.views.subjects import DefenseRef


@dataclass(frozen=True)
class RunSettings:
    """Where a value is None or empty, that of `dawa bench` applies."""

    defenses: list[str]
    data: str
    attacks: list[str]
    eps: list[float]
    limit: int
    seed: int
    norm: str = "Linf"
    c: list[float] = field(default_factory=list)
    overrides: dict[str, str] = field(default_factory=dict)
    """How to open the defenses that are not bundled."""
    disguise: str | None = None
    level: str | None = None
    chunk: int | None = field(default=None, compare=False)
    """It changes no result, so two runs that differ only here are the same run."""
    full: bool = False

    @property
    def budgets(self) -> list[str]:
        """Each ε, as people write it."""
        return [eps_argument(Threat(self.norm, eps)) for eps in self.eps]

    @property
    def cells(self) -> int:
        return len(self.defenses) * len(self.attacks) * len(self.eps) * max(1, len(self.c))

    def arguments(self, out: Path) -> list[str]:
        """Of `dawa bench`."""
        options = {
            "data": self.data,
            "attacks": ",".join(self.attacks),
            "norm": self.norm,
            "limit": self.limit,
            "seed": self.seed,
            **self.overrides,
            "disguise": self.disguise,
            "level": self.level,
            "chunk": self.chunk,
        }
        words = [f"--defense={source}" for source in self.defenses]
        words += [f"--eps={budget}" for budget in self.budgets]
        words += [f"--c={c}" for c in self.c]
        words += [f"{flag(name)}={value}" for name, value in options.items() if value is not None]
        if self.full:
            words.append("--full")
        return [*words, f"--out={out}"]


def shared_overrides(defenses: list[DefenseRef]) -> dict[str, str]:
    """One run opens all its defenses in one way."""
    ways = {ref.overrides for ref in defenses if not ref.is_bundled}
    if len(ways) > 1:
        raise DawaError("Run uploaded models and those that the server offers separately.")
    return {name: str(value) for way in ways for name, value in way}


def from_version_1(arguments: list[str]) -> RunSettings:
    """Version 1 of launch.json stored the arguments themselves, each as --name=value."""
    values: dict[str, list[str]] = defaultdict(list)
    for word in arguments:
        name, _, value = word.removeprefix("--").partition("=")
        values[name.replace("-", "_")].append(value)
    last = {name: given[-1] for name, given in values.items()}
    norm = last.get("norm", "Linf")
    return RunSettings(
        defenses=values["defense"],
        data=last["data"],
        attacks=last["attacks"].split(","),
        eps=[Threat.of(text, norm).eps for text in values["eps"]],
        limit=int(last["limit"]),
        seed=int(last["seed"]),
        norm=norm,
        c=[float(text) for text in values["c"]],
        overrides={name: last[name] for name in SETTINGS if name in last},
        disguise=last.get("disguise"),
        level=last.get("level"),
        chunk=int(last["chunk"]) if "chunk" in last else None,
        full="full" in last,
    )
