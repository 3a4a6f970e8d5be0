"""A model seen from inside: its real forward pass, read at its core, with the core's gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor, nn

from dawa_core.audit.opening.marks import Layer, Passage, Rows
from dawa_core.audit.opening.quantized import InFloats
from dawa_core.audit.opening.shadow import Shadow
from dawa_core.backends.foreign import converted_to_torch
from dawa_core.core.calling import Forward
from dawa_core.core.layout import REJECT, Layout

_CLEAR_LEAD = 1e-3


class Merge(Enum):
    """How the logits of several cores, or of several calls of one, become one row."""

    MEAN = "mean"
    LAST = "last"
    SIDE_BY_SIDE = "side by side"


@dataclass(frozen=True)
class Head:
    """The last layer of a core."""

    layer: Layer
    rows: Rows


@dataclass(frozen=True)
class Core:
    """Where a model's logits are made, and what they mean."""

    heads: tuple[Head, ...]
    """With none, the scores are made by comparisons or by a search, and not by a layer."""
    columns: tuple[int, ...]
    """The outputs that the model makes use of."""
    layout: Layout
    """Of those outputs."""
    sign: int = 1
    """-1 where the lowest wins, as with distances."""

    @property
    def rows(self) -> Rows:
        return self.heads[0].rows if self.heads else Rows()


def watch(
    model: Forward,
    images: Tensor,
    passage: Passage = Passage.FOLLOW,
    rows: Rows | None = None,
    overwrite: Callable[[Layer, Tensor], Tensor] | None = None,
    flipped: int | None = None,
) -> tuple[Shadow, Tensor]:
    """One forward pass under a shadow, and what the model answered."""
    with torch.inference_mode(False), torch.enable_grad():
        images = images if images.requires_grad else images.clone().requires_grad_()
        shadow = Shadow(images, passage, rows or Rows(), overwrite, flipped)
    with torch.no_grad(), converted_to_torch(), shadow, InFloats():
        answer = model(shadow.given)
    return shadow, answer


def by_image(scores: Tensor, count: int, rows: Rows) -> Tensor:
    """Images x calls x outputs."""
    if rows.interleaved:
        return scores.unflatten(0, (count, -1))
    return scores.unflatten(0, (-1, count)).transpose(0, 1)


class View(nn.Module):
    """Gives the core's logits, in `layout`, on whatever the model really feeds its core."""

    def __init__(
        self,
        module: nn.Module,
        outer: Layout,
        core: Core,
        merge: Merge = Merge.MEAN,
        passage: Passage = Passage.FOLLOW,
    ) -> None:
        super().__init__()
        self.module, self.outer = module, outer
        self.core, self.merge, self.passage = core, merge, passage
        repeats = len(core.heads) if merge is Merge.SIDE_BY_SIDE else 1
        self.layout = Layout(core.layout.outputs * repeats)
        self.training = False

    @property
    def way(self) -> tuple[Core, Merge, Passage]:
        """Equal for two views that give the same gradient."""
        return self.core, self.merge, self.passage

    def of(self, module: nn.Module) -> "View":
        """The same view of another copy of the model."""
        return View(module, self.outer, *self.way)

    def forward(self, images: Tensor) -> Tensor:
        return self.with_answer(images)[0]

    def with_answer(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The core's logits, and the model's own outputs in the same pass."""
        shadow, answer = watch(self.module, images, self.passage, self.core.rows)
        return self._read(shadow, answer, images), answer

    def _read(self, shadow: Shadow, answer: Tensor, images: Tensor) -> Tensor:
        if not self.core.heads:
            found, mark = shadow.comparisons.neighbours, shadow.mark_of(answer)
            if found is not None and found.shape[1] == self.layout.width:
                return found.float()
            return mark.twin.float() if mark else self._from_outside(answer, images)
        parts = []
        for head in self.core.heads:
            calls = [each.scores for each in shadow.readouts if each.layer == head.layer]
            is_whole = calls and len(calls[-1]) == len(images) and not head.rows.interleaved
            if self.merge is Merge.LAST and is_whole:
                calls = calls[-1:]  # The model may have overwritten the others' weights since.
            if calls and sum(map(len, calls)) % len(images) == 0:
                scores = by_image(torch.cat(calls).float(), len(images), head.rows)
                parts.append(scores[:, -1] if self.merge is Merge.LAST else scores.mean(1))
        if not parts or (self.merge is Merge.SIDE_BY_SIDE and len(parts) < len(self.core.heads)):
            return self._from_outside(answer, images)
        parts = [self.core.sign * part[:, self.core.columns] for part in parts]
        if self.merge is Merge.SIDE_BY_SIDE:
            return torch.cat(parts, 1)
        return torch.stack(parts).mean(0)

    def _from_outside(self, answer: Tensor, images: Tensor) -> Tensor:
        """The model took another branch on this batch, so there is nothing to follow."""
        folded = self.outer.fold(answer.float())
        scores = torch.cat([folded, folded.amin(1, keepdim=True)], 1)
        columns = [-1 if meaning is None else meaning for meaning in self.layout.outputs]
        return scores[:, columns] + 0 * images.flatten(1)[:, :1].to(scores.device)


class Opened(nn.Module):
    """A view that decides as the real model does: where the two differ, the real answer is raised.

    So it can stand in for the model under any attack, and what breaks it breaks the model.
    """

    def __init__(self, view: View) -> None:
        super().__init__()
        self.view, self.training = view, False
        self._adds_reject = bool(view.outer.rejects) and not view.layout.rejects
        self.layout = Layout(view.layout.outputs + ((None,) if self._adds_reject else ()))

    def forward(self, images: Tensor) -> Tensor:
        logits, answer = self.view.with_answer(images)
        values = logits.detach()
        if self._adds_reject:
            logits = torch.cat([logits, values.amin(1, keepdim=True)], 1)
            values = logits.detach()
        meanings = [REJECT if meaning is None else meaning for meaning in self.layout.outputs]
        real = self.view.outer.predict(answer).to(logits.device)
        of_real = real.new_tensor(meanings) == real[:, None]
        best, output = values.masked_fill(~of_real, -torch.inf).max(1, keepdim=True)
        behind = values.masked_fill(of_real, -torch.inf).amax(1, keepdim=True) - best
        lift = (behind + _CLEAR_LEAD * (1 + values.abs().amax(1, keepdim=True))) * (behind >= 0)
        # Outputs that are not finite are no answer, and must not pass for one.
        return logits.scatter_add(1, output, lift) + 0 * answer.sum(1, keepdim=True).to(logits)
