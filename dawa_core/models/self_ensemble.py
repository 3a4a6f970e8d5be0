"""The multi-resolution self-ensemble (Fort and Lakshminarayanan, 2024), at a small size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SHRINKS = (1, 2, 4, 8)
NOISE = 0.2
MAX_SHIFT = 3
_PROBE_GRID = 4


class MultiResolution(nn.Module):
    """Stacks four randomly disturbed resolutions of each image, in training and after it."""

    def forward(self, images: Tensor) -> Tensor:
        size = images.shape[2:]
        copies = []
        for shrink in SHRINKS:
            copy = _fade(images)
            copy = _resize(copy, [max(1, side // shrink) for side in size])
            copies.append(_shift(_resize(copy, list(size))))
        return torch.cat(copies, 1).contiguous(memory_format=torch.channels_last)


def _fade(images: Tensor) -> Tensor:
    contrast, saturation = images.new_empty(2, len(images), 1, 1, 1).uniform_(0.5, 1)
    images = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast)
    return torch.lerp(images.mean(1, keepdim=True), images, saturation)


def _resize(images: Tensor, size: list[int]) -> Tensor:
    if list(images.shape[2:]) != size:
        rows, columns = (_bicubic(images, images.shape[2 + i], size[i]) for i in (0, 1))
        images = (rows.T @ images @ columns).to(images.dtype)
    return images + images.new_empty(images.shape).uniform_(0, NOISE)


def _bicubic(like: Tensor, old: int, new: int) -> Tensor:
    """Resizing one axis as a matrix: on a CPU, its gradient is many times faster."""
    identity = torch.eye(old, dtype=like.dtype, device=like.device)[None, None]
    return F.interpolate(identity, (old, new), mode="bicubic")[0, 0]


def _shift(images: Tensor) -> Tensor:
    for axis in (2, 3):
        side = images.shape[axis]
        by = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (len(images), 1), device=images.device)
        source = (torch.arange(side, device=images.device) + by) % side
        source = source[:, None, :, None] if axis == 2 else source[:, None, None, :]
        images = images.gather(axis, source.expand_as(images))
    return images


class Predictors(nn.Module):
    """A plain network with a linear probe on every layer: N x (layers + 1) x K logits."""

    def __init__(self, channels: int, widths: list[int], outputs: int) -> None:
        super().__init__()
        self.layers, self.probes = nn.ModuleList(), nn.ModuleList()
        for inputs, width in zip([channels, *widths], widths, strict=False):
            stride = 1 if inputs == width else 2
            convolution = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
            self.layers.append(nn.Sequential(convolution, nn.BatchNorm2d(width), nn.ReLU(True)))
            self.probes.append(_Probe(width, outputs))
        self.head = nn.Linear(widths[-1], outputs)

    def forward(self, features: Tensor) -> Tensor:
        predictions = []
        for layer, probe in zip(self.layers, self.probes, strict=True):
            features = layer(features)
            # Probes learn to read the network, and never shape it.
            predictions.append(probe(features.detach() if self.training else features))
        return torch.stack([*predictions, self.head(features.mean((2, 3)))], 1)


class _Probe(nn.Module):
    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        size = channels * _PROBE_GRID**2
        self.standardise = nn.BatchNorm1d(size, affine=False)
        self.linear = nn.Linear(size, outputs)
        # So that one learning rate suits probes of every size.
        self.scale = (16 / size) ** 0.5

    def forward(self, features: Tensor) -> Tensor:
        pooled = F.adaptive_avg_pool2d(features, _PROBE_GRID).flatten(1)
        return self.linear(self.standardise(pooled) * self.scale)


class CrossMax(nn.Module):
    """Takes off each predictor's maximum, then each class's, and keeps each class's third best."""

    def forward(self, predictions: Tensor) -> Tensor:
        predictions = predictions - predictions.amax(2, keepdim=True)
        predictions = predictions - predictions.amax(1, keepdim=True)
        return predictions.topk(3, dim=1).values[:, 2]


class _Mean(nn.Module):
    def forward(self, predictions: Tensor) -> Tensor:
        return predictions.mean(1)


class SelfEnsemble(nn.Sequential):
    def smooth_output(self) -> nn.Module:
        """The same network with the mean of its predictors in place of CrossMax."""
        return nn.Sequential(self[0], self[1], _Mean()).eval()


def build_self_ensemble(channels: int, outputs: int) -> SelfEnsemble:
    predictors = Predictors(channels * len(SHRINKS), [32, 32, 64, 64, 128, 128, 128], outputs)
    return SelfEnsemble(MultiResolution(), predictors, CrossMax())
