"""Everything that the lesson shows is measured here, before the student sees any of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dawa_core.attacks.results import Progress, part_of, span
from dawa_core.attacks.run import run_attack
from dawa_core.attacks.steps import Step
from dawa_core.attacks.trace import trace_attack
from dawa_core.bench.recorded import measured
from dawa_core.core.defense import Defense
from dawa_core.core.referee import verify
from dawa_core.core.threat import Threat
from dawa_core.views.lesson.tally import ATTACKS_SHOWN, Results, Tally
from dawa_core.views.sentence import SINK_STATES, Vocabulary
from dawa_core.views.sink.opening import false_win_place, overrated_place
from dawa_core.views.sink.study import Duel, SideBySide, compare
from dawa_core.views.subjects import DefenseRef, Sample, gallery_samples, stacked

LEVELS = (0, 1, 2, 4, 8, 16)
"""The values of ε that the student can choose, in 1/255."""
SHARPNESS = (0.1, 0.5, 1.0, 2.0, 4.0, 10.0, 100.0)
"""The values of c that the student can choose."""
SHORT_RUN = 20
_UNDEFENDED = DefenseRef("cifar10/undefended", "cifar10/undefended")


@dataclass(frozen=True)
class Course:
    """What the lesson is to be taught on."""

    defense: DefenseRef
    samples: tuple[Sample, ...]
    threat: Threat = Threat()  # noqa: RUF009 - frozen
    seed: int = 0

    @classmethod
    def on_gallery(cls, ref: DefenseRef) -> "Course":
        return cls(ref, gallery_samples(ref))


@dataclass(frozen=True)
class Material:
    course: Course
    place: int
    dawa_place: int
    """The same image, unless DAWA breaks only another one that fools AutoAttack."""
    first_victim: DefenseRef
    """An undefended model of the same classes, or else the defense itself."""
    first_words: Vocabulary
    first_attacks: dict[float, Step]
    """Where an attack leaves the image on that model, by ε in 1/255."""
    pgd: dict[float, Step]
    comparison: SideBySide
    dawa: dict[float, list[Step]]
    """Its first iterates, by c."""
    tally: Tally
    is_recorded: bool
    """The tally is that of a recorded run on test images, and not of the course's own."""
    without_sink: Tally | None
    """Of a defense that is trained on the same data with no sink."""

    @property
    def sample(self) -> Sample:
        return self.course.samples[self.place]

    @property
    def dawa_sample(self) -> Sample:
        return self.course.samples[self.dawa_place]


def gather(course: Course, progress: Progress, results: Results | None = None) -> Material:
    """`results` spares attacking all the images again."""
    ref, samples = course.defense, course.samples
    duel = Duel(ref, threat=course.threat, seed=course.seed)
    recorded = _recorded(ref.source) if course.threat == Threat() else None
    parts = 3 if recorded or results else 4
    choosing, comparing, attacking = (part_of(progress, n, parts) for n in range(3))

    def fools_pgd(sample: Sample) -> bool:
        end = _end(ref.open(), sample, "pgd", levels_of(course.threat), course.seed)
        return end.state in SINK_STATES

    place = false_win_place(duel, samples, choosing, suits=fools_pgd)
    comparison = next(compare(duel, samples[place], comparing))
    other = None
    if comparison.attempts[1].held:
        other = overrated_place(duel, samples, span(attacking, 0, 0))
    dawa_place = place if other is None else other

    sample, victim = samples[place], _first_victim(course, samples[place])
    levels = sorted({*LEVELS, levels_of(course.threat)})
    pgd, dawa = {}, {}
    for number, level in enumerate(levels):
        attacking(number / len(levels) / 3, "Attacking it with PGD")
        pgd[level] = _end(ref.open(), sample, "pgd", level, course.seed)
    for number, c in enumerate(SHARPNESS):
        attacking((1 + 2 * number / len(SHARPNESS)) / 3, "Attacking it with DAWA")
        dawa[c] = list(_opening(course, samples[dawa_place], c))

    if recorded:
        tally, plain = recorded, _recorded(f"{ref.source.partition('/')[0]}/pgd-at")
    else:
        results = results or _attack_all(course, part_of(progress, 3, parts))
        tally, plain = Tally.of_results(results), None
    return Material(
        course=course,
        place=place,
        dawa_place=dawa_place,
        first_victim=victim,
        first_words=Vocabulary.of(victim.open()),
        first_attacks=_first_attacks(victim.open(), sample, course.seed),
        pgd=pgd,
        comparison=comparison,
        dawa=dawa,
        tally=tally,
        is_recorded=bool(recorded),
        without_sink=plain,
    )


def levels_of(threat: Threat) -> float:
    return round(threat.eps * 255, 4)


def _recorded(source: str) -> Tally | None:
    """Of a bundled defense, if its recorded runs have every attack that the lesson speaks of."""
    line = measured(source)
    is_whole = line and all(map(line.score, (*ATTACKS_SHOWN, "audit")))
    return Tally.of_line(line) if line and is_whole else None


def why_unfit(course: Course) -> str:
    """What keeps its defense from showing the effect. Empty if nothing does."""
    defense, (images, labels) = course.defense.open(), stacked(course.samples)
    if not defense.layout.has_sink:
        return "has no dummy classes and no reject output"
    if not course.threat.eps:
        return "cannot be attacked at ε = 0"
    if defense.is_randomized(images):
        return "answers at random"
    if not verify(defense, images, labels, images).clean_correct.any():
        return "gets none of these images right"
    return ""


def _first_victim(course: Course, sample: Sample) -> DefenseRef:
    own, plain = course.defense.open(), _UNDEFENDED.open()
    alike = own.class_names == plain.class_names and sample.image.shape == _UNDEFENDED.shape
    is_right = alike and int(plain.predict(sample.image)) == sample.label
    return _UNDEFENDED if is_right else course.defense


def _first_attacks(defense: Defense, sample: Sample, seed: int) -> dict[float, Step]:
    ends: dict[float, Step] = {}
    for level in LEVELS:
        end = _end(defense, sample, "dawa", level, seed)
        # A break within a smaller ε is one within this ε too.
        ends[level] = next((step for step in (end, *ends.values()) if step.broken), end)
    return ends


def _end(defense: Defense, sample: Sample, attack: str, level: float, seed: int) -> Step:
    """The first break, or else the last iterate."""
    trace = trace_attack(defense, sample.image, sample.label, attack, level / 255, SHORT_RUN, seed)
    step = trace.clean
    for step in trace if level else ():
        if step.first_success:
            break
    return step


def _opening(course: Course, sample: Sample, c: float) -> Iterator[Step]:
    """The Attack page's run of DAWA, until a little after its first break."""
    options: dict[str, Any] = {"eps": course.threat.eps, "seed": course.seed, "c": c}
    last = None
    for step in trace_attack(course.defense.open(), sample.image, sample.label, **options):
        yield step
        if step.first_success:
            last = max(SHORT_RUN, step.iteration + 5)
        if step.iteration == last:
            return


def _attack_all(course: Course, progress: Progress) -> Results:
    subject = course.defense.open(), *stacked(course.samples)
    options: dict[str, Any] = {"eps": course.threat.eps, "seed": course.seed}
    return {
        name: [run_attack(*subject, name, **options, progress=part_of(progress, number, 3))]
        for number, name in enumerate(ATTACKS_SHOWN)
    }
