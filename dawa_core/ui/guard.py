"""Who may talk to the server, and what its pages may talk to."""

import ipaddress
import re
import secrets
import socket
from urllib.parse import urlsplit

import streamlit as st
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

VISITOR_COOKIE = "dawa_visitor"
_OWN_UPLOAD_MB, _SHARED_UPLOAD_MB = 2048, 256
# The browser itself then refuses any request to another host, whatever a library tries.
_CONTENT_POLICY = (
    "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'"
)


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def _is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name == "localhost"


def is_shared() -> bool:
    """Whether other machines can reach this server, directly or through a named proxy."""
    names = [st.get_option("server.address") or "", *st.get_option("server.allowedHosts")]
    return not all(map(_is_loopback, names))


def upload_cap_mb() -> int:
    return _SHARED_UPLOAD_MB if is_shared() else _OWN_UPLOAD_MB


def is_visitor_id(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch("[0-9a-f]{32}", text))


def _is_our_name(host: str) -> bool:
    """A foreign name that resolves to this machine is how a web page would reach in."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    if _is_loopback(name) or name in st.get_option("server.allowedHosts"):
        return True
    machine = socket.gethostname().lower()
    own = (machine, f"{machine}.local", str(st.get_option("server.address")).lower())
    return is_shared() and (name in own or _address(name) is not None)


def _refusal(request: HTTPConnection) -> tuple[int, str] | None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not _is_our_name(host):
        return 403, "DAWA Lab does not answer to this host name."
    # Checked here because Streamlit looks up this machine's public address to judge an origin.
    if origin is not None and origin.partition("://")[2].lower() != host.lower():
        return 403, "DAWA Lab does not answer pages of other sites."
    if request.scope.get("method") in ("PUT", "POST"):
        length = request.headers.get("content-length", "")
        if not length.isdigit() or int(length) > (upload_cap_mb() + 1) * 1024**2:
            return 413, f"Uploads may be at most {upload_cap_mb()} MB."
    return None


class Guard:
    """ASGI middleware. It also gives each browser the cookie under which its uploads are kept."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        if refusal := _refusal(request):
            status, reason = refusal
            answer = (
                PlainTextResponse(reason, status) if scope["type"] == "http" else WebSocketClose()
            )
            await answer(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers["content-security-policy"] = _CONTENT_POLICY
                is_page = headers.get("content-type", "").startswith("text/html")
                if is_page and not is_visitor_id(request.cookies.get(VISITOR_COOKIE)):
                    cookie = f"{VISITOR_COOKIE}={secrets.token_hex(16)}"
                    headers.append("set-cookie", f"{cookie}; Path=/; HttpOnly; SameSite=Lax")
            await send(message)

        await self.app(scope, receive, send_with_headers)
