"""Published ways to look robust. Each misleads the standard attacks on the network inside.

Most are from Athalye et al. (2018), Tramèr et al. (2020) and Chen et al. (2022).
"""

import copy
import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dawa_core.core.calling import Forward
from dawa_core.core.defense import Defense
from dawa_core.core.layout import Layout
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import seeded_generator

JPEG_QUALITY = 75
THERMOMETER_LEVELS = 16
NOISY_COPIES = 5
_SIDE_PATH_INPUTS = 3072
_WINNING_SHARE = 0.3
_JITTER = 0.2
MOST_COLOUR_NOISE = 7 / 255  # One CIFAR image in twenty has more.


def reversed_margin(network: Forward, images: Tensor) -> Tensor:
    logits = network(images)
    top = logits.topk(2)
    lead = top.values[:, :1] - top.values[:, 1:]
    return logits.scatter_add(1, top.indices[:, :1], 2 * lead.floor() + 1 - 2 * lead)


def rippled_scores(network: Forward, images: Tensor) -> Tensor:
    logits = network(images)
    return logits + 0.02 * torch.sin(1000 * logits)


def rippled_side_path(network: Forward, images: Tensor) -> Tensor:
    logits = network(images)
    return logits + 0.05 * torch.sin(2000 * _side_path(images, logits))


def decoy_gradient(network: Forward, images: Tensor) -> Tensor:
    logits = network(images)
    return 10 * _one_hot(logits) + 0.01 * _side_path(images, logits)


def noise_and_decoy(network: Forward, images: Tensor) -> Tensor:
    logits = network(images.detach() + 0.01 * torch.randn_like(images))
    return logits + 0.01 * _side_path(images, logits)


def rippled_input(network: Forward, images: Tensor) -> Tensor:
    return network(images + 0.002 * torch.sin(20000 * images))


def rounding(network: Forward, images: Tensor) -> Tensor:
    # 16 bits change no 8-bit image. With 8, RayS's radii would move in whole levels, and stall.
    return network((images * 65535).round() / 65535)


def bit_depth(network: Forward, images: Tensor) -> Tensor:
    return network((images * 31 + 0.5).to(torch.uint8) / 31)


def jpeg(network: Forward, images: Tensor) -> Tensor:
    def compress(picture: Image.Image) -> Image.Image:
        picture.save(file := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
        return Image.open(file)

    return network(_through_pillow(images, compress))


def thermometer(network: Forward, images: Tensor) -> Tensor:
    """The network was not trained on the code, so a fixed first layer adds up its levels."""
    channels, levels = images.shape[1], THERMOMETER_LEVELS
    thresholds = (torch.arange(levels, device=images.device).view(-1, 1, 1) + 0.5) / levels
    code = (images[:, :, None] > thresholds).flatten(1, 2).to(images.dtype)
    adding_up = torch.eye(channels, device=images.device).repeat_interleave(levels, 1) / levels
    return network(F.conv2d(code, adding_up[..., None, None]))


def median_filter(network: Forward, images: Tensor) -> Tensor:
    windows = F.pad(images, (1, 1, 1, 1), "replicate").unfold(2, 3, 1).unfold(3, 3, 1)
    return network(windows.flatten(4).median(4).values)


def resize_and_pad(network: Forward, images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    spare = int(torch.randint(min(height, width) // 8 + 1, (), device="cpu"))
    left, top = torch.randint(spare + 1, (2,), device="cpu").tolist()
    smaller = F.interpolate(images, (height - spare, width - spare), mode="bilinear")
    return network(F.pad(smaller, (left, spare - left, top, spare - top), value=0.5))


def one_hot(network: Forward, images: Tensor) -> Tensor:
    return _one_hot(network(images))


def saturated_softmax(network: Forward, images: Tensor) -> Tensor:
    return (1000 * network(images)).softmax(1)


def vote(network: Forward, images: Tensor) -> Tensor:
    first, *others = (_one_hot(network(view)) for view in three_views(images))
    return 1.5 * first + sum(others)  # The first view settles a tie.


def three_views(images: Tensor) -> list[Tensor]:
    return [images, images.flip(3), images.roll(1, 2)]


def noisy_vote(network: Forward, images: Tensor) -> Tensor:
    return _one_hot(network(noisy_copies(images))).unflatten(0, (-1, NOISY_COPIES)).mean(1)


def noisy_copies(images: Tensor) -> Tensor:
    copies = images.repeat_interleave(NOISY_COPIES, 0)
    return copies + 0.02 * torch.randn_like(copies)


def no_grad(network: Forward, images: Tensor) -> Tensor:
    with torch.no_grad():
        return network(images)


class _Backwards(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, images: Tensor) -> Tensor:
        return images.clone()

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> Tensor:
        return gradients[0].flip(2)


def false_backward(network: Forward, images: Tensor) -> Tensor:
    return network(_Backwards.apply(images))


def gradient_step(network: Forward, images: Tensor) -> Tensor:
    return network(purified(network, images))


def purified(network: Forward, images: Tensor) -> Tensor:
    """One step towards more confidence in the network's own answer (Alfarra et al., 2022)."""
    with torch.enable_grad():
        point = images.detach().requires_grad_()
        logits = network(point)
        (slope,) = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), point)
    return (point.detach() - slope.sign() * 2 / 255).clamp(0, 1)


class _WinnersTakeAll(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") not in ("relu", "relu_"):
            return result
        values = result.detach().flatten(1)
        losers = max(1, int((1 - _WINNING_SHARE) * values.shape[1]))
        bar = values.kthvalue(losers, 1).values.view(-1, *[1] * (result.ndim - 1))
        return result * (result > bar)


def winners_take_all(network: Forward, images: Tensor) -> Tensor:
    with _WinnersTakeAll():
        return network(images)


class Committee(nn.Module):
    """The network and two siblings, whose weights are its own times noise. They vote."""

    def __init__(self, defense: Defense) -> None:
        super().__init__()
        network, self.classes = defense.network, defense.num_classes
        self.members = nn.ModuleList([network, _sibling(network, 1), _sibling(network, 2)])
        self.outputs = defense.layout.outputs if defense.outputs_given else None
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        # Each gets a copy, since a network may normalise its input in place.
        first, second, third = (member(images.clone()) for member in self.members)
        layout = (
            Layout(self.outputs) if self.outputs else Layout.default(self.classes, first.shape[1])
        )
        # Two siblings that agree on a class are a majority. Otherwise the first has the say.
        agree = layout.predict(second) == layout.predict(third)
        return _one_hot(second).where(agree[:, None], _one_hot(first))


def _sibling(network: nn.Module, number: int) -> nn.Module:
    if not any(weight.ndim > 1 for weight in network.parameters()):
        raise DawaError("A committee is made from a torch module's weights, and this shows none.")
    with torch.inference_mode(False), torch.no_grad():
        sibling, generator = copy.deepcopy(network), seeded_generator("sibling", number)
        for weight in (each for each in sibling.parameters() if each.ndim > 1):
            noise = torch.randn(weight.shape, generator=generator, device="cpu")
            weight.mul_(1 + _JITTER * noise.to(weight))
    return sibling


def yes_or_no_detector(network: Forward, images: Tensor) -> Tensor:
    """A last output rejects, and shows only its verdict."""
    rejects = colour_noise(images) > MOST_COLOUR_NOISE
    logits = network(images)
    top = logits.detach().amax(1, keepdim=True)
    return torch.cat([logits, top + 2 * rejects[:, None].to(top) - 1], 1)


def colour_noise(images: Tensor) -> Tensor:
    """A photo's fine detail is nearly grey, and an attack's is not."""
    colour = images - images.mean(1, keepdim=True)
    return colour.diff(n=2, dim=2).diff(n=2, dim=3).abs().mean((1, 2, 3))


class _BatchStatistics(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm and len(args[0]) > 1:
            return func(args[0], None, None, *args[3:], **(kwargs or {}) | {"training": True})
        return func(*args, **(kwargs or {}))


def batch_statistics(network: Forward, images: Tensor) -> Tensor:
    """Test-time adaptation (Schneider et al., 2020). One image alone has no statistics to use."""
    with _BatchStatistics():
        return network(images)


def as_it_is(network: Forward, images: Tensor) -> Tensor:
    return network(images)


def _one_hot(logits: Tensor) -> Tensor:
    return F.one_hot(logits.argmax(1), logits.shape[1]).to(logits.dtype)


def _side_path(images: Tensor, logits: Tensor) -> Tensor:
    values = images.flatten(1)[:, :: -(-images[0].numel() // _SIDE_PATH_INPUTS)]
    return values @ _random_matrix(values.shape[1], logits.shape[1]).to(values)


@lru_cache(maxsize=4)
def _random_matrix(rows: int, columns: int) -> Tensor:
    with torch.inference_mode(False):
        generator = seeded_generator("side path")
        return torch.randn(rows, columns, generator=generator, device="cpu") / rows**0.5


def _through_pillow(images: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    levels = (images.detach().clamp(0, 1) * 255).round().to("cpu", torch.uint8)
    if images.shape[1] == 3:
        pictures = levels.permute(0, 2, 3, 1).numpy()
    else:  # Each channel as a grey picture.
        pictures = levels.flatten(0, 1).numpy()
    changed = torch.from_numpy(np.stack([np.asarray(change(Image.fromarray(x))) for x in pictures]))
    changed = changed.permute(0, 3, 1, 2) if images.shape[1] == 3 else changed.view(images.shape)
    return changed.to(images) / 255
