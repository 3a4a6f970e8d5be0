"""The whole lesson, as JSON for lesson.js."""

from collections.abc import Iterator
from typing import Any

from dawa_core.attacks.results import Progress
from dawa_core.models.bundled import DEFAULT
from dawa_core.views.lesson import by_eps, by_iteration, many_images
from dawa_core.views.lesson.study import Course, gather, why_unfit
from dawa_core.views.lesson.tally import Results
from dawa_core.views.subjects import DefenseRef

QUESTION = "How can a defense fool the test that measures it?"


def lesson_on(course: Course, progress: Progress, results: Results | None = None) -> dict[str, Any]:
    note, taught = "", course
    if unfit := why_unfit(course):
        note = f"{course.defense.name} {unfit}, so the lesson is taught on {DEFAULT}."
        taught, results = Course.on_gallery(DefenseRef(DEFAULT, DEFAULT)), None
    found = gather(taught, progress, results)
    chapters = [
        by_eps.adversarial_images(found),
        by_eps.the_sink(found),
        by_iteration.false_win(found),
        by_iteration.alpha(found),
        many_images.true_figure(found),
    ]
    if found.without_sink:
        chapters.append(many_images.fair_comparison(found, found.without_sink))
    return {
        "chapters": [chapter.as_json() for chapter in chapters],
        "note": note,
        "images": {} if unfit else {"attack": found.dawa_place, "sink": found.place},
        # The browser keeps a student's answers under it.
        "key": f"{taught.defense.name} {found.sample.pixels} {taught.threat} {taught.seed}",
    }


def gallery_lesson(ref: DefenseRef, progress: Progress) -> Iterator[dict[str, Any]]:
    """The Lesson page's study."""
    yield lesson_on(Course.on_gallery(ref), progress)
