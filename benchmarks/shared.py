"""What the benchmark scripts share."""

import argparse
import tempfile
import time

from picking import COPIES, pick, write_picked

from dawa_core.bench.tables import markdown_table
from dawa_core.support.allocator import tune_memory
from dawa_core.support.devices import choose_device, describe_hardware

_SCRATCH = tempfile.TemporaryDirectory()


def parser(description: str, images: int) -> argparse.ArgumentParser:
    tune_memory()  # As the dawa command does. It speeds up our peers too.
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--data", help=COPIES)
    made.add_argument("--images", type=int, default=images)
    return made


def test_set(arguments: argparse.Namespace, defense: str) -> str:
    """`test_images` as a file."""
    name, folder = defense.partition("/")[0], tempfile.mkdtemp(dir=_SCRATCH.name)
    return str(write_picked(name, arguments.data, arguments.images, folder))


def test_images(arguments: argparse.Namespace, defense: str, start: int = 0):
    """Results are reported on the first 1,000 images, and tuned on those after them."""
    data = pick(defense.partition("/")[0], arguments.data, arguments.images, start)
    return data.images().contiguous(), data.labels


def timed(work):
    started = time.perf_counter()
    result = work()
    return result, time.perf_counter() - started


def report(rows: list[list[str]]) -> None:
    print(markdown_table(rows))
    print(f"On {describe_hardware(choose_device())}.\n", flush=True)
