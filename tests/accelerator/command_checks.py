"""The commands on the stand-in accelerator."""

import json
import shutil

import numpy as np
import pytest
import torch
from stand_in import COUNT, DEVICE
from toys import ROOT, run_in_process

import dawa_core as dawa
from dawa_core.bench import checkup
from dawa_core.data.gallery import load_gallery

FLAGSHIP = "--defense=cifar10/pgd-at+ducat"


@pytest.fixture(autouse=True)
def _the_default_device(monkeypatch):
    monkeypatch.delenv("DAWA_DEVICE")
    # The second gallery image lies on the boundary, where the CPU's bfloat16 would show.
    monkeypatch.setattr("dawa_core.backends.tuning.has_fast_bfloat16", lambda _: False)


def on_both(tmp_path, *arguments):
    """Its JSON on the default device, which must compute, and on the CPU."""
    results = []
    for device, computes in (("auto", True), ("cpu", False)):
        before, out = COUNT["convolutions"], ["--out", tmp_path / device] if tmp_path else []
        status, printed, said = run_in_process(*arguments, "--json", f"--device={device}", *out)
        assert (status, COUNT["convolutions"] > before) == (0, computes), said
        results.append(json.loads(printed))
    return results


def test_bench(tmp_path):
    options = "--data=gallery", "--limit=4", "--steps=3", "--queries=10", "--save-images"
    found, expected = on_both(tmp_path, "bench", FLAGSHIP, *options, "--attacks=dawa,rays,audit")
    for name in ("clean_accuracy", "robust_accuracy"):
        assert [row[name] for row in found["rows"]] == [row[name] for row in expected["rows"]]
    assert (
        json.loads((tmp_path / "auto" / "run.json").read_text())["provenance"]["device"] == "sim:0"
    )


def test_an_audit_that_breaks_the_image_writes_its_files(tmp_path):
    image = ROOT / "assets" / "gallery" / "cifar10" / "01_8.png"
    found, expected = on_both(tmp_path, "audit", image, "--defense=cifar10/undefended")
    assert (found["robust"], found["png"]) == (expected["robust"], expected["png"]) == (False, True)
    assert found["provenance"]["device"] == "sim:0"
    assert (tmp_path / "auto" / "adversarial.png").is_file()


def test_verify(tmp_path):
    np.save(tmp_path / "same.npy", load_gallery("cifar10").images().numpy())
    given = "--data=gallery", "--adversarial", tmp_path / "same.npy", "--norm=L2"
    found, expected = on_both(None, "verify", FLAGSHIP, *given)
    assert found == expected


def test_train(tmp_path):
    data = load_gallery("cifar10")
    np.savez(tmp_path / "set.npz", images=data.pixels.numpy(), labels=data.labels.numpy())
    method, out = (
        ("--method=pgd-at+ducat", "--epochs=1", "--dummy-epochs=1"),
        tmp_path / "a.safetensors",
    )
    status, _, said = run_in_process("train", *method, "--data", tmp_path / "set.npz", "--out", out)
    assert (status, "sim:0" in said) == (0, True), said
    assert dawa.load_defense(out).device.type == "sim"


@pytest.fixture
def _a_short_checkup(monkeypatch):
    monkeypatch.setattr(checkup, "_SHORT_RUNS", {"dawa": {"steps": 10}})
    monkeypatch.setattr("dawa_core.cli.doctor.gradient_rate", lambda device: (1.0, "float16"))


@pytest.mark.usefixtures("_a_short_checkup")
def test_the_doctor_tells_a_sound_device_from_a_faulty_one(monkeypatch):
    status, printed, _ = run_in_process("doctor")
    assert (status, "Device: sim:0" in printed, "agrees" in printed) == (0, True, True)
    assert "CUDA graphs gave the images of plain runs. DAWA_GRAPHS=1 switches them on." in printed
    sign = torch.Tensor.sign
    monkeypatch.setattr(torch.Tensor, "sign", lambda x: sign(x) if x.is_cpu else -sign(x))
    status, printed, _ = run_in_process("doctor")
    assert (status, "differ from the CPU's" in printed) == (1, True)


@pytest.mark.usefixtures("_a_short_checkup")
@pytest.mark.parametrize(("switch", "expected"), [("0", 0), ("1", 1)])
def test_graphs_that_crash_their_process_fail_the_doctor_only_if_on(switch, expected, monkeypatch):
    monkeypatch.setenv("DAWA_GRAPHS", switch)
    monkeypatch.setattr(checkup, "_SHORT_RUNS", {})
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    status, printed, _ = run_in_process("doctor")
    assert (status, "CUDA graphs do not work here" in printed) == (expected, True)


@pytest.mark.usefixtures("_a_short_checkup")
def test_the_doctors_runs_take_one_thread_however_many_there_are(monkeypatch):
    threads, clamp = set(), torch.Tensor.clamp_

    def watched(*arguments, **options):
        threads.add(torch.get_num_threads())
        return clamp(*arguments, **options)

    monkeypatch.setattr(torch.Tensor, "clamp_", watched)
    torch.set_num_threads(2)
    try:
        list(checkup.check_attacks(DEVICE))
        assert (threads, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(1)
