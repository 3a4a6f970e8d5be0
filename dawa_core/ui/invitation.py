"""How people find the server: its owner's link, and the room's, in print and as a QR code."""

import ipaddress
import socket
import sys
from functools import partial
from urllib.parse import urlencode

import psutil
import segno
import streamlit as st
from starlette.requests import Request
from starlette.responses import HTMLResponse

from dawa_core.ui import owner, proxy
from dawa_core.ui.door import entry_key
from dawa_core.ui.guard import base_path, is_reachable_from_outside
from dawa_core.ui.keeping import DAYS_KEPT
from dawa_core.views.templating import render

PATH = "/dawa/invite"
EVERY_ADDRESS = ("0.0.0.0", "::")


def _network_addresses() -> list[str]:
    """A phone rarely knows this machine's name."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if name in up and entry.family == socket.AF_INET
    ]
    return [str(address) for address in found if not (address.is_loopback or address.is_link_local)]


def _addresses() -> list[str]:
    """The public one, or else one for each network that this machine is on."""
    if public := proxy.public_url():
        return [public.origin + public.prefix]
    host, port = st.get_option("server.address") or "0.0.0.0", st.get_option("server.port")
    hosts = (_network_addresses() or ["localhost"]) if host in EVERY_ADDRESS else [host]
    return [f"http://{proxy.in_url(name)}:{port}{base_path()}" for name in hosts]


def links(path: str = "/") -> list[str]:
    query = f"?{urlencode({'key': entry_key()})}" if entry_key() else ""
    return [f"{address}{path}{query}" for address in _addresses()]


def _owners_link() -> str:
    return f"{_addresses()[0]}/?{owner.PARAMETER}={owner.secret()}"


def announce() -> None:
    say = partial(print, file=sys.stderr)
    if owner.secret():
        say(f"DAWA Lab is at {_owners_link()}")
        say("Keep this link to yourself: any browser that opens it gets your uploads and runs.")
    else:
        first, *others = links()
        say(f"DAWA Lab is at {first}")
        for other in others:
            say(f"        and at {other}")
        if entry_key():
            if sys.stderr.isatty():
                segno.make_qr(first).terminal(sys.stderr, border=2)
            say(f"For the projector, open {links(PATH)[0]}")
        say(f"A browser's uploads and runs are deleted {DAYS_KEPT} days after its last visit.")
    say("Press Ctrl+C to stop it.")


async def open_for_owner() -> None:
    if not (st.get_option("server.headless") or is_reachable_from_outside()):
        await owner.open_in_browser(_owners_link())


def show(request: Request) -> HTMLResponse:
    """The link by which the lecturer came is the one that is known to work."""
    known = links()
    link = next((link for link in known if link.startswith(str(request.base_url))), known[0])
    code = segno.make_qr(link, error="m").svg_data_uri(light="white", omitsize=True)
    return HTMLResponse(render("door.html", link=link, code=code))
