"""Take the docs' pictures from the running dashboard. Needs chromium on the PATH."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from browsing import chromium, new_visitor, server  # noqa: E402

PICTURES = ROOT / "docs" / "pictures"


def around(page, name: str, *keys: str) -> None:
    """A picture of the cards that hold these plots."""
    cards = [
        page.get_by_test_id("stColumn").filter(has=page.locator(f".st-key-plot-{key}"))
        for key in keys
    ]
    first, last = cards[0].bounding_box(), cards[-1].bounding_box()
    clip = first | {"width": last["x"] + last["width"] - first["x"]}
    page.screenshot(path=PICTURES / name, clip=clip)


with server() as url, chromium() as browser:
    page = new_visitor(browser)
    page.goto(url)
    page.wait_for_function("document.querySelector('[data-part=plot]')?.data?.[1].y.length > 100")
    page.wait_for_timeout(500)
    page.screenshot(
        path=PICTURES / "attack.png", clip={"x": 0, "y": 0, "width": 1440, "height": 872}
    )

    page = new_visitor(browser, height=1700)
    page.goto(f"{url}/sink?marks=False")
    page.wait_for_selector(".st-key-plot-alignment .scatterlayer path")
    page.wait_for_timeout(1000)
    around(page, "sink-sides.png", "side-0", "side-1")
    around(page, "sink-plane.png", "plane")
    around(page, "sink-map.png", "map", "alignment")
