"""Time and peak memory from 500 to 5,000 images, each in a process of its own. Linux only."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from shared import parser, report, test_set, timed

NAME = "cifar10/pgd-at+ducat"
AUDIT = """
import sys, dawa_core as dawa
from dawa_core.data.datasets import load_dataset
data = load_dataset(sys.argv[1], limit=int(sys.argv[2]))
dawa.run_audit(dawa.load_defense(sys.argv[3]), data.images(), data.labels)
"""


def peak_megabytes(*words: str) -> float:
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


def audit(count: int) -> float:
    return peak_megabytes("-c", AUDIT, data, str(count), NAME)


def bench(count: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        run = f"--defense={NAME}", f"--data={data}", f"--limit={count}", f"--out={out}"
        return peak_megabytes("-m", "dawa_core", "bench", *run, "--attacks=dawa", "--steps=20")


arguments = parser(__doc__, images=5000).parse_args()
data, counts = test_set(arguments, NAME), [arguments.images // n for n in (10, 2, 1)]
rows = [["", "Images", "Time", "Peak memory", "Of that, the images"]]
# Bytes for each pixel value. run_audit holds 8-bit pixels, float images and float results.
for title, work, held in (("`run_audit`", audit, 9), ("`dawa bench`", bench, 1)):
    for count in counts:
        peak, seconds = timed(partial(work, count))
        images = held * count * 3072 / 1024**2
        rows.append(
            [title, f"{count:,}", f"{seconds:.1f} s", f"{peak:,.0f} MB", f"{images:.0f} MB"]
        )
report(rows)
