"""Safe serving, under both ways to start the dashboard."""

import asyncio
import shutil
import subprocess
import sys
import zipfile

import pytest
import streamlit as st
from browsing import DAWA_APP, ROOT, STREAMLIT_RUN, UPGRADE, ask, printed_link, server
from streamlit.testing.v1 import AppTest

from dawa_core import DawaError
from dawa_core.cli import commands_with
from dawa_core.ui import door, guard, owner, player, proxy, visitor
from dawa_core.views.attack.frames import Frames


@pytest.mark.parametrize("launcher", [DAWA_APP, STREAMLIT_RUN], ids=["dawa app", "streamlit run"])
def test_by_default_only_this_machine_is_answered(launcher):
    with server(launcher) as url:
        page = ask(url, Host="localhost")
        assert page.status == ask(url, "/dawa/plotly.min.js").status == 200
        assert "default-src 'self'" in page.headers["content-security-policy"]
        assert ask(url, "/_stcore/stream", Origin=url, **UPGRADE).status == 101
        for foreign in ("example.invalid", "localhost.example.invalid", "192.0.2.1"):
            assert ask(url, Host=foreign).status == 403
            assert ask(url, "/_stcore/stream", Host=foreign, **UPGRADE).status == 403
        assert ask(url, "/_stcore/stream", Origin="http://example.invalid", **UPGRADE).status == 403


def test_the_shipped_settings_are_the_safe_ones():
    assert st.get_option("server.address") == "127.0.0.1"
    assert st.get_option("browser.gatherUsageStats") is False
    assert st.get_option("client.showErrorDetails") == "none"


@pytest.fixture
def opened(monkeypatch):
    """The settings of --host 0.0.0.0, without listening anywhere."""
    options = {"server.address": "0.0.0.0", "server.allowedHosts": []}
    usual = st.get_option
    monkeypatch.setattr(st, "get_option", lambda name: options.get(name, usual(name)))


@pytest.mark.usefixtures("opened")
@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("GET", {"host": "192.0.2.1:8501"}, None),
        ("GET", {"host": "example.invalid"}, 403),
        ("PUT", {"host": "192.0.2.1", "content-length": str(200 * 1024**2)}, None),
        ("PUT", {"host": "192.0.2.1", "content-length": str(300 * 1024**2)}, 413),
        ("PUT", {"host": "192.0.2.1"}, 413),
    ],
)
def test_a_classroom_server_answers_to_addresses_and_caps_uploads(method, headers, status):
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    refusal = guard._refusal(
        guard.HTTPConnection({"type": "http", "method": method, "headers": raw})
    )
    assert (refusal and refusal.status_code) == status


def status_of(**headers):
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    refusal = guard._refusal(guard.HTTPConnection({"type": "http", "path": "/", "headers": raw}))
    assert not refusal or b"--public-url" in refusal.body
    return refusal.status_code if refusal else 200


def test_allowed_hosts_are_read_as_streamlit_reads_them(monkeypatch):
    options = {"server.address": "127.0.0.1", "server.allowedHosts": ["*.Example.org", " GPU.lan"]}
    monkeypatch.setattr(st, "get_option", options.get)
    for host in ("lab.example.org", "A.B.EXAMPLE.org:8443", "gpu.lan", "gpu.lan."):
        assert status_of(host=host) == 200
    for host in ("example.org", "badexample.org", "lab.example.org.invalid"):
        assert status_of(host=host) == 403


@pytest.mark.parametrize(
    "typed", ["https://hub.example.org/user/a b/", " HTTPS://Hub.Example.org:443/user/a%20b"]
)
def test_a_public_url_admits_its_own_pages_and_no_others(monkeypatch, typed):
    monkeypatch.setenv(proxy.PUBLIC_URL_VARIABLE, typed)
    assert proxy.public_url() == proxy.WebAddress(
        "https://hub.example.org", "hub.example.org", "/user/a%20b"
    )
    assert guard.is_shared()
    for host in ("hub.example.org", "127.0.0.1:8501"):
        assert status_of(host=host, origin="https://hub.example.org") == 200
        assert status_of(host=host, origin="https://hub.example.org:8443") == 403
        assert status_of(host=host, origin="https://example.org") == 403
    assert status_of(host="example.org") == 403
    assert door._cookie("a", "b", 1).endswith("Path=/user/a%20b; HttpOnly; SameSite=Lax; Secure")
    route = guard.Prefix(None, {"/dawa/ready"}).route
    assert [route(f"{start}/sink") for start in ("", "/user/a b")] == ["/sink"] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["--public-url", "hub.example.org/user/a"],
        ["--public-url", "https://hub.example.org/?key=a"],
        ["--public-url", "https://hub.example.org:port/"],
        ["--framed-by", "https://a; script-src *"],
        ["--private"],
    ],
)
def test_an_address_that_cannot_work_is_refused_at_once(monkeypatch, arguments):
    monkeypatch.setattr("dawa_core.cli.app.quit_on_ctrl_c", lambda: None)
    with pytest.raises(DawaError, match=r"Cannot use the address|needs --public-url"):
        commands_with("app")(["app", *arguments], standalone_mode=False)


def test_a_base_path_moves_every_route_and_a_named_site_may_frame_them(tmp_path):
    arguments, log = ("--framed-by", "https://Course.example.org/week-3"), tmp_path / "log"
    with server(DAWA_APP, *arguments, log=log, STREAMLIT_SERVER_BASE_URL_PATH="lab") as url:
        assert printed_link(log).startswith(f"{url}/lab/?owner=")
        assert "javascript" in ask(url, "/lab/dawa/plotly.min.js").headers["content-type"]
        assert ask(url, "/lab/_stcore/health").read() == b"ok"
        policy = ask(url, "/lab/sink").headers["content-security-policy"]
        assert policy.endswith("frame-ancestors 'self' https://course.example.org")


def test_the_browser_gets_the_owners_link_where_no_other_user_can_read_it(monkeypatch, tmp_path):
    opened = []

    async def until_opened():
        opening = asyncio.create_task(owner.open_in_browser("http://127.0.0.1:1/?owner=secret"))
        while not opened:
            await asyncio.sleep(0.01)
        (file,) = tmp_path.glob("*/*")
        assert opened == [file.as_uri()]
        assert "?owner=secret" in file.read_text()
        assert file.parent.stat().st_mode & 0o077 == 0
        opening.cancel()

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(owner.webbrowser, "open", opened.append)
    asyncio.run(until_opened())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["../../etc/passwd", "..", "-rf.pt", "a\\b.pt", "x" * 400 + ".pt"])
def test_an_upload_cannot_name_a_path(name):
    safe = visitor.safe_name(name)
    assert safe[0] not in ".-"
    assert not {"/", "\\"} & set(safe)
    assert len(safe) < 70


def _whole_app():
    from dawa_core.ui import shell

    shell.show()


@pytest.mark.parametrize(
    "query", [{"steps": "99999999"}, {"steps": "x", "seed": "-4", "c": "nan"}, {"sample": "../x"}]
)
def test_a_mangled_link_still_opens_a_bounded_run(query):
    app = AppTest.from_function(_whole_app, default_timeout=60)
    app.query_params.update(query)
    app.run()
    assert not app.exception
    assert not app.error
    scene = app.session_state.showing.scene
    assert (scene.steps <= 1000, scene.seed, scene.c) == (True, 0, 2)


def test_visitors_on_one_link_share_its_trace_and_each_sees_only_their_own_steps(monkeypatch):
    made, sent = [], []
    monkeypatch.setattr(player, "Frames", lambda scene: made.append(scene) or Frames(scene))
    monkeypatch.setattr(player, "mount", lambda _, __, data, *___, **____: sent.append(data))
    monkeypatch.setattr(player, "_SECONDS_PER_TICK", 600)
    for first_sample in ("4", "4", "5"):  # Picking an image opens it at its start.
        app = AppTest.from_function(_whole_app, default_timeout=120)
        for sample in dict.fromkeys([first_sample, "4"]):
            app.session_state.view = {"sample": sample, "steps": "3", "seed": "1234"}
            app.run()
    assert [scene.sample.name for scene in made] == ["gallery-4.png", "gallery-5.png"]
    assert sent[0]["frames"] == sent[1]["frames"]
    assert (len(sent[1]["frames"]), sent[1]["done"]) == (4, True)
    assert (sent[-1]["frames"], sent[-1]["done"]) == (sent[0]["frames"][:1], False)


def test_the_wheel_holds_everything_inside_its_package_and_serves_from_anywhere(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"dawa_core", "dawa_lab"}
    assert "dawa_core/bundled/assets/defenses/cifar10/pgd-at+ducat.safetensors" in names
    assert not [name for name in names if "__pycache__" in name]
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    with server(cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")) as url:
        assert ask(url, Host="example.invalid").status == 403
