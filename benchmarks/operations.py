"""What the host does for an accelerator, counted on the tests' stand-in with a tiny network.

An operation is a launch from Python, and a replay counts as one. A wait is a point at which the
host and the device exchange values. To count another release, put it on PYTHONPATH.
"""

import os
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "accelerator" / "startup")]

from shared import report  # noqa: E402
from stand_in import COUNT  # noqa: E402
from stand_in_graphs import Graph  # noqa: E402
from toys import random_images, small_convnet  # noqa: E402

import dawa_core as dawa  # noqa: E402

network, images = small_convnet(6), random_images(10_000)
defense, labels = dawa.Defense(network, 3), network(images).argmax(1) % 3
on_cpu = []
network.register_forward_pre_hook(lambda _, given: on_cpu.append(len(given[0]) * given[0].is_cpu))


def counted(work) -> list[int]:
    def now():
        return COUNT["operations"] + Graph.replays, COUNT["waits"], sum(on_cpu)

    before = now()
    work()
    return [after - earlier for after, earlier in zip(now(), before, strict=True)]


def for_each_step(attack: str, length: str, count: int) -> list[float]:
    def run(steps):
        options = {length: steps, "early_stop": False, "eps": 0.05}
        return lambda: dawa.run_attack(defense, images[:count], labels[:count], attack, **options)

    run(1)()
    short, long = counted(run(20)), counted(run(40))
    return [(more - fewer) / 20 for more, fewer in zip(long, short, strict=True)]


rows = [["Work", "Graphs", "Operations", "Waits", "Images through the module on the CPU"]]
for graphs in ("off", "on"):
    os.environ["DAWA_GRAPHS"] = graphs
    for work, counts in {
        "An iteration of DAWA on 1 image": for_each_step("dawa", "steps", 1),
        "An iteration of DAWA on 13 images": for_each_step("dawa", "steps", 13),
        "A query of RayS on 13 images": for_each_step("rays", "queries", 13),
        "An audit of 10,000 images": counted(lambda: dawa.run_audit(defense, images, labels, 0.06)),
    }.items():
        rows.append([work, graphs, *(f"{count:,g}" for count in counts)])
report(rows)
