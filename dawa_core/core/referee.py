"""The referee. No attack grades itself: this re-runs the untouched model in float32."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dawa_core.core.calling import SafeCall
from dawa_core.core.defense import Defense, require_defense
from dawa_core.core.layout import REJECT, Layout, State, is_right, is_safe
from dawa_core.core.row_draws import draws_by_row
from dawa_core.core.tensors import as_batch, check_range
from dawa_core.core.threat import Threat
from dawa_core.core.verdict import Verdict
from dawa_core.support.batching import Batcher, chunk_size
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import in_hash_order
from dawa_core.support.random_streams import RandomStream

FRESH_DRAWS = 10
# As a share of an image's largest logit. In float32, two devices differ by about a millionth.
_CLOSE_CALL = 1e-3
_SAMPLE_INTERVAL = 64


@dataclass(frozen=True)
class Referee:
    call: SafeCall
    layout: Layout
    draws: bool
    """The model is known to be randomized, so each image gets fresh draws."""
    copy: SafeCall | None = None
    """The model in plain float32 on a faster device, for the answers that are clear."""

    def logits(self, call: SafeCall, images: Tensor) -> Tensor:
        """That call's answers. With a copy, it is asked only about close calls and a sample."""
        if self.copy is None:
            return call.in_batches(images)
        copy = self.copy.seeded("copy")
        logits = copy.in_batches(images)
        room = _CLOSE_CALL * logits.abs().amax(1)
        first, second = logits.topk(2).values.unbind(1)
        doubtful = ~(first - second > room)  # As are logits that are not finite.
        doubtful[::_SAMPLE_INTERVAL] = True
        rows = doubtful.nonzero()[:, 0]
        own = call.in_batches(images[rows])
        # Errors of under half the room cannot have changed the winner on any other image.
        agrees = (own - logits[rows]).abs().amax(1) <= room[rows] / 4
        if copy.has_drawn or not agrees.all():
            return own if len(rows) == len(images) else call.in_batches(images)
        return logits.index_copy(0, rows, own)

    def _draws_and_call_size(self, images: Tensor, least: int) -> tuple[int, int]:
        """A model that draws once for a whole batch gives all its images the same luck.

        With as many calls as there are images, the luck stays within a figure's interval.
        """
        if least == 1 or len(images) <= least or draws_by_row(self.call, images[0]):
            return least, len(images)
        if self.call.depends_on_batch:
            return max(least, min(len(images), Batcher.whole(images).size)), len(images)
        return least, least

    def judge(
        self,
        threat: Threat,
        originals: Tensor,
        labels: Tensor,
        attacked: Tensor,
        seed: tuple[int, int],
        clean_logits: Tensor | None = None,
    ) -> Verdict:
        """One chunk. `seed` is the run's and the chunk's, and `clean_logits` save a pass."""
        originals, attacked = (x.to(originals.device, torch.float32) for x in (originals, attacked))
        finite = torch.where(attacked.isfinite(), attacked, originals)
        # Leaving [0, 1] a little is an attack's fault, and judged. Far outside is the wrong scale.
        check_range(finite, "adversarial images", slack=0.5)
        in_budget = threat.allows(attacked, originals)
        projected = valid = finite.clamp_(0, 1)
        if not in_budget.all():
            projected = valid.where(in_budget.view(-1, 1, 1, 1), threat.project(valid, originals))

        has_drawn = False

        def draw(images: Tensor, count: int, size: int) -> Tensor:
            """Logits by draw and image. Each version of an image gets the same seeds."""
            nonlocal has_drawn
            calls = [self.call.seeded("referee", *seed, number) for number in range(count)]
            logits = [
                torch.cat([self.logits(call, part) for part in images.split(size)])
                for call in calls
            ]
            has_drawn |= any(call.has_drawn for call in calls)
            return torch.stack(logits)

        for least in [FRESH_DRAWS] if self.draws else [1, FRESH_DRAWS]:
            count, size = self._draws_and_call_size(originals, least)
            if count == 1 and clean_logits is not None:
                clean = clean_logits[None]
            else:
                clean = draw(originals, count, size)
            logits = draw(projected, count, size)
            as_handed_in = logits if projected is valid else draw(valid, count, size)
            if not has_drawn:  # A model may draw only for some inputs, such as attacked ones.
                break
        # No seed reaches a generator that the model keeps to itself.
        paired = has_drawn and draw(originals[:size], 1, size).allclose(clean[:1, :size])
        claimed = (self._states(as_handed_in, labels) == State.BROKEN).float().mean(0) >= 0.5
        return Verdict(
            linf=Threat().distance(attacked, originals),
            distance=threat.distance(attacked, originals),
            in_budget=in_budget,
            claimed=claimed,
            broken=claimed & in_budget,
            **self._over_the_draws(clean, logits, labels, paired),
        )

    def _states(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([self.layout.state(each, labels) for each in logits])

    def _over_the_draws(
        self, clean: Tensor, logits: Tensor, labels: Tensor, paired: bool
    ) -> dict[str, Tensor]:
        """`paired` says that an image's clean and attacked versions met the same draws."""
        layout = self.layout
        clean_states, states = self._states(clean, labels), self._states(logits, labels)
        clean_right, safe = is_right(clean_states), is_safe(states)
        clean_accuracy = clean_right.float().mean(0)
        if paired:
            accuracy = (clean_right & safe).float().mean(0)
        else:  # Asking both of unrelated draws would count bad luck twice.
            accuracy = clean_accuracy.minimum(safe.float().mean(0))
        non_finite = ((clean_states == State.NON_FINITE) | (states == State.NON_FINITE)).any(0)
        margins = torch.stack([layout.margin(each, labels) for each in logits])

        # The draw to show is the commonest answer among those that agree with the majority.
        agrees = safe == (safe.float().mean(0) > 0.5)
        outputs = logits.argmax(2)
        shown = ((outputs[:, None] == outputs[None]).sum(0) * agrees).argmax(0, keepdim=True)
        shown_logits = logits.take_along_dim(shown[..., None], 0)[0]
        return {
            "robust": (accuracy > 0.5) & ~non_finite,
            "accuracy": accuracy * ~non_finite,
            "clean_accuracy": clean_accuracy,
            "clean_rejection": (clean_states == State.REJECTED).float().mean(0),
            "clean_prediction": layout.predict(clean).cpu().mode(0).values.to(labels.device),
            "output": shown_logits.argmax(1),
            "prediction": layout.predict(shown_logits),
            "margin": margins.mean(0),
            "margin_error": margins.std(0, correction=0).nan_to_num(0) / len(margins) ** 0.5,
            "state": states.gather(0, shown)[0].masked_fill(non_finite, int(State.NON_FINITE)),
        }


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
        adversarial: One attacked image for each original. One with NaN or infinity is out of
            budget, and its projection has the original's values in those places.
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
        referee = Referee(defense.call(images), defense.layout, defense.is_randomized(images))
        verdict = Verdict.pending(len(images)).to(images.device)
        size = chunk_size(images, images.device)
        order = torch.arange(len(images), device="cpu")
        if referee.call.depends_on_batch:  # The batches that an attack's referee would take.
            order = in_hash_order(images, labels)
        for start in range(0, len(images), size):
            rows = order[start : start + size]
            verdict[rows] = referee.judge(
                threat, images[rows], labels[rows], adversarial[rows], (seed, start)
            )
        return verdict


def own_labels(defense: Defense, images: Tensor, seed: int = 0) -> Tensor:
    """Labels for images that have none: the commonest answer or, if it rejects, the likeliest."""
    batch = as_batch(images)
    answers = verify(defense, batch, [0] * len(batch), batch, seed=seed).clean_prediction
    with torch.no_grad():
        logits = defense.logits(batch, RandomStream(seed))
    return defense.layout.fold(logits).argmax(1).where(answers == REJECT, answers)
