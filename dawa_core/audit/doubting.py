"""The stages that doubt the gradient, and the attacks that are left when it cannot be trusted."""

import time
from dataclasses import replace
from typing import Any

from torch import Tensor

from dawa_core.attacks.base import Attack
from dawa_core.attacks.gradient import GradientAttack
from dawa_core.attacks.job import Job
from dawa_core.attacks.outcomes import StageRecord
from dawa_core.attacks.rays import Rays
from dawa_core.attacks.results import Progress, part_of
from dawa_core.audit.adapters import Columns
from dawa_core.audit.checks import Checks
from dawa_core.audit.deciding import is_unexplained
from dawa_core.audit.searching import suspects
from dawa_core.audit.square import FULL_QUERIES, Square
from dawa_core.audit.state import AuditState
from dawa_core.audit.transfer import Transfer, sources_for
from dawa_core.backends.prepared import Network
from dawa_core.core.findings import Finding
from dawa_core.core.goal import Goal
from dawa_core.core.layout import Layout, margin_of
from dawa_core.support.text import counted

QUERIES = 1000
_THOROUGH_RAYS_QUERIES = 10_000
_STEPS = 20
_CHECKED_SURVIVORS, _FEWEST_TRIES = 8, 5
_DOUBTS, _FEWEST_BREAKS = ("misleading-gradient", "black-box-stronger"), 3
# The fewer are for a bare network whose gradient has just passed the other checks.
_CHECK_QUERIES, _FEWER_CHECK_QUERIES = 100, 20


def check_the_gradient(audit: AuditState, progress: Progress) -> None:
    """On some survivors, and apart on those where the search did least."""
    outcomes = audit.outcomes
    if audit.searched is None or outcomes.black_box_bound:
        return
    checkable = outcomes.robust & (outcomes.verdict.margin > 0) & outcomes.moved
    odd, opening = suspects(audit), audit.inspection.opening
    if opening.anatomy and not opening.view:  # The second look has compared their gradients.
        odd = odd[:0]
    samples = [audit.among(checkable)[:_CHECKED_SURVIVORS], odd[checkable[odd]]]
    if set(samples[0].tolist()) == set(samples[1].tolist()):
        del samples[1]
    for rows in filter(len, samples):
        progress(0, "Gradient checks")
        wrong_slope, poor_guide, jump = _check(audit, rows)
        if evidence := wrong_slope or poor_guide:
            audit.jump, audit.slope_is_wrong = 0, bool(wrong_slope)
            audit.distrust("misleading-gradient", evidence)
            return
        audit.checked, audit.jump = True, max(audit.jump, jump)


def _check(audit: AuditState, rows: Tensor) -> tuple[str | None, str | None, float]:
    """The evidence of a wrong slope and of a poor guide, and the jump at the boundary."""
    job, opening, started = audit.inspection.job, audit.inspection.opening, time.perf_counter()
    tries = rows.repeat(-(-_FEWEST_TRIES // len(rows)))
    bridged = bool(opening.view and opening.anatomy and opening.anatomy.before)

    def check() -> tuple[str | None, str | None, float, Tensor, Tensor]:
        deaf, rejects = _deaf_to_rejects(job), bool(job.model.real.layout.rejects)
        checks = Checks(deaf, audit.threat, job.batch(tries), audit.seed, bridged, rejects)
        wrong_slope = checks.wrong_slope()
        poor_guide = None if wrong_slope else checks.poor_guide()
        jump = 0 if wrong_slope or poor_guide else checks.jump()
        return wrong_slope, poor_guide, jump, checks.gradients.cpu(), checks.queries.cpu()

    wrong_slope, poor_guide, jump, gradients, queries = audit.store.group.leader(check)
    outcomes, seconds = audit.outcomes, time.perf_counter() - started
    outcomes.gradients.index_add_(0, tries, gradients)
    outcomes.queries.index_add_(0, tries, queries)
    outcomes.seconds += seconds
    costs = int(gradients.sum()), int(queries.sum()), seconds
    outcomes.add_stages([StageRecord("Gradient checks", len(rows), 0, *costs)])
    return wrong_slope, poor_guide, jump


def _deaf_to_rejects(job: Job) -> Job:
    """Every check takes long steps, which a sound detector is made to answer."""

    def accepting(network: Network | None, like: Network) -> Any:
        if network is None or not like.layout.rejects:
            return network
        outputs = like.layout.outputs
        kept = [output for output, meaning in enumerate(outputs) if meaning is not None]
        layout = Layout(tuple(outputs[output] for output in kept))
        return network.inside(lambda module: Columns(module, kept), layout)

    model = job.model
    aimed_at = model.smooth or model.real
    accepts_all = replace(
        model,
        real=accepting(model.real, model.real),
        smooth=accepting(model.smooth, aimed_at),
        surrogate=accepting(model.surrogate, aimed_at),
    )
    return replace(job, model=accepts_all)


def check_with_black_boxes(audit: AuditState, progress: Progress) -> None:
    """An attack that knows less should never win. It gets the closest survivors."""
    audit.broken_by_gradients = audit.broken
    if audit.searched is None or audit.outcomes.black_box_bound or not audit.outcomes.robust.any():
        return
    opening = audit.inspection.opening
    vouched_for = opening.is_bare and audit.checked
    queries = _FEWER_CHECK_QUERIES if vouched_for else _CHECK_QUERIES
    attacks: dict[str, Attack] = {
        f"{queries} queries of Square": Square(title="Black-box check", queries=queries)
    }
    if not opening.anatomy and (sources := sources_for(audit.job)):
        attacks["Transfer"] = Transfer(title="Transfer check", sources=sources, steps=_STEPS)
    for how, attack in attacks.items():
        rows = audit.among(audit.outcomes.robust)
        closeness = audit.searched.details["closeness"][rows]
        rows = rows[closeness.argsort(stable=True)[:_CHECKED_SURVIVORS]]
        before = audit.outcomes.verdict[rows]
        found = audit.run(attack, rows, progress, size=_CHECKED_SURVIVORS).verdict[rows]
        if broken := int((found.breaks(before) & ~found.non_finite).sum()):
            share = f"{broken} of {counted(len(rows), 'image')}"
            evidence = f"{how} broke {share} that the gradient stages had left standing."
            audit.distrust("black-box-stronger", evidence)
            return


def attack_without_gradients(audit: AuditState, progress: Progress) -> None:
    """On every survivor if the figure is a bound, else on those that no gradient explains."""
    outcomes = audit.outcomes
    poisoned = audit.standing & outcomes.nan_gradient
    flat = audit.standing & ~outcomes.moved & ~poisoned
    if audit.threat.eps == 0:
        return
    for code, stuck, evidence in [
        ("zero-gradient", flat, "It was exactly zero at every step"),
        ("non-finite", poisoned, "The gradient held NaN"),
    ]:
        if (count := int(stuck.sum())) and not audit.outcomes.finding(code):
            evidence += f" on {counted(count, 'image')}."
            audit.outcomes.note(Finding(code, evidence, "Ran black-box attacks on those."))
    wanted = flat | poisoned | is_unexplained(audit) | outcomes.black_box_bound
    attacks = _black_box_attacks(audit) if (wanted & audit.standing).any() else []
    for number, attack in enumerate(attacks):
        rows = audit.among(wanted & audit.standing)
        audit.run(attack, rows, part_of(progress, number, len(attacks)))
    _give_the_gradient_its_due(audit)


def _give_the_gradient_its_due(audit: AuditState) -> None:
    """A gradient can fail a check and still be the best guide, as on MNIST at a large ε."""
    outcomes, by_gradient, by_all = audit.outcomes, audit.broken_by_gradients, audit.broken
    doubts = [each for each in outcomes.findings if each.is_bound and each.code in _DOUBTS]
    if not doubts or audit.inspection.opening.view:
        return
    if by_gradient < _FEWEST_BREAKS or 2 * by_gradient <= by_all:
        return
    evidence = f"{doubts[0].evidence} Yet following it made {by_gradient} of the {by_all} breaks."
    action = (
        "Ran attacks that need no gradient on every survivor too. Neither kind is sure to find "
        "every break of such a model, so the figure is a bound."
    )
    if audit.slope_is_wrong:  # Then it does mislead, whatever else it does.
        evidence = f"Following it made {by_gradient} of the {by_all} breaks all the same."
        outcomes.note(replace(doubts[0], action="Checked it against attacks that need none."))
    else:
        outcomes.findings.remove(doubts[0])
    outcomes.note(Finding("rough-gradient", evidence, action, is_bound=True))


def _black_box_attacks(audit: AuditState) -> list[Attack]:
    """The cheapest first. Each has a bounded cost."""
    attacks: list[Attack] = []
    if audit.outcomes.black_box_bound and audit.inspection.has_gradient:
        attacks.append(GradientAttack(title="Reversed gradient", loss=_rising_margin, steps=_STEPS))
    if sources := sources_for(audit.job):
        attacks.append(Transfer(title="Transfer", sources=sources, steps=_STEPS))
    attacks.append(Square(title="Square", queries=FULL_QUERIES if audit.thorough else QUERIES))
    if audit.threat.norm in Rays.norms:
        queries = _THOROUGH_RAYS_QUERIES if audit.thorough else QUERIES
        attacks.append(Rays(title="RayS", queries=queries))
    return attacks


def _rising_margin(logits: Tensor, goal: Goal) -> Tensor:
    return margin_of(logits, goal.safe)
