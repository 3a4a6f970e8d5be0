"""The files of the static site: the lesson, and recorded runs for the Attack and Sink views."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from dawa_core.attacks.registry import ATTACKS
from dawa_core.attacks.results import AttackResult, Progress, part_of
from dawa_core.attacks.trace import Trace, trace_attack
from dawa_core.core.layout import State
from dawa_core.export.packing import pack, pack_recording, packed_plotly
from dawa_core.version import __version__
from dawa_core.views import style
from dawa_core.views.attack.replay import Replay
from dawa_core.views.attack.words import QUESTION as ATTACK_QUESTION
from dawa_core.views.lesson.lesson import QUESTION, lesson_on
from dawa_core.views.lesson.study import Course
from dawa_core.views.lesson.tally import ATTACKS_SHOWN
from dawa_core.views.sentence import Vocabulary
from dawa_core.views.sink import figures
from dawa_core.views.sink import words as sink_words
from dawa_core.views.sink.study import Duel, SideBySide, compare
from dawa_core.views.subjects import Sample
from dawa_core.views.templating import STYLE_SHEETS, render, render_part
from dawa_core.views.thumbnails import thumbnail

INDEX, RECORDINGS = "index.html", "recordings"
File = tuple[str, bytes]
"""Its path within the site, and its content."""


def site_files(courses: Sequence[Course], progress: Progress) -> Iterator[File]:
    """One at a time, as they are computed. The index comes last."""
    catalogue = []
    for number, course in enumerate(courses):
        watch = part_of(progress, number, len(courses))
        catalogue.append((yield from _defense_files(number, course, watch)))
    yield _script("plotly", packed_plotly())
    index = render(
        "site.html",
        catalogue=catalogue,
        attacks={name: ATTACKS[name].title for name in ATTACKS_SHOWN},
        questions={"lesson": QUESTION, "attack": ATTACK_QUESTION},
        style_sheets=STYLE_SHEETS,
        version=__version__,
    )
    yield INDEX, index.encode()


def _defense_files(
    number: int, course: Course, progress: Progress
) -> Generator[File, None, dict[str, Any]]:
    """Returns the defense's entry in the site's catalogue."""
    words, parts = Vocabulary.of(course.defense.open()), len(course.samples) + 3
    duel = Duel(course.defense, threat=course.threat, seed=course.seed)
    results: dict[str, list[AttackResult]] = {name: [] for name in ATTACKS_SHOWN}
    thumbnails = []
    for place, sample in enumerate(course.samples):

        def watch(done: float, _: str, place: int = place) -> None:
            progress((place + done) / parts, f"Recording image {place + 1} of {parts - 3}")

        seen = next(compare(duel, sample, watch))
        yield _script(f"{number}-{place}-sink", pack(_sink_view(seen)))
        runs = {attempt.attack: (attempt.steps, attempt.result) for attempt in seen.attempts}
        states = {}
        for name in ATTACKS_SHOWN:
            trace = _trace(duel, sample, name)
            steps, result = runs.get(name) or (list(trace), trace.result)
            recording = Replay(trace, steps, result, sample.label_given).recording()
            yield _script(f"{number}-{place}-{name}", pack_recording(recording))
            results[name].append(result)
            states[ATTACKS[name].title] = State(int(result.verdict.state))
        thumbnails.append(thumbnail(sample, words.names, states, not seen.right_when_clean))
    lesson = lesson_on(course, part_of(progress, parts / 3 - 1, parts / 3), results)
    yield _script(f"{number}-lesson", pack(lesson))
    right = [bool(result.verdict.clean_correct) for result in results["dawa"]]
    lead = f"Under each image, {', '.join(ATTACKS[name].title for name in ATTACKS_SHOWN)}:"
    settings = f"{course.threat}, seed {course.seed}."
    if not all(sample.label_given for sample in course.samples):
        settings += " Where an image has no label, the model's likeliest class stands in."
    return {
        "name": course.defense.name,
        "settings": settings,
        "thumbnails": thumbnails,
        "opening": dict.fromkeys(("attack", "sink"), right.index(any(right))) | lesson["images"],
        "legend": render_part("legend", lead, words.states),
        "sinkQuestion": sink_words.question(words),
    }


def _trace(duel: Duel, sample: Sample, attack: str) -> Trace:
    return trace_attack(duel.defense.open(), sample.image, sample.label, **duel.settings(attack))


def _sink_view(seen: SideBySide) -> dict[str, Any]:
    scale = figures.logit_range(seen.attempts)
    panels = {
        "plane": figures.margin_plane(seen),
        "map": figures.decision_map(seen),
        "alignment": figures.alignment(seen),
    }
    drawn = {name: panel.figure for name, panel in panels.items() if panel.figure} | {
        attempt.attack: figures.logit_trace(attempt, scale, seen.words) for attempt in seen.attempts
    }
    return {
        "markup": render("site_sink.html", seen=seen, panels=panels, say=sink_words),
        "figures": {name: style.as_json(figure) for name, figure in drawn.items()},
    }


def _script(name: str, packed: str) -> File:
    return f"{RECORDINGS}/{name}.js", f'document.currentScript.packed = "{packed}";\n'.encode()
