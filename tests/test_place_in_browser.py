"""The user's place and choices in real Chromium, and the player by itself."""

import re
from importlib.resources import files

from browsing import choose, clipped, new_visitor, settled
from playwright.sync_api import expect
from test_browser import at_iteration, plotted, press, pytestmark  # noqa: F401

from dawa_core.core.threat import Threat
from dawa_core.views.attack.frames import Frames, Scene
from dawa_core.views.subjects import DefenseRef, gallery_samples
from dawa_core.views.templating import WEB, render


def at(page, url, ending):
    expect(page).to_have_url(f"{url}/{ending}")


def test_back_undoes_each_choice_and_a_link_holds_the_iteration(visit, url):
    page = visit("?steps=8")
    plotted(page, 9)
    banner, opening = page.locator(".banner"), page.locator(".banner").inner_text()
    at(page, url, "?steps=8")
    page.locator(".strip button").nth(5).click()
    at(page, url, "?steps=8&sample=5#iteration=0")
    said = {}
    for number in (1, 2, 3):
        press(page, "Step")
        at_iteration(page, number)
        said[number] = banner.inner_text()
    for number in (2, 1):
        press(page, "Back")
        at_iteration(page, number)
        assert banner.inner_text() == said[number]
    place = "?steps=8&sample=5#iteration=1&drawn=3"
    at(page, url, place)

    def is_in_place(page):
        at_iteration(page, 1)
        plotted(page, 4)
        expect(page.locator(".banner")).to_have_text(said[1], use_inner_text=True)
        at(page, url, place)

    is_in_place(visit(place))
    page.reload()
    is_in_place(page)
    choose(page, "Attack", "PGD")
    at(page, url, "?steps=8&sample=5&attack=pgd#iteration=1&drawn=3")
    page.go_back()
    is_in_place(page)
    expect(page.locator("[data-part=alphaNote]")).to_contain_text("DAWA's weight")
    page.get_by_role("link", name="Defenses").click()
    at(page, url, "defenses?steps=8&sample=5")
    settled(page)
    page.go_back()
    is_in_place(page)
    page.go_back()
    at(page, url, "?steps=8")
    expect(banner).to_have_text(opening, use_inner_text=True)
    page.go_forward()
    is_in_place(page)


def test_the_url_holds_only_what_was_chosen(visit, url):
    page = visit("?steps=1&sample=0&target=0")
    expect(page.get_by_text("Target: airplane")).to_be_visible()
    page.locator(".strip button").nth(3).click()
    expect(page.get_by_text("is this image's true class")).to_be_visible()
    page.locator(".strip button").nth(1).click()
    at(page, url, "?steps=1&sample=1&target=0#iteration=0")
    expect(page.get_by_text("Target: airplane")).to_be_visible()

    page = visit("sink?left=pgd&right=pgd&sample=1&target=0")
    expect(page.get_by_role("switch", name="Mark the whole gallery")).to_be_checked()
    choose(page, "Defense", "cifar100/pgd-at")
    # While the page is redrawn, the old switch stands beside the new one.
    expect(page.get_by_role("switch", name="Mark the whole gallery", checked=True)).to_have_count(0)
    expect(page.get_by_role("switch", name="Mark the whole gallery")).not_to_be_checked()
    expect(page.locator(".strip .flag").first).to_have_text("wrong")
    expect(page.locator(".strip [aria-pressed=true] .flag")).to_have_count(0)
    page.get_by_role("link", name="Defenses").click()
    at(page, url, "defenses?left=pgd&right=pgd&defense=cifar100%2Fpgd-at")


def test_a_cell_opens_its_own_attack_beside_the_recorded_outcome(visit):
    page = visit("benchmark?run=gallery&cell=audit")
    page.locator(".strip button").nth(2).click()
    expect(page).to_have_url(re.compile(r"/audit\?"))
    expect(page.locator(".record")).to_contain_text("In the benchmark run, Audit broke this image")
    expect(page.locator(".banner")).to_contain_text("Broken.")
    page.locator("td:text-is('DAWA')").wait_for()
    assert clipped(page) == []
    page.go_back()
    expect(page).to_have_url(re.compile(r"/benchmark\?run=gallery&cell=audit$"))


def test_back_from_a_fragile_image_returns_to_it(visit):
    page = visit("audit?subject=data&defense=cifar10/undefended&limit=2", width=360, height=740)
    press(page, "Start the audit")
    expect(page.get_by_role("button", name="HTML report")).to_be_enabled()
    settled(page)
    fragile = page.locator(".fragile button").last
    expect(fragile).not_to_be_in_viewport()
    fragile.click()
    expect(page.get_by_role("heading", name="Is this image safe")).to_be_in_viewport()
    expect(page.locator(".fragile")).to_have_count(0)
    page.go_back()
    expect(fragile).to_be_in_viewport()


def test_on_a_phone_step_stays_put_with_the_plots_in_sight(visit):
    page = visit("?steps=8&sample=2#iteration=0", width=360, height=740)
    plotted(page, 1)
    step = page.get_by_role("button", name="Step", exact=True)
    step.scroll_into_view_if_needed()
    first = step.bounding_box()
    for number in range(1, 7):
        step.click()
        at_iteration(page, number)
        assert step.bounding_box() == first
    chart = page.locator(".chart").bounding_box()
    assert chart["y"] + chart["height"] - first["y"] < 600
    assert clipped(page) == []


def test_the_plots_axis_is_in_sight_on_a_small_laptop_with_a_disguise(visit):
    page = visit("?steps=2&disguise=rounding&opened=True", width=1280, height=720)
    plotted(page, 3)
    expect(page.locator(".plots .legend")).to_be_in_viewport(ratio=1)


def test_a_slow_change_fades_the_old_result_and_says_that_it_is_loading(visit):
    page, armed, stalled = visit("?steps=1"), [], []

    def relay(socket):
        def pass_on(message):
            if not stalled:
                socket.send(message)
            if armed and b"step by step?" in message:  # The rerun has drawn its heading.
                stalled.append(message)

        socket.connect_to_server().on_message(pass_on)

    page.route_web_socket(re.compile("stream"), relay)
    page.reload()
    plotted(page, 2)
    settled(page)
    expect(page.get_by_text("Loading…")).to_be_hidden()
    armed.append(True)
    choose(page, "Defense", "cifar10/pgd-at")
    expect(page.get_by_text("Loading…")).to_be_visible()
    expect(page.locator(".player")).to_have_css("opacity", "0.3")


def test_the_player_plays_a_recording_with_no_server(browser):
    ref = DefenseRef("cifar10/pgd-at+ducat", "cifar10/pgd-at+ducat")
    scene = Scene(ref, gallery_samples(ref)[2], "dawa", Threat(), 3, 0, 2.0, 0.75)
    recording, page = Frames(scene).recording(), new_visitor(browser)
    page.set_content(render("player.html"))
    page.add_script_tag(path=str(files("plotly") / "package_data" / "plotly.min.js"))
    page.evaluate("window.dawaPlotly = Promise.resolve(Plotly), null")
    for name in ("shared.js", "figure.js", "player_plots.js", "player.js"):
        page.add_script_tag(path=WEB / name)
    page.evaluate("(run) => new Player(document.querySelector('.player')).show(run)", recording)
    plotted(page, 4)
    press(page, "Reset")
    press(page, "Step")
    expect(page.locator(".banner strong")).to_have_text(
        recording["frames"][1]["verdict"]["headline"]
    )
    page.context.close()
