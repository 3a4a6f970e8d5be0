"""Graph capture for the stand-in accelerator, with the calls and the rules of `torch.cuda`'s.

A capture computes nothing that lasts, refuses to wait, and keeps the operations with their very
tensors and numbers. A replay runs those again, and none of the Python that issued them.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._pytree import tree_leaves


class Stream:
    def wait_stream(self, other):
        pass


DEFAULT_STREAM = Stream()
_streams = [DEFAULT_STREAM]


@contextmanager
def _on_stream(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


class Graph:
    capturing = None
    replays = 0

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if _streams[-1] is DEFAULT_STREAM or Graph.capturing:
            raise RuntimeError("Graphs must be captured one at a time, on a non-default stream.")
        self.tape, self.overwritten, self.is_invalid = [], [], False
        Graph.capturing = self

    def refuse(self):
        self.is_invalid = True
        raise RuntimeError("operation not permitted when stream is capturing")

    def run(self, func, args, kwargs):
        """An operation on the host's tensors, during the capture."""
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False))
        for each in func._schema.arguments:
            if each.alias_info and each.alias_info.is_write:
                written = tree_leaves((given | kwargs)[each.name])
                self.overwritten += [(x, x.clone()) for x in written if x.numel()]
        if func is torch.ops.aten.native_batch_norm.default:  # Its schema hides what it writes.
            self.overwritten += [(x, x.clone()) for x in args[3:5] if x is not None]
        result = func(*args, **kwargs)
        made = [] if func._schema.is_mutable else _tensors(result)
        self.tape.append((func, args, kwargs, made))
        return result

    def capture_end(self):
        Graph.capturing = None
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)
        for func, _, _, made in self.tape:
            for tensor in made if func is not torch.ops.aten._unsafe_view.default else ():
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        if self.is_invalid:
            raise RuntimeError("operation failed due to a previous error during capture")

    def replay(self):
        Graph.replays += 1
        for func, args, kwargs, made in self.tape:
            for tensor, anew in zip(made, _tensors(func(*args, **kwargs)), strict=False):
                tensor.copy_(anew)


def _tensors(result):
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def add_to(module):
    module.CUDAGraph, module.Stream, module.graph_pool_handle = Graph, Stream, object
    module.stream, module.current_stream = _on_stream, lambda: _streams[-1]
    module.device = nullcontext
