"""The words of a single-image audit."""

import math

from torch import Tensor

from dawa_core.attacks.registry import ATTACKS
from dawa_core.audit.export import allowed_levels
from dawa_core.audit.opening.anatomy import Anatomy
from dawa_core.audit.single import ImageAudit, Row
from dawa_core.core.findings import why_a_bound
from dawa_core.core.layout import State
from dawa_core.core.tensors import describe_shape
from dawa_core.support.text import duration
from dawa_core.views.sentence import (
    NOT_A_PROOF,
    SINK_STATES,
    Sentence,
    Vocabulary,
    wrong_when_clean,
)
from dawa_core.views.templating import amplified


def vocabulary(audit: ImageAudit) -> Vocabulary:
    return Vocabulary(audit.class_names, audit.layout)


def verdict_of(audit: ImageAudit) -> Sentence:
    verdict, words = audit.worst.verdict, vocabulary(audit)
    true, answer = words.quoted(audit.label), words.quoted(int(verdict.prediction))
    if verdict.non_finite:
        detail = "The model gave NaN or infinity, so this image counts as neither safe nor broken."
        return Sentence(State.NON_FINITE, "No verdict.", detail)
    if audit.misclassified:
        why = wrong_when_clean(verdict, audit.label, audit.label_given, words)
        return Sentence(why.tone, why.headline, f"{why.detail} It counts as not robust.")
    if audit.robust:
        codes = [finding.code for finding in audit.report.findings]
        bound = f" {why_a_bound(codes)}." if audit.report.black_box_bound else ""
        kept = f"answered {true} or rejected" if words.layout.rejects else f"kept answering {true}"
        detail = f"The defense {kept} within {audit.threat}.{bound} {NOT_A_PROOF}"
        return Sentence(State.TRUE, "No attack succeeded.", detail)
    detail = f"Within {audit.threat}, the defense's answer turns from {true} to {answer}."
    if verdict.state != State.BROKEN:
        detail = f"Within {audit.threat}, at most half of the defense's random draws stay right."
    return Sentence(State.BROKEN, "Broken.", detail)


def remarks(audit: ImageAudit) -> list[str]:
    """What else the reader should know, a sentence each."""
    said, threat, verdict = [], audit.threat, audit.worst.verdict
    if not audit.label_given:
        label = vocabulary(audit).quoted(audit.label)
        said.append(f"No label was given, so the model's likeliest class, {label}, stands in.")
    randomized = any(finding.code == "randomized" for finding in audit.report.findings)
    if randomized and not audit.misclassified:
        said.append(
            f"The model is randomized: {float(verdict.clean_accuracy):.0%} of fresh draws are "
            f"right on the original, and {float(verdict.accuracy):.0%} on the attacked image too."
        )
    if audit.robust and (audit.report.survivors or {}).get("decision"):
        said.append("A head was fooled, but a detector or a vote that was attacked too held.")
    if audit.smallest_eps == math.inf:
        said.append("No ε was found that breaks it.")
    elif audit.smallest_eps:
        said.append(f"The smallest ε found to break it is {threat.format(audit.smallest_eps)}.")
    own = audit.report.verdict
    if own.broken and own.clean_correct and own.prediction != verdict.prediction:
        before = vocabulary(audit).quoted(int(own.prediction))
        said.append(f"Before it was rounded to 8 bits for the PNG, the audit's image was {before}.")
    if audit.exported is not None and threat.norm == "Linf":
        levels = allowed_levels(threat.eps)
        said.append(
            f"The PNG moves no pixel by more than {levels} of 255 levels, and breaks it too."
        )
    elif audit.exported is None and verdict.broken and not audit.misclassified:
        said.append(
            "Only the float image breaks it: none in whole 8-bit levels did, so there is no PNG."
        )
    return said


def pictures(audit: ImageAudit) -> list[tuple[Tensor, str, State | None]]:
    """Each with its caption and its state. The attacked one is the PNG, where there is one."""
    verdict, words = audit.worst.verdict, vocabulary(audit)
    original = audit.image, f"Original: {words.name(int(verdict.clean_prediction))}", None
    if audit.misclassified:
        return [original]
    image = audit.worst.adversarial.view(audit.image.shape)
    kind = "Best attempt" if audit.robust else "Adversarial"
    return [
        original,
        (image, f"{kind}: {words.name(int(verdict.prediction))}", State(int(verdict.state))),
        (amplified(image, audit.image, audit.threat), "Change, amplified", None),
    ]


def diagram(anatomy: Anatomy) -> list[tuple[str, str, list[str]]]:
    """The model's parts in order, each with a few words and with the decisions that it takes."""
    resized = anatomy.core_input != anatomy.input_shape and len(anatomy.core_input) == 3
    before = [*anatomy.before, *([f"to {describe_shape(anatomy.core_input)}"] if resized else [])]
    core = [anatomy.core_in_words, f"{anatomy.weights:,} weights"]
    if anatomy.calls > 1:
        core.append(f"{anatomy.calls} calls")
    if anatomy.core_outputs != anatomy.outputs:
        core.append(f"{anatomy.core_outputs} outputs")
    heads = [f"Head {n + 1}" for n in range(anatomy.voters) if anatomy.voters + anatomy.gates > 1]
    gates = [f"Gate {n + 1}" for n in range(anatomy.gates)]
    return [
        ("Input", describe_shape(anatomy.input_shape), []),
        ("Pre-processing", ", ".join(before), []),
        ("Core", ", ".join(core), heads),
        ("Post-processing", ", ".join(anatomy.after), gates),
        ("Output", f"{anatomy.outputs} scores", []),
    ]


def outcome_of(row: Row, words: Vocabulary) -> str:
    if row.state is None:
        return f"cannot run. {row.note}"
    if row.state == State.BROKEN:
        return f"broken: {words.quoted(row.prediction)}"
    if row.state in SINK_STATES:
        return "held: rejected" if row.state == State.REJECTED else "held, in the dummy sink"
    return "held" if row.state == State.TRUE else "not finite"


def attack_rows(audit: ImageAudit) -> list[list[str]]:
    rows = [["Attack", "Outcome", "Margin", "Gradients", "Queries", "Time"]]
    for row in audit.rows:
        cost = [
            f"{row.margin:+.3g}",
            f"{row.gradients:,}",
            f"{row.queries:,}",
            duration(row.seconds),
        ]
        start = [ATTACKS[row.attack].title, outcome_of(row, vocabulary(audit))]
        rows.append(start + (cost if row.state is not None else [""] * len(cost)))
    return rows
