"""The chapters in which the student moves ε. Each outcome is worded from the measurement."""

from markupsafe import Markup

from dawa_core.attacks.steps import Step
from dawa_core.core.layout import State
from dawa_core.views.lesson.chapter import Chapter, Slide, Solution, prose, subject_of
from dawa_core.views.lesson.outcomes import (
    NO_VERDICT,
    standing,
    top_score_choice,
    top_score_choices,
)
from dawa_core.views.lesson.study import SHORT_RUN, Material, levels_of
from dawa_core.views.sentence import SINK_STATES, Vocabulary

_SLIDER = "ε, the largest change"


def _slide(level: float, step: Step, found: Material, words: Vocabulary, answer: Solution) -> Slide:
    return Slide(
        position=f"{level:g} of 255",
        sentence=standing(step, words, f"At ε = {level:g}" if level else "With no attack"),
        subject=subject_of(step, found.sample.image, found.sample.label, words),
        answer=answer,
    )


def adversarial_images(found: Material) -> Chapter:
    ends, words = found.first_attacks, found.first_words
    needed = next((level for level, step in ends.items() if step.broken), None)
    question = "How large an ε will the attack need to get a wrong answer?"
    right = 2 if needed is None else (needed > 2) + (needed > 8)
    slides = [
        _slide(level, step, found, words, Solution(question, right, [_first_moral(level, needed)]))
        for level, step in ends.items()
    ]
    model = "an ordinary, undefended network"
    caption = (
        f"The scores of {found.first_victim.name}. Blue is the right class, and red the best "
        "wrong one."
    )
    if found.first_victim == found.course.defense:
        model = "this defense"
        caption += " The next step explains the other bars."
    return Chapter(
        name="Attacks",
        title="A change that you can hardly see",
        paragraphs=[
            prose(
                "An image classifier has one <b>output</b> for each class. It gives each a "
                "<b>score</b>, and answers with the highest. Here, {model} looks at a small "
                "picture of the class {true}.",
                model=model,
                true=words.quoted(found.sample.label),
            ),
            prose(
                "An <b>attack</b> nudges every pixel in the direction that hurts the right answer "
                "most. Pixel values run from 0 to 255, and none may move by more than a limit "
                "called <var>ε</var> (epsilon)."
            ),
        ],
        choices=["2 or less", "More than 2, up to 8", "More than 8"],
        before=slides[0],
        slider=_SLIDER,
        slides=slides,
        opening=list(ends).index(needed) if needed else len(slides) - 1,
        caption=caption,
    )


def _first_moral(level: float, needed: float | None) -> Markup:
    lead = "This attack found no wrong answer. A picture that gets one"
    if needed and level < needed:
        lead = f"Here the answer is not wrong yet. It is from ε = {needed:g} on, and such a picture"
    elif needed:
        lead = f"A change of {needed:g} in 255 was enough. Such a picture"
    return prose(
        "{lead} is an <b>adversarial image</b>: we say that the attack has <b>broken</b> the "
        "image. Move <var>ε</var>, and see when you begin to notice the change.",
        lead=lead,
    )


def the_sink(found: Material) -> Chapter:
    words, label = found.comparison.words, found.sample.label
    true, asked = words.quoted(label), levels_of(found.course.threat)
    slides = []
    for level, step in found.pgd.items():
        question = f"What will happen at ε = {level:g}?"
        answer = Solution(question, top_score_choice(step), [_sink_moral(level, step)])
        slides.append(_slide(level, step, found, words, answer))
    trick = prose(
        "This one gives each class a spare output, its <b>dummy</b>. Both mean the same: if the "
        "dummy of {true} has the top score, the answer is still {true}.",
        true=true,
    )
    if words.layout.rejects:
        trick = prose("This one has more outputs than classes. {how}", how=words.how_the_sink_works)
    rows = ", each class's own output above its dummy" if words.layout.has_dummies else ""
    return Chapter(
        name="The sink" if words.layout.rejects else "The dummy",
        title="A defense with a spare output",
        paragraphs=[
            prose(
                "A <b>defense</b> is a classifier that is built to withstand attacks. {trick}",
                trick=trick,
            ),
            prose(
                "We attack it with <b>PGD</b> (projected gradient descent), the classic attack. "
                "PGD has one aim: to push the score of {true} off the top.",
                true=true,
            ),
        ],
        choices=top_score_choices(label, words),
        before=slides[0],
        slider=_SLIDER,
        slides=slides,
        opening=list(found.pgd).index(asked),
        asked=f"ε = {asked:g}",
        caption=f"The scores of {found.course.defense.name}{rows}. Blue is {true}, and amber "
        f"{words.sink_outputs(label)}. PGD takes up to {SHORT_RUN} steps.",
    )


def _sink_moral(level: float, step: Step) -> Markup:
    if not level:
        lead = "At ε = 0 no pixel may move, so this is the clean image."
    elif step.state in SINK_STATES:
        lead = "PGD did what it set out to do, and gained nothing."
    elif step.broken:
        lead = f"At ε = {level:g} PGD got past the spare output, to a wrong answer."
    elif step.state == State.TRUE:
        lead = f"At ε = {level:g} PGD could not push the true class off the top."
    else:
        lead = NO_VERDICT
    return prose(
        "{lead} The spare output is there to catch attacks as a drain catches water, so it is "
        "called the <b>sink</b>.",
        lead=lead,
    )
