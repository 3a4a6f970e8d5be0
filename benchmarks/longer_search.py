"""The audit beside a search that restarts until it has taken ten times the gradients."""

from dataclasses import replace
from unittest.mock import patch

import torch
import untuned
from shared import parser, report, test_images

import dawa_core as dawa
from dawa_core.attacks.moves import PaperMove
from dawa_core.audit import searching
from dawa_core.audit.rounds import ROUNDS

# Every round on all targets, with longer runs and wider thresholds, and again in the paper's step.
WIDER = [
    replace(plan, steps=3 * plan.steps, closeness=2 * plan.closeness, best=2 * plan.best)
    for plan in ROUNDS
    if not plan.needs_reject
]
WIDER[3] = replace(WIDER[3], newcomers=18)
AGAIN = [replace(plan, move=PaperMove(plan.move.reach)) for plan in WIDER[4:]]
LONGER = [*WIDER, replace(AGAIN[0], start="random"), *AGAIN[1:]]

options = parser(__doc__, images=2000)
untuned.add_option(options)
arguments = options.parse_args()

rows = [["Defense", "The audit leaves", "The longer search", "Its gradients, against the audit's"]]
for name, source in untuned.small_nets(arguments).items():
    defense, (images, labels) = dawa.load_defense(source), test_images(arguments, name)
    usual = dawa.run_audit(defense, images, labels)
    standing, spent, seed = torch.arange(len(usual)), 0, 0
    with patch.object(searching, "ROUNDS", LONGER):
        while spent < 10 * usual.gradients.sum():
            seed += 1
            longer = dawa.run_audit(defense, images[standing], labels[standing], seed=seed)
            standing, spent = standing[longer.robust.cpu()], spent + longer.gradients.sum()
    left = int(usual.robust.sum()), len(standing)
    rows.append([f"`{name}`", *map(str, left), f"{spent / usual.gradients.sum():.1f}×"])
report(rows)
