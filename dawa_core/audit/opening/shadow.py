"""Run a model as it is, and build a gradient of our own beside it.

Every tensor that descends from the input gets a *twin*, on which we do the model's operation with
autograd on. The model is handed the result detached. So its `no_grad`, `detach`, hooks and custom
backward passes act on nothing that we use, and it needs no change. A `TorchFunctionMode` belongs
to one thread, and sees modules, closures and exported graphs alike.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from dawa_core.audit.opening import operations
from dawa_core.audit.opening.bridges import Fit, fit_picture, fit_values
from dawa_core.audit.opening.comparisons import Comparisons
from dawa_core.audit.opening.marks import Layer, Mark, Passage, Readout, Rows
from dawa_core.audit.opening.operations import Operation, map_tensors, tensors_in

# Correlations: a picture after JPEG or noise is above the first, and any distortion of it that a
# network could still read is above the second.
_NEARLY_THE_SAME, _RELATED = 0.9, 0.6
_SMALL_TERM = 0.2
_ANCHORS = 6


@dataclass(eq=False)
class Shadow(TorchFunctionMode):
    """One forward pass. Call the model on `given` while it is active."""

    images: Tensor
    passage: Passage = Passage.FOLLOW
    rows: Rows = field(default_factory=Rows)
    overwrite: Callable[[Layer, Tensor], Tensor] | None = None
    """Gives the model other scores than a layer's own."""
    flipped: int | None = None
    """The place of a gate that is made to fall the other way."""

    def __post_init__(self) -> None:
        super().__init__()
        self.readouts: list[Readout] = []
        self.steps: list[str] = []
        self.past_a_layer: set[int] = set()
        """The places of the steps that work on what a layer made."""
        self.fed_on: set[Layer] = set()
        """The layers whose results went on into another."""
        self.comparisons = Comparisons(len(self.images), self.passage is Passage.SOFT, self.flipped)
        self._layers: dict[tuple[tuple[int, ...], int], tuple[Layer, Tensor]] = {}
        self._entered: dict[Layer, int] = {}
        self._anchors: list[Mark] = []
        """The latest tensors that a later one may have to be bridged to."""
        self._marks = WeakIdKeyDictionary()  # A twin lives no longer than its original.
        self.given = self.images.detach().clone()
        self._marks[self.given] = Mark(self.images.clone())

    @property
    def gates(self) -> list[Tensor]:
        return self.comparisons.gates

    def mark_of(self, tensor: Tensor) -> Mark | None:
        return self._marks.get(tensor)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        operation, kwargs = Operation.of(func), kwargs or {}
        if operation.name in operations.LEFT_ALONE:
            if func in operations.BACKWARD_PASSES:
                self.steps.append("backward")
            return func(*args, **kwargs)
        if operation.name in operations.CUTS:
            result = func(*args, **kwargs)
            if result is None and isinstance(args[-1], Tensor):  # x.data = y
                self._marks[args[0]] = self.mark_of(args[-1])
            elif isinstance(result, Tensor) and (mark := self.mark_of(args[0])):
                self._marks[result] = mark
                self.steps.append(operation.name)
            return result
        wants_graph = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            result = self._run(operation, func, args, kwargs, wants_graph)
            if not operation.in_place:
                self.comparisons.note(self._marks, operation.name, func, args, kwargs, result)
            return result

    def _run(self, operation: Operation, func: Any, args: Any, kwargs: Any, graph: bool) -> Any:
        """Do the operation on the twins, and give the model its result."""

        def as_asked() -> Any:
            with torch.set_grad_enabled(graph):
                return func(*args, **kwargs)

        inputs, exports = tensors_in((args, kwargs)), operation.name in operations.EXPORTS
        layer = self._layer(inputs) if operation.contracts else None
        marks = [mark for x in inputs if (mark := self.mark_of(x))]
        if any(mark.layers for mark in marks):
            self.past_a_layer.add(len(self.steps))
        if marks or (exports and inputs[0].ndim > 1):
            self.steps.append(operation.name)
        if not marks:
            self._recognise(result := as_asked())
            return result
        if exports or operation.gives_scalar or "out" in kwargs:
            self._anchor(marks[-1])
            return func(*map_tensors(lambda x: self._twin(x).detach(), args), **kwargs)

        first = inputs[0]
        if operation.in_place and not self.mark_of(first) and first.is_floating_point():
            self._marks[first] = Mark(first.detach().clone())
        twins = with_ramps(func, operation, *map_tensors(self._twin, (args, kwargs)))
        if operation.in_place or twins is self._twin(first):
            twins, result = self._twin(first), first
        else:
            result = map_tensors(Tensor.detach, twins)
        made = [self._descend(x, operation, marks, layer, inputs) for x in tensors_in(twins)]
        if graph and any(x.requires_grad for x in inputs):
            own = as_asked()  # It takes gradients itself, so it needs a graph of its own.
            result = first if operation.in_place else own
        elif result is first and first.data_ptr() != twins.data_ptr():
            first.detach().copy_(twins.detach())
        for real, mark in zip(tensors_in(result), made, strict=True):
            if mark:
                self._marks[real] = mark
        return result

    def _twin(self, tensor: Tensor) -> Tensor:
        if mark := self.mark_of(tensor):
            return mark.twin
        if tensor.is_inference():
            return tensor.clone()
        return tensor.detach() if tensor.requires_grad else tensor

    def _layer(self, tensors: list[Tensor]) -> Layer | None:
        """The layer, if this multiplies data by weights. It sees to it that the data has a twin."""
        matrices = [x for x in tensors if x.ndim > 1 and x.is_floating_point()]
        data, *others = sorted(matrices, key=lambda x: not self.mark_of(x)) or [self.given]
        weight, mark = next((x for x in others if not self.mark_of(x)), None), self.mark_of(data)
        if weight is None:
            return None
        shape = tuple(weight.shape)
        key = shape, weight.data_ptr()
        place = sum(known == shape for known, _ in self._layers)
        layer = self._layers.get(key, ((shape, place), None))[0]
        if not (mark and mark.layers):
            start = self._entered.get(layer, 0)
            self._entered[layer] = start + len(data)
            if not mark or self.passage is Passage.STRAIGHT:
                rows = self.rows.images(start, len(data), len(self.images), self.images.device)
                if fit := fit_picture(data, self.images[rows].to(data.device)):
                    self._marks[data] = Mark(fit.bridge(data))
                elif not mark:
                    return None
        self._layers[key] = layer, weight  # Kept, so that no other weight takes its address.
        return layer

    def _descend(
        self,
        twin: Tensor,
        operation: Operation,
        marks: list[Mark],
        layer: Layer | None,
        inputs: list[Tensor],
    ) -> Mark | None:
        if not twin.requires_grad:
            if twin.dtype != torch.bool and twin.shape == marks[0].twin.shape:
                self._anchor(marks[0])
            return None
        name = operation.name
        deepest, step = max(marks, key=lambda mark: len(mark.layers)), len(self.steps) - 1
        layers = deepest.layers.union(*(mark.layers for mark in marks if mark is not deepest))
        mark = Mark(twin, layers, deepest.entry, deepest.last)
        if layer:
            self.fed_on |= layers
            entry = deepest.entry or (step, tuple(deepest.twin.shape[1:]))
            mark = Mark(twin, layers | {layer}, entry, layer)
        if self.passage is Passage.SKIP and name in ("add", "sub"):
            mark = _without_small_term(mark, marks)
        if twin.shape == self.images.shape and (layers or layer or self.passage is Passage.SKIP):
            mark = self._as_picture(mark)
        if mark.last and twin.ndim > 1 and twin.shape[1] == twin.shape[1:].numel() > 1:
            return self._read(mark, mark.last, step)
        readout = marks[0].readout
        vector = len(inputs) > 1 and (inputs[1].ndim == 1 or isinstance(inputs[1], nn.Parameter))
        biased = name in operations.AFFINE and vector and len(marks) == 1
        if readout and biased and readout.step == step - 1:  # The layer's bias, added apart.
            readout.mark, readout.step = replace(mark, twin=twin.clone()), step
            return replace(mark, readout=readout)
        return mark

    def _read(self, mark: Mark, layer: Layer, step: int) -> Mark:
        twin = mark.twin
        if self.overwrite:
            twin.detach().copy_(self.overwrite(layer, twin.detach().flatten(1)).view(twin.shape))
        # A copy, since the model may go on to change its scores in place.
        self.readouts.append(Readout(layer, replace(mark, twin=twin.clone()), step))
        return replace(mark, last=None, readout=self.readouts[-1])

    def _as_picture(self, mark: Mark) -> Mark:
        """If it looks like the input, any layers so far were only a filter or a denoiser."""
        if (fit := fit_values(mark.twin, self.images)).likeness < _NEARLY_THE_SAME:
            return mark
        return Mark(fit.bridge(mark.twin) if self.passage is Passage.SKIP else mark.twin)

    def _anchor(self, mark: Mark) -> None:
        """Its values go on as integers or outside torch, and may come back."""
        self._anchors = [mark, *self._anchors[: _ANCHORS - 1]]

    def _recognise(self, result: Any) -> None:
        """Bridge a tensor of unknown origin to the earlier one that it looks like, if any."""
        if not (isinstance(result, Tensor) and result.is_floating_point() and result.ndim > 1):
            return
        sources = [*self._anchors, Mark(self.images)]
        like = (x for x in sources if x.twin.shape == result.shape and result.numel() > 1)
        fits = [(_fit_alike(result, x.twin.to(result.device)), x) for x in like]
        if fits:
            fit, source = max(fits, key=lambda pair: round(pair[0].likeness, 2))
            if fit.likeness > _RELATED:
                self._marks[result] = replace(source, twin=fit.bridge(result), readout=None)


def with_ramps(func: Any, operation: Operation, args: Any, kwargs: Any) -> Any:
    """The operation's result. On the way back, rounding and its kin are the ramp under them."""
    floored = operation.name in operations.FLOORED_DIVISIONS or kwargs.get("rounding_mode")
    if not (floored or operation.name in operations.STAIRS):
        return func(*args, **kwargs)
    stairs = func(*map_tensors(lambda x: x.detach().clone(), args), **kwargs)
    bridged = Fit(1, args[0] / args[1] if floored else args[0]).bridge(stairs)
    return args[0].copy_(bridged) if operation.in_place else bridged


def _fit_alike(result: Tensor, source: Tensor) -> Fit:
    is_picture = result.ndim == 4 and result.shape[1] == 3
    return (is_picture and fit_picture(result, source)) or fit_values(result, source)


def _without_small_term(total: Mark, terms: list[Mark]) -> Mark:
    """A small term that no layer of its own has made is a ripple, and only bends the gradient."""
    for term in terms if len(terms) == 2 else ():
        if term.twin is total.twin or term.twin.shape != total.twin.shape:
            continue
        change = (total.twin - term.twin).detach().norm()
        if term.layers == total.layers and change < _SMALL_TERM * term.twin.detach().norm():
            return replace(total, twin=Fit(1, term.twin).bridge(total.twin))
    return total
