"""The audit beside standard AutoAttack on folded logits. Run it again to resume."""

import subprocess
import sys
from pathlib import Path

from shared import parser, report, test_set

from dawa_core.bench.folder import RunFolder
from dawa_core.bench.scores import lines_of, read_scores

DEFENSES = ["cifar10/pgd-at+ducat", "cifar10/pgd-at", "cifar100/pgd-at+ducat"]

options = parser(__doc__, images=1000)
options.add_argument("--out", default="runs", help="Where the run folders go.")
options.add_argument("--defenses", nargs="+", default=DEFENSES)
arguments = options.parse_args()

rows = [["Defense", "AutoAttack", "Audit", "AutoAttack's time", "The audit's", "Ratio"]]
for name in arguments.defenses:
    out = Path(arguments.out) / f"{name.replace('/', '-')}-timed"
    # One chunk, so that AutoAttack batches its survivors just as a direct call does.
    size = [f"--limit={arguments.images}", f"--chunk={arguments.images}"]
    bench = ["bench", f"--defense={name}", f"--data={test_set(arguments, name)}", *size]
    command = [*bench, "--attacks=audit,autoattack-folded", f"--out={out}"]
    subprocess.run([sys.executable, "-m", "dawa_core", *command], stdout=sys.stderr, check=True)
    (line,) = lines_of(read_scores([RunFolder(out)]))
    theirs, ours = line.score("autoattack-folded"), line.score("audit")
    accuracies = [f"{score.robust.value:.1%}" for score in (theirs, ours)]
    times = [f"{score.seconds:.1f} s" for score in (theirs, ours)]
    rows.append([name, *accuracies, *times, f"1/{theirs.seconds / ours.seconds:.0f}"])
report(rows)
