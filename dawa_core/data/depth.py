"""16-bit image files, of which cameras and scanners often fill only 10, 12 or 14 bits."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from torch import Tensor

from dawa_core.support.errors import DawaError

_USUAL_DEPTHS = (8, 10, 12, 14)
# Pillow keeps the upper byte of a 16-bit colour. Told the other byte order, it keeps the lower.
_OTHER_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}


class UnknownDepthError(DawaError):
    """A 16-bit image so dark that it may have fewer bits."""

    brightest = 0


def is_deep(image: ImageFile.ImageFile) -> bool:
    """Whether an image that has not been loaded yet has more than 8 bits."""
    if image.format in ("PNG", "TIFF") and image.mode.startswith("RGB"):
        return any(re.fullmatch(r"RGBA?;16[BLN]", _raw_mode(tile)) for tile in image.tile)
    return image.mode.startswith(("I", "F"))


def deep_pixels(
    image: Image.Image,
    reopen: Callable[[], AbstractContextManager[ImageFile.ImageFile]],
    name: str,
    bits: int | None,
) -> Tensor | None:
    """CHW floats in [0, 1], on white. None where the 8 bits that Pillow has loaded will do."""
    stored = np.atleast_3d(np.asarray(image))
    if image.mode.startswith("RGB"):
        is_bright = stored[..., :3].max() >= 2 ** (max(_USUAL_DEPTHS) - 8)
        if bits == 16 or (bits is None and is_bright):
            return None
        with reopen() as again:
            stored = stored.astype(np.uint16) * 256 + _lower_bytes(again)
    colours, opacity = stored[..., :3], stored[..., 3:]
    top = 1 if image.mode == "F" else _white_level(image, int(colours.max()), name, bits)
    if not 0 <= colours.min() <= colours.max() <= top:
        raise DawaError(f"{name} has pixel values of unknown scale. Save it with 8 or 16 bits.")
    values = colours.astype(np.float32) / top
    if opacity.size:
        values = 1 - (1 - values) * (opacity.astype(np.float32) / max(top, int(opacity.max())))
    if "transparency" in image.info:
        values[(colours == image.info["transparency"]).all(2)] = 1
    return torch.from_numpy(values).permute(2, 0, 1)


def _white_level(image: Image.Image, brightest: int, name: str, bits: int | None) -> int:
    if image.format == "TIFF" and image.getexif().get(ExifTags.Base.BitsPerSample) in (12, (12,)):
        bits = 12
    fitting = [depth for depth in _USUAL_DEPTHS if brightest < 2**depth]
    if bits is None and brightest and fitting:
        doubt = UnknownDepthError(
            f"{name} has 16 bits, but its values run only to {brightest:,} of 65,535, so it would "
            f"be nearly black. If they are {fitting[0]}-bit values, end the path that you gave "
            f"with @{fitting[0]}bit, and if it is really that dark, with @16bit. "
            "Or save it with 8 bits."
        )
        doubt.brightest = brightest
        raise doubt
    if bits is not None and 2**bits <= brightest < 2**16:
        raise DawaError(
            f"{name} has values up to {brightest:,}, which {bits} bits cannot hold. "
            f"Give @{brightest.bit_length()}bit or more."
        )
    return 2 ** (bits or 16) - 1


def _raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _lower_bytes(image: ImageFile.ImageFile) -> np.ndarray:
    for place, tile in enumerate(image.tile):
        swapped = _raw_mode(tile)[:-4] + _OTHER_BYTE_ORDER[_raw_mode(tile)[-4:]]
        arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
        image.tile[place] = tile._replace(args=arguments)
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)
