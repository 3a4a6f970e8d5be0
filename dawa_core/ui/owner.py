"""The link that makes a browser the owner of a private server."""

import asyncio
import errno
import secrets
import socket
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from html import escape
from pathlib import Path

import streamlit as st

from dawa_core.ui.guard import is_reachable_from_outside, is_shared

PARAMETER = "owner"
_SECRET = secrets.token_urlsafe(18)
_SECONDS_FOR_A_BROWSER = 60

_other_names: dict[str, str] = {}


def secret() -> str:
    """New at each start. Empty on a shared server, which has no owner."""
    return "" if is_shared() else _SECRET


def other_origin(host: str) -> str | None:
    """This server under `localhost` if `host` has 127.0.0.1, and the other way round."""
    return f"http://{_other_names[host]}" if host in _other_names else None


@contextmanager
def holding_both_names() -> Iterator[None]:
    """`localhost` also means ::1, where another user's program could catch the owner's link."""
    port = st.get_option("server.port")
    is_usual = st.get_option("server.address") == "127.0.0.1" and not is_reachable_from_outside()
    with ExitStack() as sockets:
        if is_usual and _hold_ipv6(port, sockets):
            number, name = f"127.0.0.1:{port}", f"localhost:{port}"
            _other_names.update({number: name, name: number})
        yield


def _hold_ipv6(port: int, sockets: ExitStack) -> bool:
    """Bound but not listening, so that browsers go on to 127.0.0.1. False if another has it."""
    try:
        sockets.enter_context(socket.socket(socket.AF_INET6)).bind(("::1", port))
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    return True


async def open_in_browser(link: str) -> None:
    """Through a private file, since every user of a machine can read a program's arguments.

    It lies in the home folder, which a browser in a snap can read.
    """
    page = f'<meta http-equiv="refresh" content="0; url={escape(link)}">'
    with (
        suppress(OSError),  # The link is printed as well.
        tempfile.TemporaryDirectory(prefix="dawa-lab-", dir=Path.home()) as folder,
    ):
        file = Path(folder) / "open.html"
        file.write_text(page, encoding="utf-8")
        threading.Thread(target=webbrowser.open, args=(file.as_uri(),), daemon=True).start()
        await asyncio.sleep(_SECONDS_FOR_A_BROWSER)
