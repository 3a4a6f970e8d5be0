"""Recorded and replayed work on the stand-in accelerator."""

import pytest
import torch
from stand_in import COUNT, DEVICE

from dawa_core.support.graphs import TALLY, graphs_are_on, record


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
