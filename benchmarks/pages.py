"""How long a visitor waits on a warm server, in real Chromium."""

import statistics
import sys
from pathlib import Path

from shared import plain_parser, report, timed

import dawa_core as dawa
from dawa_core.data.gallery import load_gallery
from dawa_core.models.disguises import DISGUISES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from browsing import chromium, new_visitor, server

POINTS = "document.querySelector('[data-part=plot]')?.data?.[1].y.length === {}"
PLOTS = "document.querySelectorAll('.dawa.plot .cartesianlayer').length === {}"
FRAME_GAPS = """() => new Promise((done) => {
    const times = [], position = document.querySelector("[data-part=position]");
    new MutationObserver(() => {
        if (position.textContent === times.text) return;
        times.text = position.textContent;
        times.push(performance.now());
        if (!times.text.startsWith("Iteration 100")) return;
        done(times.slice(3).map((time, n) => time - times[n + 2]));
    }).observe(position, { childList: true });
    document.querySelector("[data-action=play]").click();
})"""

options = plain_parser(__doc__)
options.add_argument("--disguises", nargs="+", default=DISGUISES, help="All take some minutes.")
disguises = options.parse_args().disguises

data = load_gallery("cifar10")
audited = dawa.run_audit(dawa.load_defense("cifar10/pgd-at+ducat"), data.images(), data.labels)
holding = audited.robust.nonzero()[:, 0].tolist()
holds = int((audited.robust & (audited.verdict.margin > 0.1)).nonzero()[0])  # With any seed.


def visit(page, url: str, seed: int) -> dict[str, float]:
    """Each visit has its own seed, so only the Sink's opening example is in the server's cache."""

    def wait(name, until, role="button"):
        control = page.get_by_role(role, name=name, exact=True)
        control.hover()
        return timed(lambda: (control.click(), page.wait_for_function(until)))[1]

    def start(query=f"seed={seed}"):
        page.goto(f"{url}/?{query}")
        page.wait_for_function(POINTS.format(101))

    def pick(image):
        """A new image, since a trace that anybody has run is remembered."""
        page.locator(".strip button").nth(image).click()
        page.wait_for_function(POINTS.format(1))

    start()
    pick(5)
    waits = {"Attack: Run to end, 100 iterations": wait("Run to end", POINTS.format(101))}
    pick(6)
    waits["Attack: Play, the longest gap between frames"] = max(page.evaluate(FRAME_GAPS)) / 1000
    start("")
    waits["Sink: its opening example, fully drawn"] = wait("Sink", PLOTS.format(5), "link")
    wait("Attack", POINTS.format(101), "link")
    start()
    waits["Sink: with a new seed, fully drawn"] = wait("Sink", PLOTS.format(5), "link")
    table = PLOTS.format(3) + " && !!document.querySelector('.results')"
    waits["Benchmark: fully drawn"] = wait("Benchmark", table, "link")
    start(f"seed={seed}&sample={holds}")
    verdict = "document.body.textContent.includes('No attack succeeded')"
    waits["Audit: the verdict on an image that holds"] = wait("Audit", verdict, "link")
    wait("Attack", POINTS.format(101), "link")  # Leaving a page stops its slower rows.
    return waits


def disguised_verdict(page, url: str, disguise: str, sample: int) -> float:
    page.goto(f"{url}/defenses?disguise={disguise}&sample={sample}")
    page.get_by_text("cifar100/self-ensemble").first.wait_for()
    link, verdict = page.get_by_role("link", name="Audit", exact=True), page.locator(".banner")
    _, seconds = timed(lambda: (link.click(), verdict.first.wait_for()))
    # Its slower rows would compete with the next visit until the server missed this one.
    page.get_by_role("link", name="Defenses", exact=True).click()
    page.get_by_text("cifar100/self-ensemble").first.wait_for()
    return seconds


with server() as url, chromium() as browser:
    page = new_visitor(browser)
    _warm_up, *visits = (visit(page, url, seed) for seed in range(1, 7))
    rows = [["Action", "Median of 5", "Longest"]]
    for action in visits[0]:
        times = [waits[action] for waits in visits]
        rows.append([action, f"{statistics.median(times):.2f} s", f"{max(times):.2f} s"])
    report(rows)
    # Images that hold take the longest, since they go through every stage.
    behind = {x: [disguised_verdict(page, url, x, n) for n in holding[:3]] for x in disguises}
by_wait = sorted(behind.items(), key=lambda each: -max(each[1]))
rows = [
    [f"`{x}`", f"{statistics.median(times):.1f} s", f"{max(times):.1f} s"] for x, times in by_wait
]
title = "The Audit page's verdict behind each disguise, on images that hold without it:"
report([["Disguise", "Median of 3", "Longest"], *rows], title)
