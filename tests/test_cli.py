import json
import shlex
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from toys import ROOT

from dawa_core import cli
from dawa_core.models.bundled import BUNDLED, bundled_path

SHIP = ROOT / "assets" / "gallery" / "cifar10" / "01_8.png"
UNDEFENDED = "--defense=cifar10/undefended"


@pytest.fixture
def dawa(monkeypatch, capsys):
    """The command in this process: its exit status, standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dawa", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    return run


def test_list(dawa):
    status, printed, _ = dawa("list", "--json")
    entries = json.loads(printed)
    assert (status, [entry["name"] for entry in entries]) == (0, BUNDLED)
    assert f"{entries[0]['measured']['dawa']:.1%}" in dawa("list")[1]
    rejecting = entries[BUNDLED.index("cifar10/pgd-at+reject")]
    row = next(row for row in dawa("list")[1].splitlines() if "+reject" in row)
    assert f" {rejecting['measured']['clean_rejection_rate']:.1%} " in row
    assert (rejecting["outputs"], rejecting["layout"]) == (11, "0-9,reject")


def test_an_exported_png_is_misclassified_and_within_8_levels(dawa, tmp_path):
    status, printed, _ = dawa(
        "audit", SHIP, UNDEFENDED, "--label", " Ship ", "--out", tmp_path, "--json"
    )
    first = json.loads(printed)
    assert (status, first["label"], first["clean_prediction"], first["robust"]) == (
        0,
        "ship",
        "ship",
        False,
    )
    assert first == json.loads((tmp_path / "audit.json").read_text())
    png = tmp_path / "adversarial.png"
    second = json.loads(dawa("audit", png, UNDEFENDED, "--label=8", "--json")[1])
    assert (second["misclassified"], second["clean_prediction"]) == (True, first["prediction"])
    assert np.abs(np.asarray(Image.open(png), int) - np.asarray(Image.open(SHIP), int)).max() == 8
    assert dawa("audit", SHIP, UNDEFENDED, "--out", tmp_path)[0] == 2


def test_the_recorded_command_repeats_the_audit(dawa, monkeypatch):
    monkeypatch.chdir(SHIP.parent)
    first = json.loads(dawa("audit", SHIP, UNDEFENDED, "--eps=0,031", "--seed=4", "--json")[1])
    again = json.loads(dawa(*shlex.split(first["command"])[1:], "--json")[1])
    assert (again["margin"], again["provenance"]) == (first["margin"], first["provenance"])
    assert "No label was given" in first["summary"]


def test_verify_exits_with_1_only_when_an_image_is_over_budget(dawa, gallery, tmp_path):
    attacked = gallery[0].clone()
    np.savez(tmp_path / "fine.npz", images=attacked.numpy())
    attacked[2] = torch.where(attacked[2] > 0.5, attacked[2] - 20 / 255, attacked[2] + 20 / 255)
    np.save(tmp_path / "drifted.npy", attacked.numpy())
    arguments = "verify", UNDEFENDED, "--data=gallery", "--adversarial"
    assert dawa(*arguments, tmp_path / "fine.npz")[0] == 0
    status, printed, _ = dawa(*arguments, tmp_path / "drifted.npy", "--json")
    record = json.loads(printed)
    assert (status, record["over_budget"], record["in_budget"].index(False)) == (1, 1, 2)
    assert record["excess"][2] == pytest.approx(12 / 255, abs=1e-6)
    assert "over by 12/255" in dawa(*arguments, tmp_path / "drifted.npy")[1]


def test_verify_gives_a_pair_with_nan_no_verdict_in_json_either(dawa, gallery, tmp_path):
    attacked = gallery[0][:2].clone()
    attacked[1] = torch.nan
    np.save(tmp_path / "spoilt.npy", attacked.numpy())
    np.savez(tmp_path / "set.npz", images=gallery[0][:2].numpy(), labels=[0, 8])  # 0 is wrong.
    arguments = "--data", tmp_path / "set.npz", "--adversarial", tmp_path / "spoilt.npy"
    status, printed, _ = dawa("verify", UNDEFENDED, *arguments, "--json")
    record = json.loads(printed)
    assert (status, record["clean_accuracy"], record["robust"]) == (1, 0.5, [False, None])
    assert record["claimed_accuracy"] == record["robust_accuracy"] == 0


def test_export_gives_each_defense_the_options_that_it_takes(dawa, monkeypatch, tmp_path):
    recorded = []
    monkeypatch.setenv("DAWA_DEVICE", "cpu")  # The command sets it, and this puts it back.
    monkeypatch.setattr("dawa_core.export.site.site_files", lambda each, _: recorded.extend(each))
    monkeypatch.setattr("dawa_core.export.saving.write_site", lambda *_: 0)
    own = "--defense", bundled_path("cifar10/pgd-at"), "--size=16"
    assert dawa("export", *own, UNDEFENDED, "--limit=1", "--out", tmp_path)[0] == 0
    assert [course.defense.shape for course in recorded] == [(3, 16, 16), (3, 32, 32)]


def test_bench_sweeps_over_several_defenses(dawa, tmp_path):
    defenses = "--defense", "cifar10/undefended", "cifar100/pgd-at"
    sweep = "--attacks=pgd,dawa", "--eps=1/255,2/255", "--eps=0,031", "--c=0.5,2", "--steps=1"
    status, printed, _ = dawa(
        "bench", *defenses, "--data=gallery", *sweep, "--limit=4", "--out", tmp_path, "--json"
    )
    cells = [(r["defense"], r["eps"], r["attack"], r["c"]) for r in json.loads(printed)["rows"]]
    runs = [("pgd", None), ("dawa", 0.5), ("dawa", 2)]
    assert status == 0
    assert cells == [
        (d, eps, *run) for d in defenses[1:] for eps in (1 / 255, 2 / 255, 0.031) for run in runs
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["audit", SHIP, "--eps=8"], "did you mean 8/255?"),
        (["audit", SHIP, "--label=shipp"], "ship"),
        (["audit", "missing.png"], "no image file"),
        (["audit", SHIP, "--defense=cifar10/pgd-at+ducatt"], "cifar10/pgd-at+ducat"),
        (["bench", UNDEFENDED, "--data=nowhere", "--out=run"], "No data set"),
        (
            ["bench", UNDEFENDED, "--data=gallery", "--attacks=recentred", "--out=run"],
            "Unknown attack",
        ),
        (["bench", UNDEFENDED, "--data=gallery", "--c=1,5", "--out=run"], "one number or several"),
        (["train", "--method=trades", "--data=gallery", "--out=x"], "Unknown method"),
        (["train", "--method=mart"], "--data"),
        (["audit", SHIP, "--seed=x"], "--seed"),
        (["app", "--device=tpu"], "No device"),
    ],
)
def test_a_mistake_is_one_line_and_exit_2(arguments, message, dawa, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed, error = dawa(*arguments)
    assert (status, printed, len(error.splitlines())) == (2, "", 1)
    assert message in error
    assert not list(tmp_path.iterdir())


def test_a_taken_port_is_named(dawa):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = dawa("app", "--port", taken.getsockname()[1])
    assert (status, "Cannot listen" in error) == (2, True)


def test_help_does_not_load_torch():
    command = [sys.executable, "-X", "importtime", "-m", "dawa_core", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, "doctor" in done.stdout, "torch" in done.stderr) == (0, True, False)
