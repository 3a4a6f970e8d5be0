"""Ctrl+C during start-up, and chunks that were damaged while a run was away."""

import io
import os
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from toys import ROOT, linear, random_images, run_toy_plan

from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import Plan, PlannedDefense, make_cells
from dawa_core.core.defense import Defense
from dawa_core.data.datasets import Dataset


def interrupted_while_importing(module, *arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    # A shell's background job ignores Ctrl+C, and so would its children.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    options = {"stderr": subprocess.PIPE, "text": True, "preexec_fn": listen}
    with subprocess.Popen(command, cwd=ROOT, **options) as process:
        next(line for line in process.stderr if line.split("|")[-1].strip().startswith(module))
        process.send_signal(signal.SIGINT)
        said = [line for line in process.stderr if not line.startswith("import time:")]
    return process.returncode, "".join(said)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl+C to one process")
def test_ctrl_c_during_start_up_ends_the_command_quietly_but_not_a_users_program():
    for module in ("torch.", "streamlit."):
        assert interrupted_while_importing(module, "-m", "dawa_core", "app") == (130, "")
    _, said = interrupted_while_importing("torch.", "-c", "from dawa_core import Defense")
    assert "KeyboardInterrupt" in said


def _saved(save, *values, **named):
    buffer = io.BytesIO()
    save(buffer, *values, **named)
    return buffer.getvalue()


def _with(whole, **changed):
    return _saved(np.savez, **dict(np.load(io.BytesIO(whole))) | changed)


DAMAGE = {
    "empty": lambda whole: b"",
    "cut": lambda whole: whole[: len(whole) // 2],
    "unknown compression": lambda whole: whole.replace(b"\x00\x00\x08\x00", b"\x00\x00\x63\x00"),
    "one array": lambda whole: _saved(np.save, np.zeros(2)),
    "other arrays": lambda whole: _saved(np.savez, images=np.zeros(2)),
    "too few images": lambda whole: _with(whole, accuracy=np.zeros(1)),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("stored", ["a chunk", "a cell"])
def test_a_damaged_file_hides_only_its_cell_and_is_computed_again(
    damage, stored, tmp_path, monkeypatch
):
    defense, images = Defense(linear(3), 3), random_images(4)
    data = Dataset("toy", images, defense.predict(images), defense.class_names)
    planned = [PlannedDefense.of("toy", defense, data)]
    plan = Plan(planned, make_cells(planned, ["pgd", "dawa"], [0.1], [2], "Linf"), 3, chunk=2)
    folder, loaded = RunFolder(tmp_path / "run"), {"toy": (defense, data)}
    with monkeypatch.context() as unfinished:
        unfinished.setattr(RunFolder, "pack", lambda *_: None)
        if stored == "a chunk":
            unfinished.setattr(RunFolder, "finish", lambda *_: None)
        run_toy_plan(plan, loaded, folder)
    run_toy_plan(plan, loaded, whole := RunFolder(tmp_path / "whole"))
    file = folder.path / "chunks" / ("001-dawa-0001.npz" if stored == "a chunk" else "001.npz")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert list(folder.outcomes(plan)) == ([] if stored == "a chunk" else [0])
    run_toy_plan(plan, loaded, folder)
    assert folder.is_complete
    assert folder.outcomes(plan)[1].verdict.margin.equal(whole.outcomes(plan)[1].verdict.margin)
