"""A class on one server: what 30 visitors cost, how long a newcomer waits, and when work stops.

The opening views are timed in Chromium. The other visitors speak Streamlit's protocol directly,
since 30 browsers on the server's own machine would measure the browsers. Name crowd, waiting or
stopping to run only that part.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import psutil
from shared import plain_parser, report, timed
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from websockets.sync.client import connect

TESTS = Path(__file__).parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from browsing import DAWA_APP, ask, chromium, eventually, new_visitor, server  # noqa: E402

VISITORS = 30
NEW_LINK, OTHER_LINK = "sink?sample=2&seed=7&marks=False", "sink?sample=2&seed=8&marks=False"
PAGES = ("", "sink", "audit", "benchmark", "hard_label", "budget", "defenses")
DRAWN = """() => document.querySelector("[data-test-script-state=notRunning] .dawa.heading")
    && document.querySelector(".dawa .banner, .dawa.banner, .dawa .card, .dawa.card")
    && !document.querySelector("[data-testid=stProgress]")
    && [...document.querySelectorAll(".dawa.plot, [data-part=plot]")].every((plot) => plot.data)"""


class Tab:
    """Asks for a page, and again as often as the page wants to be asked, as a browser does."""

    def __init__(self, url, link):
        self.page, _, self.query = link.partition("?")
        address = f"{url.replace('http', 'ws')}/_stcore/stream"
        self._open = ExitStack()
        options = {"max_size": None, "max_queue": None, "open_timeout": None, "ping_interval": None}
        self.socket = self._open.enter_context(connect(address, proxy=None, **options))
        self.elements, self.timers, self.is_running = {}, {}, True
        self.page_hash = ""
        self._rerun()

    def _rerun(self, fragment="", pressed=None):
        message = BackMsg()
        state = message.rerun_script
        state.page_name, state.query_string, state.fragment_id = self.page, self.query, fragment
        state.page_script_hash = self.page_hash
        if pressed:
            state.widget_states.widgets.add(id=pressed, trigger_value=True)
        self.socket.send(message.SerializeToString())

    def _read(self, message):
        kind = message.WhichOneof("type")
        if kind == "new_session":
            self._elements, self._timers, self.is_running = {}, {}, True
        elif kind == "delta" and message.delta.HasField("new_element"):
            self._elements[tuple(message.metadata.delta_path)] = message.delta.new_element
        elif kind == "navigation":
            self.page_hash = message.navigation.page_script_hash
        elif kind == "auto_rerun":
            self._timers[message.auto_rerun.fragment_id] = message.auto_rerun.interval
        elif kind == "script_finished":
            self.is_running = message.script_finished == ForwardMsg.FINISHED_EARLY_FOR_RERUN
            if message.script_finished == ForwardMsg.FINISHED_SUCCESSFULLY:  # The whole page.
                self.elements, self.timers = self._elements, self._timers

    def wait(self, until=None):
        """Until the page has nothing left to wait for, or the condition holds."""
        while not (until() if until else not (self.is_running or self.timers)):
            try:
                received = self.socket.recv(min(self.timers.values(), default=0.1))
                self._read(ForwardMsg.FromString(received))
            except TimeoutError:
                for fragment in () if self.is_running else self.timers:
                    self._rerun(fragment)
        return self

    def cancel(self):
        buttons = [element.button for element in self.elements.values()]
        self._rerun(pressed=next(button.id for button in buttons if "cancel-" in button.id))

    def verdicts(self):
        bodies = [element.html.body for element in self.elements.values()]
        return [body for body in bodies if "dawa banner" in body]

    def result(self):
        plots = [e.bidi_component for e in self.elements.values() if "plot" in e.bidi_component.id]
        assert plots, "The page drew no plot."
        return self.verdicts(), [plot.json for plot in plots]

    def close(self):
        self._open.close()


def worker_seconds():
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if "dawa_core.ui.worker" in process.cmdline():
                total += sum(process.cpu_times()[:2])
    return total


def time_of_idleness():
    while True:
        before, idle_since = worker_seconds(), time.perf_counter()
        time.sleep(0.5)
        if worker_seconds() - before < 0.02:
            return idle_since


def visit_together(url, links):
    """Each visitor's result, and the workers' CPU time for all of them."""

    def visit(link):
        with closing(Tab(url, link)) as tab:
            return tab.wait().result()

    time_of_idleness()
    before = worker_seconds()
    with ThreadPoolExecutor(len(links)) as visitors:
        return list(visitors.map(visit, links)), worker_seconds() - before


def opening_views(url):
    with chromium() as browser:
        page = new_visitor(browser)
        page.goto(f"{url}/?seed=1")  # The browser fetches the scripts once.
        page.wait_for_function(DRAWN)
        for name in PAGES:
            _, seconds = timed(
                lambda n=name: (page.goto(f"{url}/{n}"), page.wait_for_function(DRAWN))
            )
            yield [f"Opening view of /{name}, just after the server is ready", f"{seconds:.1f} s"]


def newcomer(url):
    with ExitStack() as tabs:
        for sample in (1, 2):
            link = f"hard_label?queries=40000&sample={sample}&eps={sample}/255"
            tabs.enter_context(closing(Tab(url, link)))
        time.sleep(3)
        tab = tabs.enter_context(closing(Tab(url, "audit?sample=3&seed=7")))
        _, seconds = timed(lambda: tab.wait(tab.verdicts))
        yield ["A newcomer's verdict, with long studies on every worker", f"{seconds:.1f} s"]
        closed_at = time.perf_counter()
    yield ["From closing those tabs to idle workers", f"{time_of_idleness() - closed_at:.1f} s"]


def hung_model(url, hang):
    for seed, (what, act) in enumerate((("Cancel", Tab.cancel), ("a closed tab", Tab.close))):
        hang.write_text("")
        with closing(Tab(url, f"audit?defense=toy&sample=0&seed={seed}")) as tab:
            tab.wait(lambda: hang.read_text() and tab.timers and not tab.is_running)
            started = time.perf_counter()
            act(tab)
            eventually(lambda: not psutil.pid_exists(int(hang.read_text())))
            seconds = time.perf_counter() - started
        yield [f"From {what} to the end of a hung model's worker", f"{seconds:.1f} s"]


def cost_of_a_crowd():
    """On two servers, so that the link is as new to the crowd's as to the lone visitor's."""
    visits = []
    for count in (1, VISITORS):
        with server() as url:
            visit_together(url, [OTHER_LINK])  # A worker's first study also loads libraries.
            visits.append(timed(partial(visit_together, url, [NEW_LINK] * count)))
    (((alone,), lone_seconds), _), ((results, seconds), waited) = visits
    yield ["Worker time for one visitor on a new Sink link", f"{lone_seconds:.1f} s"]
    ratio = f"{seconds:.1f} s, {seconds / lone_seconds:.2f} times as much"
    yield [f"Worker time for {VISITORS} visitors on that link", ratio]
    yield ["Until the last of them has the page", f"{waited:.1f} s"]
    yield ["Of them, those with the lone visitor's result", str(results.count(alone))]


def waiting_times():
    with server(DAWA_WARM_UP="on") as url:
        started = time.perf_counter()
        while ask(url, "/dawa/ready").status != 200:
            time.sleep(0.5)
        yield ["From listening to ready", f"{time.perf_counter() - started:.0f} s"]
        yield ["Worker time until then", f"{worker_seconds():.0f} s"]
        yield from opening_views(url)
        yield from newcomer(url)


def stopping_times():
    with tempfile.TemporaryDirectory() as folder:
        hang = Path(folder) / "hang"
        toy = {"HANG_FILE": str(hang), "CIFAR_STAND_IN": "{}", "PYTHONPATH": str(TESTS)}
        with server(DAWA_APP, "--defense", "lecturers_module:build", **toy) as url:
            yield from hung_model(url, hang)


PARTS = {"crowd": cost_of_a_crowd, "waiting": waiting_times, "stopping": stopping_times}

if __name__ == "__main__":
    options = plain_parser(__doc__)
    options.add_argument("parts", nargs="*", default=PARTS)
    for part in options.parse_args().parts:
        report([["What", "Measured"], *PARTS[part]()])
