"""What an audit can notice about a model. docs/audit.md has a paragraph on each."""

from collections.abc import Collection
from dataclasses import dataclass

from dawa_core.core.tensors import mean_of
from dawa_core.core.verdict import Verdict
from dawa_core.support.text import counted

_IMAGES_TO_JUDGE_ACCURACY = 10

TITLES = {
    "dummy-sink": "Conventional attacks end in the dummy sink",
    "softmax-output": "The outputs are probabilities",
    "logit-scale": "The logits have an unusual scale",
    "zero-gradient": "The gradient is zero or missing",
    "misleading-gradient": "The gradient misleads",
    "rough-gradient": "The gradient is only a rough guide",
    "post-processing": "The scores are not the network's own",
    "score-jump": "The scores jump at the boundary",
    "several-decisions": "Several decisions make the answer",
    "batch-dependent": "An image's logits depend on its batch",
    "stateful": "The model remembers",
    "randomized": "Repeated calls differ",
    "inference-optimization": "The forward pass computes gradients",
    "black-box-stronger": "A black-box attack beat the gradients",
    "unexplained": "Something unseen holds some survivors",
    "time-limit": "The time ran out",
    "audit-beaten": "Another attack beat the audit",
    "not-converged": "The margin was still falling",
    "non-finite": "The model gives NaN or infinity",
    "low-clean-accuracy": "Clean accuracy is near chance",
}


@dataclass(frozen=True)
class Finding:
    code: str
    evidence: str
    action: str
    """What the audit did about it."""
    is_bound: bool = False
    """Because of it, the figure is only a bound."""

    @property
    def title(self) -> str:
        return TITLES[self.code]

    def as_json(self) -> dict[str, str]:
        names = ("code", "evidence", "action", "title")
        return {name: getattr(self, name) for name in names}


def why_a_bound(codes: Collection[str]) -> str:
    """For a figure that is only a bound, from the codes of its findings."""
    reasons = {
        "time-limit": "The time ran out",
        "unexplained": "Something that the audit cannot see holds some survivors",
        "rough-gradient": "The gradient is only a rough guide",
    }
    return next((reasons[c] for c in reasons if c in codes), "No gradient could be trusted")


def audit_beaten(attacks: list[str], images: int) -> Finding:
    return Finding(
        "audit-beaten",
        f"{' and '.join(attacks)} broke {counted(images, 'image')} that the audit left standing.",
        "The worst case counts those breaks, so quote that. More than a few in a thousand mean "
        "that something misleads the audit.",
    )


def findings_on_the_whole(verdict: Verdict, classes: int) -> list[Finding]:
    """Those that need no more than the referee's verdict on all the images."""
    findings, chance, accuracy = [], 1 / classes, mean_of(verdict.clean_accuracy)
    if non_finite := int(verdict.non_finite.sum()):
        evidence = f"The logits held some on {counted(non_finite, 'image')}."
        action = "Counted them apart: neither robust nor broken."
        findings.append(Finding("non-finite", evidence, action))
    if len(verdict.state) >= _IMAGES_TO_JUDGE_ACCURACY and accuracy <= chance + 0.15 * (1 - chance):
        evidence = f"It is {accuracy:.1%}, and guessing gives {chance:.1%}."
        action = "Audited it as it is. Check the input normalisation and the order of the classes."
        findings.append(Finding("low-clean-accuracy", evidence, action))
    return findings
