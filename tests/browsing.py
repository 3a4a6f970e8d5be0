"""A real server and a real Chromium, for the tests and for the scripts that take pictures."""

import http.client
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[1]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
DAWA_APP = ("-m", "dawa_core", "app", "--port")
STREAMLIT_RUN = ("-m", "streamlit", "run", "app.py", "--server.port")
UPGRADE = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec_WebSocket_Version": "13",
    "Sec_WebSocket_Key": "A" * 22 + "==",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def listening(command, port, **options):
    """A program, from when it answers on its loopback port."""
    process = subprocess.Popen(command, **options)
    try:
        while not _answers(f"http://127.0.0.1:{port}"):
            assert process.poll() is None, f"{command} did not start."
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def server(
    launcher=DAWA_APP, *arguments, python=sys.executable, cwd=ROOT, port=0, log=None, **environment
):
    """The dashboard on a free loopback port, with a data folder of its own. Yields its URL."""
    port = port or free_port()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        log.open("w") if log else nullcontext() as messages,
    ):
        own = {"XDG_DATA_HOME": home, "XDG_CACHE_HOME": home, "STREAMLIT_SERVER_HEADLESS": "true"}
        own["DAWA_WARM_UP"] = "off"
        command = [python, *launcher, str(port), *arguments]
        with listening(command, port, cwd=cwd, env=os.environ | own | environment, stderr=messages):
            yield f"http://127.0.0.1:{port}"


def printed_link(log):
    return re.search(r"DAWA Lab is at (\S+)", log.read_text())[1]


def eventually(holds):
    """Waits for another process. The limit only ends a test that would never end."""
    limit = time.monotonic() + 240
    while not holds():
        assert time.monotonic() < limit, "It never happened."
        time.sleep(0.05)


def ask(url, path="/", method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, urlsplit(url).path + path, headers=headers)
    return connection.getresponse()


def _answers(url):
    try:
        ask(url).close()
    except OSError:
        return False
    return True


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        try:
            yield browser
        finally:
            browser.close()


def new_visitor(browser, width=1440, height=900, **options):
    page = browser.new_context(viewport={"width": width, "height": height}, **options).new_page()
    page.set_default_timeout(90_000)
    return page


def settled(page):
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def choose(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.keyboard.press("Control+a")
    page.keyboard.type(option)
    page.get_by_role("option", name=option, exact=True).click()


# Text that an ancestor or the window cuts off, or that is broken inside a short word. Thumbnails
# scroll by design, and Plotly lays out its own text.
_CLIPPED = """() => {
  const faults = [], main = document.querySelector('[data-testid=stMainBlockContainer]');
  const walker = document.createTreeWalker(main, NodeFilter.SHOW_TEXT), range = new Range();
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement;
    if (!parent.closest('.dawa') || parent.closest('.strip, svg')) continue;
    if (!parent.checkVisibility({ visibilityProperty: true })) continue;
    for (const word of node.data.matchAll(/[\\p{L}\\d.]+/gu)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const { left, right } = range.getBoundingClientRect();
      let cut = left < 0 || right > innerWidth;
      cut ||= word[0].length < 12 && range.getClientRects().length > 1;
      for (let box = parent; box !== main; box = box.parentElement) {
        if (getComputedStyle(box).overflowX === 'visible' && !box.matches('.card, td')) continue;
        const edges = box.getBoundingClientRect();
        cut ||= left < edges.left - 1 || right > edges.right + 1;
      }
      if (cut) faults.push(node.data.trim());
    }
  }
  return [...new Set(faults)];
}"""


def clipped(page):
    """The text that is cut off on a phone, a tablet or a laptop, each with that width."""
    size, faults = page.viewport_size, []
    for width in (360, 768, 1440):
        page.set_viewport_size({"width": width, "height": 900})
        faults += [(width, text) for text in page.evaluate(_CLIPPED)]
    page.set_viewport_size(size)
    return faults
