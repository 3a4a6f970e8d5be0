"""The dashboard under a prefix: real nginx, real jupyter-server-proxy, real Chromium."""

import os
import re
from pathlib import Path

import pytest
from browsing import CHROMIUM, DAWA_APP, ask, free_port, new_visitor, printed_link, server
from playwright.sync_api import expect
from proxies import JUPYTER_TOKEN, NGINX, jupyter, nginx
from streamlit.proto.BackMsg_pb2 import BackMsg
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import dawa_core as dawa
from dawa_core.data.images import encode_png

pytestmark = pytest.mark.skipif(
    not (CHROMIUM and NGINX) and not os.environ.get("CI"), reason="it needs chromium and nginx"
)
expect.set_options(timeout=90_000)

CURVE = "document.querySelector('[data-part=plot]')?.data?.find((t) => t.name === 'z_true').y"


def attack_upload_and_download(page, link, public, flagship, gallery):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{link}&sample=3&steps=5")
    page.wait_for_function(f"{CURVE}?.length === 6")
    steps = dawa.trace_attack(flagship, gallery[0][3], gallery[1][3], steps=5)
    assert page.evaluate(CURVE) == pytest.approx([step.z_true for step in steps], abs=1e-5)
    assert page.url.startswith(f"{public}/?sample=3&steps=5")

    page.get_by_role("button", name="Your image").click()
    photo = {"name": "mine.png", "mimeType": "image/png", "buffer": encode_png(gallery[0][0])}
    page.locator(".st-key-image-upload input").set_input_files(photo)
    page.wait_for_url(re.compile("sample=own-"))

    page.goto(f"{public}/benchmark")
    page.wait_for_function("document.querySelector('.plot .main-svg')")
    page.get_by_role("button", name="Export").click()
    with page.expect_download() as download:
        page.get_by_role("button", name="table.csv").click()
    assert "cifar10/pgd-at+ducat" in Path(download.value.path()).read_text(encoding="utf-8")
    page.keyboard.press("Escape")
    page.get_by_role("link", name="Attack", exact=True).click()
    expect(page.locator(".strip button[title^='mine.png']")).to_be_visible()
    page.reload()
    expect(page.locator(".strip button[title^='mine.png']")).to_be_visible()
    assert [url for url in asked if url.startswith("http") and not url.startswith(public)] == []


def draws_a_page(public, **headers):
    """Jupyter accepts a socket before it has asked the dashboard, so only an answer counts."""
    address = f"{public.replace('http', 'ws', 1)}/_stcore/stream"
    try:
        with connect(address, additional_headers=headers, proxy=None) as socket:
            socket.send(BackMsg(rerun_script={"page_name": "defenses"}).SerializeToString())
            return bool(socket.recv(timeout=90))
    except (ConnectionClosed, InvalidStatus):
        return False


def check_refusals(page, public, **credentials):
    """`credentials` are the proxy's own, which must not be enough."""
    cookies = [cookie for cookie in page.context.cookies() if cookie["name"].startswith("dawa_")]
    assert {public.endswith(cookie["path"]) for cookie in cookies} == {True}
    key = {"Cookie": "; ".join(f"{cookie['name']}={cookie['value']}" for cookie in cookies)}
    page.context.close()
    for path in ("/", "/?key=wrong", "/?owner=wrong", "/dawa/plotly.min.js", "/dawa/invite"):
        assert ask(public, path, **credentials).status == 403
    assert ask(public, "/_stcore/upload_file/a/b", "PUT", **credentials).status == 403
    assert not draws_a_page(public, **credentials)
    known, own = credentials | key, re.match("http://[^/]+", public)[0]
    assert draws_a_page(public, Origin=own, **known)
    foreign = known | {"Origin": "http://example.invalid"}
    assert not draws_a_page(public, **foreign)
    assert ask(public, **foreign).status == 403


def test_a_classroom_behind_nginx(browser, flagship, gallery, tmp_path):
    port, log = free_port(), tmp_path / "log"
    with nginx(tmp_path, port) as public:
        with server(DAWA_APP, "--public-url", public, port=port, log=log) as direct:
            page, link = new_visitor(browser), printed_link(log)
            assert link.startswith(f"{public}/?key=")
            attack_upload_and_download(page, link, public, flagship, gallery)
            assert link in page.request.get(f"{public}/dawa/invite").text()
            page.goto(f"{public}/defenses")
            expect(page.get_by_text("deleted 30 days after its last visit: on")).to_be_visible()
            open_tab = new_visitor(browser, storage_state=page.context.storage_state())
            check_refusals(page, public)
            assert ask(direct, Host="example.invalid").status == 403
            open_tab.goto(f"{public}/defenses?seed=4")
            expect(open_tab.get_by_text("Your uploads", exact=True)).to_be_visible()

        with server(DAWA_APP, "--public-url", public, "--key", "next week", port=port):
            expect(open_tab.get_by_text("restarted with a new key")).to_be_visible()
            open_tab.get_by_label("Key").fill("next week")
            open_tab.keyboard.press("Enter")
            expect(open_tab.get_by_text("Your uploads", exact=True)).to_be_visible()
            assert open_tab.url == f"{public}/defenses?seed=4"
            open_tab.context.close()


def test_a_proxy_that_was_not_named_gets_the_remedy(browser, url, tmp_path):
    with nginx(tmp_path, url.rpartition(":")[2]) as public:
        page = new_visitor(browser)
        page.goto(f"{public}/")
        expect(page.locator("body")).to_contain_text("dawa app --public-url")
        page.context.close()


def test_a_private_server_behind_jupyter(browser, flagship, gallery, tmp_path):
    port, log = free_port(), tmp_path / "log"
    with (
        jupyter(tmp_path, port) as public,
        server(DAWA_APP, "--public-url", public, "--private", port=port, log=log),
    ):
        page = new_visitor(browser)
        page.request.get(f"{public.partition('/proxy/')[0]}/?token={JUPYTER_TOKEN}")
        attack_upload_and_download(page, printed_link(log), public, flagship, gallery)
        page.goto(f"{public}/defenses")
        expect(page.get_by_text("You own this server.")).to_be_visible()
        check_refusals(page, public, Authorization=f"token {JUPYTER_TOKEN}")
