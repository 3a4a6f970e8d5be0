import re

import pytest
import torch
from browsing import CHROMIUM, chromium, new_visitor, server
from hypothesis import settings

import dawa_core as dawa
from dawa_core.data.gallery import load_gallery

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="Where the tests' attacks compute.")


@pytest.fixture(autouse=True, scope="session")
def _on_one_core_and_the_chosen_device(pytestconfig):
    """The models here are so small that more threads only wait for each other."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAWA_DEVICE", pytestconfig.getoption("device"))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def flagship():
    return dawa.load_defense("cifar10/pgd-at+ducat")


@pytest.fixture(scope="session")
def undefended():
    return dawa.load_defense("cifar10/undefended")


@pytest.fixture(scope="session")
def gallery():
    data = load_gallery("cifar10")
    return data.images(), data.labels


@pytest.fixture(scope="module")
def url():
    with server() as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    assert CHROMIUM, "CI must have chromium on PATH."
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser, url):
    """Opens pages as new visitors, and afterwards checks what none of them may do."""
    pages, faults = [], []

    def open_page(path="", **options):
        page = new_visitor(browser, **options)
        page.sent = []
        page.on("websocket", lambda ws: ws.on("framesent", lambda frame: page.sent.append(frame)))
        page.on("request", lambda request: page.sent.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        page.goto(f"{url}/{path}")
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        requests = [sent for sent in page.sent if isinstance(sent, str) and sent.startswith("http")]
        assert [request for request in requests if not request.startswith(url)] == []
        assert not re.search("Traceback|Something unexpected", page.inner_text("body"))
        page.context.close()
    assert faults == []
