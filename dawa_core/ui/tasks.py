"""Running a study behind a page: its place in the queue, its progress, and cancelling it."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import streamlit as st
from streamlit import runtime
from streamlit.runtime.scriptrunner import get_script_run_ctx

from dawa_core.support.text import markdown_text
from dawa_core.ui import components, warm_up
from dawa_core.ui.memory import MEMORY
from dawa_core.ui.pool import POOL, Study, Task, Ticket

T = TypeVar("T")

_SECONDS_UNWATCHED = 75
"""A hidden tab still asks once a minute. After this long, its page has stopped showing the task."""


def _session() -> str:
    context = get_script_run_ctx()
    assert context is not None
    return context.session_id


@dataclass
class _Slot:
    """The task that one part of a page shows."""

    ticket: Ticket[Any] = field(init=False)
    session: str = field(default_factory=_session)
    looked_at: float = field(default_factory=time.monotonic)

    def is_watched(self) -> bool:
        is_open = not runtime.exists() or runtime.get_instance().is_active_session(self.session)
        return is_open and time.monotonic() - self.looked_at < _SECONDS_UNWATCHED


def _slots() -> dict[str, _Slot]:
    return st.session_state.setdefault("tasks", {})


def _pin_if_opening_view(key: Hashable) -> None:
    if _session() == warm_up.SESSION:
        MEMORY.pin(key)


def shared(key: Hashable, make: Callable[[], T], size: int) -> T:
    """One object of about `size` bytes for all visitors, for work that needs no worker."""
    _pin_if_opening_view(key)
    return MEMORY.get(key) or MEMORY.add(key, make(), size)


def drop(*slots: str) -> None:
    """Cancel and forget this visitor's tasks in these slots, or in all."""
    own = _slots()
    for name in slots or list(own):
        if slot := own.pop(name, None):
            slot.ticket.cancel()


def start(slot: str, study: Study[T], *arguments: Any) -> Task[T]:
    """The task for these arguments. A slot holds one, so a visitor's work stays bounded."""
    return _fill(slot, study, arguments).ticket.task


def _fill(name: str, study: Study[Any], arguments: tuple[Any, ...]) -> _Slot:
    slots, job = _slots(), (study, arguments)
    slot = slots.get(name)
    if slot is None or slot.ticket.task.job != job or slot.ticket.lapsed:
        drop(name)
        _pin_if_opening_view(job)
        slot = _Slot()
        slot.ticket = POOL.submit(slot.session, slot.is_watched, study, *arguments)
        slots[name] = slot
    return slot


def follow(
    slot: str,
    study: Study[T],
    *arguments: Any,
    patience: float = 1.2,
    show_error: Callable[[str], object] = components.error,
) -> T | None:
    """The study's latest value. Until it ends, progress shows here and the page keeps up."""
    filled = _fill(slot, study, arguments)
    task, cancelled = filled.ticket.task, filled.ticket.cancelled
    # A quick study arrives with the page, instead of after a flash of progress bar.
    task.has_news.wait(0 if cancelled or task.place else patience)
    version, finished, value = task.version, task.finished, task.value
    # Always one element, so that what follows keeps its place and is not drawn anew.
    with st.container(key=f"status-{slot}"):
        if task.error:
            show_error(task.error)
        if (task.error and not task.is_refused) or (cancelled and not finished):
            st.button("Run again", key=f"again-{slot}", on_click=drop, args=(slot,))
        elif not finished:
            _watch(slot, filled, version)
    return value


@st.fragment(run_every=0.4)
def _watch(name: str, slot: _Slot, version: int) -> None:
    slot.looked_at, ticket = time.monotonic(), slot.ticket
    if ticket.task.version != version or ticket.cancelled or ticket.lapsed:
        st.rerun()
    place, (done, stage) = ticket.task.place, ticket.task.progress
    if place:
        done, stage = 0.0, f"Waiting for a free worker: number {place} in the queue"
    with st.container(horizontal=True, vertical_alignment="center"):
        st.progress(min(max(done, 0.0), 1.0), f"{markdown_text(stage)}…")
        st.button("Cancel", key=f"cancel-{name}", on_click=ticket.cancel)
