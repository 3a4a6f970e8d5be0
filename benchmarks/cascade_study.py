"""How close was a margin before each round of the audit broke it?

Runs the cascade with its thresholds opened wide, on images that no result is reported on. A
round's threshold is safe while it is well above the furthest margin that the round could close.
"""

from dataclasses import replace

import torch
from shared import parser, report, test_images

import dawa_core as dawa
from dawa_core.attacks.job import Job
from dawa_core.attacks.results import no_progress
from dawa_core.audit.cascade import Cascade
from dawa_core.audit.inspection import inspect
from dawa_core.audit.rounds import ROUNDS
from dawa_core.core.threat import Threat

options = parser(__doc__, images=500)
options.add_argument("--wider", type=float, default=3, help="The factor on every threshold.")
options.add_argument("cases", nargs="+", help="Defenses, each with an optional @eps.")
arguments = options.parse_args()

rows = [["Defense", "Round", "Pairs", "Broken", "Threshold", "Furthest closed"]]
for case in arguments.cases:
    name, _, eps = case.partition("@")
    job = Job.of(dawa.load_defense(name), *test_images(arguments, name, 1000))
    with job.computing():
        batch, c = job.batch(job.clean.attackable.nonzero()[:, 0]), inspect(job, job.order).c
        cascade = Cascade(job, Threat.of(eps or None), batch, c, seed=0)
        for plan in ROUNDS:
            pairs = cascade.choose(replace(plan, closeness=plan.closeness * arguments.wider))
            standing, before = cascade.found.unbroken, cascade.closeness.clone()
            cascade.run(plan, no_progress, pairs)
            fell = standing & ~cascade.found.unbroken
            closers = before.masked_fill(cascade.gap >= 0, torch.inf).view(-1, len(fell)).amin(0)
            closed = closers[fell & (closers < 1e30)]
            furthest = f"{closed.max():.3f}" if len(closed) else ""
            counts = str(len(pairs)), str(int(fell.sum()))
            rows.append([case, plan.name, *counts, f"{plan.closeness:g}", furthest])
report(rows)
