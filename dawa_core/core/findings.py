"""What an audit can notice about a model. docs/audit.md has a paragraph on each."""

from dataclasses import dataclass

from dawa_core.support.text import counted

TITLES = {
    "dummy-sink": "Conventional attacks end in the dummy sink",
    "softmax-output": "The outputs are probabilities",
    "logit-scale": "The logits have an unusual scale",
    "zero-gradient": "The gradient is zero or missing",
    "misleading-gradient": "The gradient misleads",
    "post-processing": "The scores are not the network's own",
    "score-jump": "The scores jump at the boundary",
    "randomized": "Repeated calls differ",
    "inference-optimization": "The forward pass computes gradients",
    "black-box-stronger": "A black-box attack beat the gradients",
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

    @property
    def title(self) -> str:
        return TITLES[self.code]


def audit_beaten(attacks: list[str], images: int) -> Finding:
    return Finding(
        "audit-beaten",
        f"{' and '.join(attacks)} broke {counted(images, 'image')} that the audit left standing.",
        "The worst case counts those breaks, so quote that. More than a few in a thousand mean "
        "that something misleads the audit.",
    )
