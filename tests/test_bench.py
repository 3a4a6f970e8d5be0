import csv
import errno
import io
import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from toys import ROOT, command, linear, random_images, run_command, run_toy_plan

import dawa_core as dawa
from dawa_core.bench import tables
from dawa_core.bench.arrays import to_arrays
from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import Plan, PlannedDefense, make_cells
from dawa_core.bench.scores import Share, lines_of, read_scores
from dawa_core.data.datasets import Dataset

ARGUMENTS = ["bench", "--defense=cifar10/pgd-at+ducat", "--data=gallery", "--chunk=3", "--steps=10"]
ARGUMENTS += ["--attacks=pgd,dawa,audit"]


def outcomes(path):
    """All but the times."""
    cells = read_scores([RunFolder(path)])
    return {
        (score.cell, name): [json.loads(stage) | {"seconds": 0} for stage in values]
        if name == "stages"
        else values.tolist()
        for score in cells
        for name, values in to_arrays(score.outcomes).items()
        if name != "seconds"
    }


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    done = run_command(*ARGUMENTS, "--out", out, "--json")
    assert done.returncode == 0, done.stderr
    return out, json.loads(done.stdout)


def test_the_json_and_the_files_agree_with_the_library(plain_run, flagship, gallery):
    out, printed = plain_run
    rows = {row["attack"]: row for row in printed["rows"]}
    images, labels = (part.split(3) for part in gallery)
    chunks = [
        dawa.run_attack(flagship, *chunk, steps=10) for chunk in zip(images, labels, strict=True)
    ]
    assert rows["dawa"]["robust_accuracy"] == sum(int(c.robust.sum()) for c in chunks) / 20
    assert {(row["defense"], row["images"]) for row in rows.values()} == {(flagship.name, 20)}
    assert printed["worst_case"][0]["robust_accuracy"] <= min(
        r["robust_accuracy"] for r in rows.values()
    )
    written = {path.name for path in out.glob("[!.]*")}
    assert written == {"run.json", "outcomes.npz", "table.csv", "table.md", "table.tex"}
    assert str(out) not in (out / "run.json").read_text()


def test_a_run_killed_part_way_resumes_to_the_same_outcomes(plain_run, tmp_path):
    with subprocess.Popen(command(*ARGUMENTS, "--out", tmp_path), cwd=ROOT) as run:
        while len(list(tmp_path.glob("chunks/*.npz"))) < 3:
            assert run.poll() is None
            time.sleep(0.01)
        run.kill()
    assert not RunFolder(tmp_path).is_complete
    assert run_command(*ARGUMENTS, "--out", tmp_path).returncode == 0
    assert outcomes(tmp_path) == outcomes(plain_run[0])


def test_two_processes_under_torchrun_give_the_same_outcomes(plain_run, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launch = [*torchrun, "-m", "dawa_core", *ARGUMENTS, "--out", tmp_path, "--json"]
    done = subprocess.run(launch, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert len(json.loads(done.stdout)["rows"]) == 3
    assert outcomes(tmp_path) == outcomes(plain_run[0])


def test_a_run_repeats_on_its_images_from_a_shuffled_copy(plain_run, gallery, tmp_path):
    order = torch.arange(20).flip(0)
    images = torch.cat([random_images(5, (3, 32, 32)), gallery[0][order]])
    labels = [0] * 5 + gallery[1][order].tolist()
    np.savez(tmp_path / "copy.npz", images=(images * 255).round().byte().numpy(), labels=labels)
    copy = f"--data={tmp_path / 'copy.npz'}", "--same-images-as", plain_run[0]
    assert run_command(*ARGUMENTS, *copy, "--out", tmp_path / "run").returncode == 0
    assert outcomes(tmp_path / "run") == outcomes(plain_run[0])


def toy_run(name="toy", attacks=("pgd", "dawa"), weights=0, images=0, **settings):
    defense, pixels = dawa.Defense(linear(6, seed=weights), 3), random_images(12, seed=images)
    data = Dataset("toys", pixels, linear(6)(pixels).argmax(1) % 3, defense.class_names)
    planned_defenses = [PlannedDefense.of(name, defense, data)]
    cells = make_cells(planned_defenses, attacks, [0.02], [2.0], "Linf")
    return Plan(planned_defenses, cells, **{"steps": 5, "chunk": 4} | settings), {
        name: (defense, data)
    }


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"weights": 1}, "weights"),
        ({"images": 1}, "data"),
        ({"attacks": ["cw"]}, "attacks"),
        ({"seed": 1}, r"settings \(seed\)"),
        ({"chunk": 5}, r"settings \(chunk\)"),
    ],
)
def test_resuming_as_another_run_is_refused(change, named, tmp_path):
    run_toy_plan(*toy_run(), RunFolder(tmp_path))
    before = outcomes(tmp_path)
    with pytest.raises(dawa.DawaError, match=f"other {named}"):
        run_toy_plan(*toy_run(**change), RunFolder(tmp_path))
    assert outcomes(tmp_path) == before


def test_the_same_weights_in_another_network_are_another_run():
    plan, loaded = toy_run()
    defense, data = loaded["toy"]
    defense.module.append(torch.nn.Tanh())
    other = replace(plan, defenses=[PlannedDefense.of("toy", defense, data)])
    assert plan.other_model(other) == "outputs from the same weights"


def test_two_runs_cannot_share_a_folder(tmp_path):
    plan, loaded = toy_run()
    with RunFolder(tmp_path).locked():
        assert RunFolder(tmp_path).is_running
        with pytest.raises(dawa.DawaError, match="Another run"):
            run_toy_plan(plan, loaded, RunFolder(tmp_path))
    assert not RunFolder(tmp_path).is_running


def test_somebody_elses_table_is_not_overwritten(tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    with pytest.raises(dawa.DawaError, match="no run's"):
        run_toy_plan(*toy_run(), RunFolder(tmp_path))


def test_a_full_disk_leaves_earlier_results_readable(tmp_path, monkeypatch):
    writes = iter(range(6))  # The plan, the first cell's three chunks and their sum, and one more.

    def fsync(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(dawa.DawaError, match="No space left"):
            run_toy_plan(*toy_run(), RunFolder(tmp_path))
    assert [score.cell.attack for score in read_scores([RunFolder(tmp_path)])] == ["pgd"]
    run_toy_plan(*toy_run(), RunFolder(tmp_path))
    assert len(read_scores([RunFolder(tmp_path)])) == 2


def test_a_cancelled_run_resumes_and_keeps_its_images_on_request(tmp_path):
    (plan, loaded), folder = toy_run(save_images=True), RunFolder(tmp_path)
    with pytest.raises(dawa.DawaError, match="cancelled"):
        run_toy_plan(
            plan, loaded, folder, progress=lambda done, _: folder.ask_to_cancel(done > 0.4)
        )
    assert (folder.is_complete, folder.stored_so_far > 0) == (False, True)
    run_toy_plan(plan, loaded, folder)
    defense, data = loaded["toy"]
    saved = torch.cat(
        [torch.from_numpy(np.load(f)["images"]) for f in sorted(tmp_path.glob("adversarial/001-*"))]
    )
    verdict = dawa.verify(defense, data.images(), data.labels, saved, 0.02)
    assert verdict.robust.tolist() == read_scores([folder])[1].outcomes.robust.tolist()


def test_a_run_can_be_cancelled_before_it_has_begun(tmp_path):
    folder = RunFolder(tmp_path)
    folder.ask_to_cancel()
    with pytest.raises(dawa.DawaError, match="cancelled"):
        run_toy_plan(*toy_run(), folder)
    run_toy_plan(*toy_run(), folder)
    assert folder.is_complete


def test_a_folder_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(dawa.DawaError, match="Upgrade"):
        RunFolder(tmp_path).plan()


@pytest.mark.parametrize(("right", "images"), [(0, 1), (0, 7), (7, 7), (1, 20), (152, 1000)])
def test_the_interval_is_scipys(right, images):
    share, theirs = Share.of(np.arange(images) < right), binomtest(right, images)
    expected = theirs.proportion_ci(method="wilson")
    assert (share.low, share.high) == pytest.approx((expected.low, expected.high), abs=1e-12)
    assert 0 <= share.low <= share.value <= share.high <= 1


def test_wilson_interval_worst_case_and_curve_by_hand(tmp_path):
    share = Share.of(np.array([1.0] * 5 + [0.0] * 5))
    assert (share.low, share.high) == pytest.approx((0.2366, 0.7634), abs=1e-4)
    run_toy_plan(*toy_run(), RunFolder(tmp_path))
    (line,) = lines_of(read_scores([RunFolder(tmp_path)]))
    first, second = (score.outcomes.take(torch.arange(4)) for score in line.scores)
    for each, accuracy in ((first, [1.0, 1, 0, 0]), (second, [1.0, 0, 1, 0])):
        each.verdict.clean_accuracy[:] = torch.tensor([1.0, 1, 1, 0])
        each.accuracy[:] = torch.tensor(accuracy)
    first.success_at[:] = torch.tensor([-1, -1, 2, 0])
    scores = [replace(s, outcomes=o) for s, o in zip(line.scores, (first, second), strict=True)]
    assert replace(line, scores=scores).worst_case.value == 0.25
    assert scores[0].curve() == [0.75, 0.75, 0.5, 0.5, 0.5, 0.5]


def test_names_stay_text_in_every_table(tmp_path):
    run_toy_plan(*toy_run(name=r"=A1|[x](y)_\input{z}%"), RunFolder(tmp_path))
    lines = lines_of(read_scores([RunFolder(tmp_path)]))
    assert list(csv.reader(io.StringIO(tables.to_csv(lines))))[1][0].startswith("'=A1")
    assert r"=A1\|\[x\]\(y\)\_\\input\{z\}%" in tables.to_markdown(lines)
    assert r"{[}x](y)\_\textbackslash{}input\{z\}\%" in tables.to_latex(lines)
    assert tables.to_latex(lines).isascii()


def test_a_surrogate_makes_it_another_run():
    data = Dataset("set", random_images(2), torch.zeros(2, dtype=torch.long), ["0", "1", "2"])
    plain, aided = (
        Plan([PlannedDefense.of("mine", dawa.Defense(linear(3), 3, surrogate=aid), data)], [])
        for aid in (None, linear(3))
    )
    assert (plain.other_model(plain), plain.other_model(aided)) == (
        None,
        "surrogates or smooth outputs",
    )
