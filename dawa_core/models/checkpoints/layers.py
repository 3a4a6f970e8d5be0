"""The parts that every family is put together from, each sized by the tensors that it is given."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, takewhile

import torch
from torch import Tensor, nn
from torch.nn import functional

from dawa_core.models.checkpoints.weights import Weights

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "swish": nn.SiLU,
    "gelu": nn.GELU,
}
SHORTCUTS = ("activated", "raw", "always-activated")
"""What a pre-activation block's projection reads; in the last, identity shortcuts do so too."""
PADDED_SHORTCUTS = ("padded", "padded-after")
"""The original ResNet's: the new channels are zeros, around the old ones or after them."""
DOWNSAMPLINGS = ("strided", "averaged", "blurred")
"""How the image is halved: by a convolution's stride, or as in timm's resnetaa and resnetblur."""
HEADS = ("linear", "normalized")
"""A normalized head scales the features and each class's weights to unit length."""
STEMS = ("plain", "strided", "pooled", "strided+pooled")
"""Whether the first convolution has stride 2, and whether max pooling follows it."""


class MismatchError(Exception):
    """The weights are not those of the family that they looked like."""


class Normalize(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, device="cpu").view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, device="cpu").view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class StandardizeEach(nn.Module):
    """TensorFlow's per-image standardisation."""

    def forward(self, images: Tensor) -> Tensor:
        variance, mean = torch.var_mean(images, (1, 2, 3), keepdim=True)
        return (images - mean) / variance.clamp_min(1 / images.shape[1:].numel()).sqrt()


class ReverseChannels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


class UnitLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(features, dim=1)


class TwoLogits(nn.Module):
    """A binary classifier's one logit speaks for class 1, against 0 for class 0."""

    def forward(self, logit: Tensor) -> Tensor:
        return functional.pad(logit, (1, 0))


class BlurAndHalve(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        # Two averages of 2 x 2 make the binomial filter of 3 x 3.
        padded = functional.pad(features, (1, 1, 1, 1), mode="reflect")
        return functional.avg_pool2d(functional.avg_pool2d(padded, 2, 1), 2)


class PaddedShortcut(nn.Module):
    def __init__(self, stride: int, outputs: int, variant: str) -> None:
        super().__init__()
        self.stride, self.outputs, self.is_around = stride, outputs, variant == "padded"

    def forward(self, features: Tensor) -> Tensor:
        missing = self.outputs - features.shape[1]
        before = missing // 2 if self.is_around else 0
        kept = features[:, :, :: self.stride, :: self.stride]
        return functional.pad(kept, (0, 0, 0, 0, before, missing - before))


class PostActivationBlock(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module], last: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut, self.last = nn.Sequential(*body), nn.Sequential(*shortcut), last

    def forward(self, features: Tensor) -> Tensor:
        return self.last(self.body(features) + self.shortcut(features))


class PreActivationBlock(nn.Module):
    def __init__(
        self, first: list[nn.Module], body: list[nn.Module], shortcut: list[nn.Module], variant: str
    ) -> None:
        super().__init__()
        self.first, self.body = nn.Sequential(*first), nn.Sequential(*body)
        self.shortcut = nn.Sequential(*shortcut)
        self.reads_activated = variant != "raw" if shortcut else variant == "always-activated"

    def forward(self, features: Tensor) -> Tensor:
        activated = self.first(features)
        return self.body(activated) + self.shortcut(activated if self.reads_activated else features)


class Parts:
    """Makes layers out of named tensors, which it shares, and tracks which are left over."""

    def __init__(self, weights: Weights, activation: str) -> None:
        self.weights, self.unused = weights, set(weights)
        self.activation = ACTIVATIONS[activation]

    def has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.weights

    def numbered(self, pattern: str, layer: str, start: int = 0) -> Iterator[str]:
        """`pattern` filled with start, start + 1, ..., for as long as that holds this layer."""
        names = map(pattern.format, count(start))
        return takewhile(lambda name: self.has(f"{name}.{layer}"), names)

    def convolution(
        self, name: str, stride: int = 1, *, inputs: int | None = None, pad_after: bool = False
    ) -> list[nn.Module]:
        """`inputs` reveals groups. `pad_after` pads a strided 3 x 3 kernel as TensorFlow does."""
        weight = self._take(f"{name}.weight", dimensions=4)
        outputs, per_group, kernel, kernel_width = weight.shape
        inputs = inputs or per_group
        groups = inputs // per_group
        if kernel != kernel_width or inputs % per_group or outputs % groups:
            raise MismatchError(f"{name}.weight has shape {tuple(weight.shape)}")
        uneven = pad_after and stride == 2 and kernel == 3
        padding = 0 if uneven else kernel // 2
        layer = nn.Conv2d(inputs, outputs, kernel, stride, padding, groups=groups, device="meta")
        self._fill(layer, name, weight)
        return [nn.ZeroPad2d((0, 1, 0, 1)), layer] if uneven else [layer]

    def norm(self, name: str) -> nn.BatchNorm2d:
        weight = self._take(f"{name}.weight", dimensions=1)
        layer = nn.BatchNorm2d(len(weight), device="meta")
        self._fill(layer, name, weight)
        layer.running_mean = self._take(f"{name}.running_mean", dimensions=1)
        layer.running_var = self._take(f"{name}.running_var", dimensions=1)
        layer.num_batches_tracked = weight.new_zeros((), dtype=torch.long)
        return layer

    def activated_norm(self, name: str) -> list[nn.Module]:
        return [self.norm(name), self.activation()]

    @property
    def head_name(self) -> str:
        return next(filter(self.has, ("linear", "fc", "logits", "fc.1", "classifier")), "fc")

    def head(self, kind: str) -> list[nn.Module]:
        if self.has("fc.0"):
            raise MismatchError("its head has several layers")
        weight = self._take(f"{self.head_name}.weight", dimensions=2)
        layers = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        if kind == "normalized":
            # On the CPU, so that the network has the same weight hash on every device.
            weight = functional.normalize(weight.cpu(), dim=1).to(weight.device)
            layers.append(UnitLength())
        layer = nn.Linear(weight.shape[1], len(weight), device="meta")
        self._fill(layer, self.head_name, weight)
        return [*layers, layer]

    def _fill(self, layer: nn.Module, name: str, weight: Tensor) -> None:
        layer.weight = nn.Parameter(weight, requires_grad=False)
        layer.register_parameter("bias", None)
        if f"{name}.bias" in self.weights or isinstance(layer, nn.BatchNorm2d):
            layer.bias = nn.Parameter(self._take(f"{name}.bias", dimensions=1), requires_grad=False)

    def _take(self, key: str, dimensions: int) -> Tensor:
        if key not in self.weights:
            raise MismatchError(f"{key} is missing")
        tensor = self.weights[key]
        if tensor.ndim != dimensions or not tensor.numel():
            raise MismatchError(f"{key} has shape {tuple(tensor.shape)}")
        self.unused.discard(key)
        return tensor
