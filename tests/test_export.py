"""dawa export: the site as a reader meets it, from disk and with no network."""

import csv
import io
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from browsing import eventually, new_visitor
from PIL import Image
from playwright.sync_api import expect
from test_browser import PLOTTED, at_iteration, levels, press, pytestmark  # noqa: F401
from toys import GREY, trap
from typer.testing import CliRunner

import dawa_core as dawa
from dawa_core.bench.recorded import measured
from dawa_core.cli import commands_with
from dawa_core.export.saving import write_site
from dawa_core.models.bundled import DEFAULT

MARKUP = '<img src=x onerror="window.ran=1"></script>'
ALPHA = "document.querySelector('.lesson .plot').data[3].y"
TOP = "(part) => Math.round(part.getBoundingClientRect().top + scrollY)"
PIXELS = """(image) => image.decode().then(() => {
  const context = new OffscreenCanvas(32, 32).getContext('2d');
  context.drawImage(image, 0, 0);
  return [...context.getImageData(0, 0, 32, 32).data];
})"""


def marked_up():
    """It has a reject output where the paper's defenses have dummies."""
    names = [f"={MARKUP}", "<b>dog</b>"]
    return dawa.Defense(trap().module, None, names, (1, 2, 2), outputs=[0, 1, None, 1], name=MARKUP)


def export(*arguments):
    outcome = CliRunner().invoke(
        commands_with("export"), ["export", *map(str, arguments)], catch_exceptions=False
    )
    assert outcome.exit_code == 0, outcome.output


@pytest.fixture(scope="module")
def site(tmp_path_factory, gallery):
    """Of gallery image 2 alone, on which AutoAttack stops in the sink and DAWA breaks."""
    folder = tmp_path_factory.mktemp("export")
    np.savez(folder / "one.npz", images=gallery[0][2:3].numpy(), labels=gallery[1][2:3].numpy())
    export("--data", folder / "one.npz", "--out", folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def steps(flagship, gallery):
    return list(dawa.trace_attack(flagship, gallery[0][2], gallery[1][2]))


@pytest.fixture
def read(browser):
    """Opens a site from disk, offline. Afterwards, nothing may have failed or left its folder."""
    pages, faults = [], []

    def open_site(folder, fragment="", **options):
        page = new_visitor(browser, offline=True, **options)
        page.asked, own = [], (folder.as_uri(), "data:", "blob:")
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.goto(f"{folder.as_uri()}/index.html{fragment}")
        pages.append(page)
        return page

    yield open_site
    for page in pages:
        page.context.close()
    assert faults == []


def plotted(page, count):
    """Playwright's own waiting needs eval, which the site's content security policy forbids."""
    drawn = "document.querySelector('[data-part=plot]')?.data?.[1].y.length"
    eventually(lambda: page.evaluate(drawn) == count)
    return page.evaluate(PLOTTED)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def saved(page, within, kind):
    with page.expect_download() as download:
        page.locator(within).get_by_role("button", name=re.compile(f"as {kind}")).click()
    return download.value.path().read_bytes()


def table(content):
    return list(csv.reader(io.StringIO(content.decode("utf-8-sig"))))


@pytest.mark.parametrize(("width", "height"), [(360, 740), (1440, 900)], ids=["phone", "laptop"])
def test_the_lesson_and_the_player_show_what_was_measured(read, site, steps, width, height):
    page, line = read(site, width=width, height=height), measured(DEFAULT)
    first = next(step for step in steps if step.first_success)
    outcomes = [
        ("2 or less", "which is wrong"),
        ("Its dummy takes", "At ε = 8, the answer is still “ship”."),
        ("counts a win", "A false win."),
        ("A wrong class", f"DAWA broke it at iteration {first.iteration}:"),
        ("Less than", f"DAWA leaves {line.score('dawa').robust.value:.1%}."),
        ("The one without", f"The audit leaves {line.score('audit').robust.value:.1%} with"),
    ]
    outcome = page.locator("[data-part=outcome]")
    for number, (choice, said) in enumerate(outcomes, 1):
        expect(page.locator(".lesson [aria-current] b")).to_have_text(str(number))
        assert said not in page.locator(".lesson").inner_text(), "It is given away."
        page.locator("[data-part=choices]").get_by_text(choice).click()
        expect(page.locator("[data-part=feedback]")).to_have_text("You were right.")
        expect(outcome).to_contain_text(said)
        if number == 2:
            page.locator(".lesson input").fill("0")
            expect(outcome).to_contain_text("With no attack, the answer is “ship”")
            expect(page.locator(".lesson .right")).to_have_text("“ship” has the top score")
            slider = page.locator(".lesson input")
            place = slider.evaluate(TOP)
            slider.fill("5")
            assert slider.evaluate(TOP) == place
            expect(outcome).to_contain_text("The image is broken.")
            expect(page.locator("[data-part=question]")).to_contain_text("ε = 16")
            expect(page.locator(".lesson .right")).to_contain_text("A wrong class")
            expect(page.locator("[data-part=moral]")).to_contain_text("to a wrong answer")
            expect(page.locator("[data-part=feedback]")).to_contain_text("ε = 8, and it was right")
            page.reload()
            expect(outcome).to_contain_text(said)
        if number == 4:
            page.locator(".lesson .main-svg").first.wait_for()
            drawn = page.evaluate(ALPHA)
            assert drawn == [step.alpha for step in steps[: len(drawn)]]
            page.locator(".lesson input").fill("0")
            expect(page.locator(".lesson output")).to_have_text("0.1")
            eventually(lambda: all(0.4 < alpha < 0.6 for alpha in page.evaluate(ALPHA)))
        assert fits(page)
        page.get_by_role("button", name=re.compile("Next:|Watch DAWA")).click()

    curves = plotted(page, 101)
    for name in ("z_true", "z_dummy", "runner_up", "alpha"):
        assert curves[name] == [getattr(step, name) for step in steps]
    at_iteration(page, first.iteration)
    press(page, "Step")
    at_iteration(page, first.iteration + 1)
    chart = page.locator("[data-part=chart]")
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.7 * box["width"], box["y"] + 100, steps=3)
    page.mouse.up()
    page.wait_for_url(re.compile(r"iteration=[6-8]\d"))
    there = steps[int(page.url.rpartition("iteration=")[2])]
    at_iteration(page, there.iteration)
    expect(page.locator("[data-field=z_true]")).to_have_text(f"{there.z_true:.2f}")
    pixels = np.reshape(page.locator("[data-part=perturbed]").evaluate(PIXELS), (32, 32, 4))
    assert np.array_equal(pixels[..., :3], levels(there.image))
    assert fits(page)

    page.get_by_role("link", name="Sink").click()
    expect(page.locator("#sink .js-plotly-plot")).to_have_count(5)
    expect(page.locator("#sink .banner")).to_contain_text("AutoAttack stopped in the dummy sink")
    assert fits(page)
    page.get_by_role("link", name="Attack", exact=True).click()
    page.reload()
    at_iteration(page, there.iteration)


def test_the_keyboard_alone_is_enough(read, site, flagship, gallery):
    page = read(site)

    def use(text, key="Enter"):
        for _ in range(60):
            page.keyboard.press("Tab")
            if text in page.evaluate("document.querySelector(':focus')?.outerHTML ?? ''"):
                return page.keyboard.press(key)
        pytest.fail(f"Tab never reaches {text}.")

    page.locator("[data-part=choices] button").first.wait_for()
    use("More than 8")
    expect(page.locator("[data-part=feedback]")).to_contain_text("Not this time")
    use('type="range"', "End")
    expect(page.locator("[data-part=outcome]")).to_contain_text("At ε = 16")
    use("Next:")
    expect(page.locator(".lesson h2")).to_be_focused()
    use(">Attack<")
    plotted(page, 101)
    use(">AutoAttack<")
    expect(page.locator("[data-part=verdict]")).to_contain_text("reports a success, but it held")
    use('type="range"', "Home")
    use(">Step<")
    at_iteration(page, 0)
    real = list(dawa.trace_attack(flagship, gallery[0][2], gallery[1][2], "autoattack"))
    assert plotted(page, len(real) + 1)["z_dummy"][:-1] == [step.z_dummy for step in real]


def test_a_picked_image_opens_at_its_start_and_the_keys_zoom(read, site):
    page = read(site, "#view=attack")
    plotted(page, 101)
    for key, is_zoomed in (("+", True), ("-", False)):
        page.keyboard.press(key)
        expect(page.get_by_role("button", name="Zoom out")).to_be_enabled(enabled=is_zoomed)
    page.locator("#strip button").click()
    plotted(page, 1)
    press(page, "Step")
    page.wait_for_url(re.compile("iteration=1&drawn=1"))
    page.reload()
    at_iteration(page, 1)
    plotted(page, 2)


def test_a_finger_scrolls_over_the_plot_and_only_sideways_moves_the_iteration(read, site):
    page = read(site, "#view=attack&iteration=7", width=360, height=640, has_touch=True)
    plotted(page, 101)
    chart, touch = page.locator("[data-part=chart]"), page.context.new_cdp_session(page)

    def swipe(across, down):
        chart.scroll_into_view_if_needed()
        box, top = chart.bounding_box(), page.evaluate("scrollY")
        x, y = box["x"] + 0.5 * box["width"], box["y"] + 0.6 * box["height"]
        for n in range(11):
            at = [{"x": x + across * n / 10, "y": y + down * n / 10}]
            kind = "touchMove" if n else "touchStart"
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": at})
        touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        return top

    swipe(0, 0)
    page.wait_for_url(re.compile(r"iteration=[34]\d"))
    swipe(70, 5)
    page.wait_for_url(re.compile(r"iteration=[6-8]\d"))
    there, top = page.url.rpartition("iteration=")[2], swipe(5, -120)
    eventually(lambda: page.evaluate("scrollY") > top)
    at_iteration(page, there)


def test_every_first_view_is_under_3_mb_and_a_mangled_link_opens(read, site):
    for fragment, drawn in [
        ("#view=x&step=-3&defense=7", ".lesson .bars i"),
        ("#view=attack&image=../x&attack=<&iteration=x", "[data-part=plot] .main-svg"),
        ("#view=sink", "#sink .main-svg"),
    ]:
        page = read(site, fragment)
        page.locator(drawn).first.wait_for()
        names = {url.partition("#")[0].removeprefix(site.as_uri() + "/") for url in page.asked}
        sizes = [(site / name).stat().st_size for name in names if ":" not in name]
        assert len(sizes) >= 2
        assert sum(sizes) < 3_000_000


def test_a_figure_is_saved_for_a_column_with_its_data(read, site, steps):
    page = read(site, "#view=attack", color_scheme="dark")
    plotted(page, 101)
    svg = ElementTree.fromstring(saved(page, "section > .player .plots", "SVG"))
    assert svg.get("width") == "85.0mm"
    assert {"runner-up", "iteration", "logit", "first success"} <= set(svg.itertext())
    png = Image.open(io.BytesIO(saved(page, "section > .player .plots", "PNG")))
    assert (png.width, round(png.info["dpi"][0])) == (int(85 / 25.4 * 600), 600)
    assert png.convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 255)
    header, clean, *rows = table(saved(page, "section > .player .plots", "CSV"))
    assert (header[:2], clean[0]) == (["iteration", "z_true"], "-1")
    assert [(int(r[0]), float(r[1]), r[-1]) for r in rows] == [
        (step.iteration, step.z_true, step.state.name.lower()) for step in steps
    ]

    shown = steps[int(page.locator("section > .player [data-part=slider]").input_value())]
    _, *bars = table(saved(page, "section > .player .subject", "CSV"))
    assert {int(row[1]): float(row[2]) for row in bars} == dict(enumerate(shown.logits.tolist()))
    svg = ElementTree.fromstring(saved(page, "section > .player .subject", "SVG"))
    assert {"airplane", "truck", "logit"} <= set(svg.itertext())

    page.get_by_role("link", name="Sink").click()
    page.locator("[data-figure=dawa] .main-svg").first.wait_for()
    header, *rows = table(saved(page, "[data-figure=dawa] + .save", "CSV"))
    assert header == ["series", "iteration", "logit", "state"]
    assert [float(row[2]) for row in rows if row[0] == "z_y"] == [step.z_true for step in steps]


def test_names_with_markup_stay_text_on_the_users_own_model(read, tmp_path):
    np.savez(tmp_path / "grey.npz", images=GREY[None].numpy(), labels=[0])
    own = ("--defense", "test_export:marked_up", "--data", tmp_path / "grey.npz")
    export(*own, "--out", tmp_path / "site")
    page = read(tmp_path / "site")

    def is_inert():
        assert not page.locator("img[src=x], main b:text-is('dog')").count()
        assert page.evaluate("window.ran") is None

    for number in range(5):
        page.locator(".lesson nav button").nth(number).click()
        page.locator("[data-part=choices] button").first.click()
        if number < 4:
            expect(page.locator(".lesson .reading")).to_contain_text(MARKUP)
        if number == 3:
            page.locator(".lesson .main-svg").first.wait_for()
            assert table(saved(page, ".lesson", "CSV"))[1][0] == f"“={MARKUP}”"
        is_inert()
    expect(page.locator("[data-part=outcome]")).to_contain_text("DAWA leaves 0.0%.")
    press(page, "Watch DAWA, step by step")
    expect(page.locator("[data-part=verdict]")).to_contain_text(f"{MARKUP}” became “<b>dog</b>”")
    plotted(page, 101)
    assert table(saved(page, "section > .player .plots", "CSV"))[1][4] == "<b>dog</b>"
    bars = ElementTree.fromstring(saved(page, "section > .player .subject", "SVG"))
    assert "<b>dog</b>" in set(bars.itertext())
    page.get_by_role("link", name="Sink").click()
    expect(page.locator("#sink .js-plotly-plot")).to_have_count(5)
    expect(page.locator("#sink")).to_contain_text("<b>dog</b>")
    is_inert()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_second_export_replaces_the_first_and_keeps_the_users_files(site, tmp_path):
    folder, recording = tmp_path / "site", (site / "recordings/0-lesson.js").read_bytes()
    shutil.copytree(site, folder)
    users = {
        "notes.txt": b"Week 3",
        "recordings/lecture.mp4": b"My lecture",
        "recordings/last year/0-lesson.js": recording,
        "recordings/0-lesson copy.js": recording,
        "recordings/2026-10-dawa.js": b"alert('My script')",
    }
    # As version 0.1.0 wrote them, of a defense that the new export does not have.
    released = b'document.currentScript.packed = "H4sIAAAAAAAAA6uuBQBDv6ajAgAAAA==";\n'
    earlier = {f"recordings/1-{name}.js": released for name in ("lesson", "19-sink", "3-pgd")}
    for name, content in (users | earlier).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    write_site(folder, contents(site).items())
    assert contents(folder) == contents(site) | users
    write_site(folder, [("index.html", b"Only this")])
    assert contents(folder) == users | {"index.html": b"Only this"}


@pytest.mark.parametrize("name", ["index.html", "recordings/plotly.js"])
def test_an_export_is_refused_where_it_would_replace_a_users_file(site, tmp_path, name):
    shutil.copytree(site, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text("Mine")
    with pytest.raises(dawa.DawaError, match=f"{name} is not from dawa export"):
        write_site(tmp_path, contents(site).items())
    assert contents(tmp_path) == contents(site) | {name: b"Mine"}


def test_an_export_that_fails_leaves_the_earlier_one_whole(site, tmp_path):
    def failing():
        yield "recordings/0-lesson.js", b"Half"
        raise dawa.DawaError("The model has no gradient.")

    shutil.copytree(site, tmp_path, dirs_exist_ok=True)
    with pytest.raises(dawa.DawaError, match="no gradient"):
        write_site(tmp_path, failing())
    assert contents(tmp_path) == contents(site)
