"""A stranger gets the docs' images out of the official test set, in whatever order it lies."""

import json
import re
import runpy
import shlex

import numpy as np
import pytest
import torch
from cifar_stand_in import cifar_stand_in
from torchvision.datasets import CIFAR10
from toys import ROOT, seeded

from dawa_core.bench.folder import RunFolder
from dawa_core.bench.plan import image_names
from dawa_core.bench.recorded import recorded_folders
from dawa_core.data.datasets import load_dataset
from dawa_core.data.gallery import load_gallery
from dawa_core.models.bundled import LARGE

PICKING = runpy.run_path(str(ROOT / "benchmarks" / "picking.py"))
GALLERY = load_gallery("cifar10")
"""The first 20 images of the official test set."""
KEYS = list(zip(image_names(GALLERY), GALLERY.labels.tolist(), strict=True))
LISTED = PICKING["listed"]("cifar10")
FIRST = min(place for place, key in enumerate(LISTED) if key in KEYS)


def write_copy(folder, rows):
    data = GALLERY.take(rows)
    np.savez(folder / "cifar10-test.npz", images=data.pixels.numpy(), labels=data.labels.numpy())
    return str(folder)


def test_every_recorded_run_is_on_the_first_listed_images():
    for folder in recorded_folders("test"):
        for planned in folder.plan().defenses:
            listed = PICKING["listed"](planned.name.partition("/")[0])
            assert list(zip(planned.images, planned.labels, strict=True)) == listed[:1000]


def test_images_come_in_the_listed_order_from_a_shuffled_copy(tmp_path, monkeypatch):
    write_picked = PICKING["write_picked"]
    monkeypatch.setitem(write_picked.__globals__, "listed", lambda _: KEYS[::-1])
    copies = write_copy(tmp_path, torch.randperm(20, generator=seeded(0)))
    picked = load_dataset(write_picked("cifar10", copies, 15, tmp_path / "picked"))
    assert torch.equal(picked.pixels, GALLERY.pixels.flip(0)[:15])
    assert picked.labels.tolist() == GALLERY.labels.flip(0)[:15].tolist()
    with pytest.raises(SystemExit, match="exists already"):
        write_picked("cifar10", copies, 15, copies)


def test_a_copy_that_lacks_a_listed_image_is_refused(tmp_path):
    with pytest.raises(SystemExit, match=r"lacks \d+ of the 1000 images"):
        PICKING["pick"]("cifar10", write_copy(tmp_path, slice(None)), 1000)


def test_by_default_they_are_picked_out_of_the_download(tmp_path, monkeypatch):
    monkeypatch.setattr("dawa_core.data.cifar.user_cache_path", lambda _: tmp_path)
    with cifar_stand_in() as (variables, asked):
        for name, value in json.loads(variables.pop("CIFAR_STAND_IN")).items():
            monkeypatch.setattr(CIFAR10, name, value)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        picked = PICKING["pick"]("cifar10", None, 1, FIRST)
    assert set(asked) == {"/cifar.tar.gz"}
    assert torch.equal(picked.pixels[0], GALLERY.pixels[KEYS.index(LISTED[FIRST])])


def test_the_readmes_command_has_the_settings_of_the_recorded_row():
    readme = (ROOT / "README.md").read_text(encoding="utf-8").replace("\\\n", "")
    words = shlex.split(re.search(r"^dawa bench .*--same-images-as.*", readme, re.M)[0])
    options = dict(zip(words[2::2], words[3::2], strict=True))
    assert RunFolder(ROOT / options["--same-images-as"]).plan().defenses[0].name == LARGE
    for plan in (folder.plan() for folder in recorded_folders("test")):
        if plan.defenses[0].name == options["--defense"]:
            assert (plan.chunk, plan.steps, plan.seed) == (int(options["--chunk"]), 100, 0)
