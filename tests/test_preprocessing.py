"""A model's own evaluation transform is used wherever its images are read."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms

from dawa_core import Defense, InputShape, Preprocessing, load_dataset, read_image


def defense_with(preprocessing):
    shape = InputShape((3, 24, 24), preprocessing)
    return Defense(torch.nn.Flatten(), class_names=["cat", "dog"], input_shape=shape)


def photo(path, height, width):
    path.parent.mkdir(exist_ok=True)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    image.save(path)
    return image


@pytest.mark.parametrize("size", [(75, 100), (101, 67), (9, 9)])
@pytest.mark.parametrize(
    ("resize", "interpolation"), [(28, "bilinear"), (27, "bicubic"), ((31, 26), "bicubic")]
)
def test_files_folders_and_arrays_get_torchvisions_pixels(tmp_path, size, resize, interpolation):
    image = photo(tmp_path / "cat/1.png", *size)
    np.savez(tmp_path / "set.npz", images=np.array(image)[None], labels=[0])
    resized = transforms.Resize(resize, transforms.InterpolationMode(interpolation))(image)
    expected = transforms.ToTensor()(transforms.CenterCrop(24)(resized))
    shape = defense_with(Preprocessing(resize, interpolation)).input_shape
    shape = pickle.loads(pickle.dumps(shape))  # As it reaches a worker process.
    assert torch.equal(read_image(tmp_path / "cat/1.png", shape), expected)
    for source in (tmp_path, tmp_path / "set.npz"):
        assert torch.equal(load_dataset(source, shape=shape).images()[0], expected)


@pytest.mark.parametrize("size", [(75, 100), (27, 29), (9, 9), (21, 50)])
def test_a_crop_with_no_resize(tmp_path, size):
    expected = transforms.ToTensor()(transforms.CenterCrop(24)(photo(tmp_path / "1.png", *size)))
    shape = defense_with(Preprocessing(None)).input_shape
    assert torch.equal(read_image(tmp_path / "1.png", shape), expected)


def test_a_crop_may_round_down(tmp_path):
    whole = transforms.ToTensor()(photo(tmp_path / "1.png", 27, 27))
    for rounds_down, start in ((True, 1), (False, 2)):
        shape = defense_with(Preprocessing(27, crop_rounds_down=rounds_down)).input_shape
        middle = whole[:, start : start + 24, start : start + 24]
        assert torch.equal(read_image(tmp_path / "1.png", shape), middle)


def test_an_exported_image_is_not_cropped_again(tmp_path):
    image = transforms.ToTensor()(photo(tmp_path / "1.png", 24, 24))
    shape = defense_with(Preprocessing(28)).input_shape
    assert torch.equal(read_image(tmp_path / "1.png", shape), image)
