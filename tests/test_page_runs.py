"""A run that a page started: its stored settings, and why it stopped."""

import json
import shutil

from browsing import ROOT, eventually

from dawa_core.ui.page_run import PageRun, Stop
from dawa_core.ui.run_settings import RunSettings

RELEASED = ROOT / "tests" / "released" / "page-runs"
NAME = "2027-03-09 14.05.00 ab12"


def finish(run):
    run.launch()
    eventually(lambda: not run.is_running)


def test_a_run_of_version_1_opens_and_resumes(tmp_path):
    run = PageRun(shutil.copytree(RELEASED / "benchmark", tmp_path / NAME))
    assert run.title == "9 Mar, 14:05:00: cifar10/undefended"
    assert run.description == "PGD, DAWA at ε 4/255, 0.031, on up to 2 images of gallery, seed 7"
    finish(run)
    plan = run.folder.plan()
    assert (run.folder.is_complete, plan.seed, len(plan.defenses[0].labels)) == (True, 7, 2)
    assert {(cell.threat.eps, cell.c) for cell in plan.cells if cell.attack == "dawa"} == {
        (eps, c) for eps in (4 / 255, 0.031) for c in (0.1, 2)
    }


def test_settings_of_version_1_give_their_arguments_back_and_survive_storing(tmp_path):
    settings = PageRun(RELEASED / "audit").settings
    stored = json.loads((RELEASED / "audit" / "launch.json").read_text())["arguments"]
    assert sorted(settings.arguments(tmp_path)) == sorted([*stored, f"--out={tmp_path}"])
    assert settings.overrides == {"channel_order": "bgr", "classes": "a=1,b"}
    assert PageRun.create(tmp_path, settings).settings == settings


def test_settings_of_a_newer_release_are_not_guessed_at(tmp_path):
    PageRun.create(tmp_path, PageRun(RELEASED / "audit").settings)
    file = tmp_path / "launch.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    assert PageRun(tmp_path).settings is None
    assert "newer DAWA Lab" in PageRun(tmp_path).description


def test_a_run_that_fails_leaves_its_error_as_data(tmp_path):
    data = str(tmp_path / "removed.npz")
    settings = RunSettings(["cifar10/undefended"], data, ["pgd"], [8 / 255], limit=1, seed=0)
    run = PageRun.create(tmp_path / NAME, settings)
    finish(run)
    assert run.stop == Stop(error=run.stop.error, is_refused=True)
    assert run.stop.error.startswith("No data set")
    assert run.lost_files == ["removed.npz"]
