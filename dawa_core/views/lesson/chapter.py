"""The parts of a lesson, as lesson.js shows them."""

from dataclasses import dataclass, field
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup
from torch import Tensor

from dawa_core.attacks.steps import Step
from dawa_core.core.threat import Threat
from dawa_core.support.text import finite_json
from dawa_core.views import style
from dawa_core.views.attack.figures import logit_bars
from dawa_core.views.sentence import Sentence, Vocabulary
from dawa_core.views.templating import amplified, png_url, tone


def prose(text: str, **values: object) -> Markup:
    """Our markup around other people's text."""
    return Markup(text).format(**values)


@dataclass(frozen=True)
class Solution:
    """The question as it stands for one figure, with that figure's tick and moral."""

    question: str
    right: int | None
    """The choice that the figure bears out, if it bears one out."""
    moral: list[Markup]


@dataclass(frozen=True, kw_only=True)
class Slide:
    """The figure at one position of a chapter's slider."""

    position: str = ""
    sentence: Sentence | None = None
    figure: go.Figure | None = None
    subject: dict[str, Any] | None = None
    """Pictures and bars, from `subject_of`."""
    stages: Markup = field(default_factory=Markup)
    answer: Solution | None = None

    def as_json(self) -> dict[str, Any]:
        said = self.sentence and vars(self.sentence) | {"tone": tone(self.sentence.tone)}
        figure = self.figure and style.as_json(self.figure)
        answer = self.answer and vars(self.answer)
        return vars(self) | {"sentence": said, "figure": figure, "answer": answer}


@dataclass(frozen=True, kw_only=True)
class Chapter:
    """One step of the lesson: read, predict, see."""

    name: str
    title: str
    paragraphs: list[Markup]
    choices: list[str]
    before: Slide
    """Shown until the student has predicted."""
    slider: str = ""
    slides: list[Slide]
    opening: int = 0
    """The slide that the student predicts."""
    asked: str = ""
    """Its setting in words, if other slides have other answers."""
    caption: str

    def as_json(self) -> dict[str, Any]:
        slides = [slide.as_json() for slide in self.slides]
        return finite_json(vars(self) | {"before": self.before.as_json(), "slides": slides})


def subject_of(step: Step, original: Tensor, label: int, words: Vocabulary) -> dict[str, Any]:
    image = step.image.cpu()
    return {
        "original": png_url(original),
        "change": png_url(amplified(image, original, Threat(eps=0))),
        "image": png_url(image),
        "tone": tone(step.state),
        "bars": logit_bars(step, label, None, words),
        "output": step.output,
    }
