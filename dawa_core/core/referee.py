"""The referee. No attack grades itself: this re-runs the untouched model in float32."""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dawa_core.core.defense import Defense, require_defense
from dawa_core.core.layout import REJECT, State, is_right, is_safe
from dawa_core.core.tensors import as_batch, check_range, mean_of
from dawa_core.core.threat import Threat
from dawa_core.support.batching import chunk_size
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream

FRESH_DRAWS = 10
BEYOND_LUCK = 0.75
"""Two equal attacks' accuracies on an image differ by more in under one case in 2,000."""


@dataclass(frozen=True)
class Verdict:
    """One value for each image. On a randomized model, "right" means in over half the draws."""

    linf: Tensor
    distance: Tensor
    """In the threat's own norm."""
    in_budget: Tensor
    """Within ε of the original, and in [0, 1]."""
    claimed: Tensor
    """Misclassified as handed in, whatever its distance."""
    broken: Tensor
    """Misclassified, and in budget."""
    robust: Tensor
    """Right when clean, and right or rejected when projected back into budget."""
    accuracy: Tensor
    """The share of fresh draws in which it is robust: 0 or 1 on a deterministic model."""
    clean_accuracy: Tensor
    clean_rejection: Tensor
    """The share of draws in which the clean image is rejected."""
    clean_prediction: Tensor
    output: Tensor
    """This and the rest describe the image once it is projected into budget."""
    prediction: Tensor
    """A class, or -1 if it is rejected."""
    margin: Tensor
    state: Tensor

    def __repr__(self) -> str:
        counts = {
            name: int(getattr(self, name).sum()) for name in ("in_budget", "broken", "robust")
        }
        listed = ", ".join(f"{name} {count}" for name, count in counts.items())
        return f"<Verdict: images {len(self.state)}, {listed}>"

    @property
    def clean_correct(self) -> Tensor:
        return self.clean_accuracy > 0.5

    @property
    def non_finite(self) -> Tensor:
        return self.state == State.NON_FINITE

    @property
    def robust_accuracy(self) -> float:
        return mean_of(self.accuracy)

    @property
    def claimed_accuracy(self) -> float:
        """What an evaluation that never checks the budget would report."""
        return mean_of(~self.claimed)


def verify(
    defense: Defense,
    images: Tensor,
    labels: Any,
    adversarial: Tensor,
    eps: float | str | None = None,
    norm: str = "Linf",
    seed: int = 0,
) -> Verdict:
    """Judge anybody's adversarial images.

    Args:
        defense: The model to ask.
        images: The originals, in [0, 1].
        labels: Their true classes.
        adversarial: One attacked image for each original.
        eps: The budget, as a number or as text such as "8/255". The default is 8/255 for L∞,
            0.5 for L2 and 12 for L1.
        norm: "Linf", "L2" or "L1".
        seed: For the fresh draws of a randomized model.
    """
    require_defense(defense)
    threat = Threat.of(eps, norm)
    with torch.inference_mode(False), torch.no_grad():
        images, labels = defense.checked(images, labels)
        adversarial = as_batch(adversarial, tuple(images.shape[1:]), "adversarial images")
        if len(adversarial) != len(images):
            raise DawaError(f"There are {len(images)} images but {len(adversarial)} adversarial.")
        randomized, size, verdicts = defense.is_randomized(images), chunk_size(images), []
        for start in range(0, max(len(images), 1), size):
            rows = slice(start, start + size)
            judge = partial(_judge, defense, threat, images[rows], labels[rows], adversarial[rows])
            seeds = [(seed, start, n) for n in range(FRESH_DRAWS)]
            once = None if randomized else judge(seeds[:1])
            # A model may draw random numbers only for some inputs, such as attacked ones.
            verdicts.append(once if once and not defense.draws_random_numbers else judge(seeds))
        return Verdict(
            *(torch.cat([getattr(v, f.name) for v in verdicts]) for f in fields(Verdict))
        )


def own_labels(defense: Defense, images: Tensor, seed: int = 0) -> Tensor:
    """Labels for images that have none: the commonest answer or, if it rejects, the likeliest."""
    batch = as_batch(images)
    answers = verify(defense, batch, [0] * len(batch), batch, seed=seed).clean_prediction
    with torch.no_grad():
        likeliest = defense.layout.fold(defense.logits(batch, RandomStream(seed))).argmax(1)
    return likeliest.where(answers == REJECT, answers)


def _judge(
    defense: Defense,
    threat: Threat,
    originals: Tensor,
    labels: Tensor,
    handed_in: Tensor,
    seeds: list[tuple[int, int, int]],
) -> Verdict:
    originals, handed_in = (x.to(originals.device, torch.float32) for x in (originals, handed_in))
    finite = torch.where(handed_in.isfinite(), handed_in, originals)
    # Leaving [0, 1] a little is an attack's fault, and judged. Far outside is the wrong scale.
    check_range(finite, "adversarial images", slack=0.5)
    in_budget, layout = threat.allows(handed_in, originals), defense.layout
    projected = valid = finite.clamp_(0, 1)
    if not in_budget.all():
        projected = valid.where(in_budget.view(-1, 1, 1, 1), threat.project(valid, originals))

    def draw(images: Tensor) -> tuple[Tensor, Tensor]:
        """Logits and states, by draw and image. Each version of an image gets the same draws."""
        logits = torch.stack(
            [defense.logits(images, RandomStream("referee", *seed)) for seed in seeds]
        )
        return logits, torch.stack([layout.state(each, labels) for each in logits])

    clean_logits, clean_states = draw(originals)
    logits, states = draw(projected)
    claimed_states = states if projected is valid else draw(valid)[1]
    claimed = (claimed_states == State.BROKEN).float().mean(0) >= 0.5
    clean_right, safe = is_right(clean_states), is_safe(states)
    accuracy = (clean_right & safe).float().mean(0)

    # The draw to show is the commonest answer among those that agree with the majority.
    agrees = safe == (safe.float().mean(0) > 0.5)
    outputs = logits.argmax(2)
    shown = ((outputs[:, None] == outputs[None]).sum(0) * agrees).argmax(0, keepdim=True)
    shown_logits = logits.take_along_dim(shown[..., None], 0)[0]
    non_finite = (clean_states == State.NON_FINITE).any(0) | (states == State.NON_FINITE).any(0)
    margins = [layout.margin(each, labels) for each in logits]
    return Verdict(
        linf=Threat().distance(handed_in, originals),
        distance=threat.distance(handed_in, originals),
        in_budget=in_budget,
        claimed=claimed,
        broken=claimed & in_budget,
        robust=(accuracy > 0.5) & ~non_finite,
        accuracy=accuracy * ~non_finite,
        clean_accuracy=clean_right.float().mean(0),
        clean_rejection=(clean_states == State.REJECTED).float().mean(0),
        clean_prediction=layout.predict(clean_logits).cpu().mode(0).values.to(labels.device),
        output=shown_logits.argmax(1),
        prediction=layout.predict(shown_logits),
        margin=torch.stack(margins).mean(0),
        state=states.gather(0, shown)[0].masked_fill(non_finite, int(State.NON_FINITE)),
    )
