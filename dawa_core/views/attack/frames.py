"""A trace as frames for the browser: one real iteration each, computed when it is asked for."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dawa_core.attacks.gradient import GradientAttack
from dawa_core.attacks.registry import ATTACKS
from dawa_core.attacks.results import AttackResult
from dawa_core.attacks.steps import Step
from dawa_core.attacks.trace import Trace, trace_attack
from dawa_core.core.layout import State
from dawa_core.core.referee import verify
from dawa_core.core.threat import Threat
from dawa_core.core.verdict import Verdict
from dawa_core.support.errors import DawaError
from dawa_core.support.text import finite_json
from dawa_core.views import style
from dawa_core.views.attack.figures import attack_figure, logit_bars, print_labels
from dawa_core.views.attack.words import Narrator, captions
from dawa_core.views.sentence import STATE_WORDS, Sentence, Vocabulary, wrong_when_clean
from dawa_core.views.subjects import DefenseRef, Sample
from dawa_core.views.templating import amplified, png_url, tone

MAX_STEPS = 1000
_MAX_FRAME_VALUES = 32_000_000
"""Pixel values in all frames together, which bounds what one visitor can ask for."""


@dataclass(frozen=True)
class Scene:
    defense: DefenseRef
    sample: Sample
    attack: str
    threat: Threat
    steps: int
    seed: int
    c: float
    nu: float
    target: int | None = None

    def trace(self) -> Trace:
        attack, sample = ATTACKS[self.attack], self.sample
        assert isinstance(attack, GradientAttack)
        most = _MAX_FRAME_VALUES // (attack.most_runs * sample.image.numel()) - 1
        if self.steps > most:
            raise DawaError(f"On images this large the page draws at most {most} iterations a run.")
        return trace_attack(
            *(self.defense.open(), sample.image, sample.label, self.attack),
            *(self.threat.eps, self.steps, self.seed),
            norm=self.threat.norm,
            c=self.c,
            nu=self.nu,
            target=self.target,
        )


class Frames:
    """A frame holds all that the screen shows of one iterate: numbers, pictures and words."""

    def __init__(self, source: Scene | Trace, label_given: bool = True) -> None:
        if isinstance(source, Scene):
            label_given, source = source.sample.label_given, source.trace()
        self.trace, self.attack, self.threat = source, source.attack, source.attack.threat
        self.image, self.label = source.subject.original[0], int(source.subject.labels)
        self.steps: int = getattr(self.attack, "steps", 0)
        aims = getattr(self.attack, "target", None)
        self.target = None if aims is None else int(torch.as_tensor(aims))
        self.words = Vocabulary.of(source.job.defense)
        self.narrator = Narrator(
            *(self.attack.title or "The attack", self.words, self.label, self.target),
            *(self.threat, source.job.model.randomized),
        )
        self._coming: Iterator[Step] = source
        self.frames: list[dict[str, Any]] = []
        self.done = False
        self._last = self._closest = self.trace.clean
        self._first_break: Step | None = None
        self._nothing_to_break: Sentence | None = None
        clean = self._referee(self.image)
        if not clean.clean_correct and not clean.non_finite:
            why = wrong_when_clean(clean, self.label, label_given, self.words)
            self._nothing_to_break = why

    def setup(self) -> dict[str, Any]:
        """What the player needs once, beside the frames."""
        threat, clean, words = self.threat, self.trace.clean, self.words
        has_sink, is_linf = clean.z_dummy is not None, threat.norm == "Linf"
        weighs, draws = getattr(self.attack, "uses_alpha", False), self.trace.model.passes
        target = "" if self.target is None else f"Target: {words.name(self.target)}"
        return {
            "clean": self._frame(clean, self._describe(clean)),
            "steps": self.steps,
            "unit": "/255" if is_linf else "",
            "has": {"sink": has_sink, "linf": is_linf},
            "captions": captions(words, clean, self.label, threat, weighs, draws)
            | {"target": target},
            "legend": [(tone(state), STATE_WORDS[state]) for state in words.states],
            "figure": style.as_json(attack_figure(threat, self.steps, has_sink)),
            "print": print_labels(threat, words),
        }

    def recording(self) -> dict[str, Any]:
        """The whole run as JSON, which `Player.show` in player.js plays with no server."""
        while not self.done:
            self.advance(len(self.frames) + 1, math.inf)
        return {"setup": self.setup(), "frames": self.frames}

    def advance(self, frames: int, seconds: float) -> None:
        """Compute until there are this many frames, or the time is up."""
        deadline = time.monotonic() + seconds
        # The end of a run may be the end of the trace, which only asking for more reveals.
        while not self.done and (len(self.frames) < frames or self._at_end_of_run()):
            step = next(self._coming, None)
            if step is None:
                self._finish()
                return
            self._last = step
            if not self.frames or step.margin < self._closest.margin:
                self._closest = step
            sentence = self._confirm_break(step) or self._describe(step)
            self.frames.append(self._frame(step, sentence))
            if time.monotonic() > deadline and not self._at_end_of_run():
                return

    def _result(self) -> AttackResult:
        return self.trace.result

    def _at_end_of_run(self) -> bool:
        return bool(self.frames) and len(self.frames) % (self.steps + 1) == 0

    def _referee(self, image: Tensor) -> Verdict:
        judged = self.trace.job.defense, self.image, self.label, image.cpu()
        return verify(*judged, self.threat.eps, self.threat.norm, self.attack.seed)

    def _confirm_break(self, step: Step) -> Sentence | None:
        if not step.first_success or self._nothing_to_break:
            return None
        verdict = self._referee(step.image)
        if not verdict.broken:
            return None
        self._first_break = step
        return self.narrator.first_break(step, verdict)

    def _describe(self, step: Step) -> Sentence:
        if self._nothing_to_break:
            return self.narrator.with_nothing_to_break(step, self._nothing_to_break)
        if self._first_break and step.iteration > self._first_break.iteration:
            return self.narrator.after_a_break(step, self._first_break)
        return self.narrator.before_a_break(step)

    def _finish(self) -> None:
        if not (self._first_break or self._nothing_to_break):
            sentence = self.narrator.at_the_end(self._last, self._closest, self._result())
            self.frames[-1] = self._frame(self._last, sentence)
        self.done = True

    def _frame(self, step: Step, sentence: Sentence) -> dict[str, Any]:
        words, image = self.words, step.image.cpu()
        numbers = ("iteration", "z_true", "z_dummy", "runner_up", "alpha", "at_bound")
        frame = {name: getattr(step, name) for name in numbers} | {
            "distance": step.distance * self.threat.scale,
            "rival": words.name(step.runner_up_class),
            "output": step.output,
            "state": int(step.state),
            "tone": tone(step.state),
            "success": step is self._first_break,
            "image": png_url(image),
            "change": png_url(amplified(image, self.image, self.threat)),
            "bars": logit_bars(step, self.label, self.target, words),
            "answer": "The logits are not finite."
            if step.state == State.NON_FINITE
            else words.spell_out(step.output),
            "verdict": vars(sentence) | {"tone": tone(sentence.tone)},
        }
        return finite_json(frame)
