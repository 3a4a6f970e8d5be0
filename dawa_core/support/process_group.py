"""The processes that share a run: one, or all that torchrun started."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from dawa_core.support.devices import choose_device
from dawa_core.support.errors import DawaError

T = TypeVar("T")

_TIME_TO_JOIN = timedelta(minutes=5)
_TIME_FOR_A_CHUNK = timedelta(days=7)  # One chunk of AutoAttack can take many hours.


@dataclass(frozen=True)
class ProcessGroup:
    """Only the leader touches the run folder, so the machines need no shared disk."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Everybody's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value)
        except RuntimeError as error:
            raise _Stopped("Another process has stopped. The same command resumes.") from error
        for each in values:
            if isinstance(each, _Stopped):
                raise each
        return values

    def leader(self, work: Callable[[], T]) -> T:
        """Work that the leader does alone, and its result for everybody."""
        result: Any = self.gather(work() if self.leads else None)[0]
        return result


class _Stopped(DawaError):
    """Another process has failed, and needs no telling."""


def own_device(requested: str | None) -> str | None:
    """Under torchrun, each process takes the GPU of its local rank."""
    device = choose_device(requested)
    if "LOCAL_RANK" in os.environ and device.type != "cpu" and ":" not in (requested or ""):
        count = torch.get_device_module(device).device_count()
        return f"{device.type}:{int(os.environ['LOCAL_RANK']) % count}"
    return requested


@contextmanager
def joined_group() -> Iterator[ProcessGroup]:
    """Join before anything that may fail, so that the others hear of the failure."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield ProcessGroup()
        return
    try:
        store, rank, size = next(rendezvous("env://", timeout=_TIME_TO_JOIN))
        store = dist.PrefixStore(_name_of_this_attempt(store, rank, size), store)  # type: ignore[attr-defined]
    except (dist.DistError, TimeoutError) as error:
        raise DawaError(f"Not every process started within {_TIME_TO_JOIN}.") from error
    # Only small arrays travel, so gloo serves GPUs too.
    with _printing_to_standard_error():
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=_TIME_FOR_A_CHUNK
        )
    group = ProcessGroup(rank, size)
    try:
        yield group
    except DawaError as error:
        if not isinstance(error, _Stopped):
            with suppress(_Stopped):  # The others get it in place of their next value.
                group.gather(_Stopped(f"Process {rank}: {error}"))
        raise
    finally:
        dist.destroy_process_group()


@contextmanager
def _printing_to_standard_error() -> Iterator[None]:
    """Some releases of gloo greet from C++ on standard output, where the results go."""
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(results, 1)
        os.close(results)


def _name_of_this_attempt(store: Any, rank: int, size: int) -> str:
    """torchrun's store outlives a restart, and still holds the dead processes' addresses.

    Machines count their restarts apart, so the leader makes up a name, and each of the others
    asks for it under a new name of its own.
    """
    name = secrets.token_hex()
    if rank:
        store.set(f"dawa/asking/{rank}", name)
        attempt = store.get(f"dawa/answer/{name}").decode()
        store.add(f"dawa/joined/{attempt}", 1)
        return attempt
    deadline = time.monotonic() + _TIME_TO_JOIN.total_seconds()
    while store.add(f"dawa/joined/{name}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError
        for other in range(1, size):
            store.set(f"dawa/answer/{store.get(f'dawa/asking/{other}').decode()}", name)
        time.sleep(0.02)
    return name
