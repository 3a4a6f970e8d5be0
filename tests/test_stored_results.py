"""A stored result is reused only for the same model, attack and release, and is never lost."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import road_toys as toys
import torch
from road_toys import EPS, IMAGES, LABELS, NETWORK, PIXELS, SHAPE
from torch import nn
from toys import ROOT, run_in_process

import dawa_core as dawa
from dawa_core.attacks.registry import ATTACKS
from dawa_core.audit import doubting
from dawa_core.backends.fingerprint import model_fingerprint
from dawa_core.bench import folder, plan
from dawa_core.bench.folder import CellStore, RunFolder
from dawa_core.bench.scores import read_scores


@pytest.fixture(autouse=True)
def _beside_the_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THRESHOLD", "0.01")
    monkeypatch.setattr(doubting, "QUERIES", 20)
    np.savez("set.npz", images=PIXELS.numpy(), labels=LABELS.numpy())


def audit(model, *more):
    arguments = f"--defense=road_toys:{model}", "--data=set.npz", f"--eps={EPS}", "--json"
    status, printed, said = run_in_process("audit", *arguments, *more)
    return status, json.loads(printed or "{}").get("robust_accuracy"), said


def files():
    return {file: file.read_bytes() for file in Path("out").glob("[!.]*") if file.is_file()}


def test_a_changed_threshold_is_another_model(monkeypatch):
    arguments = "with_a_detector", "--out=out", "--quick", "--fail-under=0.8", "--allow-bound"
    status, strict, _ = audit(*arguments)
    before = files()
    monkeypatch.setenv("THRESHOLD", "0.6")
    refused, figure, said = audit(*arguments)
    assert (status, refused, figure, "--again" in said, files()) == (0, 2, None, True, before)
    failed, lax, _ = audit(*arguments, "--again")
    assert (failed, lax) == (1, round(int(toys.HOLDS.sum()) / len(IMAGES), 6))
    assert lax < 0.8 < strict
    assert json.loads(Path("out/audit.json").read_text())["robust_accuracy"] == lax


def test_a_corrected_loss_is_another_attack(monkeypatch):
    monkeypatch.setitem(ATTACKS, "mine", None)
    arguments = "--defense=road_toys:plain", "--data=set.npz", "--attacks=mine", f"--eps={EPS}"

    def bench(*more):
        status, printed, _ = run_in_process("bench", *arguments, "--out=out", "--json", *more)
        return status or json.loads(printed)["rows"][0]["robust_accuracy"]

    dawa.register_attack("mine", lambda z, goal: goal.layout.margin(z, goal.labels))
    backwards = bench()
    assert bench() == backwards
    dawa.register_attack("mine", lambda z, goal: -goal.layout.margin(z, goal.labels))
    assert bench() == 2
    assert bench("--again") < backwards - 0.2


class Gated(nn.Module):
    LIMIT = 0.5

    def __init__(self, settings):
        super().__init__()
        self.network, self.settings, self.calls, self.seen = NETWORK, settings, 0, []

    def forward(self, images):
        self.calls += 1
        self.seen.append(images)
        # None of these changes an output on any image that a fingerprint could try.
        if images.mean().item() > 9 + self.LIMIT + self.settings.limit + LIMIT:
            return -self.network(images)
        return self.network(images) + 0 * (images.mean() > float(os.environ["THRESHOLD"]))


LIMIT = 0.5
CHANGES = {
    "a global": lambda patch, model: patch.setattr(sys.modules[__name__], "LIMIT", 0.6),
    "a class": lambda patch, model: patch.setattr(Gated, "LIMIT", 0.6),
    "an attribute": lambda patch, model: patch.setattr(model.settings, "limit", 0.6),
    "the environment": lambda patch, model: patch.setenv("THRESHOLD", "0.6"),
    "the code": lambda patch, model: patch.setattr(Gated, "forward", lambda _, x: NETWORK(x)),
    "a hook": lambda patch, model: model.register_forward_hook(lambda *_: None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x), partial])
def test_the_fingerprint_sees_a_change_but_not_use(change, wrap, monkeypatch):
    model = Gated(SimpleNamespace(limit=0.5))
    defense = dawa.Defense(wrap(model), 4)
    before = model_fingerprint(defense, SHAPE)
    defense.logits(IMAGES)
    model.train()
    assert model_fingerprint(defense, SHAPE) == before
    CHANGES[change](monkeypatch, model)
    assert model_fingerprint(defense, SHAPE) != before


class Holding(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.network, self.value = NETWORK, value

    def forward(self, images):
        return self.network(images)


@dataclass(slots=True)
class Slotted:
    bits: int


def imports_a_helper(number):
    sys.modules["helper"].limit = number

    def model(images):
        from helper import limit

        return NETWORK(images if limit < 9 else -images)

    return model


TWINS = {
    "a scripted attribute": lambda n: torch.jit.script(Holding(n + 0.5)),
    "a built-in function": lambda n: Holding([torch.amax, torch.mean][n]),
    "a key": lambda n: Holding({n: 0.5}),
    "a slot": lambda n: Holding(Slotted(n)),
    "a cached function": lambda n: Holding(cache(lambda: n)),
    "a view": lambda n: Holding(torch.arange(9.0).view(3, 3)[:1, n]),
    "an import": imports_a_helper,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("twin", TWINS)
def test_the_fingerprint_tells_apart_models_that_answer_alike(twin, monkeypatch):
    monkeypatch.setitem(sys.modules, "helper", ModuleType("helper"))
    first, again, other = (
        model_fingerprint(dawa.Defense(TWINS[twin](n), 4), SHAPE) for n in (0, 0, 1)
    )
    assert first == again != other


def test_a_part_that_cannot_be_read_stops_no_audit():
    with np.load("set.npz") as closed:
        model = Holding([closed, nn.Linear(2, 2, device="meta")])
    assert dawa.run_audit(dawa.Defense(model, 4), IMAGES, LABELS, EPS).robust.equal(toys.HOLDS)


def test_the_fingerprint_is_the_same_in_every_process():
    program = """
import road_toys, torch, dawa_core as dawa
from dawa_core.backends.fingerprint import model_fingerprint
from dawa_core.models.disguises import DISGUISES
bundled = [dawa.load_defense(name) for name in ("cifar10/undefended", "cifar100/self-ensemble")]
traced = torch.jit.trace(bundled[0].module, torch.zeros(2, 3, 32, 32))
disguised = [dawa.disguise(bundled[0], name) for name in DISGUISES]
for defense in [*bundled, dawa.Defense(traced, 10), *disguised]:
    print(model_fingerprint(defense, (3, 32, 32)))
print(model_fingerprint(road_toys.partly_disguised(), road_toys.SHAPE))
"""
    paths = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | paths | {"PYTHONHASHSEED": seed}
        ).split()
        for seed in "12"
    )
    assert first == second
    assert len(set(first)) == len(first) == 27


def test_again_keeps_the_old_results_until_the_new_are_whole(monkeypatch):
    figure = audit("plain", "--out=out", "--chunk=20")[1]
    before, keep, kept = files(), CellStore.keep, []

    def interrupted(store, chunk, outcomes):
        keep(store, chunk, outcomes)
        kept.append(chunk.name)
        if len(kept) == 2:
            raise dawa.DawaError("Interrupted.")

    monkeypatch.setattr(CellStore, "keep", interrupted)
    assert (audit("plain", "--out=out", "--chunk=20", "--again")[0], files()) == (2, before)
    assert audit("plain", "--out=out", "--chunk=20", "--again")[:2] == (0, figure)
    assert len(kept) == len(set(kept)) > 2
    assert not Path("out/.again").exists()


def test_a_kill_while_the_new_results_move_in_leaves_them_whole(monkeypatch):
    audit("with_a_detector", "--out=out", "--quick")
    monkeypatch.setenv("THRESHOLD", "0.6")
    write = folder.write_atomically

    def killed_at_the_plan(path, content):
        if path == Path("out/run.json"):
            raise dawa.DawaError("Killed.")
        write(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(folder, "write_atomically", killed_at_the_plan)
        assert audit("with_a_detector", "--out=out", "--quick", "--again")[0] == 2
    (score,) = read_scores([RunFolder(Path("out"))])
    assert score.planned.fingerprint == model_fingerprint(toys.with_a_detector(), SHAPE)
    assert torch.equal(score.outcomes.robust, toys.HOLDS)


def test_again_replaces_no_answer_to_another_question():
    audit("plain", "--out=out")
    before = files()
    for change in ("--quick", "--seed=1", "--limit=10"):
        assert (audit("plain", "--out=out", "--again", change)[0], files()) == (2, before)


def test_a_checkout_that_has_changed_is_another_release(monkeypatch):
    audit("plain", "--out=out", "--quick")
    stored = json.loads(Path("out/run.json").read_text())
    assert stored["build"] == plan.build()
    Path("out/run.json").write_text(json.dumps(stored | {"build": "other"}))
    for name in ("audit.json", "report.html"):
        Path("out", name).unlink()
    assert "another build of DAWA Lab" in audit("plain", "--out=out", "--quick")[2]


def test_a_report_replaces_neither_another_models_nor_a_fuller_one(monkeypatch):
    def save(model):
        dawa.run_audit(model(), IMAGES, LABELS, EPS).save("out")

    save(toys.with_a_detector)
    before = files()
    assert (audit("with_a_detector", "--out=out", "--quick")[0], files()) == (2, before)
    monkeypatch.setenv("THRESHOLD", "0.6")
    with pytest.raises(dawa.DawaError, match="another audit"):
        save(toys.with_a_detector)
    assert (audit("with_a_detector", "--out=out")[0], files()) == (2, before)


def test_a_report_is_not_saved_once_a_setting_of_its_model_has_changed():
    model = Gated(SimpleNamespace(limit=0.5))
    report = dawa.run_audit(dawa.Defense(model, 4), IMAGES, LABELS, EPS)
    model(IMAGES)
    report.save("out")
    model.settings.limit = 0.6
    with pytest.raises(dawa.DawaError, match="have changed"):
        report.save("other")


def test_a_bound_passes_no_build_unless_it_is_allowed():
    arguments = "partly_reversed_and_sealed", "--quick", "--out=out", "--fail-under=0.1"
    status, figure, said = audit(*arguments)
    assert (status, figure > 0.1, "only a bound" in said) == (1, True, True)
    assert audit(*arguments, "--allow-bound")[0] == 0
    assert audit("plain", "--allow-bound")[0] == 2


@pytest.mark.parametrize(
    "crash", [ZeroDivisionError, MemoryError, SystemExit(0), SystemExit(1), SystemExit("No")]
)
def test_a_crash_neither_passes_nor_has_status_1(crash, monkeypatch):
    def keep(*_):
        raise crash

    monkeypatch.setattr(CellStore, "keep", keep)
    assert audit("plain", "--fail-under=0.1")[0] == 3


def test_an_audit_that_ran_out_of_time_goes_on_with_the_same_command():
    status, figure, _ = audit("plain", "--out=out", "--time-limit=0", "--fail-under=0.1")
    assert (status, figure) == (1, 1)
    assert json.loads(Path("out/audit.json").read_text())["black_box_bound"]
    status, figure, _ = audit("plain", "--out=out", "--fail-under=0.1")
    assert (status, figure) == (0, round(int(toys.HOLDS.sum()) / len(IMAGES), 6))
    assert not json.loads(Path("out/audit.json").read_text())["black_box_bound"]


def test_again_leaves_no_table_or_report_of_the_old_results(monkeypatch):
    audit("with_a_detector", "--out=out", "--quick")
    monkeypatch.setenv("THRESHOLD", "0.6")
    arguments = "--defense=road_toys:with_a_detector", "--data=set.npz", f"--eps={EPS}", "--again"
    assert run_in_process("bench", *arguments, "--attacks=audit", "--out=out")[0] == 0
    assert not {"audit.json", "report.html"} & {file.name for file in files()}
