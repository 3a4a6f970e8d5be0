"""What earlier releases documented still runs, and the files that they wrote open whole."""

import json
import lzma
import shutil

import audited_toys
import numpy as np
import pytest
from toys import ROOT, run_in_process

from dawa_core import load_defense, run_attack
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.recorded import recorded_scores
from dawa_core.bench.scores import lines_of, read_scores
from dawa_core.bench.tables import to_json
from dawa_core.data.gallery import load_gallery
from dawa_core.views.audit.data_set.record import read_record

RELEASED = ROOT / "tests" / "released"
VERSION_2 = RELEASED / "version-2"
PRINTED = json.loads((RELEASED / "run-printed.json").read_text(encoding="utf-8"))


def test_the_documented_program_runs_unchanged():
    names = {}
    exec((RELEASED / "library-program.txt").read_text(encoding="utf-8"), names)
    assert names["recorded"].result.gradients == 8
    assert "dummy-sink" in [finding.code for finding in names["report"].findings]


def test_a_run_folder_opens_with_every_figure_that_the_release_printed():
    now = to_json(lines_of(read_scores([RunFolder(RELEASED / "run")])))
    for part in ("rows", "worst_case"):
        for old, new in zip(PRINTED[part], now[part], strict=True):
            assert {name: new[name] for name in old} == old
    assert [finding["code"] for finding in now["rows"][1]["findings"]] == ["dummy-sink"]


def test_an_unfinished_run_opens_and_is_computed_anew(tmp_path):
    """Cut back to the first chunk of each cell, as a kill would have left it."""
    (tmp_path / "chunks").mkdir()
    shutil.copy(RELEASED / "run" / "run.json", tmp_path)
    with np.load(RELEASED / "run" / "outcomes.npz") as stored:
        for cell in "01":
            own = {key[2:]: stored[key] for key in stored if key[0] == cell}
            first = {k: v[: 1 if k in ("seconds", "notes") else 4] for k, v in own.items()}
            np.savez(tmp_path / "chunks" / f"00{cell}-0000.npz", **first)
    folder = RunFolder(tmp_path)
    assert int((~folder.so_far(folder.plan(), 0).verdict.is_pending).sum()) == 4
    command = folder.plan().provenance["command"].split()
    resumed, fresh = (
        run_in_process(*command[1 : command.index("--out")], "--out", out, "--json")
        for out in (tmp_path, tmp_path / "fresh")
    )
    assert "begun by DAWA Lab 0.1.0, so it is computed anew" in resumed[2]
    rows = [json.loads(run[1])["rows"] for run in (resumed, fresh)]
    assert [row | {"seconds": 0} for row in rows[0]] == [row | {"seconds": 0} for row in rows[1]]


def test_a_run_of_version_2_opens_with_every_figure_that_it_printed():
    printed = json.loads((VERSION_2 / "bench-printed.json").read_text(encoding="utf-8"))
    now = to_json(lines_of(read_scores([RunFolder(VERSION_2 / "bench")])))
    (sink,) = printed["rows"][1]["findings"]
    sink["evidence"] = f"In one chunk of up to 4 images: {sink['evidence']}"
    assert now == printed


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """`dawa audit` on the toy images, beside copies of the folders of version 2."""
    shutil.copytree(VERSION_2, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    np.savez("set.npz", images=audited_toys.PIXELS, labels=audited_toys.LABELS)
    return lambda *more: run_in_process("audit", "--data=set.npz", "--json", *more)


def is_within(old, new):
    if isinstance(old, dict):
        return all(is_within(value, new[key]) for key, value in old.items())
    return old == new


def test_a_finished_audit_of_version_2_opens_whole_and_names_its_release(audit):
    stored = json.loads((VERSION_2 / "audit" / "audit.json").read_text(encoding="utf-8"))
    arguments = "--defense=audited_toys:rejecting", "--chunk=5", "--out=audit"
    status, printed, said = audit(*arguments)
    assert (status, "Reused what DAWA Lab 0.1.0 stored" in said) == (0, True)
    assert is_within(stored, json.loads(printed))
    status, _, said = audit(*arguments, "--fail-under=0.1")
    assert (status, "--again" in said) == (2, True)
    status, printed, _ = audit(*arguments, "--fail-under=0.1", "--again")
    assert (status, json.loads(printed)["per_image"]["robust"]) == (
        0,
        stored["per_image"]["robust"],
    )
    assert json.loads(printed)["provenance"]["versions"]["dawa-lab"] != "0.1.0"


def test_an_unfinished_audit_of_version_2_shows_what_it_has(audit, tmp_path):
    begun = read_record(RunFolder(tmp_path / "unfinished"), "")
    assert (begun["images"], begun["finished"], begun["robust_accuracy"]) == (5, False, 0.4)
    status, printed, said = audit("--defense=audited_toys:centred", "--out=unfinished")
    assert (status, json.loads(printed)["robust_accuracy"], "anew" in said) == (0, 0.5, True)


def test_a_defense_file_of_version_2_opens(tmp_path):
    path = tmp_path / "defense.safetensors"
    path.write_bytes(lzma.decompress((VERSION_2 / f"{path.name}.xz").read_bytes()))
    assert load_defense(path).layout.outputs == (0, 1, 1, None)


@pytest.mark.parametrize("attack", ["pgd", "dawa", "audit"])
def test_the_recorded_gallery_run_is_what_the_code_gives_today(attack):
    name, data = "cifar10/pgd-at+ducat", load_gallery("cifar10")
    (recorded,) = [
        s for s in recorded_scores("gallery") if (s.cell.defense, s.cell.attack) == (name, attack)
    ]
    result = run_attack(load_defense(name), data.images(), data.labels, attack)
    differences = result.robust != recorded.outcomes.robust
    # Sign steps amplify rounding. PGD's chance breaks depend on it, and so does an image that
    # lies on the boundary, where the audit's path differs with and without bfloat16.
    on_the_boundary = (recorded.outcomes.verdict.margin.abs() < 0.05) & (attack == "audit")
    assert (differences & ~on_the_boundary).sum() <= (attack == "pgd")
