"""Pick the images of the docs' figures out of CIFAR's official test set, by their pixel hashes.

images/ lists a random half of each set, a hash and a label on each line. Results are reported on
the first 1,000, and attacks are tuned on those after them.
"""

import argparse
from pathlib import Path

import numpy as np

from dawa_core.bench.plan import image_names
from dawa_core.data.datasets import Dataset, load_dataset
from dawa_core.data.gallery import load_gallery

SETS = ("cifar10", "cifar100")
COPIES = "A folder with cifar10-test.npz and cifar100-test.npz, in any order. Default: download."


def listed(name: str) -> list[tuple[str, int]]:
    lines = (Path(__file__).parent / "images" / f"{name}.txt").read_text().splitlines()
    return [(pixels, int(label)) for pixels, label in map(str.split, lines)]


def official(
    name: str, copies: str | None, split: str = "test", limit: int | None = None
) -> Dataset:
    source = f"{copies}/{name}-{split}.npz" if copies else name
    classes = load_gallery(name).class_names
    return load_dataset(source, train=split == "train", class_names=classes, limit=limit)


def pick(name: str, copies: str | None, count: int, start: int = 0) -> Dataset:
    wanted, data = listed(name)[start : start + count], official(name, copies)
    keys = zip(image_names(data), data.labels.tolist(), strict=True)
    places = {key: place for place, key in enumerate(keys)}
    if missing := sum(key not in places for key in wanted):
        raise SystemExit(
            f"{data.name} lacks {missing} of the {len(wanted)} images, or labels them otherwise. "
            f"Give an exact copy of the {name} test set."
        )
    return data.take([places[key] for key in wanted])


def write_picked(name: str, copies: str | None, count: int, folder: str) -> Path:
    """For the commands, which read a file."""
    data, file = pick(name, copies, count), Path(folder) / f"{name}-test.npz"
    if file.exists():
        raise SystemExit(f"{file} exists already. Choose another folder.")
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savez(file, images=data.pixels.numpy(), labels=data.labels.numpy(), classes=data.class_names)
    return file


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("set", choices=SETS)
    options.add_argument("folder", help="Where to write SET-test.npz.")
    options.add_argument("--data", help=COPIES)
    options.add_argument("--images", type=int, default=1000)
    arguments = options.parse_args()
    print(write_picked(arguments.set, arguments.data, arguments.images, arguments.folder))
