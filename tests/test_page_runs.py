"""A run that a page started: its stored settings, and why it stopped."""

import json
import shutil

from browsing import ROOT, eventually
from streamlit.testing.v1 import AppTest
from toys import run_in_process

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


def offered(run):
    """What the page says of a stopped run, and its buttons."""

    def page(run):
        from dawa_core.ui import run_controls

        run_controls.status(run)

    app = AppTest.from_function(page, args=(run,), default_timeout=120).run()
    return app.warning[0].value.replace("\\", ""), [button.label for button in app.button]


def unfinished(path):
    """A run that was killed just after it had stored its plan."""
    run = PageRun.create(
        path, RunSettings(["cifar10/undefended"], "gallery", ["pgd"], [0.01], 2, 0)
    )
    assert run_in_process("bench", *run.settings.arguments(path))[0] == 0
    (path / "outcomes.npz").unlink()
    assert offered(run)[1] == ["Resume"]
    return run, json.loads((path / "run.json").read_text())


def test_a_run_of_another_release_offers_to_run_again(tmp_path):
    run, _ = unfinished(tmp_path)
    shutil.copy(ROOT / "tests" / "released" / "run" / "run.json", tmp_path)
    message, buttons = offered(run)
    assert ("begun by DAWA Lab 0.1.0" in message, buttons) == (True, ["Run again"])


def test_a_run_whose_model_has_changed_is_computed_anew_only_when_asked(tmp_path):
    run, plan = unfinished(tmp_path)
    weights, plan["entrants"][0]["weight_hash"] = plan["entrants"][0]["weight_hash"], "0" * 64
    (tmp_path / "run.json").write_text(json.dumps(plan))
    finish(run)
    message, buttons = offered(run)
    assert message.startswith("The run was begun with other weights. It can only be computed anew.")
    assert buttons == ["Run again"]
    finish(run)
    assert (run.folder.is_complete, run.folder.plan().defenses[0].weight_hash) == (True, weights)


def test_settings_of_a_newer_release_are_not_guessed_at(tmp_path):
    PageRun.create(tmp_path, PageRun(RELEASED / "audit").settings)
    file = tmp_path / "launch.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    assert PageRun(tmp_path).settings is None
    assert "newer DAWA Lab" in PageRun(tmp_path).description


def test_a_tag_after_the_data_does_not_make_it_look_removed(tmp_path):
    settings = RunSettings(["cifar10/undefended"], f"{tmp_path}@val", ["pgd"], [0.01], 1, 0)
    assert PageRun.create(tmp_path / NAME, settings).lost_files == []


def test_a_run_that_fails_leaves_its_error_as_data(tmp_path):
    data = str(tmp_path / "removed.npz")
    settings = RunSettings(["cifar10/undefended"], data, ["pgd"], [8 / 255], limit=1, seed=0)
    run = PageRun.create(tmp_path / NAME, settings)
    finish(run)
    assert run.stop == Stop(error=run.stop.error, is_refused=True)
    assert run.stop.error.startswith("No data set")
    assert run.lost_files == ["removed.npz"]
    assert offered(run)[1] == []
