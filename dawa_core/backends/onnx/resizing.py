"""ONNX's Resize and Upsample, which place their samples in more ways than torch does."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class _Sampling:
    """The attributes of Resize, with its defaults."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0


def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    axes: Any = None,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    **sampling: Any,
) -> Tensor:
    has_sizes = sizes is not None and len(sizes) > 0
    for axis, given in zip(axes or range(x.ndim), sizes if has_sizes else scales, strict=True):
        old = x.shape[axis]
        # In float32, as ONNX Runtime does it, or a sample on a boundary would go the other way.
        number = torch.as_tensor(given, device="cpu").float()
        new, scale = (int(given), number / old) if has_sizes else (int(old * number), number)
        if scale != 1:
            weights = _weights(old, new, float(scale), _Sampling(**sampling), x.device)
            x = (x.movedim(axis, -1) @ weights.to(x.dtype)).movedim(-1, axis)
    return x


def upsample(x: Tensor, scales: Any, mode: str = "nearest") -> Tensor:
    """Also Resize as opset 10 has it."""
    return resize(
        x, scales=scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="old"
    )


@lru_cache(maxsize=64)
def _weights(old: int, new: int, scale: float, how: _Sampling, device: torch.device) -> Tensor:
    """How much of each old sample, by row, goes into each new one."""
    with torch.inference_mode(False), torch.device("cpu"):
        places = _places(old, new, scale, how.coordinate_transformation_mode)
        if how.mode == "nearest":
            nearest = _nearest(places, scale, how.nearest_mode).long().clamp(0, old - 1)
            return torch.nn.functional.one_hot(nearest, old).T.float().to(device)
        stretch = max(1, 1 / scale) if how.antialias else 1
        margin = 0 if how.exclude_outside else math.ceil(3 * stretch)
        taps = torch.arange(-margin, old + margin)
        weights = _kernel((taps[:, None] - places).abs() / stretch, how)
        # Samples beyond the edge repeat it.
        folded = torch.zeros(old, new).index_add(0, taps.clamp(0, old - 1), weights)
        return (folded / folded.sum(0)).to(device)


def _places(old: int, new: int, scale: float, mode: str) -> Tensor:
    """Where each new sample lies among the old ones."""
    steps = torch.arange(new, dtype=torch.float32)
    centred = (steps + 0.5) / scale - 0.5
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centred if new > 1 else steps,
        "tf_half_pixel_for_nn": (steps + 0.5) / scale,
        "align_corners": steps * (old - 1) / max(1, new - 1),
        "asymmetric": steps / scale,
    }[mode]


def _nearest(places: Tensor, scale: float, mode: str) -> Tensor:
    return {
        "round_prefer_floor": (places - 0.5).ceil(),
        "round_prefer_ceil": (places + 0.5).floor(),
        "floor": places.floor(),
        "ceil": places.ceil(),
        "old": places.ceil() if scale < 1 else places.floor(),
    }[mode]


def _kernel(distance: Tensor, how: _Sampling) -> Tensor:
    if how.mode != "cubic":
        return (1 - distance).clamp_min(0)
    a = how.cubic_coeff_a
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))
