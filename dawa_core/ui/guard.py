"""Which requests the server answers, and what its pages may talk to."""

import ipaddress
import json
import socket
import sys
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import cache
from urllib.parse import urlsplit

import streamlit as st
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from dawa_core.ui import proxy

_OWN_UPLOAD_MB, _SHARED_UPLOAD_MB = 2048, 256
# The browser itself then refuses any request to another host, whatever a library tries.
_SOURCES = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'"
_NAME_THE_PROXY = (
    "If you reach it through a proxy, start it with: dawa app --public-url ADDRESS, where ADDRESS "
    "is the one that you open in the browser."
)
_FOREIGN_HOST = (
    f"DAWA Lab does not answer to this host name. {_NAME_THE_PROXY} The proxy must pass on that "
    "name, as nginx does with: proxy_set_header Host $host;"
)
_FOREIGN_PAGE = f"DAWA Lab does not answer pages of other sites. {_NAME_THE_PROXY}"


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None


def is_loopback(name: str) -> bool:
    address = _address(name)
    return address.is_loopback if address else name.lower() == "localhost"


def _allowed_hosts() -> list[str]:
    """Patterns, spelled as Streamlit compares them."""
    return [name.strip().lower().rstrip(".") for name in st.get_option("server.allowedHosts")]


def _listens_to_the_network() -> bool:
    return not is_loopback(st.get_option("server.address") or "")


def _has_proxy() -> bool:
    return bool(proxy.public_url()) or not all(map(is_loopback, _allowed_hosts()))


def is_reachable_from_outside() -> bool:
    return _listens_to_the_network() or _has_proxy()


def is_shared() -> bool:
    """Whether it serves a room full of people. If not, it is one person's private server."""
    return _listens_to_the_network() or (_has_proxy() and not proxy.is_private())


def upload_cap_mb() -> int:
    return _SHARED_UPLOAD_MB if is_shared() else _OWN_UPLOAD_MB


def base_path() -> str:
    """Where Streamlit's `server.baseUrlPath` has put its routes, with no slash at the end."""
    return f"/{st.get_option('server.baseUrlPath').strip('/')}".rstrip("/")


def _is_our_name(host: str) -> bool:
    """A foreign name that resolves to this machine is how a web page would reach in."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return False
    public = proxy.public_url()
    if is_loopback(name) or (public and name == public.host):
        return True
    if any(fnmatchcase(name, pattern) for pattern in _allowed_hosts()):
        return True
    machine = socket.gethostname().lower()
    own = (machine, f"{machine}.local", str(st.get_option("server.address")).lower())
    return is_shared() and (name in own or _address(name) is not None)


def _is_our_page(origin: str, host: str) -> bool:
    public = proxy.public_url()
    if public and origin.lower() == public.origin:
        return True
    return origin.partition("://")[2].lower() == host.lower()


@cache
def _tell_once(message: str) -> None:
    print(message, file=sys.stderr)


def _refusal(request: HTTPConnection) -> Response | None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    if not _is_our_name(host):
        return PlainTextResponse(_FOREIGN_HOST, 403)
    if origin is not None and not _is_our_page(origin, host):
        _tell_once(f"A request was refused. {_FOREIGN_PAGE}")
        if request.url.path.endswith(".js"):
            # Behind a proxy that hides the host name, a page's script is the first to be refused,
            # and a browser shows no word of that. So the page gets one that says it instead.
            script = f"document.body.textContent = {json.dumps(_FOREIGN_PAGE)};"
            return Response(script, 200, {"cache-control": "no-store"}, "text/javascript")
        return PlainTextResponse(_FOREIGN_PAGE, 403)
    if request.scope.get("method") in ("PUT", "POST"):
        length = request.headers.get("content-length", "")
        if not length.isdigit() or int(length) > (upload_cap_mb() + 1) * 1024**2:
            return PlainTextResponse(f"Uploads may be at most {upload_cap_mb()} MB.", 413)
    return None


async def answer_instead(answer: Response, scope: Scope, receive: Receive, send: Send) -> None:
    await (answer if scope["type"] == "http" else WebSocketClose())(scope, receive, send)


class Guard:
    """ASGI middleware that refuses foreign hosts and pages, and uploads over the cap."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.policy = " ".join([f"{_SOURCES}; frame-ancestors 'self'", *proxy.framing_origins()])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        if refusal := _refusal(HTTPConnection(scope)):
            await answer_instead(refusal, scope, receive, send)
            return
        # Streamlit would judge the origin again, by looking up this machine's public address.
        del MutableHeaders(scope=scope)["origin"]

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["content-security-policy"] = self.policy
            await send(message)

        await self.app(scope, receive, send_with_policy)


class Prefix:
    """ASGI middleware that finds a request's route, whether or not a proxy stripped its prefix."""

    def __init__(self, app: ASGIApp, own_paths: Collection[str]) -> None:
        self.app, self.own_paths = app, own_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            scope = {**scope, "path": self.route(scope["path"])}
        await self.app(scope, receive, send)

    def route(self, path: str) -> str:
        public, base = proxy.public_url(), base_path()
        prefix = public.route_prefix if public else base
        if path in self.own_paths or path == base:
            return path
        if path.startswith(f"{prefix}/"):
            path = path.removeprefix(prefix)
        return path if path in self.own_paths else base + path
