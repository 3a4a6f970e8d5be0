"""dawa app"""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

from streamlit.web.cli import main
from typer import Option

from dawa_core.cli import common
from dawa_core.data.datasets import load_dataset
from dawa_core.data.tags import take_tags
from dawa_core.models.bundled import BUNDLED
from dawa_core.support.devices import DEVICE_VARIABLE, choose_device
from dawa_core.support.errors import DawaError
from dawa_core.support.interrupts import quit_on_ctrl_c
from dawa_core.support.paths import APP_ROOT
from dawa_core.ui import proxy, startup
from dawa_core.ui.door import KEY_VARIABLE
from dawa_core.ui.guard import is_loopback
from dawa_core.ui.invitation import EVERY_ADDRESS
from dawa_core.views.subjects import DefenseRef

_USUAL_PORTS = range(8501, 8601)


@common.with_model_options
def app(
    port: Annotated[int | None, Option(min=1, max=65535, help="8501, or the next free.")] = None,
    host: Annotated[
        str, Option(help="0.0.0.0 opens it to other machines, for those who have the key.")
    ] = "127.0.0.1",
    key: Annotated[
        str | None, Option(help="The key to ask for. For other machines, one is made up otherwise.")
    ] = None,
    no_key: Annotated[bool, Option("--no-key", help="Let in anybody who can reach it.")] = False,
    public_url: Annotated[
        str | None, Option(help="The address that browsers open, if a proxy is in front of it.")
    ] = None,
    private: Annotated[
        bool,
        Option("--private", help="That proxy is for you alone: no limits, and nothing expires."),
    ] = False,
    framed_by: Annotated[
        list[str] | None, Option(help="Let this site's pages show it in a frame.")
    ] = None,
    defenses: Annotated[
        list[str] | None,
        Option("--defense", help="Also offer this checkpoint or package.module:function."),
    ] = None,
    data: Annotated[list[str] | None, Option(help="Offer this data set for benchmarks.")] = None,
    device: common.Device = None,
    *,
    given: common.Given,
) -> None:
    """Open the dashboard."""
    quit_on_ctrl_c()  # Until the server takes it over.
    if key is not None and (no_key or not key.strip()):
        raise DawaError("Give either --key with a word, or --no-key.")
    if private and not (public_url and is_loopback(host)):
        raise DawaError(
            "--private needs --public-url, and a --host that only this machine reaches."
        )
    if public_url is not None:
        # The proxy leads to one port, so the next free one will not do.
        port = port or proxy.WebAddress.of(public_url).proxied_port or _USUAL_PORTS[0]
        proxy.set_public_url(public_url, private)
    if framed_by:
        proxy.allow_framing(framed_by)
    os.environ[DEVICE_VARIABLE] = str(choose_device(device))
    port = _free_port(host, [port] if port else list(_USUAL_PORTS))
    # Everything is opened once now, so that a mistake shows here and not on a page.
    sources = defenses or []
    opened = common.open_all(sources, device, data[0] if data else None, given)
    offered = [
        DefenseRef(defense.name, _absolute(source), tuple(overrides.items()))
        for source, (defense, overrides) in zip(sources, opened, strict=True)
    ]
    for source in data or ():
        load_dataset(source, limit=1)
    startup.offer(offered, [_absolute(source) for source in data or ()])

    if key or no_key:
        os.environ[KEY_VARIABLE] = key or ""

    # The settings in .streamlit/config.toml, beside app.py, apply wherever this is run from.
    flags = {
        "server.address": host,
        "server.port": port,
        "browser.serverAddress": "localhost" if host in EVERY_ADDRESS else host,
        "logger.hideWelcomeMessage": True,
    }
    sys.argv = [
        "streamlit",
        "run",
        str(APP_ROOT / "app.py"),
        *(f"--{k}={v}" for k, v in flags.items()),
    ]
    main(prog_name="streamlit")


def _absolute(source: str) -> str:
    """A run may be resumed by a server that was started in another folder."""
    path = Path(source).expanduser()
    is_name = source in (*BUNDLED, "gallery", "cifar10", "cifar100")
    return str(path.absolute()) if take_tags(source)[0].exists() and not is_name else source


def _free_port(host: str, ports: list[int]) -> int:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in ports:
        try:
            socket.create_server((host, port), family=family).close()
            return port
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "unknown host"
    raise DawaError(f"Cannot listen on {host}:{ports[0]}: {reason}. Try another --port or --host.")
