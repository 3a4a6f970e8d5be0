"""What each method minimises, in its first phase and in its sink phase."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dawa_core.core.layout import Layout
from dawa_core.support.errors import DawaError

MART_WEIGHT = 6.0
MART_START_SPREAD = 0.001
CONSISTENCY_TEMPERATURE = 0.5

Logits = tuple[Tensor, Tensor]
"""Of the clean images, which may be none where no term reads them, and of the attacked ones."""


@dataclass(frozen=True)
class Sink:
    """The extra outputs that the last phase sends attacked images to."""

    layout: Callable[[int], Layout]
    clean_weight_on_true: float
    """The true output's share of a clean image's label. The sink has the rest."""
    attacked_weight_on_true: float

    def cross_entropy(
        self, clean: Tensor, adversarial: Tensor, labels: Tensor, layout: Layout
    ) -> Tensor:
        """The mean over both versions of each image, under their soft labels."""
        true = layout.first_output(labels)
        sink = layout.safe(labels).scatter(1, true[:, None], False).int().argmax(1)

        def soft(logits: Tensor, on_true: float) -> Tensor:
            return torch.lerp(F.cross_entropy(logits, sink), F.cross_entropy(logits, true), on_true)

        on_clean = soft(clean, self.clean_weight_on_true)
        return (on_clean + soft(adversarial, self.attacked_weight_on_true)) / 2


DUCAT = Sink(Layout.with_dummies, clean_weight_on_true=0.75, attacked_weight_on_true=0.0)
# A reject output names no class, so the true one keeps a share, or robustness would fade away.
REJECTION = Sink(Layout.with_reject, clean_weight_on_true=1.0, attacked_weight_on_true=0.25)


def mart_terms(clean: Tensor, adversarial: Tensor, labels: Tensor) -> Tensor:
    """MART's boosted margin and weighted KL. As in DUCAT's code, the dummy counts as a rival."""
    log_clean, log_adversarial = clean.log_softmax(1), adversarial.log_softmax(1)
    rival = log_adversarial.scatter(1, labels[:, None], -torch.inf).argmax(1, keepdim=True)
    # log(1 - p_rival) as the log-sum of all the others, which stays finite as p_rival nears 1.
    boost = -log_adversarial.scatter(1, rival, -torch.inf).logsumexp(1)
    divergence = F.kl_div(log_adversarial, log_clean, reduction="none", log_target=True).sum(1)
    doubt = 1 - log_clean.gather(1, labels[:, None])[:, 0].exp()
    return (boost + MART_WEIGHT * doubt * divergence).mean()


def consistency_term(adversarial: Tensor) -> Tensor:
    """Jensen-Shannon divergence between the batch's halves: two views of the same images."""
    views = (adversarial / CONSISTENCY_TEMPERATURE).log_softmax(1).unflatten(0, (2, -1))
    middle = views.logsumexp(0) - math.log(2)
    return (views.exp() * (views - middle)).sum(2).mean()


@dataclass(frozen=True)
class Objective:
    """Cross-entropy on the attacked images, plus the method's own terms."""

    attacked: bool = True
    views: int = 1
    reads_clean: bool = False
    ensemble: bool = False
    """The logits are N x predictors x K, and each predictor has a cross-entropy of its own."""
    extra: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """The method's own terms, from the clean logits, the attacked ones and the labels."""

    def cross_entropy(self, adversarial: Tensor, labels: Tensor) -> Tensor:
        if self.ensemble:
            return torch.stack([F.cross_entropy(z, labels) for z in adversarial.unbind(1)]).sum()
        return F.cross_entropy(adversarial, labels)


OBJECTIVES = {
    "undefended": Objective(attacked=False),
    "pgd-at": Objective(),
    "mart": Objective(reads_clean=True, extra=mart_terms),
    "consistency": Objective(views=2, extra=lambda _, attacked, __: consistency_term(attacked)),
    "self-ensemble": Objective(attacked=False, ensemble=True),
}


@dataclass(frozen=True)
class Method:
    base: str
    """The method of the first phase."""
    sink: Sink | None = None

    @property
    def objective(self) -> Objective:
        return OBJECTIVES[self.base]

    def loss(
        self, together: Logits, apart: Logits, labels: Tensor, layout: Layout, trains_sink: bool
    ) -> Tensor:
        """The sink's labels read the logits `together`, and every other term those `apart`."""
        if self.sink and trains_sink:
            loss = self.sink.cross_entropy(*together, labels, layout)
        else:
            loss = self.objective.cross_entropy(apart[1], labels)
        return loss + self.objective.extra(*apart, labels) if self.objective.extra else loss

    def weights(self) -> list[float]:
        """The numbers that shape the losses."""
        weights = [MART_WEIGHT, MART_START_SPREAD, CONSISTENCY_TEMPERATURE]
        if self.sink:
            weights += [self.sink.clean_weight_on_true, self.sink.attacked_weight_on_true]
        return weights

    def layout(self, num_classes: int) -> Layout:
        return (self.sink.layout if self.sink else Layout.plain)(num_classes)


METHODS = {
    **{name: Method(name) for name in OBJECTIVES},
    **{f"{name}+ducat": Method(name, DUCAT) for name in OBJECTIVES if OBJECTIVES[name].attacked},
    "pgd-at+reject": Method("pgd-at", REJECTION),
}


def find_method(name: str) -> Method:
    if name not in METHODS:
        raise DawaError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    return METHODS[name]
