"""From an uploaded model and data set to a report and back to one image, in real Chromium."""

import base64
import io
import json
import os
import shutil

import numpy as np
import pytest
from browsing import CHROMIUM, choose, chromium, new_visitor, server
from PIL import Image
from playwright.sync_api import expect

import dawa_core as dawa
from dawa_core.models.bundled import bundled_path

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="there is no chromium on PATH"
)
expect.set_options(timeout=240_000)


def download(page, title, folder):
    with page.expect_download() as saved:
        page.get_by_role("button", name=title).click()
    saved.value.save_as(file := folder / saved.value.suggested_filename)
    return file


def pixels_of(picture):
    content = base64.b64decode(picture.get_attribute("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)))


def test_upload_audit_download_and_follow_a_fragile_image(flagship, gallery, tmp_path):
    weights = shutil.copy(bundled_path(flagship.name), tmp_path / "mine.safetensors")
    images, labels = gallery[0][:6].flip(3), gallery[1][:6]
    levels = (images * 255).round().byte().permute(0, 2, 3, 1).numpy()
    np.savez(tmp_path / "mirrored.npz", images=levels, labels=labels.numpy())

    with server() as url, chromium() as browser:
        page = new_visitor(browser)
        page.goto(f"{url}/defenses")
        page.locator(".st-key-weights input").set_input_files(weights)
        page.get_by_role("button", name="Use this model").click()
        expect(page.get_by_text("for you alone")).to_be_visible()
        page.goto(f"{url}/audit?subject=data")
        choose(page, "Defense", "mine.safetensors")
        expect(page).to_have_url(f"{url}/audit?subject=data&defense=mine.safetensors")
        page.get_by_role("button", name="Your data set").click()
        page.locator(".st-key-audit-data input").set_input_files(tmp_path / "mirrored.npz")
        expect(page.get_by_role("combobox", name="Data set")).to_have_value("mirrored.npz")
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Start the audit").click()
        expect(page.get_by_text("For a paper")).to_be_visible()

        record = json.loads(download(page, "JSON", tmp_path).read_text())
        clean = dawa.verify(flagship, images, labels, images).clean_correct
        assert record["per_image"]["clean_accuracy"] == clean.tolist()
        assert record["provenance"]["weight_hash"] == flagship.weight_hash
        figure = f"{record['robust_accuracy']:.1%}"
        expect(page.locator(".tile.robust b")).to_have_text(figure)

        _, *points = download(page, "data as CSV", tmp_path).read_text().splitlines()
        saved = [float(point.rpartition(",")[2]) / 100 for point in points]
        assert saved == pytest.approx(record["curve"]["accuracy"])

        reader, requested = new_visitor(browser, width=360, offline=True), []
        reader.on("request", lambda request: requested.append(request.url))
        reader.goto(address := download(page, "HTML report", tmp_path).as_uri())
        expect(reader.locator(".tile.robust b")).to_have_text(figure)
        expect(reader.locator(".curve").get_by_text(figure)).to_be_visible()
        widths = reader.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert widths == [32] * int(clean.sum())
        assert reader.evaluate("document.documentElement.scrollWidth") == 360
        assert [asked for asked in requested if not asked.startswith("data:")] == [address]

        weakest = record["fragile"][0]
        page.locator(".fragile button").first.click()
        expect(page.locator(".banner")).to_contain_text([f"turns from “{weakest['label']}”"])
        expect(page.locator(".banner")).to_have_count(1)
        assert np.array_equal(
            pixels_of(page.locator(".pictures img").first), levels[weakest["image"]]
        )
        page.go_back()
        expect(page.locator(".tile.robust b")).to_have_text(figure)

        page.get_by_role("link", name="Benchmark").click()
        page.get_by_text("Your runs: 1").click()
        page.get_by_test_id("stExpanderDetails").get_by_role("button", name="Open").click()
        expect(page.get_by_text("each image's smallest ε")).to_be_visible()


def test_a_disguise_is_named_on_a_data_set_and_drawn_on_one_image(visit):
    page = visit("audit?subject=data&defense=cifar10/undefended&limit=4")
    choose(page, "Disguise", "Reversed margin")
    expect(page.get_by_text("Moves the top score")).to_be_visible()
    page.get_by_role("button", name="Start the audit").click()
    expect(page.get_by_text("For a paper")).to_be_visible()
    expect(page.locator(".findings")).to_contain_text("misleading-gradient")
    expect(page.locator(".tile.robust b")).to_have_text("0.0%")
    expect(page.locator("code.to-copy")).to_contain_text("--disguise=reversed-margin")

    page.locator(".fragile button").first.click()
    expect(page.locator(".anatomy .core")).to_be_visible()
    expect(page.locator(".anatomy .around")).to_contain_text("floor")
    for title in ("Outside: the model's own margin", "Inside: the core's", "whose figure rises?"):
        expect(page.get_by_text(title)).to_be_visible()

    choose(page, "Disguise", "JPEG")
    expect(page.get_by_text("With no gradient, those stages cannot start.")).to_be_visible()
    page.get_by_role("link", name="Attack", exact=True).click()
    expect(page.get_by_text("The attack cannot start.")).to_be_visible()
    page.get_by_text("See through", exact=True).click()
    expect(page.locator("[data-part=verdict]")).to_contain_text("became")
