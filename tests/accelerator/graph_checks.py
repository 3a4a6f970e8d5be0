"""Recorded and replayed work on the stand-in accelerator."""

import random

import pytest
import torch
from stand_in import COUNT, DEVICE
from stand_in_graphs import Graph
from toys import Wrapped, random_images, small_convnet

import dawa_core as dawa
from dawa_core.attacks.job import Job
from dawa_core.attacks.results import no_progress
from dawa_core.audit.square import Square
from dawa_core.core.threat import Threat
from dawa_core.support.graphs import TALLY, graphs_are_on, record

IMAGES = random_images(40)
LABELS = small_convnet(6)(IMAGES).argmax(1) % 3


@pytest.fixture(autouse=True)
def _with_graphs(monkeypatch):
    monkeypatch.delenv("DAWA_DEVICE")
    monkeypatch.setenv("DAWA_GRAPHS", "1")
    yield
    TALLY.clear()


def test_graphs_are_off_until_they_are_asked_for(monkeypatch):
    assert (graphs_are_on(DEVICE), graphs_are_on(torch.device("cpu"))) == (True, False)
    monkeypatch.delenv("DAWA_GRAPHS")
    assert not graphs_are_on(DEVICE)


def test_work_is_done_once_by_its_recording_and_once_by_each_replay():
    total = torch.zeros(2, device=DEVICE)
    first, graph = record(lambda: 2 * total.add_(1), DEVICE)
    before = COUNT["operations"]
    graph.replay()
    last = graph.replay()
    assert COUNT["operations"] == before
    assert (first.tolist(), last.tolist(), total.tolist()) == ([2, 2], [6, 6], [3, 3])


def test_draws_are_recorded_only_where_they_are_allowed_and_are_then_fresh():
    zeros = torch.zeros(4, device=DEVICE)
    assert record(lambda: torch.rand_like(zeros), DEVICE)[1] is None
    _, graph = record(lambda: torch.rand_like(zeros), DEVICE, may_draw=True)
    assert graph.replay().tolist() != graph.replay().tolist()


def test_a_wait_that_only_the_capture_meets_ends_graphs_and_loses_nothing():
    square = 2 * torch.eye(2).to(DEVICE)
    result, graph = record(lambda: torch.linalg.inv(square), DEVICE)
    assert (result.tolist(), graph) == ([[0.5, 0], [0, 0.5]], None)
    assert (TALLY["failed"], graphs_are_on(DEVICE)) == (1, False)


def with_and_without(monkeypatch, run):
    """Both results, and how many replays the first took."""
    before = Graph.replays
    replayed = run()
    monkeypatch.delenv("DAWA_GRAPHS")
    return replayed, run(), Graph.replays - before


def assert_same(found, expected):
    for name in ("adversarial", "success_at", "gradients", "queries", "moved", "robust"):
        assert torch.equal(getattr(found, name), getattr(expected, name)), name


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dawa", {"steps": 25, "restarts": 2}),
        ("cw", {"steps": 12, "norm": "L2", "eps": 0.3, "early_stop": False}),
        ("dawa-mt", {"steps": 6}),
        ("rays", {"queries": 45, "eps": 0.15}),
        ("audit", {}),
    ],
)
def test_replayed_attacks_equal_plain_ones(name, options, monkeypatch):
    subject = dawa.Defense(small_convnet(6), 3), IMAGES, LABELS, name
    found, expected, replays = with_and_without(
        monkeypatch, lambda: dawa.run_attack(*subject, **{"eps": 0.05} | options)
    )
    assert (replays > 5, TALLY["unfit"], TALLY["failed"]) == (True, 0, 0)
    assert_same(found, expected)


def test_square_is_replayed_and_waits_only_to_send_and_to_fetch(monkeypatch):
    job = Job.of(dawa.Defense(small_convnet(6), 3), IMAGES[:8], LABELS[:8])

    def run(queries=30):
        return Square(threat=Threat(eps=1e-4), queries=queries).run(job, no_progress)

    found, expected, replays = with_and_without(monkeypatch, run)
    assert replays > 20
    assert_same(found, expected)
    waits = [COUNT["waits"] for queries in (1, 10, 20) if run(queries)]
    assert (waits[2] - waits[1]) - (waits[1] - waits[0]) == 2 * 10


def test_two_traces_may_take_turns_and_each_step_keeps_its_own_image(monkeypatch):
    defense = dawa.Defense(small_convnet(6), 3, smooth=small_convnet(6, seed=1))

    def run():
        traces = [
            dawa.trace_attack(defense, IMAGES[n].to(DEVICE), LABELS[n], steps=12) for n in (0, 1)
        ]
        return torch.stack([step.image for pair in zip(*traces, strict=True) for step in pair])

    found, expected, replays = with_and_without(monkeypatch, run)
    assert (replays, torch.equal(found, expected)) == (16, True)


UNFIT = {
    "reads a value": lambda x: x if x.sum() > 0 else -x,
    "picks by a mask": lambda x: x + 0 * x[x > 0.5].sum(),
    "makes a tensor": lambda x: x * torch.tensor([1.0], device=x.device),
    "visits the CPU": lambda x: x.cpu().to(x.device),
    "draws": lambda x: x + 0.001 * torch.randn_like(x),
    "draws to no effect": lambda x: x + 0 * torch.randn_like(x),
    "draws in Python": lambda x: x + 0.001 * random.random(),
}


@pytest.mark.parametrize("habit", UNFIT)
def test_a_model_that_waits_or_draws_is_never_replayed(habit, monkeypatch):
    defense = dawa.Defense(Wrapped(small_convnet(6), before=UNFIT[habit]), 3)
    found, expected, replays = with_and_without(
        monkeypatch, lambda: dawa.run_attack(defense, IMAGES[:4], LABELS[:4], steps=8, eot=2)
    )
    assert (replays, TALLY["failed"], found.provenance.device) == (0, 0, "sim:0")
    assert_same(found, expected)


def test_a_loss_that_counts_its_calls_in_python_is_not_left_frozen(monkeypatch):
    calls = []

    def turning(logits, goal):
        calls.append(None)
        return logits[:, len(calls) % 6]

    def run():
        dawa.run_attack(
            dawa.Defense(small_convnet(6), 3), IMAGES[0], LABELS[0], "turning", steps=20
        )

    dawa.register_attack("turning", turning)
    assert with_and_without(monkeypatch, run)[2] == 1  # Only the trial, which shows it up.
    assert (TALLY["recorded"], TALLY["unfit"]) == (0, 1)
