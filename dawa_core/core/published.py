"""What somebody else has published about a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Published:
    """Nothing here was measured by this project. Accuracies are from 0 to 1."""

    source: str
    norm: str
    eps: float
    clean_accuracy: float
    robust_accuracy: float
    images: str
    """Those that it was measured on, as a phrase: "the 10,000 test images of CIFAR-10"."""
