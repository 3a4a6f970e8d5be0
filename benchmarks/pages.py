"""How long a visitor waits on a warm server, in real Chromium."""

import sys
from pathlib import Path

from shared import report, timed

import dawa_core as dawa
from dawa_core.data.gallery import load_gallery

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
        if (times.length === 90) done(times.slice(3).map((time, n) => time - times[n + 2]));
    }).observe(position, { childList: true });
    document.querySelector("[data-action=play]").click();
})"""

data = load_gallery("cifar10")
audited = dawa.run_audit(dawa.load_defense("cifar10/pgd-at+ducat"), data.images(), data.labels)
holds = int(audited.robust.nonzero()[0])
rows = [["Action", "Wait"]]

with server() as url, chromium() as browser:
    page = new_visitor(browser)

    def wait(title, action, until):
        def act():
            action()
            page.wait_for_function(until)

        rows.append([title, f"{timed(act)[1]:.2f} s"])

    def click(name, role="button"):
        return lambda: page.get_by_role(role, name=name, exact=True).click()

    # Warm the server with another seed, so that no result below comes from its cache.
    for path, plots in (("benchmark", 4), ("sink?seed=1&marks=False", 5)):
        page.goto(f"{url}/{path}")
        page.wait_for_function(PLOTS.format(plots))
    page.goto(f"{url}/?marks=False")
    page.wait_for_function(POINTS.format(101))
    wait("Attack: Reset", click("Reset"), POINTS.format(1))
    wait("Attack: Run to end, 100 iterations", click("Run to end"), POINTS.format(101))
    click("Reset")()
    page.wait_for_function(POINTS.format(1))
    gaps = sorted(page.evaluate(FRAME_GAPS))
    rows.append(
        ["Attack: Play, between frames", f"{gaps[len(gaps) // 2]:.0f} ms, at most {gaps[-1]:.0f}"]
    )
    wait("Sink: open, fully drawn", click("Sink", "link"), PLOTS.format(5))
    wait(
        "Benchmark: open, fully drawn",
        click("Benchmark", "link"),
        PLOTS.format(4) + " && !!document.querySelector('.results')",
    )
    page.goto(f"{url}/?sample={holds}")
    page.wait_for_function(POINTS.format(101))
    verdict = "document.body.innerText.includes('No attack succeeded')"
    wait("Audit: open, verdict on an image that holds", click("Audit", "link"), verdict)
report(rows)
