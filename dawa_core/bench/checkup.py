"""Whether this machine's accelerator is used, and gives the CPU's answers."""

import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from dawa_core.attacks.dawa import untargeted_loss
from dawa_core.attacks.job import Job
from dawa_core.attacks.loop import Ascent
from dawa_core.attacks.registry import make_attack
from dawa_core.attacks.results import AttackResult, no_progress
from dawa_core.core.goal import Goal
from dawa_core.core.threat import Threat
from dawa_core.data.gallery import load_gallery
from dawa_core.models.bundled import DEFAULT
from dawa_core.models.loading import load_defense
from dawa_core.support.batching import drop_interval
from dawa_core.support.devices import CPU
from dawa_core.support.errors import DawaError
from dawa_core.support.text import first_line

IMAGES = 8
_SHORT_RUNS: dict[str, dict[str, Any]] = {
    **{name: {"steps": 20} for name in ("pgd", "cw", "mifpe", "dawa")},
    "dawa-mt": {"steps": 5},
    "autoattack": {"version": "custom", "stages": ["apgd-ce"], "restarts": 1},
    "autoattack-folded": {"version": "custom", "stages": ["apgd-ce"], "restarts": 1},
    "rays": {"queries": 100},
    "audit": {},
}
# Sign steps amplify rounding, and each device has its own random starts.
_TOLERATED_DIFFERENCES = 1
_RATE_SECONDS = 2
_INSTALL = "Install one with the command at https://pytorch.org/get-started/locally/."


@dataclass(frozen=True)
class Check:
    title: str
    standing: int | None
    """Images left robust on the device. None if the attack failed there."""
    standing_on_cpu: int | None
    """None if the device is the CPU."""
    fault: str | None


def torch_build() -> str:
    kits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "XPU": torch.version.xpu}
    built = [f"{name} {version}" for name, version in kits.items() if version]
    if torch.backends.mps.is_built():
        built.append("MPS")
    return f"torch {torch.__version__}, built for {' and '.join(built) or 'the CPU only'}"


def unusable_gpu() -> str | None:
    """What to install, if there is an NVIDIA card that this torch cannot use."""
    if torch.cuda.is_available():
        return _unsupported_card()
    if not (smi := shutil.which("nvidia-smi")):
        return None
    query = [smi, "--query-gpu=name", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, timeout=20)
    if listing.returncode or not listing.stdout.strip():
        return None
    card = listing.stdout.strip().splitlines()[0]
    if torch.version.cuda is None:
        return f"There is a GPU, {card}, but this torch needs to be a CUDA build. {_INSTALL}"
    return (
        f"There is a GPU, {card}, but torch cannot reach it. Check CUDA_VISIBLE_DEVICES, and "
        f"update the driver to CUDA {torch.version.cuda} or use an older build. {_INSTALL}"
    )


def _unsupported_card() -> str | None:
    built = [
        int(found[1]) for a in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", a))
    ]
    major, minor = torch.cuda.get_device_capability()
    if not built or (10 * major + minor >= min(built) and major <= max(built) // 10):
        return None
    age, build = ("old", "an older") if 10 * major + minor < min(built) else ("new", "a newer")
    return (
        f"{torch.cuda.get_device_name()} (compute capability {major}.{minor}) is too {age} for "
        f"this torch, and needs a build for {build} CUDA. {_INSTALL}"
    )


def check_attacks(device: torch.device) -> Iterator[Check]:
    """A short run of each attack on some gallery images, on the device and on the CPU."""
    jobs: dict[torch.device, Job] = {}

    def run(name: str, where: torch.device) -> AttackResult:
        with _on_one_thread():
            if where not in jobs:
                jobs[where] = _gallery_job(where, IMAGES)
            attack = make_attack(name, None, "Linf", 0, **_SHORT_RUNS[name])
            return attack.run(jobs[where], no_progress)

    for name in _SHORT_RUNS:
        title, expected = make_attack(name, None, "Linf", 0).title, run(name, CPU)
        on_cpu = None if device == CPU else int(expected.robust.sum())
        try:
            found = expected if device == CPU else run(name, device)
        except (DawaError, RuntimeError, TypeError) as error:
            yield Check(title, None, on_cpu, first_line(error))
        else:
            yield Check(title, int(found.robust.sum()), on_cpu, _fault(found, expected))


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """On so few images, threads gain little, and on a busy machine they spin for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _fault(found: AttackResult, expected: AttackResult) -> str | None:
    if not found.verdict.in_budget.all() or found.verdict.non_finite.any():
        return "Some images are over budget or not finite."
    if (different := int((found.robust != expected.robust).sum())) > _TOLERATED_DIFFERENCES:
        return f"{different} verdicts differ from the CPU's."
    return None


def gradient_rate(device: torch.device) -> tuple[float, str]:
    """Gradients a second of the first bundled defense in full batches, and their precision."""
    job = _gallery_job(device, 128 if device == CPU else 1024)
    with job.computing():
        is_half = job.model.has_float16()
        (originals, labels, _), model = job.batch(), job.model.guide(seed=0, rough=is_half)
        ascent = Ascent(
            model,
            Threat(),
            originals,
            start=originals,
            goal=Goal.of(model.layout, labels),
            loss=untargeted_loss,
            steps=10_000,
            early_stop=False,
        )
        times = []
        # Each drop waits for the device. The first few iterations only warm it up.
        for iteration, _, _ in islice(ascent, 1, None, drop_interval(device)):
            times.append((iteration, time.perf_counter()))
            if times[2:] and times[-1][1] - times[1][1] > _RATE_SECONDS:
                break
    (first, started), (last, ended) = times[1], times[-1]
    return (last - first) * len(labels) / (ended - started), "float16" if is_half else "float32"


def _gallery_job(device: torch.device, count: int) -> Job:
    gallery = load_gallery("cifar10")
    rows = torch.arange(count) % len(gallery)
    defense = load_defense(DEFAULT, device=device)
    return Job.of(defense, gallery.images(rows), gallery.labels[rows], device)
