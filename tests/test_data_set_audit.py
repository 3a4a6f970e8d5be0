"""`dawa audit --data` and `report.save`, on models whose right answers are known."""

import json
import os
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import audited_toys as toys
import numpy as np
import pytest
import torch
from audited_toys import IMAGES, LABELS, NAMES, PIXELS
from toys import (
    GREY,
    ROOT,
    Wrapped,
    distance_to_boundary,
    linear,
    random_images,
    run_in_process,
    trap,
)

import dawa_core as dawa
from dawa_core.attacks.job import Job
from dawa_core.audit import rivals, searching, stages
from dawa_core.audit.run import Audit
from dawa_core.bench.comparison import Comparison
from dawa_core.bench.folder import CellStore, RunFolder
from dawa_core.bench.scores import lines_of, read_scores
from dawa_core.support.hashes import in_hash_order
from dawa_core.views.audit.data_set.record import read_record
from dawa_core.views.benchmark.figures import panels

CENTRED, SHIFTED = "audited_toys:centred", "audited_toys:shifted"
SHIP = ROOT / "assets" / "gallery" / "cifar10" / "01_8.png"
HELD = [0, 3, 5, 6, 8, 9]
"""Right when clean, and more than 8 levels from the threshold of `centred`."""


@pytest.fixture
def audit(tmp_path, monkeypatch):
    """`dawa audit` on the toy images: its exit status, record and messages."""
    monkeypatch.chdir(tmp_path)
    np.savez("set.npz", images=PIXELS, labels=LABELS)

    def run(*arguments):
        status, printed, said = run_in_process("audit", "--data=set.npz", "--json", *arguments)
        return status, json.loads(printed or "null"), said

    return run


def saved(report, folder):
    return json.loads(report.save(folder).with_name("audit.json").read_text())


def timeless(record):
    return record | {"stages": [stage | {"seconds": 0} for stage in record["stages"]]}


def test_the_figures_classes_and_files(audit, tmp_path):
    status, record, _ = audit("--defense", CENTRED, "--chunk=5", "--out=out")
    assert (status, record["images"], record["robust_accuracy"]) == (0, 12, 0.5)
    assert (record["clean_accuracy"], record["black_box_bound"]) == (0.916667, False)
    assert record["interval"] == pytest.approx([0.2538, 0.7462], abs=1e-4)  # Wilson, 6 of 12.
    assert np.flatnonzero(record["per_image"]["robust"]).tolist() == HELD
    assert [(c["name"], c["images"], c["went_to"]) for c in record["classes"]] == [
        (NAMES[0], 7, [{"name": NAMES[1], "images": 3}]),
        (NAMES[1], 5, [{"name": NAMES[0], "images": 2}]),
    ]
    assert sum(stage["broken"] for stage in record["stages"]) == 5
    assert "a robust accuracy of 50.0% (25.4% to 74.6%)" in record["paragraph"]
    assert json.loads((tmp_path / "out" / "audit.json").read_text()) == record
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert ("&lt;b&gt;light" in page, NAMES[1] in page, "<script" in page) == (True, False, False)


def test_the_curve_and_the_fragile_images_are_those_of_the_closed_form(audit):
    record = audit("--defense", CENTRED, "--chunk=5")[1]
    exact = np.abs(toys.LEVELS - 128.5) / 255 * (np.arange(12) < 11)
    # The search ends just past the boundary, so that the referee sees the break too.
    assert record["per_image"]["smallest_eps"] == pytest.approx(exact, rel=0.01)
    fragile = [(image["image"], image["prediction"]) for image in record["fragile"]]
    assert (sorted(fragile[:2]), fragile[2]) == ([(1, NAMES[0]), (10, NAMES[1])], (2, NAMES[1]))
    curve = dict(zip(record["curve"]["eps"], record["curve"]["accuracy"], strict=True))
    found = np.array(record["per_image"]["smallest_eps"])
    assert curve == {eps: round((found > eps).mean(), 6) for eps in curve}
    assert (curve[0], curve[8 / 255]) == (record["clean_accuracy"], record["robust_accuracy"])


def test_on_a_randomized_model_the_curve_still_meets_the_figure(tmp_path):
    def noisy(images):
        return images + 0.06 * torch.randn_like(images)

    defense = dawa.Defense(Wrapped(toys.Threshold(128.5), before=noisy), 2)
    record = saved(dawa.run_audit(defense, IMAGES, LABELS), tmp_path)
    assert set(record["per_image"]["accuracy"]) - {0, 1}
    curve = dict(zip(record["curve"]["eps"], record["curve"]["accuracy"], strict=True))
    assert (curve[0], curve[8 / 255]) == (record["clean_accuracy"], record["robust_accuracy"])
    assert list(curve.values()) == sorted(curve.values(), reverse=True)


def test_bench_draws_the_curve_of_a_full_run(audit):
    arguments = "bench", "--defense", CENTRED, "--data=set.npz", "--attacks=audit"
    for out, more in (("plain", []), ("full", ["--full"])):
        assert run_in_process(*arguments, "--out", out, *more)[0] == 0
    plain, full = (lines_of(read_scores([RunFolder(Path(out))])) for out in ("plain", "full"))
    assert "eps" not in panels(plain[0], plain)
    (trace,) = panels(full[0], full)["eps"].figure.data
    assert trace.y[trace.x.index(8)] == 0.5


def test_the_recorded_command_repeats_it(audit):
    first = audit("--defense", CENTRED, "--eps=0,02", "--seed=3", "--limit=7", "--chunk=4")[1]
    assert timeless(audit(*shlex.split(first["command"])[2:])[1]) == timeless(first)


def test_an_interrupted_audit_shows_its_first_images_and_resumes(audit, monkeypatch, tmp_path):
    arguments, keep, kept = ("--defense", CENTRED, "--chunk=5"), CellStore.keep, []

    def failing_once(store, chunk, outcomes):
        kept.append(chunk.name)
        if len(kept) == 2:
            raise dawa.DawaError("Interrupted.")
        keep(store, chunk, outcomes)

    monkeypatch.setattr(CellStore, "keep", failing_once)
    assert audit(*arguments, "--out=out")[0] == 2
    begun = read_record(RunFolder(tmp_path / "out"), "")
    first = in_hash_order(IMAGES, torch.tensor(LABELS))[:5].tolist()
    figure = len(set(first) & set(HELD)) / 5
    assert (begun["finished"], begun["robust_accuracy"], begun["paragraph"]) == (
        False,
        figure,
        None,
    )
    assert "So far" in begun["summary"]
    assert "5 of the 12 images" in begun["summary"]
    _, resumed, said = audit(*arguments, "--out=out")
    assert "Resuming" in said
    stored, (_, again, said) = len(kept), audit(*arguments, "--out=out")
    assert (again, len(kept), "Reused" in said) == (resumed, stored, True)
    assert [name for name in kept if kept.count(name) > 1] == [kept[1]] * 2
    assert timeless(resumed) == timeless(audit(*arguments)[1])


def test_two_processes_under_torchrun_print_one_record(audit):
    arguments = "--defense", CENTRED, "--chunk=5"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, "-m", "dawa_core", "audit", "--data=set.npz", "--json", *arguments, "--out=o"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert timeless(json.loads(done.stdout)) == timeless(audit(*arguments)[1])


def test_two_defenses_are_compared_image_by_image(audit):
    status, record, said = audit("--defense", CENTRED, SHIFTED, "--out=out", "--fail-under=45%")
    comparison = record["comparison"]
    assert (record["robust_accuracy"], record["second"]["robust_accuracy"]) == (0.5, 0.416667)
    assert (comparison["only_first"], comparison["only_second"]) == ([0, 6, 8], [1, 7])
    assert (comparison["both"], comparison["neither"], comparison["p_value"]) == (3, 4, 1)
    assert (status, "Failed: shifted" in said, "Failed: centred" in said) == (1, True, False)


def test_the_paired_test_counts_only_the_images_that_differ():
    first = np.array([True] * 9 + [False] + [True, False] * 50)
    second = np.array([False] * 9 + [True] + [True, False] * 50)
    assert Comparison.of(first, second).p_value == pytest.approx(2 * (1 + 10) / 2**10)


@pytest.mark.parametrize(("least", "status"), [("0.5", 0), ("0,51", 1)])
def test_fail_under(least, status, audit):
    ended, record, _ = audit("--defense", CENTRED, "--quick", f"--fail-under={least}")
    assert (ended, record["standard_attack"], record["curve"]) == (status, None, None)


def test_the_rejection_rate_stands_beside_the_figure(audit):
    record = audit("--defense=audited_toys:rejecting")[1]
    assert (record["clean_rejection_rate"], record["robust_accuracy"]) == (0.166667, 0.666667)
    assert all("rejects 16.7%" in record[text] for text in ("summary", "paragraph"))


def test_a_finding_is_about_the_set_whatever_the_chunk(audit):
    disguised = "--defense=cifar10/undefended", "--data=gallery", "--disguise=jpeg", "--limit=4"
    part, whole = (audit(*disguised, "--quick", f"--chunk={chunk}")[1] for chunk in (2, 4))
    assert part["findings"] == whole["findings"] != []
    assert "--disguise=jpeg" in whole["command"]


def test_a_chunk_of_wrong_images_does_not_speak_for_the_set(audit):
    labels = np.concatenate([1 - LABELS, LABELS, LABELS, LABELS])
    np.savez("set.npz", images=np.tile(PIXELS, (4, 1, 1, 1)), labels=labels)
    record = audit("--defense", CENTRED, "--chunk=12", "--quick")[1]
    assert (record["clean_accuracy"], record["findings"]) == (0.708333, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give an image"),
        (["--data=gallery", "--fail-under=30"], "Did you mean 0.3?"),
        (["--data=gallery", "--label=cat"], "for one image"),
        ([SHIP, "--limit=3"], "for a data set"),
        ([SHIP, "--out=file/inside"], "Cannot write to"),
        (["--data=gallery", "--out=file"], "not a folder"),
        (["--data=gallery", "--out=new/" + "x" * 300], "Cannot write to"),
        (["--data=gallery", "--out=taken"], "another audit"),
        (["--defense", "cifar10/pgd-at", "cifar100/pgd-at"], "--data"),
        (["--defense", "cifar10/pgd-at", "cifar100/pgd-at", "--data=gallery"], "other images"),
    ],
)
def test_a_mistake_is_found_before_any_attack(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Job, "on", lambda *_, **__: pytest.fail("An attack began."))
    (tmp_path / "taken").mkdir()
    for name in ("file", "taken/report.html"):
        (tmp_path / name).write_text("mine")
    status, printed, said = run_in_process("audit", *arguments)
    assert (status, printed, len(said.splitlines()), message in said) == (2, "", 1, True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "report.html", "taken"]


def test_the_library_saves_what_the_command_does(audit, tmp_path):
    report = dawa.run_audit(toys.centred(), IMAGES, LABELS)
    record, theirs = saved(report, tmp_path / "a"), audit("--defense", CENTRED)[1]
    for key in ("robust_accuracy", "interval", "classes", "curve", "fragile", "per_image"):
        assert record[key] == theirs[key]
    assert saved(report, tmp_path / "a") == record
    with pytest.raises(dawa.DawaError, match="another audit"):
        dawa.run_audit(toys.centred(), IMAGES, LABELS, "4/255").save(tmp_path / "a")


def test_a_report_is_not_saved_for_another_model(tmp_path):
    defense = toys.centred()
    report = dawa.run_audit(defense, IMAGES, LABELS)
    copy = pickle.loads(pickle.dumps(report))
    assert copy.robust_accuracy == 0.5
    with pytest.raises(dawa.DawaError, match="has no model"):
        copy.save(tmp_path)
    defense.module.level += 0.1
    with pytest.raises(dawa.DawaError, match="have changed"):
        report.save(tmp_path)


def test_a_report_in_l2_on_inputs_that_no_image_file_holds(tmp_path):
    module, images = linear(3, (5, 2, 2)), random_images(4, (5, 2, 2), low=0.4, high=0.6)
    report = dawa.run_audit(dawa.Defense(module, 3), images, module(images).argmax(1), norm="L2")
    exact = [distance_to_boundary(module, image, order=2) for image in images]
    # As above, the search ends just past the boundary.
    assert saved(report, tmp_path)["per_image"]["smallest_eps"] == pytest.approx(exact, rel=0.01)


def test_the_standard_attack_is_shown_to_end_in_the_sink(tmp_path):
    record = saved(dawa.run_audit(trap(), GREY, 0), tmp_path)
    standard = record["standard_attack"]
    assert (record["robust_accuracy"], standard["robust_accuracy"], standard["in_sink"]) == (
        0,
        1,
        1,
    )
    assert "100% of those were in the sink" in record["findings"][0]["evidence"]


def test_with_no_gradient_the_figure_is_called_a_bound(tmp_path):
    def one_hot(images):
        return torch.from_numpy(np.eye(2)[1 * (images.detach().numpy().mean((1, 2, 3)) > 0.5)])

    record = saved(dawa.run_audit(dawa.Defense(one_hot, 2), IMAGES[1:2], [1]), tmp_path)
    assert (record["black_box_bound"], record["standard_attack"]["robust_accuracy"]) == (True, 1)
    assert all("black-box bound" in record[text] for text in ("summary", "paragraph"))


@pytest.mark.parametrize(("steps", "stage"), [(20, 0), (0, 1)])
def test_a_break_that_the_audit_missed_counts(steps, stage, monkeypatch):
    monkeypatch.setattr(rivals, "STANDARD_STEPS", steps)
    monkeypatch.setattr(Audit, "stages", lambda *_: {searching.judge_as_they_are: 1, **stages.FULL})
    report = dawa.run_audit(toys.centred(), IMAGES, LABELS)
    assert [finding.code for finding in report.findings] == ["audit-beaten"]
    assert report.robust.nonzero()[:, 0].tolist() == HELD
    assert report.stages[stage].broken > 0
    assert sum(each.broken for each in report.stages) == 5


def test_a_targeted_run_counts_arrivals_apart_from_breaks():
    """Going up from class 0, class 1 wins after 3 levels and class 2 after 12."""

    def ladder(images):
        height = 255 * (images.flatten(1).mean(1) - 0.5)
        return torch.stack([0 * height, height - 3, 2 * height - 15], 1)

    heights = torch.tensor([-20.0, 0, 2.5, 5])
    images = (0.5 + heights / 255).view(-1, 1, 1, 1).expand(-1, 1, 2, 2)
    result = dawa.run_attack(dawa.Defense(ladder, 3), images, [0] * 4, eps="10/255", target=2)
    assert result.targeted._asdict() == {"attacked": 3, "broken": 2, "reached": 1}
    assert result.details["reached_target"].tolist() == [False, False, True, False]
    assert dawa.run_attack(dawa.Defense(ladder, 3), images, [0] * 4, steps=1).targeted is None
