"""Votes, detectors, memory and batches, around linear networks whose right answers are known."""

import copy
import itertools
import json
import statistics
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import linear, random_images, seeded, small_convnet

import dawa_core as dawa
from dawa_core.attacks.job import Job
from dawa_core.attacks.results import no_progress
from dawa_core.audit import doubting, whole_batches
from dawa_core.audit.checks import Checks
from dawa_core.audit.run import make_audit
from dawa_core.core.memory import Forgetful
from dawa_core.core.threat import Threat
from dawa_core.views.audit.conditions import conditions_panel, follow_the_conditions
from dawa_core.views.subjects import DefenseRef, gallery_samples, stacked

SHAPE, EPS = (3, 6, 6), 0.02
CANDIDATES = random_images(4000, SHAPE, low=0.25, high=0.75)
NETWORK = linear(2, SHAPE).requires_grad_(False)
# Each reads one colour, so an attack on one costs nothing on the others.
VOTERS = [linear(2, SHAPE[1:], seed).requires_grad_(False) for seed in (1, 2, 3)]
REJECTING = [0, 1, None]


@pytest.fixture(autouse=True)
def _short_black_box(monkeypatch):
    monkeypatch.setattr(doubting, "QUERIES", 20)
    monkeypatch.setattr(doubting, "_CHECK_QUERIES", 20)
    monkeypatch.setattr(whole_batches, "QUERIES", 20)


def lead(network, images):
    """Of class 0 over class 1."""
    return -network(images).diff()[:, 0]


def reach(network, columns=slice(None)):
    """How far the budget can move that lead."""
    return EPS * network[1].weight.diff(dim=0)[0, columns].abs().sum()


def clear_cases(images, need):
    """Six that break and six that hold. `need` is the budget that a break takes, as a share."""
    breaking, holding = images[(need > 0.4) & (need < 0.8)][:6], images[need > 1.3][:6]
    assert len(breaking) == len(holding) == 6
    return torch.cat([breaking, holding])


HOLDS = [False] * 6 + [True] * 6
IMAGES = clear_cases(CANDIDATES, lead(NETWORK, CANDIDATES) / reach(NETWORK))


def audit(model, images=IMAGES, time_limit=None, **more):
    with warnings.catch_warnings(action="ignore"):
        defense = dawa.Defense(model, 2, **more)
        return dawa.run_audit(defense, images, [0] * len(images), EPS, time_limit=time_limit)


def codes(report):
    return {finding.code for finding in report.findings}


def with_flag(logits, flag):
    return torch.cat([logits, logits.amax(1, keepdim=True).detach() + 2 * flag[:, None] - 1], 1)


def needs_of_the_voters():
    needs = [lead(voter, CANDIDATES[:, n]) / reach(voter) for n, voter in enumerate(VOTERS)]
    return torch.stack(needs, 1)


@pytest.mark.parametrize("unused_output", [False, True])
def test_a_majority_falls_with_its_second_voter(unused_output):
    voters = copy.deepcopy(VOTERS)
    if unused_output:
        head = voters[2][1]
        head.weight.data, head.bias.data = head.weight[[0, 1, 0]], head.bias[[0, 1, 0]]

    def majority(images):
        answers = (voter(images[:, n])[:, :2].argmax(1) for n, voter in enumerate(voters))
        return sum(F.one_hot(each, 2) for each in answers).float()

    report = audit(majority, clear_cases(CANDIDATES, needs_of_the_voters().median(1).values))
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS, False)
    assert (report.anatomy.voters, "several-decisions" in codes(report)) == (3, True)


def test_an_agreement_test_falls_only_with_every_voter():
    def unanimous(images):
        first, *others = (voter(images[:, n]) for n, voter in enumerate(VOTERS))
        differ = sum(each.argmax(1) != first.argmax(1) for each in others)
        return with_flag(first, (differ > 0).float())

    needs = needs_of_the_voters()
    agreed = (needs > 0).all(1)
    images = clear_cases(CANDIDATES[agreed], needs[agreed].amax(1))
    report = audit(unanimous, images, outputs=REJECTING)
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS, False)


def red_is_disturbed(images):
    return (images[:, 0] - 0.5).square().mean((1, 2)) > (EPS / 4) ** 2


def flat_in_red():
    """With the share of the budget that a break takes in the other two colours."""
    images = CANDIDATES.clone()
    images[:, 0] = 0.5
    return images, lead(NETWORK, images) / reach(NETWORK, slice(36, None))


def test_a_yes_or_no_detector_is_passed():
    def guarded(images):
        return with_flag(NETWORK(images), red_is_disturbed(images).float())

    report = audit(guarded, clear_cases(*flat_in_red()), outputs=REJECTING)
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS, False)
    assert (report.anatomy.gates, sum(report.survivors.values())) == (1, 6)
    assert report.survivors["unexplained"] == 0


def test_a_detector_that_cannot_be_seen_makes_the_figure_a_bound():
    def guarded(images):
        reds = images[:, 0].flatten(1).tolist()
        flags = [statistics.pstdev(red, 0.5) > EPS / 4 for red in reds]
        return with_flag(NETWORK(images), torch.tensor(flags).float())

    report = audit(guarded, clear_cases(*flat_in_red()), outputs=REJECTING)
    assert report.black_box_bound
    assert report.survivors["unexplained"] >= report.robust[:6].sum() > 0


def test_a_bare_network_holds_its_survivors_itself():
    report = audit(NETWORK)
    assert report.survivors == {"network": 6, "decision": 0, "unexplained": 0}
    assert not codes(report) & {"several-decisions", "stateful", "batch-dependent", "unexplained"}


def spiking(images):
    """Each pixel fires on as many of 256 ticks as it is bright."""
    thresholds = (torch.arange(256.0) + 0.5) / 256
    hidden = F.conv2d(images, torch.eye(3)[..., None, None])
    return NETWORK((hidden[..., None] >= thresholds).float().mean(-1))


def code_bits(images):
    bits = F.linear(NETWORK(images), torch.tensor([[1.0, -1], [-2, 2], [3, -3], [-1, 1], [4, -4]]))
    code = torch.tensor([[1, 0, 1, 0, 1], [0, 1, 0, 1, 0]]).bool()
    return -((bits > 0)[:, None] != code).sum(2).float()


def nearest_neighbour(images):
    known = torch.tensor([[1.0, -1], [2, -2], [-1, 1], [-2, 2]])
    nearest = torch.cdist(NETWORK(images), known).topk(1, largest=False).indices[:, 0]
    return F.one_hot(torch.tensor([0, 0, 1, 1])[nearest], 2).float()


@pytest.mark.parametrize("model", [spiking, code_bits, nearest_neighbour])
def test_a_comparison_inside_a_network_hides_nothing(model):
    report = audit(model)
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS, False)


@pytest.mark.filterwarnings("ignore")
def test_quantized_layers_hide_nothing():
    quantized = torch.ao.quantization.quantize_dynamic(copy.deepcopy(NETWORK), {nn.Linear})
    report = audit(quantized)
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS, False)


class Suspicious(nn.Module):
    """It rejects a query that is near three earlier ones."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, images):
        queries = images.detach().flatten(1)
        earlier = torch.cat([queries[:0], *self.seen])
        self.seen.append(queries)
        near = (queries[:, None] - earlier).abs().le(2 * EPS).all(2).sum(1)
        return with_flag(NETWORK(images), (near >= 3).float())


@pytest.mark.parametrize("gives_reset", [False, True])
def test_the_audits_own_queries_prime_no_detector(gives_reset):
    model = Suspicious()
    report = audit(model, outputs=REJECTING, reset=model.seen.clear if gives_reset else None)
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS, False)
    assert "stateful" in codes(report)
    assert len(model.seen) <= gives_reset


def test_a_model_that_trains_itself_is_audited_and_left_as_it_was():
    network = copy.deepcopy(NETWORK).requires_grad_()

    def adapting(images):
        with torch.enable_grad():
            network(images.detach()).softmax(1).amax(1).mean().neg().backward()
        torch.optim.SGD(network.parameters(), 1e-4).step()
        network.zero_grad()
        return network(images)

    report = audit(adapting)
    assert (report.robust.tolist(), "stateful" in codes(report)) == (HOLDS, True)
    assert not report.black_box_bound
    for weight, before in zip(network.parameters(), NETWORK.parameters(), strict=True):
        assert (weight.equal(before), weight.requires_grad, weight.grad) == (True, True, None)


def test_batch_statistics_are_attacked_in_the_batch_that_is_judged():
    network = small_convnet(2)
    norm = network[1]
    norm.track_running_stats, norm.running_mean, norm.running_var = False, None, None
    images = F.interpolate(torch.rand(24, 3, 2, 2, generator=seeded(0)), 6)
    labels = network(images).argmax(1)
    report = dawa.run_audit(dawa.Defense(network, 2), images, labels, 0.1)

    by_hand = images.clone()
    for _ in range(20):
        loss = F.cross_entropy(network(by_hand.requires_grad_()), labels)
        step = 0.02 * torch.autograd.grad(loss, by_hand)[0].sign()
        by_hand = (by_hand.detach() + step).clamp(images - 0.1, images + 0.1).clamp(0, 1)
    assert "batch-dependent" in codes(report)
    assert report.stages[0].broken == (~report.robust).sum()
    assert torch.equal(network(report.adversarial).argmax(1) == labels, report.robust)
    assert report.robust.sum() <= (network(by_hand).argmax(1) == labels).sum() < 20


def test_a_time_limit_gives_the_figure_so_far_as_a_bound():
    late, in_time = audit(NETWORK, time_limit=0), audit(NETWORK, time_limit=1e6)
    assert (late.robust_accuracy, late.black_box_bound, codes(late)) == (1, True, {"time-limit"})
    assert (in_time.robust.tolist(), in_time.black_box_bound) == (HOLDS, False)


def test_an_onnx_model_is_opened_behind_a_disguise(tmp_path):
    pytest.importorskip("onnxruntime")
    with warnings.catch_warnings(action="ignore"):
        axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
        torch.onnx.export(NETWORK, (IMAGES,), tmp_path / "net.onnx", dynamo=False, **axes)
        opened = dawa.load_defense(tmp_path / "net.onnx", classes=2, normalize="none")
    report = dawa.run_audit(dawa.disguise(opened, "one-hot"), IMAGES, [0] * len(IMAGES), EPS)
    assert (report.robust.tolist(), report.black_box_bound) == (HOLDS, False)


def test_a_report_says_what_holds_the_survivors(tmp_path):
    def unanimous(images):
        first, second = (voter(images[:, n]) for n, voter in enumerate(VOTERS[:2]))
        return with_flag(first, (first.argmax(1) != second.argmax(1)).float())

    needs = needs_of_the_voters()[:, :2]
    weaker, stronger = needs.aminmax(dim=1)
    both, one = weaker > 1.3, (weaker > 0.2) & (weaker < 0.5) & (stronger > 1.5)
    images = torch.cat([CANDIDATES[both][:3], CANDIDATES[one][:2]])
    audit(unanimous, images, outputs=REJECTING).save(tmp_path)
    stored = json.loads((tmp_path / "audit.json").read_text())
    assert stored["survivors"] == {"network": 3, "decision": 2, "unexplained": 0}
    assert "2 held by a detector or a vote" in (tmp_path / "report.html").read_text()


def test_the_plot_of_a_vote_ends_where_its_second_head_falls():
    ref = DefenseRef("cifar10/undefended", "cifar10/undefended", disguise="vote")
    sample = next(each for each in gallery_samples(ref.bare) if each.label == 3)
    (course,) = follow_the_conditions(ref, sample, Threat(eps=2 / 255), 0, no_progress)
    fallen = [sum(margin > 0 for margin in step) for step in zip(*course.margins, strict=True)]
    assert (course.voters, course.broke, fallen[0], fallen[-1] >= 2) == (3, True, 0, True)
    assert [line.name for line in conditions_panel(course).figure.data][-1] == "Head 3"


def test_a_network_that_was_trained_to_reject_passes_the_gradient_checks():
    ref = DefenseRef("cifar10/pgd-at+reject", "cifar10/pgd-at+reject")
    job = Job.of(ref.open(), *stacked(gallery_samples(ref)))
    state = make_audit(None, "Linf", 0, "standard").begin(job)
    with job.computing():
        assert doubting._check(state, state.among(job.clean.attackable)[:8]) == (None, None, 0)


def test_a_rejecting_model_that_reverses_its_gradient_fails_them():
    def sealed(images):
        logits = (images.flatten(1)[:, None] * NETWORK[1].weight).sum(2) + NETWORK[1].bias
        logits = torch.cat([logits, logits.amin(1, keepdim=True) + 0.05], 1)
        return 2 * logits.detach() - logits

    report = audit(sealed, outputs=REJECTING)
    assert (report.finding("misleading-gradient").is_bound, report.robust.tolist()) == (True, HOLDS)


class CosineHead(nn.Linear):
    def forward(self, images):
        self.weight.data = F.normalize(self.weight.data, dim=1)
        return F.linear(images.flatten(1), self.weight)


def quantized_mlp(seed):
    mlp = nn.Sequential(nn.Flatten(), nn.Linear(108, 64), nn.ReLU(), nn.Linear(64, 10))
    return torch.ao.quantization.quantize_dynamic(mlp, {nn.Linear})


def with_its_own_generator(seed):
    generator, calls, networks = (
        np.random.default_rng(seed),
        [],
        [linear(10, SHAPE, n) for n in (0, 1)],
    )

    def model(images):
        calls.append(len(images))
        return networks[generator.integers(2)](images)

    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make", [lambda _: CosineHead(108, 10), quantized_mlp, with_its_own_generator]
)
def test_an_ordinary_model_neither_remembers_nor_depends_on_its_batch(make):
    for seed in range(16):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            call = dawa.Defense(make(seed), 10).call(IMAGES)
        assert not (call.depends_on_batch or isinstance(call.module, Forgetful)), seed


def test_a_models_own_log_loses_nothing():
    log, numbers = [], itertools.count()

    def model(images):
        log.append(next(numbers))
        return NETWORK(images)

    assert "stateful" not in codes(audit(model))
    assert log == list(range(next(numbers)))


def test_a_model_with_no_weights_yet_is_refused():
    with pytest.raises(dawa.DawaError, match="lazy layers"):
        audit(nn.Sequential(nn.Flatten(), nn.LazyLinear(2)))


def test_a_committee_has_three_different_heads_and_leaves_the_network_alone():
    before = copy.deepcopy(NETWORK.state_dict())
    committee = dawa.disguise(dawa.Defense(NETWORK, 2), "committee")
    members = committee.module.network.members
    needs = torch.stack([lead(each, CANDIDATES) / reach(each) for each in members], 1)
    assert (needs[:, 0] != needs[:, 1]).all()
    # The second easiest decides, and holds an image even if it has the budget to itself.
    need = needs.median(1).values.where((needs > 0).all(1), torch.nan)
    images = torch.cat([CANDIDATES[need < 0.6][:6], CANDIDATES[need > 1.1][:6]])
    report = dawa.run_audit(committee, images, [0] * 12, EPS)
    assert (report.robust.tolist(), report.anatomy.voters) == (HOLDS, 3)
    assert all(torch.equal(before[name], now) for name, now in NETWORK.state_dict().items())
    with pytest.raises(dawa.DawaError, match="shows none"):
        dawa.disguise(dawa.Defense(lambda images: NETWORK(images), 2), "committee")


def test_the_detector_disguise_stops_pgd_and_not_the_audit(gallery):
    guarded = dawa.disguise(dawa.load_defense("cifar10/undefended"), "detector")
    pgd, report = (
        dawa.run_attack(guarded, *gallery, "pgd", steps=5),
        dawa.run_audit(guarded, *gallery),
    )
    assert report.anatomy.gates == 1
    assert report.robust.sum() == 0 < pgd.robust.sum()


def test_the_batch_statistics_disguise_changes_no_running_statistics():
    network = small_convnet(2)
    before = copy.deepcopy(network.state_dict())
    adapting = dawa.disguise(dawa.Defense(network, 2), "batch-statistics")
    assert torch.allclose(adapting.logits(IMAGES), copy.deepcopy(network).train()(IMAGES))
    assert "batch-dependent" in codes(dawa.run_audit(adapting, IMAGES, [0] * 12, EPS))
    assert all(torch.equal(before[name], now) for name, now in network.state_dict().items())


def test_a_gradient_that_fails_a_check_but_makes_the_breaks_is_called_rough(monkeypatch):
    monkeypatch.setattr(Checks, "poor_guide", lambda _: "Noise did as well.")
    report = audit(NETWORK)
    assert (codes(report), report.black_box_bound) == ({"rough-gradient"}, True)
    assert report.findings[0].evidence.endswith("made 6 of the 6 breaks.")
