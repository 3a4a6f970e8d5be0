"""What the server was told about a proxy in front of it, and about pages that may frame it."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from dawa_core.support.errors import DawaError

PUBLIC_URL_VARIABLE = "DAWA_PUBLIC_URL"
PRIVATE_VARIABLE = "DAWA_PRIVATE"
FRAMED_BY_VARIABLE = "DAWA_FRAMED_BY"
_USUAL_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class WebAddress:
    origin: str
    """Spelled as browsers send it: in lower case, and without its scheme's usual port."""
    host: str
    prefix: str
    """Its path, with no slash at the end."""

    @classmethod
    def of(cls, text: str) -> "WebAddress":
        problem = DawaError(
            f"Cannot use the address {text!r}. Give it as the browser shows it, with nothing after "
            "its path, as in https://hub.example.org/user/a/proxy/8501/."
        )
        try:
            url = urlsplit(text.strip())
            host, port = (url.hostname or "").encode("idna").decode(), url.port
        except ValueError:
            raise problem from None
        has_extras = url.username or url.query or url.fragment
        if url.scheme not in _USUAL_PORTS or not re.fullmatch(r"[\w.:-]+", host) or has_extras:
            raise problem
        origin = f"{url.scheme}://{in_url(host)}"
        if port not in (None, _USUAL_PORTS[url.scheme]):
            origin += f":{port}"
        return cls(origin, host, quote(url.path.rstrip("/"), safe="/%@+:,=!$&'()*"))

    @property
    def route_prefix(self) -> str:
        """The prefix as the server's routes see it."""
        return unquote(self.prefix)

    @property
    def proxied_port(self) -> int | None:
        """The port that an address of jupyter-server-proxy leads to."""
        match = re.search(r"/proxy/(?:absolute/)?([1-9]\d{3,4})$", self.prefix)
        return int(match[1]) if match and int(match[1]) < 2**16 else None


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def set_public_url(text: str, private: bool) -> None:
    WebAddress.of(text)
    os.environ[PUBLIC_URL_VARIABLE] = text
    if private:
        os.environ[PRIVATE_VARIABLE] = "1"


def allow_framing(sites: list[str]) -> None:
    os.environ[FRAMED_BY_VARIABLE] = " ".join(WebAddress.of(site).origin for site in sites)


def public_url() -> WebAddress | None:
    text = os.environ.get(PUBLIC_URL_VARIABLE)
    return WebAddress.of(text) if text else None


def is_private() -> bool:
    """Whether the proxy lets in only the user who runs the server."""
    return os.environ.get(PRIVATE_VARIABLE) == "1"


def framing_origins() -> list[str]:
    return [WebAddress.of(text).origin for text in os.environ.get(FRAMED_BY_VARIABLE, "").split()]
