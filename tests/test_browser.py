"""The dashboard as a user meets it: real server, real Chromium."""

import base64
import io
import os
import re

import numpy as np
import pytest
import torch
from browsing import CHROMIUM, choose, clipped
from PIL import Image
from playwright.sync_api import expect
from published_models import CifarResNet, scrambled

import dawa_core as dawa

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="there is no chromium on PATH"
)
expect.set_options(timeout=90_000)

PLOTTED = """() => Object.fromEntries(document.querySelector('[data-part=plot]').data
    .map((trace) => [trace.name, trace.y ?? trace.z[0]]))"""


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def at_iteration(page, number):
    expect(page.locator("[data-part=position]")).to_have_text(re.compile(f"Iteration {number} of"))


def plotted(page, count):
    page.wait_for_function(
        f"document.querySelector('[data-part=plot]')?.data?.[1].y.length === {count}"
    )
    return page.evaluate(PLOTTED)


def levels(image):
    return (image * 255).round().byte().permute(1, 2, 0).numpy()


def test_pick_step_play_drag_and_reset(visit, flagship, gallery):
    steps = list(dawa.trace_attack(flagship, gallery[0][3], gallery[1][3], steps=40))
    page = visit("?steps=40&sample=0")
    plotted(page, 41)
    page.locator(".strip button").nth(3).click()
    plotted(page, 1)
    assert "sample=3" in page.url
    for number in (1, 2):
        press(page, "Step")
        at_iteration(page, number)
    assert len(plotted(page, 3)["z_true"]) == 3
    press(page, "Back")
    at_iteration(page, 1)

    page.evaluate("document.querySelector('[data-part=plot] .main-svg').original = true")
    press(page, "Play")
    at_iteration(page, 40)
    assert page.evaluate("document.querySelector('[data-part=plot] .main-svg').original")
    curves = plotted(page, 41)
    for name in ("z_true", "z_dummy", "runner_up", "alpha", "at_bound", "state"):
        assert curves[name] == pytest.approx([getattr(step, name) for step in steps], abs=1e-5)
    assert curves["distance"] == pytest.approx([255 * step.linf for step in steps])

    press(page, "Zoom in")
    page.wait_for_function("document.querySelector('[data-part=plot]').layout.xaxis.range[0] > 10")
    zoom = "document.querySelector('[data-part=plot]').layout.xaxis.range"
    zoomed, box, sent = page.evaluate(zoom), page.locator(".chart").bounding_box(), len(page.sent)
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 0.4 * box["width"], box["y"] + 100, steps=8)
    page.mouse.up()
    page.wait_for_timeout(300)
    step = steps[int(page.locator("[data-part=slider]").input_value())]
    assert 20 < step.iteration < 35
    assert (page.evaluate(zoom), page.sent[sent:]) == (zoomed, [])
    expect(page.locator("[data-field=alpha]")).to_have_text(f"{step.alpha:.2f}")

    picture = page.locator("[data-part=perturbed]")
    source = base64.b64decode(picture.get_attribute("src").partition(",")[2])
    assert (np.asarray(Image.open(io.BytesIO(source))) == levels(step.image)).all()
    on_screen = Image.open(io.BytesIO(picture.screenshot())).convert("RGB")
    centres = on_screen.resize((32, 32), Image.Resampling.NEAREST)
    assert (np.asarray(centres) == levels(step.image))[1:-1, 1:-1].all()

    press(page, "Reset")
    assert plotted(page, 1)["z_true"] == pytest.approx([steps[0].z_true], abs=1e-5)
    press(page, "Run to end")
    plotted(page, 41)


def test_the_landing_page_fits_a_laptop_and_survives_a_bad_eps(visit):
    page = visit()
    plotted(page, 101)
    expect(page.locator(".banner")).to_contain_text("DAWA broke it")
    box = page.locator(".player").bounding_box()
    assert box["y"] + box["height"] <= 900
    for typed, said in (("8", "did you mean 8/255?"), ("0", "It held")):
        page.get_by_label(re.compile("^Budget")).fill(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_text(said)).to_be_visible()
    expect(visit("?norm=L2&eps_L2=1e300").get_by_text("more than any two images")).to_be_visible()


def test_choices_follow_to_other_pages_and_models_of_every_kind_read_well(visit):
    page = visit("?steps=3&sample=2")
    choose(page, "Defense", "cifar100/pgd-at")
    expect(page.get_by_text("this model has no sink")).to_be_visible()
    expect(page.locator(".bars > span")).to_have_count(8)
    page.locator(".strip button").nth(2).click()
    expect(page).to_have_url(re.compile("sample=2"))
    page.get_by_role("link", name="Defenses").click()
    expect(page.locator(".card h2")).to_have_text("cifar100/pgd-at")
    expect(page.locator(".card")).to_contain_text("JPEG")
    assert clipped(page) == []
    press(page, "cifar100/self-ensemble")
    expect(page).to_have_url(re.compile("self-ensemble"))
    page.get_by_role("link", name="Attack").click()
    expect(page.get_by_text("mean of 10 random draws")).to_be_visible()
    expect(page.locator(".strip [aria-pressed=true]")).to_have_attribute("value", "2")


def test_two_visitors_watch_autoattack_at_once(visit, flagship, gallery):
    pages = {seed: visit(f"sink?sample=1&marks=False&seed={seed}") for seed in (1, 2)}
    for seed, page in pages.items():
        alone = dawa.trace_attack(flagship, gallery[0][1], gallery[1][1], "autoattack", seed=seed)
        page.wait_for_function("document.querySelector('.dawa.plot')?.data")
        drawn = page.evaluate("document.querySelector('.dawa.plot').data[0].y")
        assert drawn[:20] == pytest.approx([step.z_true for step in alone][:20], abs=1e-5)


def test_the_sink_page_opens_on_its_lesson_and_a_long_run_can_be_cancelled(visit):
    page = visit("sink?marks=False")
    expect(page.locator(".banner")).to_contain_text("AutoAttack stopped in the dummy sink")
    expect(page.get_by_text("never ran")).to_have_count(3)
    page.get_by_text("Hand over to DAWA").click()
    expect(page.locator(".banner").nth(1)).to_contain_text("DAWA after AutoAttack")
    expect(page.locator(".attempt img")).to_have_count(3)
    assert clipped(page) == []
    page.get_by_role("button", name="Switch to Folded AutoAttack").click()
    expect(page.locator(".banner").first).to_contain_text("Both attacks broke it")
    page.get_by_label(re.compile("^Budget")).fill("0.1/255")
    page.keyboard.press("Enter")
    press(page, "Cancel")
    expect(page.get_by_role("button", name="Run again")).to_be_visible()


def test_hard_label_and_budget_open_on_their_examples(visit):
    page = visit("hard_label?queries=500")
    expect(page.locator(".banner")).to_contain_text("falsely robust")
    assert clipped(page) == []
    page = visit("budget?rounds=3")
    expect(page.locator(".banner")).to_contain_text("24/255 from the original")
    expect(page.locator(".successes img").first).to_be_visible()
    assert clipped(page) == []


def test_own_checkpoint_and_phone_photo_then_broken_files(visit, gallery, tmp_path):
    checkpoint, photo, broken = (tmp_path / n for n in ("best.model", "Ma photo é.JPG", "cut.pt"))
    torch.save(scrambled(CifarResNet, 20, bottleneck=True).state_dict(), checkpoint)
    upright = Image.fromarray(levels(gallery[0][1])).resize((3000, 4000), Image.Resampling.NEAREST)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(photo, exif=exif)
    broken.write_text("<!DOCTYPE html><html>Sign in</html>")

    page = visit("defenses")
    page.locator(".st-key-weights input").set_input_files(checkpoint)
    expect(page.locator(".banner")).to_contain_text("20 classes")  # Nothing shows a dummy.
    choose(page, "Classes", "cifar10")
    expect(page.locator(".banner")).to_contain_text("10 classes and their dummies")
    press(page, "Use this model")
    with page.expect_download() as saved:
        press(page, "Save as one file")
    saved.value.save_as(tmp_path / "one.safetensors")
    assert dawa.load_defense(tmp_path / "one.safetensors").has_dummies

    page.get_by_role("link", name="Audit").click()
    page.get_by_role("button", name="Your image").click()
    page.locator(".st-key-image-upload input").set_input_files(photo)
    own = page.locator(".strip [value^=own][aria-pressed=true] img")
    shown = Image.open(io.BytesIO(base64.b64decode(own.get_attribute("src").partition(",")[2])))
    expected = upright.crop((0, 500, 3000, 3500)).resize((32, 32))
    assert np.abs(np.asarray(shown, int) - np.asarray(expected, int)).mean() < 2
    page.locator(".st-key-image-upload input").set_input_files(broken)
    expect(page.get_by_text("cut.pt is not an image")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.locator(".card").get_by_text("No label was given")).to_be_visible()
    with page.expect_download() as download:
        page.get_by_role("button", name="HTML report").click()
    report = download.value.path().read_text(encoding="utf-8")
    assert "Audit of Ma photo é.JPG on best.safetensors" in report

    page.get_by_role("link", name="Defenses").click()
    page.locator(".st-key-weights input").set_input_files(broken)
    expect(page.get_by_test_id("stAlert")).to_contain_text(re.compile("web page|HTML"))
    expect(page.get_by_text("is on every page, for you alone")).to_be_visible()
    page.get_by_role("link", name="Attack").click()
    expect(own).to_be_visible()
    page.reload()
    expect(own).to_be_visible()
    plotted(page, 101)

    stranger = visit("?defense=best.safetensors&steps=1")
    expect(stranger.get_by_text("There is no defense best.safetensors here")).to_be_visible()


def test_a_run_survives_a_reload_and_a_cell_leads_to_an_image(visit):
    page = visit("benchmark")
    expect(page.locator(".results .published")).to_have_count(6)
    expect(page.locator(".banner")).to_contain_text("cifar10/pgd-at+ducat-large keeps at most")
    assert clipped(page) == []
    page.locator(".results button[value='1:pgd']").click()  # Of the default defense.
    expect(page.get_by_text("no copy of cifar10-test.npz is here")).to_be_visible()
    expect(page.locator(".js-plotly-plot")).to_have_count(4)

    page.get_by_role("button", name="New run").click()
    press(page, "Start")
    press(page, "Cancel")
    press(page, "Resume")
    expect(page.get_by_text("Running:")).to_be_visible()
    page.reload()
    expect(page.locator(".results button")).to_have_count(3)
    expect(page.get_by_text("Running:")).to_have_count(0)
    page.locator(".results button").nth(1).click()
    image = page.locator(".strip button").last
    source = image.locator("img").get_attribute("src")
    image.click()
    expect(page.locator("[data-part=original]")).to_have_attribute("src", source)


def test_uploads_outlive_a_mistyped_budget_and_each_other(visit, gallery, tmp_path):
    files = [tmp_path / f"{n}.png" for n in range(2)]
    for file, image in zip(files, gallery[0], strict=False):
        Image.fromarray(levels(image)).save(file)
    page = visit("budget?rounds=1")
    page.get_by_role("tab", name="Check your own images").click()
    for uploader, file in enumerate(files):
        page.get_by_role("tabpanel").locator("input[type=file]").nth(uploader).set_input_files(file)
    for eps, said in (
        ("8", page.get_by_test_id("stAlert")),
        ("4/255", page.get_by_text("Over budget:")),
    ):
        page.get_by_role("textbox", name="Budget ε").fill(eps)
        page.keyboard.press("Enter")
        expect(said).to_be_visible()
    assert clipped(page) == []

    page.get_by_role("button", name="Your image").click()
    for count, file in enumerate(files, 1):
        page.locator(".st-key-image-upload input").set_input_files(file)
        expect(page.locator(".strip [value^=own]")).to_have_count(count)
