"""A private server loses nothing, and shows it to its owner alone: real server, real Chromium."""

import os
import re
import shutil
import time

import pytest
from browsing import CHROMIUM, ROOT, ask, choose, new_visitor, printed_link, server
from playwright.sync_api import expect

from dawa_core.data.images import encode_png
from dawa_core.ui import keeping

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="there is no chromium on PATH"
)
expect.set_options(timeout=90_000)

COOKIES = {"127.0.0.1": "a" * 32, "localhost": "b" * 32}
IMAGE = "own-01234567"


@pytest.fixture(scope="module")
def lab(tmp_path_factory, gallery):
    """A year ago, release 0.1 stored an image under one host name and a run under the other."""
    home = tmp_path_factory.mktemp("home")
    one, other = (
        home / "dawa-lab" / "visitors" / keeping.digest(cookie.encode())
        for cookie in COOKIES.values()
    )
    (one / "image" / "0123456789abcdef").mkdir(parents=True)
    (one / "image" / "0123456789abcdef" / "old.png").write_bytes(encode_png(gallery[0][0]))
    shutil.copytree(ROOT / "tests" / "released" / "run", other / "runs" / "last year")
    for path in home.rglob("*"):
        os.utime(path, (time.time() - 366 * 86400,) * 2)
    with server(XDG_DATA_HOME=str(home), log=home / "log") as url:
        yield url, printed_link(home / "log")


def as_owner(browser, link):
    """With the cookies of a year ago, whose folders become the owner's."""
    page = new_visitor(browser)
    cookie = {"name": keeping.VISITOR_COOKIE, "path": "/"}
    page.context.add_cookies([cookie | {"domain": d, "value": v} for d, v in COOKIES.items()])
    page.goto(link)
    return page


def sees_everything(page, url):
    page.goto(f"{url}/benchmark")
    expect(page.get_by_text("Your runs: 1")).to_be_visible()
    page.goto(f"{url}/defenses")
    page.get_by_text("Your images").click()
    expect(page.get_by_text("old.png")).to_be_visible()


def test_a_year_old_upload_and_run_show_under_both_names_and_in_any_browser(browser, lab):
    url, link = lab
    as_owner(browser, link).context.close()
    fresh = new_visitor(browser)
    fresh.goto(link)
    assert fresh.url.startswith(url)
    assert "owner" not in fresh.url
    for name in COOKIES:
        sees_everything(fresh, url.replace("127.0.0.1", name))
    fresh.context.close()

    stranger = new_visitor(browser)
    assert stranger.goto(f"{url}/?owner=guess").status == 403
    stranger.goto(f"{url}/?steps=1&sample={IMAGE}")
    expect(stranger.get_by_text(f"There is no image {IMAGE} here")).to_be_visible()
    stranger.goto(f"{url}/defenses")
    expect(stranger.get_by_text("You have none here.")).to_be_visible()
    expect(stranger.get_by_text("open the link that DAWA Lab printed")).to_be_visible()
    stranger.context.close()
    assert ask(url, "/?owner=").status == 403


def test_an_own_image_keeps_its_label_and_can_be_removed(browser, lab, gallery):
    url, link = lab
    page = as_owner(browser, f"{link}&steps=1")
    page.get_by_role("button", name="Your image").click()
    photo = {"name": "new.png", "mimeType": "image/png", "buffer": encode_png(gallery[0][1])}
    page.locator(".st-key-image-upload input").set_input_files(photo)
    choose(page, "Its true class", "frog")
    thumbnail = ".strip button[title^='new.png']"
    expect(page.locator(thumbnail)).to_contain_text("frog")

    tab = page.context.new_page()
    page.close()
    tab.goto(f"{url}/?steps=1&sample={IMAGE}&{IMAGE}-label=truck")  # A link of release 0.1.
    expect(tab.locator(thumbnail)).to_contain_text("frog")
    tab.get_by_role("link", name="Defenses").click()
    tab.get_by_text("Your images").click()
    labels = tab.get_by_text("is labelled")
    expect(labels).to_have_text([re.compile("new.png.*“frog”"), re.compile("old.png.*“truck”")])
    tab.get_by_role("button", name="Remove").first.click()
    expect(labels).to_have_text([re.compile("old.png")])
    tab.context.close()
