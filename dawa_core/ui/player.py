"""The Attack page's player. The browser asks for iterations, and keeps those that it has."""

import secrets
import threading
from dataclasses import dataclass, field
from typing import Any

import streamlit as st

from dawa_core.support.errors import DawaError
from dawa_core.ui import tasks, view
from dawa_core.ui.components import mount
from dawa_core.ui.memory import MEMORY
from dawa_core.views.attack.frames import Frames, Scene
from dawa_core.views.templating import render

# Ticks queue up behind a slow one, so each does a bounded amount and the browser asks again.
_SECONDS_PER_TICK = 0.8
_EVERYTHING = 10**6
_BYTES_PER_VALUE = 3  # A frame holds two PNGs, as text.


@dataclass
class _Showing:
    scene: Scene
    first_frames: int
    """How many to send unasked."""
    token: str = field(default_factory=lambda: secrets.token_hex(4))


def _shared_frames(scene: Scene) -> tuple[Frames, "threading.Lock"]:
    """Visitors who watch the same scene share its trace, and take turns to advance it."""
    size = _BYTES_PER_VALUE * scene.sample.image.numel() * (scene.steps + 1)
    return tasks.shared(scene, lambda: (Frames(scene), threading.Lock()), size)


def show_player(scene: Scene) -> None:
    showing: _Showing | None = st.session_state.get("showing")
    if showing is None or showing.scene != scene:
        # The browser opens a newly picked image at its start, and anything else further on.
        picked = showing is not None and showing.scene.sample != scene.sample
        st.session_state.showing = _Showing(scene, 1 if picked else _EVERYTHING)
    _shared_frames(scene)  # Here, so that the page shows a refusal.
    _player()


def _request() -> dict[str, Any]:
    request = (st.session_state.get("player") or {}).get("request")
    return request if isinstance(request, dict) else {}


@st.fragment
def _player() -> None:
    showing: _Showing = st.session_state.showing
    request, error = _request(), None
    if request.get("run") != showing.token:
        request = {"have": 0, "want": showing.first_frames}
    have, want = int(request["have"]), int(request["want"])
    frames, lock = _shared_frames(showing.scene)
    with lock:
        try:
            frames.advance(want, _SECONDS_PER_TICK)
        except DawaError as failure:
            error = str(failure)
            MEMORY.forget(showing.scene)
        # Somebody else may be further on, and this visitor's steps must not give that away.
        done = frames.done and want >= len(frames.frames)
        data = {"frames": frames.frames[have:want], "done": done, "error": error}
        if not have:
            data["setup"] = frames.setup()
    data |= {"run": showing.token, "start": have, "answers": request.get("id")}
    data["choices"] = view.choices()
    markup = render("player.html")
    needs = ("figure", "player_plots", "player_saving", "player")
    mount("live_player", "player", data, markup, needs, on_request_change=lambda: None)
