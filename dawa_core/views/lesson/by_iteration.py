"""The chapters that follow one attack's iterations. Each is worded from the measurement."""

from markupsafe import Markup

from dawa_core.attacks.steps import Step
from dawa_core.core.goal import DEFAULT_C
from dawa_core.core.layout import State
from dawa_core.support.text import counted
from dawa_core.views.lesson import figures
from dawa_core.views.lesson.chapter import Chapter, Slide, Solution, prose, subject_of
from dawa_core.views.lesson.outcomes import (
    NO_VERDICT,
    standing,
    top_score_choice,
    top_score_choices,
)
from dawa_core.views.lesson.study import SHARPNESS, Material
from dawa_core.views.sentence import SINK_STATES, Sentence
from dawa_core.views.sink.study import Attempt, is_within_budget
from dawa_core.views.sink.words import stage_boxes, what_happened
from dawa_core.views.templating import render_part

_MOMENTS = (1, 2, 3, 5, 10, 20, 50)
_HOW_IT_ENDS = "How will AutoAttack end on this image?"


def false_win(found: Material) -> Chapter:
    seen, label = found.comparison, found.sample.label
    attempt, words = seen.attempts[0], seen.words
    steps = [step for step in attempt.steps if is_within_budget(step)]
    slides = [
        Slide(
            position=f"{step.iteration}",
            sentence=standing(step, words, f"At iteration {step.iteration}"),
            figure=figures.race(steps, shown, label, words),
            answer=Solution(_HOW_IT_ENDS, None, [_on_the_way(step)]),
        )
        for shown, step in enumerate(steps[:-1], 1)
        if shown == 1 or step.iteration in _MOMENTS
    ]
    if steps:
        before = Slide(figure=figures.race(steps, 1, label, words))
        after = Slide(figure=figures.race(steps, len(steps), label, words, returned=attempt.end))
        caption = "The image is broken only where the red line is on top."
    else:
        before = after = Slide(subject=subject_of(seen.clean, found.sample.image, label, words))
        caption = "The scores of the clean image."
    headline, answer = _autoattacks_ending(attempt)
    ending = Slide(
        position="the end",
        sentence=Sentence(attempt.state, headline, what_happened(attempt, seen)),
        figure=after.figure,
        subject=after.subject,
        stages=Markup(render_part("stages", stage_boxes(attempt))),
        answer=answer,
    )
    return Chapter(
        name="A false win",
        title="The standard test",
        paragraphs=[
            prose(
                "Papers measure a defense with <b>AutoAttack</b>: four strong attacks, run one "
                "after another. Each improves the image in many small steps, or <b>iterations</b>."
            ),
            prose(
                "AutoAttack knows nothing of the sink. If any other output is above {true}, it "
                "counts a win and goes on to the next image.",
                true=words.quoted(label),
            ),
        ],
        choices=[
            "With a wrong answer",
            "It counts a win, but the answer is not wrong",
            "It tries all four attacks, and gives up",
        ],
        before=before,
        slider="Iteration",
        slides=[*slides, ending],
        opening=len(slides),
        asked="the end",
        caption=f"{caption} At the end, a box shows what each of AutoAttack's attacks did.",
    )


def _on_the_way(step: Step) -> Markup:
    worth = "So far it has nothing to count."
    if step.broken:
        worth = "This image would be a real win."
    elif step.state in SINK_STATES:
        worth = "It would count this image as a win, though the answer is not wrong."
    return prose("AutoAttack is still running. {worth}", worth=worth)


def _autoattacks_ending(attempt: Attempt) -> tuple[str, Solution]:
    right: int | None
    if attempt.state == State.NON_FINITE:
        return "No verdict.", Solution(_HOW_IT_ENDS, None, [prose(NO_VERDICT)])
    lead = "On this image the sink did not fool it. Where it does,"
    if not attempt.held:
        right, headline = 0, "It really broke the image."
    elif not attempt.claims_success:
        right, headline = 2, "It failed, and says so."
    else:
        right, headline, lead = 1, "A false win.", "Afterwards"
        if not attempt.steps:
            lead = "The image starts in the sink, so none of the four attacks ran. Afterwards"
        elif None in attempt.stages.values():
            lead = "AutoAttack stopped early, so its other attacks never ran. Afterwards"
    moral = prose(
        "{lead} the defense is asked about the image, gives no wrong answer, and is credited with "
        "having withstood the standard test.",
        lead=lead,
    )
    return headline, Solution(_HOW_IT_ENDS, right, [moral])


def alpha(found: Material) -> Chapter:
    words, label = found.comparison.words, found.dawa_sample.label
    true, sink = words.quoted(label), words.sink_outputs(label)
    ends = {
        c: next((step for step in steps if step.first_success), steps[-1])
        for c, steps in found.dawa.items()
    }

    def slide(c: float) -> Slide:
        end, steps = ends[c], found.dawa[c]
        said = standing(end, words, f"After {counted(end.iteration, 'iteration')}")
        if end.first_success:
            change = f"{true} became {words.quoted(end.prediction)}"
            said = Sentence(end.state, f"DAWA broke it at iteration {end.iteration}: {change}.")
        question = f"With the same ε and c = {c:g}, what will happen?"
        return Slide(
            position=f"{c:g}",
            sentence=said,
            figure=figures.race(steps, len(steps), label, words, with_alpha=True),
            answer=Solution(question, top_score_choice(end), _sharpness_moral(c, ends)),
        )

    paragraphs = [
        prose(
            "A wrong class has to beat {true} <i>and</i> {sink}. So <b>DAWA</b>, the Dummy-Aware "
            "Weighted Attack, pushes both down.",
            true=true,
            sink=sink,
        ),
        prose(
            "It spends a share <var>α</var> (alpha) of its effort on {true}, and the rest on "
            "{sink}. At every iteration it sets <var>α</var> anew, so that most goes to whichever "
            "of the two is ahead. A number <var>c</var> sets how sharply.",
            true=true,
            sink=sink,
        ),
    ]
    if found.dawa_place != found.place:
        other = prose(
            "The image so far withstands the next attack too, as some images do. This step takes "
            "another one that AutoAttack leaves in the sink, of the class {true}.",
            true=true,
        )
        paragraphs.insert(0, other)
    return Chapter(
        name="DAWA",
        title="Push both down",
        paragraphs=paragraphs,
        choices=top_score_choices(label, words),
        before=Slide(figure=figures.race(found.dawa[DEFAULT_C], 1, label, words, with_alpha=True)),
        slider="c, how sharply α switches",
        slides=[slide(c) for c in SHARPNESS],
        opening=SHARPNESS.index(DEFAULT_C),
        asked=f"c = {DEFAULT_C:g}",
        caption="α is above 0.5 only while the blue line is above the amber one.",
    )


def _sharpness_moral(c: float, ends: dict[float, Step]) -> list[Markup]:
    needs = {each: end.iteration for each, end in ends.items() if end.first_success}
    if not needs:
        said = "On this image, no value of c gets a wrong answer."
    elif len(needs) == len(ends) and len(set(needs.values())) == 1:
        said = f"On this image, every value of c needs {counted(needs[c], 'iteration')}."
    else:
        quickest = min(needs, key=lambda each: needs[each])
        best = f"c = {quickest:g} needs {counted(needs[quickest], 'iteration')}"
        if c not in needs:
            said = f"On this image, c = {c:g} gets no wrong answer, and {best}."
        elif needs[c] == needs[quickest]:
            said = f"On this image, c = {c:g} needs {counted(needs[c], 'iteration')}, the fewest."
        else:
            said = f"On this image, c = {c:g} needs {counted(needs[c], 'iteration')}, and {best}."
    return [
        prose(
            "Move <var>c</var>, and watch <var>α</var>. A small <var>c</var> splits the effort "
            "evenly, and a large one gives it all to the leader."
        ),
        prose(
            "{said} One image cannot say which value is best. DAWA's usual one is {usual:g}.",
            said=said,
            usual=DEFAULT_C,
        ),
    ]
