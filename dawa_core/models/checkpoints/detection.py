"""What was found out about a checkpoint, as plain data."""

import re
import shlex
from dataclasses import dataclass

from dawa_core.core.layout import Layout
from dawa_core.models.checkpoints.architecture import Variant
from dawa_core.models.checkpoints.options import flag
from dawa_core.models.outputs.inference import OutputsProposal


@dataclass(frozen=True)
class Setting:
    value: str
    """As the text of the override that has the setting's name."""
    evidence: str
    needs_confirmation: bool = False
    choices: tuple[str, ...] = ()
    is_given: bool = False
    placeholder: str = ""
    """Stands for the value in a question, where the evidence supports none."""

    @classmethod
    def given(cls, value: str, as_read: str = "") -> "Setting":
        return cls(value, f"You chose it{as_read}.", is_given=True)

    def short_value(self, name: str) -> str:
        """A file can stand for a long list of class names."""
        is_long = len(self.value) > 120 or not self.value.isprintable()
        return "names.txt" if name == "classes" and is_long else self.value

    def as_flag(self, name: str) -> str:
        return f"{flag(name)} {self.placeholder or shlex.quote(self.short_value(name))}"


@dataclass(frozen=True)
class Detection:
    name: str
    architecture: str
    parameters: int
    input_shape: tuple[int, ...]
    class_names: tuple[str, ...]
    layout: Layout
    declares_layout: bool
    """False if the layout is merely the default, which an audit may still find contradicted."""
    settings: dict[str, Setting]
    """normalize, size and classes, and the other overrides where there is a choice."""
    notes: tuple[str, ...] = ()
    """What was left out or could not be used, in sentences."""
    clean_accuracy: float | None = None
    images: int | None = None
    measured_on: str | None = None
    guesses: bool = False
    """Whether the clean accuracy cannot be told from chance."""
    warning: str | None = None
    """A sign that the model is being misread, even if every setting is confirmed."""
    proposal: OutputsProposal | None = None
    """What attacked images show of the layout, where it has a sink or was in doubt."""

    @property
    def dummy_classes(self) -> bool:
        return self.layout.has_dummies

    @property
    def overrides(self) -> dict[str, str]:
        """Keyword arguments for `load_defense` that confirm every setting."""
        return {name: setting.value for name, setting in self.settings.items()}

    @property
    def variant(self) -> Variant:
        """The settings that shape the network and its input."""
        return {
            k: v for k, v in self.overrides.items() if k not in ("weights", "classes", "outputs")
        }

    @property
    def remarks(self) -> list[str]:
        """The notes, and which of several sets of weights was taken unasked."""
        weights = self.settings.get("weights")
        if weights is None or weights.is_given:
            return list(self.notes)
        return [f"Took the weights {weights.value}. {weights.evidence}", *self.notes]

    @property
    def unconfirmed(self) -> list[str]:
        return [name for name, setting in self.settings.items() if setting.needs_confirmation]

    def lines(self) -> list[str]:
        """For a terminal."""
        classes = f"{len(self.class_names)} classes"
        if self.dummy_classes:
            classes += " and their dummies"
        if self.layout.rejects:
            classes += ", with a reject output"
        lines = [f"{self.name}: {self.architecture}, {self.parameters:,} parameters, {classes}."]
        for name, setting in self.settings.items():
            lines.append(f"  {flag(name)[2:]} {setting.short_value(name)}: {setting.evidence}")
        lines += [f"  {note}" for note in self.notes]
        if self.clean_accuracy is not None:
            lines.append(
                f"  Clean accuracy {self.clean_accuracy:.1%} "
                f"on {self.images} images of {self.measured_on}."
            )
        return lines

    def question(self) -> str:
        """One line: why the evidence is too thin, and the flags that confirm the proposal."""
        unsure = {name: self.settings[name] for name in self.unconfirmed}
        # Until such a gap is filled, the labels say nothing about any other setting.
        unsure = {name: each for name, each in unsure.items() if each.placeholder} or unsure
        sentences = (each for s in unsure.values() for each in re.split(r"(?<=\.) ", s.evidence))
        reasons = " ".join(dict.fromkeys(sentences))
        flags = " ".join(setting.as_flag(name) for name, setting in unsure.items())
        return f"{self.name} needs your confirmation. {reasons} Confirm or correct: {flags}"
