"""What a shadow makes of comparisons and searches, whose results have no gradient."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dawa_core.audit.opening import slopes
from dawa_core.audit.opening.bridges import Fit
from dawa_core.audit.opening.marks import Mark
from dawa_core.audit.opening.operations import map_tensors, tensors_in

_MOST_VALUES_OF_A_GATE = 4


class Comparisons:
    """One of a score or two for each image is a *gate*. One of many values is a step."""

    def __init__(self, images: int, soft: bool, flipped: int | None) -> None:
        self._images, self._soft, self._flipped = images, soft, flipped
        self.gates: list[Tensor] = []
        """Each one's margin, which is positive where the comparison is true."""
        self.has_steps = False
        self.neighbours: Tensor | None = None
        """A score for each class, if the pass looked up the labels of its nearest examples."""
        self._counts = WeakIdKeyDictionary()
        """Marks of truth values and of counts of them, whose twins are floats."""
        self._searches = WeakIdKeyDictionary()
        """For the places that a search gave, how near every example was."""

    def note(
        self, marks: WeakIdKeyDictionary, name: str, func: Any, args: Any, kwargs: Any, result: Any
    ) -> None:
        """After each operation. It may give the result a mark."""
        if name in slopes.COMPARISONS and len(args) == 2:
            self._compared(marks, slopes.COMPARISONS[name], args, result)
        elif name in slopes.SEARCHES and (mark := marks.get(args[0])) and mark.twin.ndim == 2:
            self._searched(mark.twin, tensors_in(result)[-1])
        elif self._searches and name in slopes.LOOKUPS:
            self._looked_up(tensors_in(args), result)
        if self._counts and isinstance(result, Tensor):
            self._passed_on(marks, name, func, args, kwargs, result)

    def _compared(self, marks: WeakIdKeyDictionary, sign: int, args: Any, result: Tensor) -> None:
        own = [marks.get(each) if isinstance(each, Tensor) else None for each in args]
        if not any(own) or not result.ndim:
            return
        left, right = (mark.twin if mark else each for mark, each in zip(own, args, strict=True))
        difference = sign * (left - right)
        if len(result) == self._images and result[0].numel() <= _MOST_VALUES_OF_A_GATE:
            columns = difference.reshape(self._images, -1).unbind(1)
            if self._flipped is not None and 0 <= self._flipped - len(self.gates) < len(columns):
                result.logical_not_()
            self.gates += columns
        elif result.ndim > 1:
            self.has_steps = True
            if self._soft:
                twin = Fit(1, slopes.soft_step(difference)).bridge(result.to(difference.dtype))
                self._counts[result] = _descendant([mark for mark in own if mark], twin)

    def _passed_on(
        self,
        marks: WeakIdKeyDictionary,
        name: str,
        func: Any,
        args: Any,
        kwargs: Any,
        result: Tensor,
    ) -> None:
        inputs = tensors_in(args)
        if not any(each in self._counts for each in inputs):
            return

        def mark_of(tensor: Tensor) -> Mark | None:
            return self._counts.get(tensor) or marks.get(tensor)

        def twin_of(tensor: Tensor) -> Tensor:
            return mark.twin if (mark := mark_of(tensor)) else tensor.float()

        twin = None
        with suppress(RuntimeError, TypeError, IndexError):  # An unusual form keeps no slope.
            twin = slopes.softly(name, func, args, kwargs, lambda x: map_tensors(twin_of, x))
        if isinstance(twin, Tensor) and twin.requires_grad and twin.shape == result.shape:
            is_float = result.is_floating_point()
            twin = Fit(1, twin).bridge(result if is_float else result.float())
            table = marks if is_float else self._counts
            table[result] = _descendant([m for each in inputs if (m := mark_of(each))], twin)

    def _searched(self, scores: Tensor, places: Tensor) -> None:
        if places.dtype == torch.long and len(places.shape) and len(places) == len(scores):
            first = scores.detach().gather(
                1, places.reshape(len(scores), -1)[:, :1] % scores.shape[1]
            )
            takes_lowest = bool((first < scores.detach().mean(1, keepdim=True)).all())
            self._searches[places] = -scores if takes_lowest else scores

    def _looked_up(self, inputs: list[Tensor], result: Any) -> None:
        if inputs[0] in self._searches and isinstance(result, Tensor):  # The first few places.
            self._searches[result] = self._searches[inputs[0]]
            return
        places = next((each for each in inputs[1:] if each in self._searches), None)
        if places is None:
            return
        table, nearness = inputs[0].detach(), self._searches[places]
        if table.ndim in (1, 2) and len(table) == nearness.shape[1] > len(table.unique(dim=0)):
            classes = table.long() if table.ndim == 1 else table.argmax(1)
            self.neighbours = slopes.class_nearness(nearness, classes, places[0].numel())


def _descendant(marks: list[Mark], twin: Tensor) -> Mark:
    deepest = max(marks, key=lambda mark: len(mark.layers))
    layers = deepest.layers.union(*(mark.layers for mark in marks))
    return replace(deepest, twin=twin, layers=layers, readout=None)
