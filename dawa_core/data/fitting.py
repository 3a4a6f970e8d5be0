"""Bringing pixels to a model's input shape."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from dawa_core.core.preprocessing import InputShape, Preprocessing
from dawa_core.support.errors import DawaError

_LUMA = (0.299, 0.587, 0.114)
_VALUES_PER_RESIZE = 2**24
_MAX_ASPECT_RATIO = 100


def fit_levels(pixels: Tensor, shape: Sequence[int], are_originals: bool = False) -> Tensor:
    """NCHW uint8 or [0, 1] floats as uint8 of this shape.

    Images of its size are taken to be prepared already, unless they are known to be originals.
    """
    channels, height, width = shape
    own = InputShape(shape).preprocessing
    if own and (are_originals or pixels.shape[2:] != (height, width)):
        pixels = torch.stack([_preprocess(image, own, height, width) for image in pixels])
    elif pixels.dtype == torch.uint8 and pixels.shape[1:] == (channels, height, width):
        return pixels
    pixels = _centre_crop(pixels, height, width)
    fitted = pixels.new_empty(len(pixels), channels, height, width, dtype=torch.uint8)
    step = max(1, _VALUES_PER_RESIZE // max(pixels[0].numel(), fitted[0].numel()))
    for part, target in zip(pixels.split(step), fitted.split(step), strict=True):
        # A plane at a time, since a photo in floats is large.
        planes = [_resize(plane, height, width) for plane in part.split(1, dim=1)]
        target.copy_(with_channels(torch.cat(planes, 1), channels).clamp(0, 255).round())
    return fitted


def with_channels(images: Tensor, channels: int) -> Tensor:
    """NCHW floats as grey or as colour."""
    if channels not in (1, 3):
        raise DawaError(f"Image files have 1 or 3 channels, but the model takes {channels}.")
    if images.shape[1] <= channels:
        return images.expand(-1, channels, -1, -1)
    return (images * images.new_tensor(_LUMA).view(3, 1, 1)).sum(1, keepdim=True)


def to_pillow(pixels: Tensor) -> Image.Image:
    """CHW uint8, or floats in [0, 1], which are rounded to 8 bits."""
    if pixels.dtype != torch.uint8:
        pixels = (pixels.detach().float().clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.cpu().permute(1, 2, 0).squeeze(2).numpy())


def from_pillow(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _preprocess(pixels: Tensor, own: Preprocessing, height: int, width: int) -> Tensor:
    """Through Pillow, since published accuracies rest on its very levels."""
    if isinstance(own.resize, int):
        # Enlarged whole, a strip one pixel high would fill the memory.
        longest = _MAX_ASPECT_RATIO * min(pixels.shape[1:])
        if max(pixels.shape[1:]) > longest:
            pixels = _centre_crop(pixels[None], *(min(n, longest) for n in pixels.shape[1:]))[0]
        rows, columns = (own.resize * side // min(pixels.shape[1:]) for side in pixels.shape[1:])
    else:
        rows, columns = own.resize or pixels.shape[1:]
    resized = to_pillow(pixels).resize((columns, rows), Image.Resampling[own.interpolation.upper()])
    # Where nothing is spare, Pillow pads with black, and torchvision pads less before than after.
    top, left = (
        int(spare / 2) if own.crop_rounds_down or spare < 0 else round(spare / 2)
        for spare in (rows - height, columns - width)
    )
    return from_pillow(resized.crop((left, top, left + width, top + height)))


def _centre_crop(pixels: Tensor, height: int, width: int) -> Tensor:
    """The largest middle part with the proportions of height x width."""
    rows, columns = pixels.shape[2:]
    scale = min(rows / height, columns / width)
    kept_rows, kept_columns = max(1, round(height * scale)), max(1, round(width * scale))
    top, left = (rows - kept_rows) // 2, (columns - kept_columns) // 2
    return pixels[:, :, top : top + kept_rows, left : left + kept_columns]


def _resize(plane: Tensor, height: int, width: int) -> Tensor:
    levels = plane.float() if plane.dtype == torch.uint8 else plane * 255
    if levels.shape[2:] == (height, width):
        return levels
    return functional.interpolate(
        levels.contiguous(), (height, width), mode="bicubic", antialias=True
    )
