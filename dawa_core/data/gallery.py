"""The sample images that ship with the product: the first 20 test images of each CIFAR set."""

from collections.abc import Sequence
from functools import cache

import torch

from dawa_core.data.images import decode_image
from dawa_core.data.labelled import Dataset
from dawa_core.data.labels import classes_named
from dawa_core.support.errors import DawaError
from dawa_core.support.paths import ASSETS

GALLERIES = ("cifar10", "cifar100")
GALLERY_SHAPE = (3, 32, 32)


@cache
def load_gallery(name: str) -> Dataset:
    """Shared between callers, so not to be changed in place."""
    if name not in GALLERIES:
        raise DawaError(f"No gallery {name!r}. Choose {' or '.join(GALLERIES)}.")
    folder = ASSETS / "gallery" / name
    files = sorted(folder.glob("*.png"))
    with torch.inference_mode(False):
        pixels = torch.stack([decode_image(file) for file in files])
        labels = torch.tensor([int(file.stem.split("_")[1]) for file in files], device="cpu")
    class_names = (folder / "classes.txt").read_text(encoding="utf-8").split()
    return Dataset("gallery", pixels, labels, class_names)


def gallery_for(class_names: Sequence[str], shape: Sequence[int] | None) -> Dataset | None:
    """The gallery images of a model's classes, with its labels and at its input shape."""
    pixels, labels = [], []
    for gallery in map(load_gallery, GALLERIES):
        for image, label in zip(gallery.pixels, gallery.labels.tolist(), strict=True):
            matches = classes_named(gallery.class_names[label], class_names)
            if len(matches) == 1:
                pixels.append(image)
                labels.append(matches[0])
    if not pixels:
        return None
    found = torch.tensor(labels, device="cpu")
    return Dataset("gallery", torch.stack(pixels), found, list(class_names)).fitted(shape)
