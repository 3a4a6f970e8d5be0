"""What the benchmark scripts share. With --record, a script's tables go into recorded/."""

import argparse
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path

from picking import COPIES, pick, write_picked

from dawa_core.bench.tables import markdown_table
from dawa_core.support.allocator import tune_memory
from dawa_core.support.devices import choose_device, describe_hardware

_SCRATCH = tempfile.TemporaryDirectory()
_reported: list[str] = []


def plain_parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--record", action="store_true", help="Also write the tables to recorded/.")
    return made


def parser(description: str, images: int) -> argparse.ArgumentParser:
    tune_memory()  # As the dawa command does. It speeds up our peers too.
    made = plain_parser(description)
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


def report(rows: list[list[str]], title: str = "") -> None:
    table = f"{title}\n\n" * bool(title) + markdown_table(rows)
    hardware = f"On {describe_hardware(choose_device())}."
    print(f"{table}\n{hardware}\n", flush=True)
    _reported.append(table)
    if "--record" in sys.argv:
        script = Path(sys.argv[0]).stem
        # Where the files lie is one machine's affair, and changes no figure.
        options = re.sub(r" --(data|nets|out)[= ]\S+", "", shlex.join(["", *sys.argv[1:]])[2:])
        head = f"# {script}.py\n\nWritten by `python benchmarks/{script}.py{options}`. {hardware}\n"
        file = Path(__file__).parent / "recorded" / f"{script}.md"
        file.parent.mkdir(exist_ok=True)
        file.write_text("\n".join([head, *_reported]), encoding="utf-8")
