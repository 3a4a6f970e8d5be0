"""Whose uploads and runs are whose, and how long they last: real server, real Chromium."""

import json
import os
import re
import shutil
import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from browsing import CHROMIUM, ask, choose, chromium, eventually, new_visitor, server, settled
from cifar_stand_in import cifar_stand_in
from playwright.sync_api import expect
from published_models import CifarResNet, scrambled

import dawa_core as dawa
from dawa_core.data.gallery import load_gallery

pytestmark = pytest.mark.skipif(
    not CHROMIUM and not os.environ.get("CI"), reason="there is no chromium on PATH"
)
expect.set_options(timeout=90_000)


# Only one page is warmed up, however long it takes, and no other result is remembered.
DAWA_APP = """
from dawa_core.cli import main
from dawa_core.ui import memory, warm_up
memory.MEMORY._max_bytes, warm_up._SECONDS_FOR_A_PAGE, open_each = 0, 3600, warm_up.open_each
warm_up.open_each = lambda _: open_each(["budget"])
main()
"""


class Lab:
    """A server that can be restarted on the same data folder, and the browsers that visit it."""

    def __init__(self, home, browser, variables, downloads):
        self.home, self.browser, self.downloads = home, browser, downloads
        self.hang, self.running = home / "hang", ExitStack()
        self.variables = variables | {
            "XDG_DATA_HOME": str(home),
            "DAWA_WARM_UP": "on",
            "HANG_FILE": str(self.hang),
            "PYTHONPATH": str(Path(__file__).parent),
        }

    def restart(self):
        self.running.close()
        launcher = ("-c", DAWA_APP, "app", "--defense", "lecturers_module:build", "--port")
        self.url = self.running.enter_context(server(launcher, **self.variables))
        eventually(lambda: ask(self.url, "/dawa/ready").status == 200)

    def visit(self, path, **options):
        page = new_visitor(self.browser, **options)
        page.goto(f"{self.url}/{path}")
        return page

    def come_back(self, page, path):
        """As after closing the browser, which forgets the cookies that have no expiry."""
        kept = [cookie for cookie in page.context.cookies() if cookie["expires"] > 0]
        page.context.close()
        return self.visit(path, storage_state={"cookies": kept})

    def files(self):
        return sorted(file.name for file in self.home.glob("*/visitors/*/*/**/*") if file.is_file())

    def hung_process(self):
        eventually(self.hang.read_text)
        return int(self.hang.read_text())


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with chromium() as browser, cifar_stand_in() as stand_in:
        lab = Lab(tmp_path_factory.mktemp("home"), browser, *stand_in)
        with lab.running:
            lab.restart()
            yield lab


@pytest.fixture
def lab(started):
    yield started
    started.hang.unlink(missing_ok=True)
    shutil.rmtree(started.home / "dawa-lab" / "visitors", ignore_errors=True)
    for context in started.browser.contexts:
        for page in context.pages:
            assert not re.search("Traceback|Something unexpected", page.inner_text("body"))
        context.close()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def upload(page, box, file):
    page.locator(f".st-key-{box} input").set_input_files(file)


def checkpoint(folder, classes=10):
    folder.mkdir(exist_ok=True)
    torch.save(scrambled(CifarResNet, classes).state_dict(), folder / "best.pt")
    return folder / "best.pt"


def plan_run(page, *attacks):
    page.get_by_role("button", name="New run").click()
    page.get_by_role("dialog").get_by_role("button", name="Clear all").nth(1).click()
    for attack in attacks:
        choose(page, "Attacks", attack)
    page.keyboard.press("Tab")


def test_an_opening_view_is_computed_before_the_first_visit_and_is_kept(lab):
    lab.hang.touch()  # So any gradient that is asked for now never comes.
    expect(lab.visit("budget").locator(".banner")).to_contain_text("faulty attack")
    assert lab.hang.read_text() == ""


def test_corrections_are_only_what_the_visitor_chose_and_names_stay(lab, tmp_path):
    page = lab.visit("defenses")
    normalisation = page.get_by_role("combobox", name="Input normalisation")
    upload(page, "weights", checkpoint(tmp_path))
    page.get_by_text("More evidence").click()
    for name, mean, std in (("half", 0.5, 0.5), ("none", 0, 1)):
        (tmp_path / f"{name}.json").write_text(json.dumps({"mean": mean, "std": std}))
        upload(page, "config", tmp_path / f"{name}.json")
        expect(normalisation).to_have_value(name)
    expect(page.get_by_role("button", name="Use this model")).to_be_enabled()
    expect(page.get_by_role("button", name="Undo my corrections")).to_have_count(0)

    normalisation.fill("imagnet")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Unknown normalisation")).to_be_visible()
    expect(page.get_by_role("button", name="Run again")).to_have_count(0)
    expect(page.get_by_role("button", name="Use this model")).to_be_disabled()
    normalisation.fill("0.485 0.456 0.406 / 0.225")
    page.keyboard.press("Enter")
    expect(page.get_by_text("mean 0.485, 0.456, 0.406 and deviation 0.225")).to_be_visible()
    settled(page)  # The end of a run closes an open list.
    choose(page, "Input normalisation", "imagenet")
    expect(page.get_by_text("and deviation 0.225")).to_have_count(0)
    expect(page.get_by_text("You chose it")).to_have_count(1)

    for count, classes in enumerate((10, 20, 100), 1):
        if count > 1:
            upload(page, "weights", checkpoint(tmp_path / str(count), classes))
        press(page, "Use this model")
        expect(page.get_by_text("for you alone")).to_have_count(count)
    page.get_by_role("button", name="Settings").first.click()
    expect(page.get_by_text("imagenet: mean 0.485, 0.456, 0.406 and deviation")).to_be_visible()
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Remove").first.click()
    expect(page.get_by_text("for you alone")).to_have_text(
        [re.compile(rf"^best \({number}\)\.safetensors") for number in (2, 3)]
    )

    upload(page, "weights", checkpoint(tmp_path))
    expect(page.get_by_role("button", name="Use this model")).to_be_enabled()
    page.get_by_role("button", name="Delete all my uploads and runs").click()
    press(page, "Delete them")
    expect(page.get_by_role("button", name="Delete all my uploads")).to_have_count(0)
    expect(page.get_by_text("best.pt")).to_have_count(0)
    assert lab.files() == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_onnx_upload_shows_its_layout_and_is_kept_with_it(lab, flagship, gallery, tmp_path):
    interleave = torch.nn.Linear(20, 20, bias=False).requires_grad_(False)
    interleave.weight.copy_(torch.eye(20)[torch.arange(20).view(2, 10).T.flatten()])
    network, file = torch.nn.Sequential(flagship.module, interleave).eval(), tmp_path / "m.onnx"
    batches = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(network, (gallery[0][:2],), file, dynamo=False, **batches)
    page = lab.visit("defenses")
    upload(page, "weights", file)
    outputs = page.get_by_role("combobox", name="Outputs: please check")
    expect(outputs).to_have_value(str(dawa.Layout.of([n // 2 for n in range(20)])))
    in_sink = page.locator(".matrix .tone-sink").all_inner_texts()
    assert sum(int(count or 0) for count in in_sink) > 10
    press(page, "Use this model")
    with page.expect_download() as saved:
        press(page, "Save as one file")
    saved.value.save_as(tmp_path / "one.safetensors")
    kept = dawa.load_defense(tmp_path / "one.safetensors")
    assert torch.equal(kept.predict(gallery[0]), flagship.predict(gallery[0]))


def test_a_run_on_an_uploaded_set_is_private_and_resumes_after_a_restart(lab, tmp_path):
    gallery = load_gallery("cifar10")
    np.savez(tmp_path / "mine.npz", images=gallery.pixels[:4], labels=gallery.labels[:4])
    np.savez(tmp_path / "junk.npz", notes=[1, 2, 3])
    page = lab.visit("benchmark?defense=toy")
    plan_run(page, "AutoAttack")
    upload(page, "run-data", tmp_path / "junk.npz")
    expect(page.get_by_role("dialog").get_by_test_id("stAlert")).to_contain_text("junk.npz")
    upload(page, "run-data", tmp_path / "mine.npz")
    expect(page.get_by_role("combobox", name="Data set")).to_have_value("mine.npz")
    lab.hang.touch()
    press(page, "Start")
    run = lab.hung_process()
    press(page, "Cancel")
    expect(page.get_by_text("The run was cancelled. It is 0% done.")).to_be_visible()
    assert not psutil.pid_exists(run)
    lab.hang.unlink()

    link = page.url.removeprefix(f"{lab.url}/")
    stranger = lab.visit(link)
    expect(stranger.locator(".results .published").first).to_be_visible()
    expect(stranger.get_by_text(re.compile("Your runs|Resume"))).to_have_count(0)
    stranger.context.close()

    lab.restart()
    page = lab.come_back(page, link)
    press(page, "Resume")
    expect(page.get_by_text("Running:")).to_be_visible()
    page.get_by_role("button", name="New run").click()
    expect(page.locator(".results button")).to_have_count(1)
    expect(page.get_by_text("Running:")).to_have_count(0)
    expect(page.get_by_role("dialog")).to_be_visible()
    page.keyboard.press("Escape")

    page.get_by_text("Your runs: 1").click()
    expect(
        page.get_by_text("AutoAttack at ε 8/255, on up to 100 images of mine.npz")
    ).to_be_visible()
    with page.expect_download() as download:
        press(page, "Download")
    assert {"run.json", "outcomes.npz"} <= set(zipfile.ZipFile(download.value.path()).namelist())
    page.get_by_role("button", name="Delete").click()
    press(page, "Delete this run")
    expect(page.get_by_text("Your runs")).to_have_count(0)
    assert lab.files() == ["mine.npz"]


def test_a_run_that_is_in_the_way_can_be_opened_and_cancelled(lab):
    lab.hang.touch()
    page = lab.visit("benchmark?defense=toy")
    plan_run(page, "PGD")
    press(page, "Start")
    press(page, "Cancel")
    expect(page.get_by_role("button", name="Resume")).to_be_enabled()
    first = page.url
    page.get_by_role("button", name="New run").click()
    press(page, "Start")
    expect(page.get_by_text("Running:")).to_be_visible()
    second = page.url

    page.goto(first)
    expect(page.get_by_role("button", name="Resume")).to_be_disabled()
    press(page, "Open that run")
    expect(page.get_by_text("Running:")).to_be_visible()
    assert page.url == second
    page.get_by_role("button", name="New run").click()
    expect(page.get_by_role("button", name="Start", exact=True)).to_be_disabled()
    press(page, "Cancel that run")
    expect(page.get_by_role("button", name="Start", exact=True)).to_be_enabled()


def test_a_refusal_shows_while_a_study_hangs_and_closing_the_tab_frees_its_worker(lab, tmp_path):
    (tmp_path / "cut.png").write_text("not a picture")
    lab.hang.touch()
    page = lab.visit("audit?sample=0")
    worker = lab.hung_process()
    page.get_by_role("button", name="Your image").click()
    upload(page, "image-upload", tmp_path / "cut.png")
    expect(page.get_by_text("cut.png is not an image")).to_be_visible()
    page.context.close()
    eventually(lambda: not psutil.pid_exists(worker))


def test_a_registered_loss_reaches_the_workers_even_for_a_bundled_defense(lab):
    page = lab.visit("sink?defense=cifar10/undefended&left=homework&right=pgd&sample=0&marks=False")
    expect(page.locator(".dawa").get_by_text("Homework").first).to_be_visible()


def test_cifar_is_downloaded_once_and_a_run_on_it_knows_the_registered_loss(lab):
    page = lab.visit("benchmark")
    page.locator(".results button[value='1:pgd']").click()  # Of the default defense.
    page.get_by_role("button", name="Download cifar10").click()
    eventually(lambda: lab.downloads)
    expect(page.get_by_text("Downloading")).to_have_count(0)
    plan_run(page, "Homework")
    choose(page, "Data set", "cifar10 (downloads once)")
    assert set(lab.downloads) == {"/cifar.tar.gz"}
    lab.downloads.clear()
    press(page, "Start")
    expect(page.locator(".results button")).to_have_count(1)
    assert lab.downloads == []
