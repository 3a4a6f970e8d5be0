"""How long a visitor waits with the large defense: the computation alone, and in real Chromium."""

import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from urllib.parse import quote

from shared import plain_parser, report, timed

from dawa_core.attacks.dawa import DEFAULT_NU
from dawa_core.attacks.results import no_progress
from dawa_core.core.goal import DEFAULT_C
from dawa_core.core.threat import Threat
from dawa_core.models.bundled import LARGE
from dawa_core.ui.worker import share_the_machine
from dawa_core.views.attack.frames import Frames, Scene
from dawa_core.views.audit.study import audit_sample
from dawa_core.views.subjects import DefenseRef, gallery_samples

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from browsing import chromium, new_visitor, server

REF, STEPS = DefenseRef(LARGE, LARGE), 20
POINTS = "document.querySelector('[data-part=plot]')?.data?.[1].y.length === {}"
# Timed in the page, since Playwright's own click takes several frames.
TIMED_STEP = """async () => {
    const points = () => document.querySelector("[data-part=plot]").data[1].y.length;
    const before = points(), started = performance.now();
    document.querySelector("[data-action=step]").click();
    while (points() === before) await new Promise(requestAnimationFrame);
    return performance.now() - started;
}"""


def cpu_and_wall(work) -> tuple[float, float]:
    started = time.process_time()
    _, wall = timed(work)
    return time.process_time() - started, wall


def computed_steps() -> list[tuple[float, float]]:
    scene = Scene(REF, gallery_samples(REF)[2], "dawa", Threat(), 100, 0, DEFAULT_C, DEFAULT_NU)
    frames = Frames(scene)
    frames.advance(1, 60)
    return [cpu_and_wall(partial(frames.advance, n + 2, 60)) for n in range(STEPS)]


def computed_verdict(place: int) -> tuple[float, float]:
    sample = gallery_samples(REF)[place]
    audits = audit_sample(REF, sample, Threat(), 0, "standard", no_progress)
    return cpu_and_wall(partial(next, audits))


def clicked_steps(page, link: str) -> list[float]:
    page.goto(link.format("") + "&steps=30")
    page.wait_for_function(POINTS.format(31))
    page.locator(".strip button").nth(2).click()  # A newly picked image opens at its start.
    page.wait_for_function(POINTS.format(1))
    return [page.evaluate(TIMED_STEP) / 1000 for _ in range(STEPS)]


def clicked_verdict(page, link: str, place: int) -> float:
    page.goto(link.format("defenses") + f"&sample={place}")
    page.locator(".card").wait_for()
    audit, verdict = page.get_by_role("link", name="Audit", exact=True), page.locator(".banner")
    _, seconds = timed(lambda: (audit.click(), verdict.first.wait_for()))
    # Its slower rows would compete with the next image's verdict.
    page.get_by_role("link", name="Defenses", exact=True).click()
    page.get_by_text("cifar100/self-ensemble").first.wait_for()
    return seconds


def row(action: str, computed: list[tuple[float, float]], clicked: list[float]) -> list[str]:
    columns = *zip(*computed, strict=True), clicked
    return [action, *(f"{statistics.median(each):.2f} s ({max(each):.2f} s)" for each in columns)]


options = plain_parser(__doc__)
options.add_argument("--images", type=int, default=6, help="How many of the gallery to audit.")
places = range(options.parse_args().images)

share_the_machine()  # As the server and its workers do.
steps, verdicts = computed_steps(), [computed_verdict(place) for place in places]
with server() as url, chromium() as browser:
    page, link = new_visitor(browser), f"{url}/{{}}?defense={quote(LARGE)}"
    step_clicks = clicked_steps(page, link)
    verdict_clicks = [clicked_verdict(page, link, place) for place in places]
header = ["Median (longest)", "Computation, CPU time", "Its wall time", "From click to drawing"]
report(
    [
        header,
        row("Attack: Step", steps, step_clicks),
        row("Audit: one image's verdict", verdicts, verdict_clicks),
    ]
)
print(f"The load was {os.getloadavg()[0]:.1f}.")
