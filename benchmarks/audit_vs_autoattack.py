"""The audit beside standard AutoAttack on folded logits, as library calls on the same images.

The last column is the default command, `dawa audit --data`, from its start to its written report.
"""

import subprocess
import sys
import tempfile
from functools import partial

import untuned
from shared import parser, report, test_images, test_set, timed

import dawa_core as dawa

options = parser(__doc__, images=500)
untuned.add_option(options)
arguments = options.parse_args()

rows = [["Defense", "Folded AA", "Audit", "AA's time", "`run_audit`", "Ratio", "`dawa audit`"]]
for name, source in untuned.small_nets(arguments).items():
    subject = dawa.load_defense(source), *test_images(arguments, name)
    ours, seconds = timed(partial(dawa.run_audit, *subject))
    theirs, their_seconds = timed(partial(dawa.run_attack, *subject, "autoattack-folded"))
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "dawa_core", "audit", f"--defense={source}"]
        command += [f"--data={test_set(arguments, name)}", f"--out={out}"]
        _, whole = timed(partial(subprocess.run, command, stdout=sys.stderr, check=True))
    figures = [f"{100 * each.robust_accuracy:.1f}" for each in (theirs, ours)]
    times = [f"{their_seconds:.0f} s", f"{seconds:.1f} s"]
    ratios = [f"1/{their_seconds / each:.0f}" for each in (seconds, whole)]
    rows.append([f"`{name}`", *figures, *times, *ratios])
report(rows)
