"""A model's repeated work on a few images, where a GPU would only wait for Python."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass, tree_flatten, tree_leaves, tree_map_only

from dawa_core.core.goal import Goal
from dawa_core.support.graphs import IN_TURN, TALLY, RecordedWork, graphs_are_on, record

T = TypeVar("T")

# A recording costs about as much as this many plain calls, so it waits until they have been made.
_PLAIN_CALLS = 4

register_dataclass(Goal)  # So that a replay finds its tensors.


@dataclass(frozen=True)
class _Recorded:
    graph: RecordedWork[Any]
    inputs: list[Tensor]

    def __call__(self, tensors: list[Tensor]) -> Any:
        with IN_TURN:
            torch._foreach_copy_(self.inputs, tensors)
            given = {id(own): tensor for own, tensor in zip(self.inputs, tensors, strict=True)}
            result = self.graph.replay()
            return tree_map_only(
                Tensor, lambda x: given[id(x)] if id(x) in given else x.clone(), result
            )


class Replays:
    """One model's graphs, for work on up to `most_images`. With 0, all work is done plainly."""

    def __init__(self, most_images: int = 0) -> None:
        self.most_images = most_images
        self._calls: Counter[Hashable] = Counter()
        self._recorded: dict[Hashable, _Recorded] = {}

    def run(self, work: Callable[..., T], model: object, images: Tensor, *more: Any) -> T:
        """`work(model, images, *more)`, which must read nothing else, and change none of them."""
        if not 0 < len(images) <= self.most_images:
            return work(model, images, *more)
        leaves, structure = tree_flatten((images, *more))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        kind = work, *(_as_key(leaf) for leaf in leaves)
        if recorded := self._recorded.get(kind):
            replayed: T = recorded(tensors)
            return replayed
        self._calls[kind] += 1
        if self._calls[kind] <= _PLAIN_CALLS or not graphs_are_on(images.device):
            return work(model, images, *more)

        own = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        result, graph = record(lambda: work(model, *structure.unflatten(own)), images.device)
        result = tree_map_only(Tensor, Tensor.clone, result)  # It may hold one of `own`.
        if graph is not None:
            recorded = _Recorded(graph, [leaf for leaf in own if isinstance(leaf, Tensor)])
            # They differ if the model or the loss keeps something in Python between its calls.
            if _are_equal(recorded(tensors), result):
                self._recorded[kind] = recorded
                return result
            TALLY.update(recorded=-1, unfit=1)
        self.most_images = 0
        return result


NEVER = Replays()


def _as_key(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return id(leaf) if callable(leaf) else leaf  # Anybody's loss may be unhashable.


def _are_equal(found: Any, expected: Any) -> bool:
    both = zip(tree_leaves(found), tree_leaves(expected), strict=True)
    same = [((a == b) | ((a != a) & (b != b))).all() for a, b in both if isinstance(a, Tensor)]
    return bool(torch.stack(same).all())
