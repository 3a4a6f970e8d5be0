"""What the Attack page says. Each sentence describes one iterate, and names any other."""

from dataclasses import dataclass

from dawa_core.attacks.results import AttackResult
from dawa_core.attacks.steps import Step
from dawa_core.core.layout import Layout, State
from dawa_core.core.threat import NORM_SYMBOLS, Threat
from dawa_core.core.verdict import Verdict
from dawa_core.support.text import counted
from dawa_core.views.sentence import NOT_A_PROOF, Sentence, Vocabulary, capitalized

QUESTION = "What does DAWA do, step by step?"
_SURE = "On a randomized model, a success must hold in draw after draw."


@dataclass(frozen=True)
class Narrator:
    attack: str
    words: Vocabulary
    label: int
    target: int | None
    threat: Threat
    randomized: bool

    def before_a_break(self, step: Step) -> Sentence:
        if step.broken and self.randomized:
            detail = f"The mean of the draws says {self.words.quoted(step.prediction)}. {_SURE}"
            return Sentence(None, f"{_moment(step)}: not surely broken yet.", detail)
        if step.broken:
            return Sentence(None, f"{_moment(step)}: too close to call.", self._lead(step))
        detail = self._lead(step)
        if step.iteration == 0:
            detail = f"It has random noise within {self.threat}. {detail} Press Step or Play."
        return Sentence(step.state, f"{_moment(step)}: {self._where(step)}.", detail)

    def first_break(self, step: Step, verdict: Verdict) -> Sentence:
        change = f"{self.words.quoted(self.label)} became {self.words.quoted(step.prediction)}"
        headline = f"{self.attack} broke it at iteration {step.iteration}: {change}."
        if not step.iteration:
            headline = f"Noise alone broke it: {change}."
        distance = f"{NORM_SYMBOLS[self.threat.norm]} {self.threat.format(step.distance)}"
        said = [self.words.spell_out(step.output), f"The referee confirms it, at {distance}."]
        if self.randomized:
            said[1] = f"In the referee's fresh draws, {float(verdict.accuracy):.0%} are right."
        if self.target == step.prediction:
            said[0] = "That is the target."
        elif self.target is not None:
            target = self.words.quoted(self.target)
            headline = f"The target {target} was missed: at iteration {step.iteration}, {change}."
            said[0] = "Any wrong class is a break, so the attack stops here all the same."
        return Sentence(State.BROKEN, headline, " ".join(said))

    def after_a_break(self, step: Step, first_break: Step) -> Sentence:
        result = f"The attack's result is its first break, at iteration {first_break.iteration}."
        headline = f"{_moment(step)}: {self._where(step)}."
        return Sentence(step.state, headline, f"{self._lead(step)} {result}")

    def with_nothing_to_break(self, step: Step, why: Sentence) -> Sentence:
        here = f" {_moment(step)}: {self._where(step)}." if step.iteration >= 0 else ""
        tone = why.tone if why.tone == step.state else None
        return Sentence(tone, why.headline, f"{why.detail} It is not robust.{here}")

    def at_the_end(self, last: Step, closest: Step, result: AttackResult) -> Sentence:
        """Of a run with no sure break. The referee has judged `closest`, the lowest margin."""
        verdict, tried = result.verdict, counted(last.iteration, "iteration")
        if verdict.non_finite:
            return Sentence(None, "No verdict.", "The model gave NaN or infinity on the way.")
        ends = f"{_moment(last)}, the last: {self._where(last)}."
        if not verdict.robust:
            right = f", where {float(verdict.accuracy):.0%} of fresh draws are right"
            detail = f"Its margin was lowest at iteration {closest.iteration}"
            detail += f"{right * self.randomized}. {ends}"
            tone = State.BROKEN if last.broken else None
            return Sentence(tone, f"{self.attack} broke it within {tried}.", detail)
        if result.warnings:
            detail = "The gradient was zero at every step, so this shows nothing."
            return Sentence(None, f"{self.attack} could not move.", f"{detail} Try the Audit page.")
        where = "not surely broken" if last.broken else self._where(last)
        lowest = f"The margin was lowest at iteration {closest.iteration}: {closest.margin:.2f}."
        if self.randomized:
            lowest += f" There, {float(verdict.accuracy):.0%} of fresh draws are right."
        return Sentence(
            None if last.broken else last.state,
            f"It held for {tried} of {self.attack}, and ends {where}.",
            f"{lowest} {NOT_A_PROOF}",
        )

    def in_a_recording(self, step: Step) -> Sentence:
        """For attacks that are not the loop: only the image that they return is judged."""
        headline = f"{capitalized(step.stage)}, iteration {step.iteration}: {self._where(step)}."
        outside = step.state == State.OUTSIDE
        return Sentence(step.state, headline, "It proves nothing." if outside else self._lead(step))

    def on_return(self, end: Step, result: AttackResult) -> Sentence:
        if result.verdict.non_finite:
            return Sentence(None, "No verdict.", "The model gave NaN or infinity on the way.")
        answer = self.words.spell_out(int(result.verdict.output))
        if not result.robust:
            tone = State.BROKEN if end.broken else None
            return Sentence(tone, f"{self.attack} broke it.", f"{answer} The referee confirms it.")
        if result.self_reported_accuracy == 0:
            return Sentence(end.state, f"{self.attack} reports a success, but it held.", answer)
        return Sentence(end.state, f"It held against {self.attack}.", f"{answer} {NOT_A_PROOF}")

    def _where(self, step: Step) -> str:
        answer = self.words.quoted(step.prediction)
        if step.state == State.BROKEN and self.target is not None:
            return f"on {answer}, {'the' if step.prediction == self.target else 'not the'} target"
        return {
            State.TRUE: f"on the true class, {answer}",
            State.SINK: "in the dummy sink",
            State.REJECTED: "rejected",
            State.BROKEN: f"on a wrong class, {answer}",
            State.OUTSIDE: "outside ε",
            State.NON_FINITE: "at NaN or infinity",
        }[step.state]

    def _lead(self, step: Step) -> str:
        if step.state == State.NON_FINITE:
            return "The model's logits are not finite."
        leader = capitalized(self.words.meaning(step.output))
        if step.broken:
            return f"{leader} leads every safe output by {abs(step.margin):.2f}."
        lead = f"{leader} leads {self.words.quoted(step.runner_up_class)} by {step.margin:.2f}"
        return lead + {
            State.SINK: ", so the answer is still right.",
            State.REJECTED: ", so the defense gives no answer, and no wrong one.",
        }.get(step.state, ".")


def _moment(step: Step) -> str:
    return {-1: "The clean image", 0: "The random start"}.get(
        step.iteration, f"Iteration {step.iteration}"
    )


def captions(
    words: Vocabulary, clean: Step, label: int, threat: Threat, weighs: bool, draws: int
) -> dict[str, str]:
    """The player's fixed words, by the name of the part that shows each."""
    sink = words.sink_outputs(label)
    alpha = f"DAWA's weight on the true class. The rest goes to {sink}."
    if not weighs:
        alpha = "The weight that DAWA would put on the true class. This attack does not use it."
    if clean.z_dummy is None:
        who = "this class has no dummy" if words.layout.has_sink else "this model has no sink"
        alpha = f"No α and no sink logit: {who}, so DAWA is plain MIFPE."
    dummies = ": each class above its dummy" if words.layout.has_dummies else ""
    return {
        "sinkSubscript": words.sink_subscript,
        "sinkName": sink,
        "alphaNote": alpha,
        "norm": NORM_SYMBOLS[threat.norm],
        "normNote": ", the largest pixel change" if threat.norm == "Linf" else " distance",
        "draws": f"Each value is the mean of {draws} random draws." if draws > 1 else "",
        "barsTitle": f"Logits, from the lowest{dummies}",
    }


def how_to_read(words: Vocabulary) -> str:
    """Markdown. A model without a sink gets the paper's case, for comparison."""
    choice = "PGD"
    if not words.layout.has_sink:
        choice = "PGD and a defense with dummies"
        words = Vocabulary(words.names, Layout.with_dummies(len(words.names)))
    sink = rf"\mathit{{{words.sink_subscript}}}"
    return rf"""
A defense with a **sink** has more outputs than its $K$ classes. {words.how_the_sink_works}
Training teaches attacked images to land there, where an attack that only asks for "not $y$", the
true class, believes that it has won.

An image is **broken** only when the **runner-up**, the best logit of any other class, beats both
$z_y$ and $z_{{{sink}}}$, the best logit in the sink. DAWA pushes both down, with most of its
weight on whichever is ahead:

$$\alpha = \operatorname{{sigmoid}}\big(c\,(z_y - z_{{{sink}}})\big)$$

$$\text{{loss}} = \alpha\,\mathrm{{CE}}(s,\,y) + (1-\alpha)\,\mathrm{{CE}}(s,\,{sink})$$

Here $s$ is the logits, divided by the gap between the top two, and $\mathrm{{CE}}$ is
cross-entropy. With more than two safe outputs, the weights are a softmax over all of them. No pixel
may move by more than $\varepsilon$. The first break is the attack's result; the plots go on so that
you can see where it was heading. Choose {choice} to watch an attack settle for the sink.
"""
