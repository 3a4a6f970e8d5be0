"""One fair queue for every visitor's studies.

- Visitors who ask for the same study share one task, and its result is remembered.
- Whoever has the fewest studies running goes first; among equals, whoever asked first.
- Long studies never keep a newcomer from every worker: the youngest gives way, and starts again
  when one of the others has ended. Studies are seeded, so it then gives the same values.
- A study stops when nobody wants it any more.
"""

import pickle
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from dawa_core.ui.memory import MEMORY, Memory
from dawa_core.ui.workers import Worker

T = TypeVar("T")
Study = Callable[..., Iterator[T]]

CUT_OFF = "The computation was cut off, perhaps for lack of memory."
_WORKERS = 3
_SECONDS_UNTIL_LONG = 5.0
_SECONDS_TO_COME_BACK = 1.5
"""A reload or a hiccup in the network should not throw the work away."""
_SECONDS_BETWEEN_LOOKS = 0.1


class Task(Generic[T]):
    """A study on its way. `value` is the last thing that it yielded."""

    def __init__(self, study: Study[T], arguments: tuple[Any, ...]) -> None:
        self.job = study, arguments
        self.value: T | None = None
        self.progress = 0.0, "Starting"
        self.place: int | None = None
        """Its place in the queue, from 1, while it waits for a worker."""
        self.error: str | None = None
        self.is_refused = False
        """Whether the error lies in what was asked, and so would come again."""
        self.finished = False
        self.version = 0
        """Goes up whenever there is something new to draw."""
        self.has_news = threading.Event()

    def announce(self) -> None:
        self.version += 1
        self.has_news.set()


@dataclass(eq=False)
class Ticket(Generic[T]):
    """One visitor's claim on a task."""

    task: Task[T]
    visitor: Hashable
    is_present: Callable[[], bool]
    cancelled: bool = False
    lapsed: bool = False
    """Whether the visitor went away before the task ended."""
    seen_at: float = field(default_factory=time.monotonic)

    def cancel(self) -> None:
        self.cancelled = self.cancelled or not self.task.finished

    def still_stands(self) -> bool:
        if self.is_present():
            self.seen_at = time.monotonic()
        self.lapsed = time.monotonic() - self.seen_at > _SECONDS_TO_COME_BACK
        return not (self.cancelled or self.lapsed)


@dataclass(eq=False)
class _Entry:
    """What the pool knows about an unfinished task."""

    task: Task[Any]
    job: bytes
    tickets: list[Ticket[Any]] = field(default_factory=list)
    gave_way: bool = False
    yielded: int = 0
    """How many values it has yielded since it last started."""
    size: int = 0


class Pool:
    def __init__(
        self,
        size: int = _WORKERS,
        seconds_until_long: float = _SECONDS_UNTIL_LONG,
        memory: Memory = MEMORY,
    ) -> None:
        self._size, self._seconds_until_long, self._memory = size, seconds_until_long, memory
        self._entries: dict[Hashable, _Entry] = {}
        """Those that somebody wants, in order of arrival."""
        self._workers: dict[Worker, _Entry | None] = {}
        self._changed = threading.Condition()
        self._is_open = False

    def open(self) -> None:
        """Start the first worker. The others start as they are needed."""
        with self._changed:
            if not self._is_open:
                self._is_open = True
                self._workers[Worker(self._receive)] = None
                threading.Thread(target=self._schedule, daemon=True).start()

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            for worker in self._workers:
                worker.process.kill()

    def submit(
        self, visitor: Hashable, is_present: Callable[[], bool], study: Study[T], *arguments: Any
    ) -> Ticket[T]:
        job = study, arguments
        self.open()
        with self._changed:
            if finished := self._memory.get(job):
                return Ticket(finished, visitor, is_present)
            if job not in self._entries:
                self._entries[job] = _Entry(Task(study, arguments), pickle.dumps(job))
            ticket = Ticket(self._entries[job].task, visitor, is_present)
            self._entries[job].tickets.append(ticket)
            self._changed.notify()
            return ticket

    def has_work_for(self, visitor: Hashable) -> bool:
        with self._changed:
            tickets = (ticket for entry in self._entries.values() for ticket in entry.tickets)
            return any(ticket.visitor == visitor for ticket in tickets)

    def _schedule(self) -> None:
        with self._changed:
            while self._is_open:
                self._stop_unwanted()
                self._hand_out()
                self._make_room()
                for place, entry in enumerate(self._queue(), 1):
                    entry.task.place = place
                self._changed.wait(
                    _SECONDS_BETWEEN_LOOKS if self._entries or self._busy() else None
                )

    def _busy(self) -> dict[Worker, _Entry]:
        return {worker: entry for worker, entry in self._workers.items() if entry}

    def _long(self) -> list[Worker]:
        cutoff = time.monotonic() - self._seconds_until_long
        return [w for w, entry in self._busy().items() if entry.gave_way or w.started_at < cutoff]

    def _queue(self) -> list[_Entry]:
        running = self._busy().values()
        served = [ticket.visitor for entry in running for ticket in entry.tickets]
        long_ones_wait = len(self._long()) >= self._size - 1

        def turn(entry: _Entry) -> tuple[bool, int]:
            fewest = min(served.count(ticket.visitor) for ticket in entry.tickets)
            return entry.gave_way and long_ones_wait, fewest

        return sorted((entry for entry in self._entries.values() if entry not in running), key=turn)

    def _stop_unwanted(self) -> None:
        for job, entry in list(self._entries.items()):
            entry.tickets = [ticket for ticket in entry.tickets if ticket.still_stands()]
            if not entry.tickets:
                del self._entries[job]
        for worker, entry in self._busy().items():
            if worker.is_stopping or not entry.tickets:
                worker.stop()

    def _hand_out(self) -> None:
        for worker in [w for w, entry in self._workers.items() if w.is_ready and not entry]:
            first = next(iter(self._queue()), None)
            if first is None or (first.gave_way and len(self._long()) >= self._size - 1):
                return
            self._workers[worker], first.yielded, first.task.place = first, 0, None
            worker.run(first.job)

    def _make_room(self) -> None:
        waiting, free = self._queue(), len(self._workers) - len(self._busy())
        # One to spare, since a worker takes seconds to start.
        if self._entries and free <= len(waiting) and len(self._workers) < self._size:
            self._workers[Worker(self._receive)] = None
        long = [worker for worker in self._long() if not worker.is_stopping]
        if len(long) == self._size and any(not entry.gave_way for entry in waiting):
            youngest = max(long, key=lambda worker: worker.started_at)
            self._busy()[youngest].gave_way = True
            youngest.stop()

    def _receive(self, worker: Worker, kind: str, content: Any) -> None:
        value = pickle.loads(content) if kind == "value" else None
        with self._changed:
            entry = self._workers[worker]
            if kind == "ready":
                worker.is_ready = True
            elif kind == "died":
                self._bury(worker)
            elif entry and kind == "progress":
                entry.task.progress = content
                return
            elif entry and kind == "value":
                entry.yielded += 1
                if entry.yielded > entry.task.version:  # Not those from before it gave way.
                    entry.task.value, entry.size = value, len(content)
                    entry.task.announce()
            elif entry:
                self._workers[worker] = None
                if kind in ("ended", "refused"):
                    entry.task.is_refused = kind == "refused"
                    self._finish(entry, content)
            self._changed.notify()

    def _bury(self, worker: Worker) -> None:
        entry = self._workers.pop(worker)
        if worker.is_stopping:
            return
        # One that cannot even start fails a task too, or the queue would wait for ever.
        if victim := entry if worker.is_ready else next(iter(self._queue()), None):
            self._finish(victim, CUT_OFF)

    def _finish(self, entry: _Entry, error: str | None) -> None:
        task = entry.task
        task.error, task.finished, task.place = error, True, None
        task.announce()
        if self._entries.get(task.job) is entry:
            del self._entries[task.job]
        if error is None:
            self._memory.add(task.job, task, entry.size + len(entry.job))


POOL = Pool()
