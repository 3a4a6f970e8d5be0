"""Checks a GPU against the CPU, and times it. It needs no network, and ends within eight minutes.

Each part of gpu_parts.py runs in a process of its own, so that any may fail or hang, and each
result is printed and added to --out as it comes. It exits with 1 if a part or a check failed. A
goal that is missed is only reported, since the goals are an H100's.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_parts import CHECKS, TIMINGS, tell
from shared import parser

from dawa_core.models.disguises import DISGUISES
from dawa_core.support.devices import choose_device, describe_hardware

LARGE = "cifar10/pgd-at+ducat-large"
SECONDS_FOR_A_TIMING = 100


def run_apart(arguments, part: str, deadline: float, threads: int) -> None:
    command = [sys.executable, __file__, *sys.argv[1:], f"--only={part}"]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "DAWA_GRAPHS": "0"}
    if (seconds := deadline - time.monotonic()) <= 0:
        tell(arguments, part, passed=False, fault="No time was left for it.")
        return
    with tempfile.TemporaryFile("w+") as errors:
        # In a session of its own, so that its servers and workers end with it.
        process = subprocess.Popen(command, env=environment, stderr=errors, start_new_session=True)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            tell(arguments, part, passed=False, fault=f"It did not end within {seconds:.0f} s.")
            return
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status:
            errors.seek(0)
            tell(arguments, part, passed=False, status=status, fault=errors.read()[-3000:])


def main() -> None:
    options = parser(__doc__, images=10_000)
    options.add_argument("--defense", default=LARGE, help="For the rates and the audit.")
    options.add_argument("--parts", nargs="+", choices=[*TIMINGS, *CHECKS])
    options.add_argument("--disguises", nargs="+", choices=DISGUISES, default=list(DISGUISES))
    options.add_argument("--small", action="store_true", help="A few images and steps: a dry run.")
    options.add_argument("--seconds", type=float, default=460, help="For everything.")
    options.add_argument("--out", type=Path, default=Path("gpu.jsonl"))
    options.add_argument("--only", help="One part, in this very process.")
    arguments = options.parse_args()
    if arguments.only:
        name, *details = arguments.only.split(":")
        (TIMINGS | CHECKS)[name](arguments, *details)
        return

    deadline, cores = time.monotonic() + arguments.seconds, os.cpu_count() or 1
    wanted = arguments.parts or [*TIMINGS, *CHECKS]
    if arguments.small and not arguments.parts:
        wanted.remove("doctor")  # It has no small size.
    arguments.out.touch()
    earlier = len(arguments.out.read_text().splitlines())
    tell(arguments, "hardware", device=describe_hardware(choose_device()), cores=cores)
    for name in TIMINGS:  # One at a time, with the machine to itself.
        if name in wanted:
            limit = deadline if arguments.small else time.monotonic() + SECONDS_FOR_A_TIMING
            run_apart(arguments, name, min(limit, deadline), threads=cores)
    checks = [name for name in CHECKS if name in wanted and name != "disguise"]
    if "disguise" in wanted:
        checks += [f"disguise:{name}" for name in arguments.disguises]
    with ThreadPoolExecutor(max(1, cores // 2)) as pool:
        list(pool.map(lambda part: run_apart(arguments, part, deadline, threads=1), checks))

    results = [json.loads(line) for line in arguments.out.read_text().splitlines()[earlier:]]
    if failed := [result["name"] for result in results if result.get("passed") is False]:
        sys.exit(f"Failed: {', '.join(failed)}.")
    print("Every part that ran has passed.")


if __name__ == "__main__":
    main()
