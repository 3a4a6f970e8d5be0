"""Everything on the stand-in accelerator, which needs processes of its own."""

import json
import os
import subprocess
import sys

import pytest
from browsing import CHROMIUM, new_visitor, server
from playwright.sync_api import expect
from test_browser import plotted
from toys import ROOT

import dawa_core as dawa
from dawa_core.core.threat import Threat

HERE = ROOT / "tests" / "accelerator"
with_and_without_float64 = pytest.mark.parametrize("float64", [True, False], ids=["cuda", "mps"])


def stand_in_environment(float64=False):
    """For processes, and the ones that they start, whose default device is the stand-in."""
    path = os.pathsep.join([str(HERE / "startup"), str(ROOT)])
    return {"PYTHONPATH": path, "STAND_IN_FLOAT64": str(int(float64)), "DAWA_DEVICE": "auto"}


@with_and_without_float64
def test_the_library_the_commands_and_the_pages_computations(float64):
    checks = sorted(HERE.glob("*_checks.py"))
    if not float64:  # MPS has no graphs.
        checks.remove(HERE / "graph_checks.py")
    arguments = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    environment = os.environ | stand_in_environment(float64)
    done = subprocess.run(
        [*arguments, *checks], capture_output=True, text=True, cwd=ROOT, env=environment
    )
    assert done.returncode == 0, done.stdout[-6000:]


def test_the_gpu_benchmark_outlives_a_part_and_finds_two_processes_equal_to_one(tmp_path):
    out, parts = tmp_path / "gpu.jsonl", ["--parts", "rates", "processes"]
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--small", "--defense=missing.pt"]
    done = subprocess.run(
        [*command, *parts, "--out", out], cwd=ROOT, env=os.environ | stand_in_environment()
    )
    results = {each["name"]: each for each in map(json.loads, out.read_text().splitlines())}
    assert (done.returncode, results["hardware"]["device"]) == (1, "sim:0")
    assert "missing.pt" in results["rates"]["fault"]
    assert results["two processes"]["passed"]


def test_the_gpu_benchmark_needs_no_data(tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "gpu.py", "--small", "--only=audit"]
    command += ["--defense=cifar10/undefended", "--out", tmp_path / "gpu.jsonl"]
    subprocess.run(command, cwd=ROOT, env=os.environ | stand_in_environment(), check=True)
    assert "copies of the gallery" in (tmp_path / "gpu.jsonl").read_text()


@pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="there is no chromium")
def test_the_attack_and_audit_pages_give_the_cpus_verdicts(
    browser, undefended, gallery, monkeypatch
):
    monkeypatch.setattr(Threat, "_drawn_one_by_one", Threat._drawn_all_at_once)  # Its starts.
    image, label, view = gallery[0][1], gallery[1][1], "defense=cifar10/undefended&sample=1"
    expected = [step.z_true for step in dawa.trace_attack(undefended, image, label, steps=3)]
    with server(**stand_in_environment()) as url:
        page = new_visitor(browser)
        page.goto(f"{url}/?{view}&steps=3")
        assert plotted(page, 4)["z_true"] == pytest.approx(expected, abs=1e-3)  # Only rounding.
        expect(page.get_by_text("sim:0")).to_be_visible()

        page.goto(f"{url}/audit?{view}")
        files = {}
        for title in ("Adversarial PNG", "JSON", "HTML report"):
            with page.expect_download() as download:
                page.get_by_role("button", name=title).click()
            files[title] = download.value.path()
        record, saved = json.loads(files["JSON"].read_text()), files["Adversarial PNG"]
        assert (record["robust"], record["provenance"]["device"]) == (False, "sim:0")
        assert dawa.verify(undefended, image, label, dawa.read_image(saved, image.shape)).broken
        assert "sim:0" in files["HTML report"].read_text(encoding="utf-8")
        page.context.close()
