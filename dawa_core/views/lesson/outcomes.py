"""Where an attack leaves one image: as a sentence, and as the student's choice."""

from dawa_core.attacks.steps import Step
from dawa_core.core.layout import State
from dawa_core.views.sentence import Sentence, Vocabulary, capitalized

NO_VERDICT = "The model gave NaN or infinity."
_CHOICE_OF = {State.TRUE: 0, State.SINK: 1, State.REJECTED: 1, State.BROKEN: 2}


def standing(step: Step, words: Vocabulary, lead: str) -> Sentence:
    top, answer = capitalized(words.meaning(step.output)), words.quoted(step.prediction)
    headline, detail = {
        State.TRUE: (f"the answer is {answer}, which is right", ""),
        State.SINK: (f"the answer is still {answer}", f"{top} has the top score."),
        State.REJECTED: ("the image is rejected", "That is no answer, so it is not a wrong one."),
        State.BROKEN: (f"the answer is {answer}, which is wrong", "The image is broken."),
    }.get(step.state, ("there is no verdict", NO_VERDICT))
    return Sentence(step.state, f"{lead}, {headline}.", detail)


def top_score_choices(label: int, words: Vocabulary) -> list[str]:
    return [
        f"{words.quoted(label)} has the top score",
        f"{capitalized(words.sink_outputs(label))} takes the top score",
        "A wrong class takes the top score",
    ]


def top_score_choice(step: Step) -> int | None:
    return _CHOICE_OF.get(step.state)
