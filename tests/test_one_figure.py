"""A figure depends on the model, the images and the settings, and on nothing else."""

import json
import os
import subprocess
import sys
import time
from unittest import mock

import layout_toys
import numpy as np
import pytest
import road_toys as toys
import torch
from road_toys import EPS, HOLDS, IMAGES, LABELS, PIXELS
from toys import ROOT, command, run_in_process

import dawa_core as dawa
from dawa_core.audit import doubting
from dawa_core.bench.folder import CellStore
from dawa_core.ui.page_run import PageRun
from dawa_core.ui.run_settings import RunSettings
from dawa_core.views.audit.data_set.record import read_record

MODELS = ["plain", "rejecting", "partly_disguised"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def _beside_the_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(ROOT / "tests")]))
    np.savez("set.npz", images=PIXELS.numpy(), labels=LABELS.numpy())


def options(model, *more, data="set.npz"):
    return ["audit", f"--defense=road_toys:{model}", f"--data={data}", f"--eps={EPS}", *more]


def by_command(model, *more, data="set.npz"):
    status, printed, said = run_in_process(*options(model, "--json", *more, data=data))
    assert status == 0, said
    return json.loads(printed)


def by_library(model, order=slice(None), seed=0):
    return dawa.run_audit(getattr(toys, model)(), IMAGES[order], LABELS[order], EPS, seed)


def by_page(model, folder):
    settings = RunSettings([f"road_toys:{model}"], "set.npz", ["audit"], [EPS], 60, 0, full=True)
    run = PageRun.create(folder, settings)
    run.launch()
    while run.is_running:
        time.sleep(0.1)
    return read_record(run.folder, "")


def same(record, report):
    """Sign steps amplify rounding, which on these linear models decides no image."""
    codes = [finding.code for finding in report.findings]
    return record["per_image"]["robust"] == report.robust.tolist() and codes == [
        finding["code"] for finding in record["findings"]
    ]


@pytest.mark.parametrize("model", [*MODELS, "partly_reversed", "partly_led_astray"])
@pytest.mark.parametrize("seed", range(2))
def test_any_order_and_any_chunk_give_one_figure(model, seed):
    report, order = by_library(model, seed=seed), toys.shuffled(seed)
    assert torch.equal(by_library(model, order, seed).robust, report.robust[order])
    for chunk in (6 + seed, 25 + 10 * seed):
        assert same(by_command(model, f"--seed={seed}", f"--chunk={chunk}", "--quick"), report)
    if model != "rejecting":
        assert torch.equal(report.robust, HOLDS)


@pytest.mark.parametrize("model", ["partly_disguised", "partly_reversed"])
def test_what_the_last_image_shows_applies_to_all(model):
    """The one bright image breaks, and no sample of the set is likely to hold it."""
    rows = [*range(54), 54 + int((~HOLDS[54:]).nonzero()[0])]
    report = by_library(model, rows)
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS[rows].tolist(), False)
    assert [finding.code for finding in report.findings] == ["misleading-gradient"]


def test_a_sealed_model_that_misleads_on_a_few_images_gives_a_bound(monkeypatch):
    monkeypatch.setattr(doubting, "QUERIES", 50)
    report = by_library("partly_reversed_and_sealed")
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS.tolist(), True)


@pytest.mark.parametrize("model", MODELS)
def test_an_interrupted_audit_resumes_to_that_figure_from_any_chunk(model, monkeypatch):
    keep, kept, report = CellStore.keep, [], by_library(model)

    def interrupted_at_each(store, chunk, outcomes):
        keep(store, chunk, outcomes)
        kept.append(chunk.name)
        raise dawa.DawaError("Interrupted.")

    monkeypatch.setattr(CellStore, "keep", interrupted_at_each)
    while (ended := run_in_process(*options(model, "--json", "--chunk=25", "--out=out")))[0]:
        assert "Interrupted" in ended[2]
    assert same(json.loads(ended[1]), report)
    assert len(kept) == len(set(kept)) > 6


@pytest.mark.parametrize("model", MODELS)
def test_a_kill_two_processes_and_the_page_give_that_figure(model, tmp_path):
    report, arguments = by_library(model), options(model, "--json", "--chunk=4", "--out=out")
    with subprocess.Popen(command(*arguments), stdout=subprocess.DEVNULL) as run:
        while len(list(tmp_path.glob("out/chunks/*.npz"))) < 3:
            assert run.poll() is None
            time.sleep(0.005)
        run.kill()
    assert not (tmp_path / "out" / "outcomes.npz").exists()
    done = subprocess.run([*TORCHRUN, "-m", "dawa_core", *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert same(json.loads(done.stdout), report)
    assert same(by_page(model, tmp_path / "page"), report)


def test_on_a_randomized_model_every_road_and_order_agree_exactly(tmp_path):
    report, order = by_library("randomized"), toys.shuffled(0)
    assert ((report.accuracy > 0) & (report.accuracy < 1)).any()
    assert torch.equal(by_library("randomized", order).accuracy, report.accuracy[order])
    saved = json.loads(report.save("saved").with_name("audit.json").read_text())
    records = by_command("randomized"), by_page("randomized", tmp_path / "page")
    assert [record["per_image"] for record in records] == [saved["per_image"]] * 2


@pytest.mark.parametrize("seed", range(4))
def test_saving_never_raises_a_randomized_models_figure(seed):
    report = by_library("randomized", seed=seed)
    before = report.accuracy.clone()
    saved = json.loads(report.save("saved").with_name("audit.json").read_text())
    assert (torch.tensor(saved["per_image"]["accuracy"]) <= before).all()
    assert torch.equal(report.accuracy, before)


_FAILS_ONCE = """
import os, pathlib
from dawa_core.bench.folder import CellStore
from dawa_core.cli import main

keep, mark = CellStore.keep, pathlib.Path("has failed")
def keep_and_die(*given):
    keep(*given)
    if not mark.exists():
        mark.touch()
        os._exit(9)
CellStore.keep = keep_and_die
main()
"""


def test_torchrun_restarts_a_run_whose_process_died(tmp_path):
    (tmp_path / "fails_once.py").write_text(_FAILS_ONCE)
    arguments = options("plain", "--json", "--chunk=20", "--quick", "--out=out")
    launch = [*TORCHRUN, "--max-restarts=1", "fails_once.py", *arguments]
    done = subprocess.run(launch, capture_output=True, text=True)
    assert (done.returncode, "Resuming" in done.stderr) == (0, True), done.stderr
    assert json.loads(done.stdout)["per_image"]["robust"] == HOLDS.tolist()


def test_a_machine_that_cannot_load_its_data_stops_the_others():
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    cluster["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    machines = [
        subprocess.Popen(
            command(*options("plain", data=data)),
            env=os.environ | cluster | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, data in enumerate(["set.npz", "missing.npz"])
    ]
    first, second = (machine.communicate()[1] for machine in machines)
    assert [machine.returncode for machine in machines] == [2, 2]
    assert ("Process 1" in first, "missing.npz" in first, "missing.npz" in second) == (True,) * 3


def _detector(defense):
    return dawa.add_detector(defense, lambda images, _: images.mean((1, 2, 3)), 9)


ROADS = {
    "an attack": dawa.run_attack,
    "a black box": lambda *subject: dawa.run_attack(*subject, "rays", queries=1),
    "the smallest ε": dawa.find_smallest_eps,
    "a detector": lambda defense, *data: dawa.run_audit(_detector(defense), *data),
    "a disguise": lambda defense, *data: dawa.run_audit(dawa.disguise(defense, "one-hot"), *data),
    "a function": lambda defense, *data: dawa.run_attack(_by_name(_detector(defense)), *data),
}


def _by_name(defense):
    with mock.patch.object(toys, "guarded", lambda: defense, create=True):
        return dawa.load_defense("road_toys:guarded")


@pytest.mark.parametrize("road", ROADS)
def test_no_road_gets_round_the_check_of_the_layout(road):
    model = layout_toys.prototype_model(layout_toys.LAYOUTS["shuffled-dummies"])
    undeclared = dawa.Defense(model, layout_toys.CLASSES, input_shape=layout_toys.SHAPE)
    with pytest.raises(dawa.DawaError, match="contradict"):
        ROADS[road](undeclared, *layout_toys.prototype_images(120))
