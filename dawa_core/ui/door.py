"""Who may enter, and as whom: the key, the owner's link, and the cookies that remember them."""

import hashlib
import os
import secrets
from functools import cache
from urllib.parse import quote, urlencode

import streamlit as st
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dawa_core.ui import keeping, owner, proxy
from dawa_core.ui.guard import answer_instead, is_reachable_from_outside
from dawa_core.views.templating import render

KEY_VARIABLE = "DAWA_KEY"
# 12 of these are 59 bits, and no two look alike on a projector.
_KEY_LETTERS, _KEY_LENGTH = "abcdefghjkmnpqrstuvwxyz23456789", 12
_DAYS_REMEMBERED = 400
"""The most that browsers allow."""
_HOMEWARD = "homeward"
"""Marks the owner's link on its visit to this machine's other name."""


@cache
def entry_key() -> str:
    """What a visitor has to know. Empty if everybody who is answered may enter."""
    made_up = "".join(secrets.choice(_KEY_LETTERS) for _ in range(_KEY_LENGTH))
    return os.environ.get(KEY_VARIABLE, made_up if is_reachable_from_outside() else "")


def _proof(secret: str) -> str:
    return hashlib.sha256(secret.strip().encode()).hexdigest()


def _matches(given: str, secret: str) -> bool:
    return secrets.compare_digest(_proof(given), _proof(secret))


def _cookie(name: str, value: str, days: int) -> str:
    """Other sites under the same host name, such as a hub's other users, do not get it."""
    public = proxy.public_url()
    path = public.prefix if public and public.prefix else "/"
    cookie = f"{name}={value}; Max-Age={days * 86400}; Path={path}; HttpOnly; SameSite=Lax"
    return f"{cookie}; Secure" if public and public.origin.startswith("https:") else cookie


def _key_cookie_name() -> str:
    # A browser sends the same cookies to every port of a machine.
    return f"dawa_key_{st.get_option('server.port')}"


def _key_cookie() -> str:
    return _cookie(_key_cookie_name(), _proof(entry_key()), keeping.DAYS_KEPT)


def _visitor_id(request: HTTPConnection) -> str:
    return keeping.visitor_id(request.cookies.get(keeping.VISITOR_COOKIE))


def _visitor_cookie(visitor_id: str) -> str:
    return _cookie(keeping.VISITOR_COOKIE, visitor_id, _DAYS_REMEMBERED)


def _choices(request: HTTPConnection) -> list[tuple[str, str]]:
    ours = ("key", owner.PARAMETER, _HOMEWARD)
    return [(name, value) for name, value in request.query_params.multi_items() if name not in ours]


def _same_view(request: HTTPConnection, origin: str = "", **more: str) -> RedirectResponse:
    """To the same link without its secrets, so that the links that people copy hold none.

    With no origin it is relative, which is right under any prefix.
    """
    path = quote(request.scope["path"])
    place = origin + path if origin else f"./{path.rpartition('/')[2]}"
    query = urlencode([*_choices(request), *more.items()])
    return RedirectResponse(f"{place}?{query}" if query else place, 303)


def _welcome_owner(request: HTTPConnection) -> Response:
    """Cookies belong to one host name, so the browser is sent round by this machine's other."""
    visitor_id = _visitor_id(request)
    keeping.give_to_owner(keeping.folder_of(visitor_id))
    other = owner.other_origin(request.headers["host"])
    if other and _HOMEWARD not in request.query_params:
        answer = _same_view(request, other, **{owner.PARAMETER: owner.secret(), _HOMEWARD: "1"})
    else:
        answer = _same_view(request, other or "")
    answer.headers.append("set-cookie", _visitor_cookie(visitor_id))
    if entry_key():
        answer.headers.append("set-cookie", _key_cookie())
    return answer


def _answer_to_owners_link(request: HTTPConnection, given: str) -> Response:
    if owner.secret() and _matches(given, owner.secret()):
        return _welcome_owner(request)
    if keeping.is_owners(keeping.folder_of(_visitor_id(request))):
        return _same_view(request)  # An old bookmark.
    return HTMLResponse(render("door.html", link=None, old_link=True), 403)


def _answer(request: HTTPConnection) -> Response | None:
    """None lets the request in."""
    if (given := request.query_params.get(owner.PARAMETER)) is not None:
        return _answer_to_owners_link(request, given)
    if not entry_key():
        return None
    typed, known = request.query_params.get("key"), request.cookies.get(_key_cookie_name(), "")
    if typed is not None and _matches(typed, entry_key()):
        answer = _same_view(request)
        answer.headers.append("set-cookie", _key_cookie())
        return answer
    if _matches(known, _proof(entry_key())):
        return None
    public = proxy.public_url()
    form = render(
        "door.html",
        link=None,
        old_link=False,
        choices=_choices(request),
        mistaken=bool(typed),
        changed=bool(known),
        home=f"{public.origin}{public.prefix}/" if public else None,
    )
    return HTMLResponse(form, 403)


def _opens_a_page(request: HTTPConnection) -> bool:
    """A browser that restores a page from its cache asks only whether the server is up."""
    wants_html = "text/html" in request.headers.get("accept", "")
    return wants_html or request.url.path.endswith("/_stcore/health")


class Door:
    """ASGI middleware. It also gives each browser the cookie under which its uploads are kept."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return
        request = HTTPConnection(scope)
        if answer := _answer(request):
            await answer_instead(answer, scope, receive, send)
            return

        async def send_with_cookie(message: Message) -> None:
            # Every visit renews it, as it does the uploads.
            if message["type"] == "http.response.start" and _opens_a_page(request):
                cookie = _visitor_cookie(_visitor_id(request))
                MutableHeaders(scope=message).append("set-cookie", cookie)
            await send(message)

        await self.app(scope, receive, send_with_cookie)
