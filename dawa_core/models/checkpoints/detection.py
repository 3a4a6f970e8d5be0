"""What was found out about a checkpoint, as plain data."""

import shlex
from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    value: str
    """As the text of the override that has the setting's name."""
    evidence: str
    needs_confirmation: bool = False
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Detection:
    name: str
    architecture: str
    parameters: int
    outputs: int
    input_shape: tuple[int, ...]
    class_names: tuple[str, ...]
    settings: dict[str, Setting]
    """normalize, size and classes; activation, shortcut and stem where the family has a choice."""
    clean_accuracy: float | None = None
    images: int | None = None
    measured_on: str | None = None
    guesses: bool = False
    """Whether the clean accuracy cannot be told from chance."""

    @property
    def dummy_classes(self) -> bool:
        return self.outputs != len(self.class_names)

    @property
    def overrides(self) -> dict[str, str]:
        """Keyword arguments for `load_defense` that confirm every setting."""
        return {name: setting.value for name, setting in self.settings.items()}

    @property
    def unconfirmed(self) -> list[str]:
        return [name for name, setting in self.settings.items() if setting.needs_confirmation]

    def lines(self) -> list[str]:
        """For a terminal."""
        dummies = f"{len(self.class_names)} classes" + self.dummy_classes * " and their dummies"
        lines = [f"{self.name}: {self.architecture}, {self.parameters:,} parameters, {dummies}."]
        for name, setting in self.settings.items():
            lines.append(f"  {name} {_short(setting.value)}: {setting.evidence}")
        if self.clean_accuracy is not None:
            lines.append(
                f"  Clean accuracy {self.clean_accuracy:.1%} "
                f"on {self.images} images of {self.measured_on}."
            )
        return lines

    def question(self) -> str:
        """One line: why the evidence is too thin, and the flags that confirm the proposal."""
        unsure = {name: self.settings[name] for name in self.unconfirmed}
        reasons = " ".join(dict.fromkeys(setting.evidence for setting in unsure.values()))
        flags = " ".join(f"--{name} {shlex.quote(_short(s.value))}" for name, s in unsure.items())
        return f"{self.name} needs your confirmation. {reasons} Confirm or correct: {flags}"


def _short(value: str) -> str:
    """Only a list of class names gets this long, and a file can stand for it."""
    return value if len(value) <= 120 and value.isprintable() else "names.txt"
