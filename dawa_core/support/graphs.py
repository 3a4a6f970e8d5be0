"""Recording a GPU's work once, and launching it again as one CUDA graph.

All graphs of a device share one pool of memory, so any replay may overwrite another's result.
"""

import gc
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tag, Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dawa_core.support.random_streams import generators_untouched

T = TypeVar("T")

GRAPHS_VARIABLE = "DAWA_GRAPHS"
TALLY: Counter[str] = Counter()
"""How much work this process has "recorded", found "unfit" to record, or "failed" to record."""
IN_TURN = threading.RLock()
"""Hold it from a replay until its result has been copied."""

_aten = torch.ops.aten
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


def graphs_are_on(device: torch.device) -> bool:
    """Only with DAWA_GRAPHS=1, and only until a recording fails."""
    wanted = os.environ.get(GRAPHS_VARIABLE, "").strip().lower() in ("1", "on", "true", "yes")
    return wanted and has_graphs(device) and not TALLY["failed"]


def has_graphs(device: torch.device) -> bool:
    return hasattr(_kit(device), "CUDAGraph")


@dataclass(frozen=True)
class RecordedWork(Generic[T]):
    """Its caller keeps alive every tensor that the work reads."""

    recording: Any
    result: T

    def replay(self) -> T:
        """The work again, on what its tensors hold now. The result lasts until the next replay."""
        self.recording.replay()
        return self.result


def record(
    work: Callable[[], T], device: torch.device, may_draw: bool = False
) -> tuple[T, RecordedWork[T] | None]:
    """Do the work once, and give its result with a graph that repeats it, if one can.

    A graph repeats the device's part alone, with the same tensors and the same Python numbers.
    `may_draw` allows draws from the device's default generator, which are fresh at each replay.
    """
    kit = _kit(device)
    # In this order, since a thread that replays may be holding the generators.
    with generators_untouched(), IN_TURN, kit.device(device):
        if device not in _studios:
            _studios[device] = _Studio(kit.Stream(), kit.graph_pool_handle())
        studio, usual = _studios[device], kit.current_stream()
        studio.stream.wait_stream(usual)
        try:
            with kit.stream(studio.stream):
                # This run also makes the stream's workspaces, which must not lie in the pool.
                with _Watch(device, may_draw) as watch:
                    result = work()
                if not watch.is_fit:
                    TALLY["unfit"] += 1
                    return result, None
                return result, _capture(work, device, studio)
        finally:
            usual.wait_stream(studio.stream)


@dataclass
class _Studio:
    """Where a device's graphs are recorded: torch allows it on no default stream."""

    stream: Any
    pool: Any
    latest: Any = None
    """A pool lasts only as long as some graph that uses it."""


_studios: dict[torch.device, _Studio] = {}


def _kit(device: torch.device) -> Any:
    return torch.get_device_module(device)


def _capture(
    work: Callable[[], T], device: torch.device, studio: _Studio
) -> RecordedWork[T] | None:
    """Not by `torch.cuda.graph`, which empties the allocator's cache each time."""
    recording = _kit(device).CUDAGraph()
    with _no_collection():
        try:
            recording.capture_begin(studio.pool, capture_error_mode="thread_local")
            try:
                result = work()
            finally:
                recording.capture_end()
        except Exception:  # Anybody's model may wait for the device inside an operation.
            TALLY["failed"] += 1
            _end_a_failed_capture(device, studio)
            return None
    TALLY["recorded"] += 1
    studio.latest = recording
    return RecordedWork(recording, result)


def _end_a_failed_capture(device: torch.device, studio: _Studio) -> None:
    """It can leave the allocator and the generator recording. A whole one ends the latter."""
    if device.type == "cuda":
        with suppress(RuntimeError):  # It had ended by itself.
            torch._C._cuda_endAllocateToPool(device.index, studio.pool)
    whole = _kit(device).CUDAGraph()
    whole.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    whole.capture_end()


@contextmanager
def _no_collection() -> Iterator[None]:
    """To destroy an old graph during a recording would end the recording."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Watch(TorchDispatchMode):
    """Looks for what a graph cannot hold: a wait, a tensor on another device, or a draw."""

    def __init__(self, device: torch.device, may_draw: bool) -> None:
        super().__init__()
        self.device, self.may_draw, self.is_fit = device, may_draw, True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Else its first use imports torch's compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        is_abroad = any(tensor.device != self.device and tensor.numel() for tensor in tensors)
        draws = Tag.nondeterministic_seeded in func.tags and not self.may_draw
        if (is_abroad and not func.is_view) or draws or _waits(func, args):
            self.is_fit = False
        return result


def _waits(func: Any, args: Any) -> bool:
    if func.overloadpacket in _INDEXING:  # Only with a mask, whose entries have to be counted.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    is_literal = func.overloadpacket is _aten.lift_fresh  # torch.tensor copies from the host.
    return is_literal or bool({Tag.data_dependent_output, Tag.dynamic_output_shape} & {*func.tags})
