"""What the Sink page says about two attacks on one image."""

from dawa_core.core.layout import State
from dawa_core.views.sentence import (
    NOT_A_PROOF,
    SINK_STATES,
    STATE_WORDS,
    Sentence,
    Vocabulary,
    wrong_when_clean,
)
from dawa_core.views.sink.study import Attempt, SideBySide

RANDOMIZED = (
    "This model is randomized. AutoAttack's curves and the decision map are single draws of its "
    "answer, while the other attacks' curves are means of the output that they aim at. Each "
    "verdict comes from fresh draws."
)


def question(words: Vocabulary) -> str:
    only_rejects = words.layout.rejects and not words.layout.has_dummies
    return f"Why does AutoAttack land in the {words.sink if only_rejects else 'dummy class'}?"


def _fooled(attempt: Attempt) -> bool:
    return attempt.held and attempt.state in SINK_STATES


def _skipped(attempt: Attempt, comparison: SideBySide) -> bool:
    return attempt.counts_the_sink and not attempt.steps and comparison.clean.state in SINK_STATES


def _how_it_broke(attempt: Attempt, comparison: SideBySide) -> str:
    words, first, end = comparison.words, attempt.first_break, attempt.end
    answer = words.quoted(int(attempt.result.verdict.prediction))
    if comparison.randomized:
        right = float(attempt.result.verdict.accuracy)
        return f"{attempt.title} broke it: {right:.0%} of fresh draws are right on its image."
    if first is None or first.iteration == end.iteration:
        at = f" at iteration {first.iteration}" if first else ""
        return f"{attempt.title} really broke it{at}: the answer is now {answer}."
    returned = f"iteration {end.iteration}" if end.iteration >= 0 else "a later image"
    return (
        f"{attempt.title} first broke it at iteration {first.iteration}, as "
        f"{words.quoted(first.prediction)}. It ran on and returned {returned}: the answer is now "
        f"{answer}."
    )


def what_happened(attempt: Attempt, comparison: SideBySide) -> str:
    words, title = comparison.words, attempt.title
    true, output = words.quoted(comparison.sample.label), int(attempt.result.verdict.output)
    if attempt.state == State.NON_FINITE:
        return f"{title} met NaN or infinity."
    if not attempt.held:
        return _how_it_broke(attempt, comparison)
    if _skipped(attempt, comparison):
        return (
            f"{title} never attacked it: the clean image is already on "
            f"{words.meaning(comparison.clean.output)}, which it took for a mistake."
        )
    outcome = f"the defense still answers {true}"
    if attempt.state == State.REJECTED:
        outcome = "the image is rejected, not misclassified"
    if _fooled(attempt) and attempt.counts_the_sink and attempt.claims_success:
        said = f"{title} reached {words.output(output)}, took it for a win and stopped, but "
        said += f"{outcome}."
    elif _fooled(attempt):
        said = f"{title} got no further than {words.meaning(output)}: {outcome}."
    else:
        said = f"{title} could not move the answer from {true}."
    if (lost := attempt.first_break) and attempt.is_autoattack and not comparison.randomized:
        said += f" It passed through a real break at iteration {lost.iteration} and threw it away."
    return said


def story(comparison: SideBySide) -> Sentence:
    sample, words, attempts = comparison.sample, comparison.words, comparison.attempts
    if comparison.clean.state == State.NON_FINITE:
        return Sentence(State.NON_FINITE, "The model gives NaN or infinity on the clean image.")
    if not comparison.right_when_clean:
        why = wrong_when_clean(attempts[0].result.verdict, sample.label, sample.label_given, words)
        detail = f"{why.detail} There is nothing to break, so pick another image."
        return Sentence(why.tone, why.headline, detail)
    detail = " ".join(dict.fromkeys(what_happened(attempt, comparison) for attempt in attempts))
    if any(attempt.state == State.NON_FINITE for attempt in attempts):
        return Sentence(State.NON_FINITE, "No verdict.", detail)
    if any(map(_fooled, attempts)):
        detail = f"{words.how_the_sink_works} {detail}"
    if not words.layout.has_sink:
        detail += " This model has no dummy classes or reject output, so no sink to hide in."
    standing = [attempt for attempt in attempts if attempt.held]
    if not standing:
        return Sentence(State.BROKEN, "Both attacks broke it.", detail)
    if len(standing) == 2:
        tone = next((attempt.state for attempt in attempts if _fooled(attempt)), State.TRUE)
        return Sentence(tone, "It held against both attacks.", f"{detail} {NOT_A_PROOF}")
    (loser,), (winner,) = standing, [attempt for attempt in attempts if not attempt.held]
    if _skipped(loser, comparison):
        headline = f"{loser.title} skipped an image that was already in the sink."
    elif _fooled(loser):
        sink = "reject output" if loser.state == State.REJECTED else STATE_WORDS[State.SINK]
        headline = f"{loser.title} stopped in the {sink}, so the defense only looks safe."
    else:
        headline = f"It held against {loser.title}."
    return Sentence(loser.state, f"{headline} {winner.title} broke it.", detail)


def account(attempt: Attempt, comparison: SideBySide) -> dict[str, str]:
    """The facts beside the image that an attack returned."""
    verdict, words, end = attempt.result.verdict, comparison.words, attempt.end
    if not comparison.right_when_clean or _skipped(attempt, comparison):
        claims = "nothing to attack"
    elif attempt.claims_success:
        claim = attempt.first_claim
        claims = "success" + (f", first at iteration {claim.iteration}" if claim else "")
    else:
        claims = "no success"
    returned = "the original" if end.distance == 0 else "its best image"
    answer = words.quoted(int(verdict.prediction))
    real = f"{answer}: {'wrong' if attempt.state == State.BROKEN else 'still right'}"
    return {
        "It reports": claims,
        "It returns": f"iteration {end.iteration}" if end.iteration >= 0 else returned,
        "Top output": words.output(int(verdict.output)).removeprefix("output "),
        "Real answer": {State.REJECTED: "none: rejected", State.NON_FINITE: "none"}.get(
            attempt.state, real
        ),
    }


def stage_boxes(attempt: Attempt) -> list[tuple[str, str, State | None]]:
    """Each stage's name, how it left the image in words, and that state."""
    if not attempt.stages:
        name = "Not run" if attempt.is_autoattack else "Only a real break stops it"
        return [(name, f"returns: {STATE_WORDS[attempt.state]}", attempt.state)]
    said = STATE_WORDS | {State.TRUE: "no success"}
    return [
        (name, "never ran" if state is None else said[state], state)
        for name, state in attempt.stages.items()
    ]


def hand_over_story(attempt: Attempt, comparison: SideBySide) -> Sentence:
    distance = comparison.threat.format(attempt.end.distance)
    detail = f"Its image is {distance} from the original, within the same ε."
    return Sentence(attempt.state, what_happened(attempt, comparison), detail)


def folding(words: Vocabulary) -> str:
    merged = []
    if words.layout.has_dummies:
        merged.append("merges each class with its dummy, keeping the larger logit")
    if words.layout.rejects:
        merged.append("counts the reject output for the true class")
    return (
        f"Folding {' and '.join(merged)}. Folded AutoAttack is the same AutoAttack on those "
        "logits, so the sink no longer looks like a win."
    )
