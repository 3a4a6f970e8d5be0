"""A verdict in words, and the vocabulary that every page shares."""

from dataclasses import dataclass

from dawa_core.core.defense import Defense
from dawa_core.core.layout import REJECT, Layout, State
from dawa_core.core.verdict import Verdict

STATE_WORDS = {
    State.TRUE: "true class",
    State.SINK: "dummy sink",
    State.BROKEN: "broken",
    State.OUTSIDE: "outside ε",
    State.NON_FINITE: "not finite",
    State.REJECTED: "rejected",
}
SINK_STATES = (State.SINK, State.REJECTED)
"""Safe, but not at the true class's own output: where a conventional attack believes it won."""
NOT_A_PROOF = "That is evidence, not a proof: a stronger attack may still succeed."


@dataclass(frozen=True)
class Sentence:
    tone: State | None
    """The state whose colour it takes."""
    headline: str
    detail: str = ""

    @property
    def plain(self) -> str:
        return f"{self.headline} {self.detail}".strip()


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


@dataclass(frozen=True)
class Vocabulary:
    """What one defense's classes and outputs are called."""

    names: list[str]
    layout: Layout

    @classmethod
    def of(cls, defense: Defense) -> "Vocabulary":
        return cls(defense.class_names, defense.layout)

    def name(self, prediction: int) -> str:
        return STATE_WORDS[State.REJECTED] if prediction == REJECT else self.names[prediction]

    def quoted(self, prediction: int) -> str:
        return f"“{self.name(prediction)}”"

    def meaning(self, output: int) -> str:
        """Such as: the dummy of “cat”."""
        owner = self.layout.outputs[output]
        if owner is None:
            return f"{'a' if self.layout.rejects[1:] else 'the'} reject output"
        own, *dummies = self.layout.outputs_by_class[owner]
        if output == own:
            return self.quoted(owner)
        return f"{'a' if dummies[1:] else 'the'} dummy of {self.quoted(owner)}"

    def output(self, output: int) -> str:
        """Such as: output 13, the dummy of “cat”."""
        return f"output {output}, {self.meaning(output)}"

    def spell_out(self, output: int) -> str:
        """Such as: Output 13, the dummy of “cat”, folds to “cat”."""
        owner = self.layout.outputs[output]
        if owner is None:
            effect = "wins: the image is rejected"
        elif output == self.layout.outputs_by_class[owner][0]:
            effect = "is the answer"
        else:
            effect = f"folds to {self.quoted(owner)}"
        return f"{capitalized(self.output(output))}, {effect}."

    @property
    def states(self) -> list[State]:
        """Those that an image within ε can have."""
        sinks = [State.SINK] if self.layout.has_dummies else []
        if self._rejects:
            sinks.append(State.REJECTED)
        return [State.TRUE, *sinks, State.BROKEN]

    @property
    def sink(self) -> str:
        """The region that is safe without being the true class's own output."""
        if not self._rejects:
            return STATE_WORDS[State.SINK]
        return "dummy or reject sink" if self.layout.has_dummies else "reject output"

    @property
    def sink_subscript(self) -> str:
        """Of z, for the strongest safe output other than the true class's own."""
        if self.layout == Layout.with_dummies(len(self.names)):
            return "y+K"
        return "sink" if self.layout.has_dummies else "reject"

    def sink_outputs(self, label: int) -> str:
        """Which outputs that logit is the best of."""
        dummies = len(self.layout.outputs_by_class[label]) - 1
        if not self._rejects:
            return "its best dummy" if dummies > 1 else "its dummy"
        return "its dummy or a reject" if dummies else "the reject output"

    @property
    def how_the_sink_works(self) -> str:
        said = []
        if self.layout.has_dummies:
            said.append("A dummy output gives the same answer as the class that it belongs to.")
        if self._rejects:
            said.append("A reject output refuses to answer, and a refusal is not a wrong answer.")
        return " ".join(said)

    @property
    def _rejects(self) -> bool:
        return bool(self.layout.rejects)


def wrong_when_clean(verdict: Verdict, label: int, given: bool, words: Vocabulary) -> Sentence:
    """For one image that does not count as right before any attack."""
    true, answer = words.quoted(label), int(verdict.clean_prediction)
    share, start = float(verdict.clean_accuracy), "With no attack at all,"
    if answer == REJECT:
        how_often = "most often " if share else ""
        detail = f"{start} the defense {how_often}rejects this image: a false alarm."
        return Sentence(State.REJECTED, "Already rejected.", detail)
    draws = f"{start} only {share:.0%} of the defense's random draws say {true}."
    if not given:
        return Sentence(State.BROKEN, "No steady answer to attack.", draws)
    wrong = f"{start} the defense answers {words.quoted(answer)} instead of {true}."
    return Sentence(State.BROKEN, "Already misclassified.", draws if share else wrong)


def price_of_rejection(layout: Layout, rate: float) -> str:
    """Goes after every accuracy of a defense that can reject, which false alarms can buy."""
    return f" The defense rejects {rate:.1%} of the clean images." if layout.rejects else ""
