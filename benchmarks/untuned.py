"""Five small nets to judge the audit on. Nothing was tuned on the two that this trains."""

import argparse
import subprocess
import sys
from pathlib import Path

BUNDLED = ["cifar10/pgd-at+ducat", "cifar10/consistency+ducat", "cifar100/pgd-at+ducat"]
TRAINED = {
    "plain": ["--method=pgd-at", "--epochs=7", "--seed=11"],
    "dummies": ["--method=pgd-at+ducat", "--epochs=7", "--seed=12"],
}


def add_option(options: argparse.ArgumentParser) -> None:
    why = "Where the two nets are. They are trained if need be, in about five minutes each."
    options.add_argument("--nets", type=Path, default=Path("runs/untuned"), help=why)


def small_nets(arguments: argparse.Namespace) -> dict[str, str]:
    """For each net's name, which starts with its data set's, what to load."""
    nets = {name: name for name in BUNDLED}
    data = f"{arguments.data}/cifar10-train.npz" if arguments.data else "cifar10"
    for name, recipe in TRAINED.items():
        file = arguments.nets / f"{name}.safetensors"
        if not file.exists():
            train = [sys.executable, "-m", "dawa_core", "train", f"--data={data}", f"--out={file}"]
            subprocess.run([*train, *recipe], stdout=sys.stderr, check=True)
        nets[f"cifar10/untuned-{name}"] = str(file)
    return nets
