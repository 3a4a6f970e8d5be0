"""Image files and labels, as people really have them."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from dawa_core.data.gallery import gallery_for, load_gallery
from dawa_core.data.images import encode_png, image_size, read_image
from dawa_core.data.labels import find_label
from dawa_core.support.errors import DawaError

SHAPE = (3, 32, 32)
COLOURS = np.array([[[255, 0, 0], [0, 200, 0]], [[0, 0, 150], [90, 90, 90]]], np.uint8)
QUARTERS = COLOURS.repeat(16, 0).repeat(16, 1)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, format, **options)
    return file.getvalue()


def levels(source, shape=SHAPE):
    image = read_image(source, shape)
    assert image.dtype == torch.float32
    assert torch.equal(image, (image * 255).round() / 255)
    return (image * 255).round().permute(1, 2, 0).int().numpy()


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM"])
@pytest.mark.parametrize("name", ["PHOTO.JPG", "mon chat préféré.png", "no extension"])
def test_the_content_decides_the_format(tmp_path, format, name):
    (tmp_path / name).write_bytes(encoded(QUARTERS, format, lossless=True))
    assert (levels(tmp_path / name) == QUARTERS).all()


def test_jpeg():
    assert abs(levels(encoded(QUARTERS, "JPEG", quality=100, subsampling=0)) - QUARTERS).max() <= 2


def test_avif_and_a_turned_heic():
    # Both store luma and chroma in 8 bits, which moves a colour by up to two levels.
    avif = encoded(QUARTERS, "AVIF", quality=100, subsampling="4:4:4")
    assert abs(levels(avif) - QUARTERS).max() <= 2
    heic = Path(__file__).parent / "files/turned.heic"
    assert image_size(heic) == (32, 16)
    assert abs(levels(heic, (3, 32, 16)) - QUARTERS[:, 8:24]).max() <= 2
    for whole in (avif, heic.read_bytes()):
        with pytest.raises(DawaError, match="cut off"):
            read_image(whole[:-20], SHAPE)


def test_a_200_megapixel_jpeg_is_read():
    photo = Image.new("L", (16_320, 12_240), 200)
    pillows_limit = Image.MAX_IMAGE_PIXELS
    assert (levels(encoded(photo, "JPEG")) == 200).all()
    assert pillows_limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize(("mode", "format"), [("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF")])
def test_colour_modes(mode, format):
    image = Image.fromarray(QUARTERS).convert(mode, palette=Image.Palette.ADAPTIVE)
    assert (levels(encoded(image, format)) == QUARTERS).all()


def test_cmyk_jpeg_is_not_inverted():
    file = encoded(Image.fromarray(QUARTERS).convert("CMYK"), "JPEG", quality=100)
    assert abs(levels(file) - QUARTERS).max() <= 2


def test_grey_and_colour_convert_both_ways():
    assert (levels(encoded(QUARTERS[..., 0])) == QUARTERS[..., :1]).all()
    assert levels(encoded(QUARTERS), (1, 32, 32))[::16, ::16, 0].tolist() == [[76, 117], [17, 90]]


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled(format):
    deep = QUARTERS[..., 1].astype(np.uint16) * 257
    assert (levels(encoded(deep, format)) == QUARTERS[..., 1:2]).all()


def test_transparency_lies_on_white():
    half_black = Image.new("RGBA", (32, 32), (0, 0, 0, 128))
    assert (levels(encoded(half_black)) == 127).all()
    assert (levels(encoded(Image.new("LA", (32, 32), (0, 0)))) == 255).all()
    assert (levels(encoded(Image.new("P", (32, 32), 0), transparency=0)) == 255).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG"])
def test_exif_rotation(format):
    upright = QUARTERS[:, 8:24]
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {"quality": 100, "subsampling": 0} if format == "JPEG" else {"lossless": True}
    file = encoded(np.rot90(upright), format, exif=exif, **options)
    assert image_size(file) == (32, 16)
    assert abs(levels(file, (3, 32, 16)) - upright).max() <= (2 if format == "JPEG" else 0)


def test_a_photo_is_cropped_to_its_centre_and_averaged():
    photo = np.full((960, 1280, 3), 255, np.uint8)
    photo[:, 160:1120] = 0
    photo[:, 160:1120:2] = 200
    assert abs(levels(encoded(photo, "BMP")) - 100).max() <= 1


def test_what_the_model_saw_survives_saving():
    photo = np.random.default_rng(0).integers(0, 256, (90, 70, 3), np.uint8)
    for shape in (SHAPE, (1, 28, 20)):
        seen = read_image(encoded(photo), shape)
        assert seen.shape == shape
        assert torch.equal(read_image(encode_png(seen), shape), seen)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "x.png is empty"),
        (b"<html>Not found</html>", "x.png is not an image"),
        (encoded(QUARTERS, "BMP")[:900], "x.png is cut off"),
        (encoded(QUARTERS)[:60], "x.png is cut off"),
        (encoded(QUARTERS, "JPEG")[:-30], "x.png is cut off"),
    ],
    ids=["empty", "html", "bmp", "png", "jpeg"],
)
def test_broken_files(content, message):
    with pytest.raises(DawaError, match=message):
        read_image(content, SHAPE, "x.png")


@pytest.mark.parametrize("side", [10_001, 60_000])
def test_too_many_pixels_are_refused_before_decoding(monkeypatch, side):
    file = encoded(QUARTERS)
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(DawaError, match="100 megapixels"):
        read_image(file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:], SHAPE)


def test_large_and_missing_files(tmp_path):
    with pytest.raises(DawaError, match="no image file"):
        read_image(tmp_path / "large.png", SHAPE)
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(64 * 1024**2 + 1)
    with pytest.raises(DawaError, match="64 MB"):
        read_image(tmp_path / "large.png", SHAPE)


@pytest.mark.parametrize("text", ["cat", "Cat", " cat ", "3", " 3 ", 3])
def test_labels(text):
    assert find_label(text, load_gallery("cifar10").class_names) == 3


def test_label_spellings():
    assert find_label("pickup truck", load_gallery("cifar100").class_names) == 58
    assert find_label("Pickup-Truck", ["tench, Tinca tinca", "pickup, pickup truck"]) == 1
    assert find_label("cafe\u0301", ["thé", "café"]) == 1
    assert find_label("1", ["1", "2"]) == 0
    assert find_label(1, ["1", "2"]) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [("dogg", "nearest are: dog"), ("4", r"0\.\.3"), ("-1", r"0\.\.3"), ("crane", "2 .* or 3")],
)
def test_unknown_labels(text, message):
    with pytest.raises(DawaError, match=message):
        find_label(text, ["1", "dog", "crane", "crane"])


def test_the_gallery_follows_a_models_classes():
    gallery = load_gallery("cifar10")
    assert gallery.labels[:5].tolist() == [3, 8, 8, 0, 6]
    pets = gallery_for(["Dog", "unicorn", "Cat"], SHAPE)
    assert pets.labels.tolist() == [2, 2, 0, 0]
    assert torch.equal(pets.pixels, gallery.pixels[[0, 8, 12, 16]])
    assert gallery_for(["cat", "dog"], (1, 28, 20)).pixels.shape == (4, 1, 28, 20)
    assert gallery_for(["0", "1", "2", "3"], SHAPE) is None
