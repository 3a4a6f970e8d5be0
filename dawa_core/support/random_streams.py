"""Seeded randomness for code that uses the global generators, which are left as found."""

import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from dawa_core.support.hashes import seeded_generator

_GLOBAL_GENERATORS = threading.RLock()
_thread = threading.local()


class RandomStream:
    """A stream of its own, which stands in for torch's, NumPy's and Python's while active."""

    def __init__(self, *seed_parts: object) -> None:
        self._seed = seeded_generator("draws", *seed_parts).initial_seed()
        self._state: list[Any] | None = None
        self.was_used = False

    @contextmanager
    def active(self) -> Iterator[None]:
        with _GLOBAL_GENERATORS:
            outside = _get_state()
            if self._state is None or len(self._state) != len(outside):
                self._seed_globals()
            else:
                _set_state(self._state)
            before = _get_state()
            try:
                yield
            finally:
                self._state = _get_state()
                self.was_used = self.was_used or _fingerprint(before) != _fingerprint(self._state)
                _set_state(outside)

    def attempts(self, draws: bool) -> Iterator[AbstractContextManager[None]]:
        """Do the work in each of these. What has never drawn is first tried with no lock."""
        if getattr(_thread, "leaves_generators", False):
            yield nullcontext()
            return
        if draws or self.was_used:
            yield self.active()
            return
        before = _get_state()
        yield nullcontext()
        # While another thread's stream is active, the generators change for its own reasons.
        if _fingerprint(before) != generators_now() and _GLOBAL_GENERATORS.acquire(blocking=False):
            _GLOBAL_GENERATORS.release()
            yield self._active_after_all(before)

    @contextmanager
    def _active_after_all(self, before: list[Any]) -> Iterator[None]:
        with _GLOBAL_GENERATORS:
            with self.active():
                yield
            if self.was_used:
                _set_state(before)

    def _seed_globals(self) -> None:
        random.seed(self._seed)
        np.random.seed(self._seed % 2**32)
        for generator in _torch_generators():
            generator.manual_seed(self._seed)


@contextmanager
def generators_untouched() -> Iterator[None]:
    """While a GPU records a graph, no stream may draw, nor this thread's even read a generator."""
    with _GLOBAL_GENERATORS:
        _thread.leaves_generators = True
        try:
            yield
        finally:
            _thread.leaves_generators = False


def generators_now() -> list[object]:
    """Equal to an earlier value if nothing has drawn from the global generators since."""
    return _fingerprint(_get_state())


def _torch_generators() -> list[torch.Generator]:
    generators = [
        torch.default_generator,
        *torch.cuda.default_generators,
        *torch.xpu.default_generators,
    ]
    if torch.backends.mps.is_available():
        generators.append(torch.mps._get_default_mps_generator())
    return generators


def _get_state() -> list[Any]:
    return [random.getstate(), np.random.get_state(), *(g.get_state() for g in _torch_generators())]


def _set_state(state: list[Any]) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    for generator, saved in zip(_torch_generators(), state[2:], strict=False):
        generator.set_state(saved)


def _fingerprint(state: list[Any]) -> list[object]:
    python, (_, key, *position), *tensors = state
    return [python, key.tobytes(), position, *(tensor.numpy().tobytes() for tensor in tensors)]
