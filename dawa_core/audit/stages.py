"""The audit's stages, in order. Each is a function of the one state, and may do nothing."""

from collections.abc import Callable, Mapping

from dawa_core.attacks.results import Progress, span
from dawa_core.audit import (
    approaching,
    deciding,
    doubting,
    explaining,
    rivals,
    searching,
    stubborn_draws,
    whole_batches,
)
from dawa_core.audit.state import AuditState, OutOfTimeError
from dawa_core.core.findings import Finding

Stage = Callable[[AuditState, Progress], None]
Stages = Mapping[Stage, float]
"""Each with its rough share of the time, which only moves the progress bar."""

STANDARD: Stages = {
    searching.search_every_image: 20,
    searching.look_again_at_the_suspects: 0.1,
    searching.run_on_until_it_settles: 0.5,
    approaching.try_other_approaches: 3,
    stubborn_draws.attack_the_draws_that_hold: 0.1,
    doubting.check_the_gradient: 0.5,
    searching.allow_for_a_jump: 0.1,
    deciding.attack_every_decision: 1,
    searching.try_the_other_gradients: 0.1,
    doubting.check_with_black_boxes: 0.5,
    doubting.attack_without_gradients: 1,
    explaining.measure_the_opening: 0.1,
    explaining.look_for_the_sink: 0.5,
    deciding.say_what_holds_the_survivors: 0.01,
}
WHOLE_BATCHES: Stages = {
    whole_batches.attack_whole_batches: 25,
    deciding.say_what_holds_the_survivors: 0.01,
}
"""In the place of STANDARD, for a model whose logits depend on their batch."""
THOROUGH: Stages = {rivals.add_the_slow_attacks: 400}
FULL: Stages = {rivals.run_the_standard_attack: 10, rivals.find_each_smallest_eps: 40}
"""What a report needs beyond the figure."""


def run_stages(audit: AuditState, stages: Stages, progress: Progress) -> None:
    done, total = 0.0, sum(stages.values())
    for stage, share in stages.items():
        try:
            with audit.job.computing():
                stage(audit, span(progress, done / total, (done + share) / total))
        except OutOfTimeError:
            if not audit.outcomes.finding("time-limit"):
                audit.outcomes.note(_time_ran_out(has_its_figure=stage in FULL))
            audit.show()
            return
        done += share


def _time_ran_out(has_its_figure: bool) -> Finding:
    if has_its_figure:
        evidence = "The audit had its figure by then, but not all that a report adds to it."
        return Finding("time-limit", evidence, "Left the rest out.")
    action = "Kept the best breaks so far. The figure is a bound, and more time may lower it."
    return Finding("time-limit", "The audit had not finished its attacks.", action, is_bound=True)
