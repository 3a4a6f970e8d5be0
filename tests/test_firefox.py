"""The Attack page and the export, in a second browser engine."""

import os

import numpy as np
import pytest
from browsing import server
from firefox import FIREFOX, firefox
from toys import run_in_process

import dawa_core as dawa

pytestmark = pytest.mark.skipif(
    not FIREFOX and not os.environ.get("CI"), reason="there is no firefox on PATH"
)

CURVE = "document.querySelector('[data-part=plot]')?.data?.find((t) => t.name === 'z_true').y"
POSITION = "document.querySelector('[data-part=position]').textContent"


def button(action):
    return f"document.querySelector('[data-action={action}]:enabled')"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with firefox(tmp_path_factory.mktemp("firefox")) as opened:
        yield opened


@pytest.fixture(scope="module")
def true_logits(flagship, gallery):
    steps = dawa.trace_attack(flagship, gallery[0][2], gallery[1][2])
    return [step.z_true for step in steps]


def play_through(tab, true_logits):
    tab.wait_for(f"{CURVE}?.length > 0")
    tab.click(button("reset"))
    tab.wait_for(f"{CURVE}?.length === 1")
    tab.click(button("step"))
    tab.wait_for(f"{POSITION}.includes('Iteration 1 of')")
    tab.click(button("end"))
    tab.wait_for(f"{CURVE}?.length === {len(true_logits)}")
    # The export keeps three decimals.
    assert tab.evaluate(CURVE) == pytest.approx(true_logits, abs=1e-3)
    assert tab.evaluate("document.querySelector('[data-part=plot] .js-line').getBBox().width") > 100
    assert tab.errors == []


def test_the_attack_page(tab, true_logits):
    with server() as url:
        tab.goto(f"{url}/?sample=2")
        play_through(tab, true_logits)
        tab.goto("about:blank")


def test_the_export_from_disk(tab, true_logits, gallery, tmp_path):
    np.savez(tmp_path / "one.npz", images=gallery[0][2:3].numpy(), labels=gallery[1][2:3].numpy())
    assert run_in_process("export", "--data", tmp_path / "one.npz", "--out", tmp_path / "s")[0] == 0
    index = (tmp_path / "s" / "index.html").as_uri()
    tab.goto(index)
    tab.wait_for("document.querySelector('.lesson')?.innerText.length > 100")
    tab.goto(f"{index}#view=attack")
    play_through(tab, true_logits)
