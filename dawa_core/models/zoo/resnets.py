"""The zoo's ResNets, which are as deep and wide as their tensors."""

import re

from torch import Tensor, nn

from dawa_core.models.checkpoints.families import find_family, from_family
from dawa_core.models.checkpoints.layers import (
    MismatchError,
    Parts,
    PostActivationBlock,
    PreActivationBlock,
)
from dawa_core.models.checkpoints.weights import Weights


def of_family(
    weights: Weights,
    family: str,
    keys: str,
    activation: str = "relu",
    shortcut: str = "activated",
    head: str = "linear",
) -> nn.Module:
    """From the tensors that match `keys`. RobustBench too passes over what training left behind."""
    own = {key: tensor for key, tensor in weights.items() if re.match(keys, key)}
    found = find_family(own)
    architecture = from_family(own, found) if found else None
    if architecture is None or not architecture.name.startswith(family):
        raise MismatchError(f"it has not the keys of a {family}")
    return architecture.build(
        {"activation": activation, "shortcut": shortcut, "head": head, "stem": "plain"}
    )


def wide_resnet(weights: Weights, head: str = "linear") -> nn.Module:
    last = r"fc\." if head == "linear" else r"fc\.weight"
    return of_family(weights, "TRADES WideResNet", rf"(conv1|block\d|bn1)\.|{last}", head=head)


def deepmind_wide_resnet(weights: Weights) -> nn.Module:
    keys = r"(init_conv|batchnorm|logits)\.|layer\.(?!.*\.se\.)"
    return of_family(weights, "DeepMind WideResNet", keys, activation="swish")


def pssilu_wide_resnet(weights: Weights) -> nn.Module:
    """Dai et al. (2021) learn one activation for the whole network."""
    if not {"activation.alpha", "activation.beta"} <= weights.keys():
        raise MismatchError("activation.alpha is missing")
    learnt = _ShiftedSiLU(weights["activation.alpha"], weights["activation.beta"])
    network = wide_resnet({key: each for key, each in weights.items() if "activation" not in key})
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.ReLU):
            network.set_submodule(name, learnt)
    return network


def ra_wide_resnet(weights: Weights) -> nn.Module:
    """Peng et al. (2023) end each of DeepMind's blocks with a squeeze and excitation."""
    network, parts = deepmind_wide_resnet(weights), Parts(weights, "swish")
    names = [
        block
        for stage in parts.numbered("layer.{}.block", "0.conv_0")
        for block in parts.numbered(stage + ".{}", "conv_0")
    ]
    blocks = [layer for layer in network.children() if isinstance(layer, PreActivationBlock)]
    for name, block in zip(names, blocks, strict=True):
        block.body.append(_Excitation(parts, f"{name}.se"))
    return network


def ra_resnet(weights: Weights) -> nn.Module:
    """Their network for ImageNet, in which a bottleneck's first convolution has no norm."""
    parts = Parts(weights, "swish")
    layers = [*parts.convolution("stem.stem.stem.0", 2), parts.norm("stem.stem.stem.1"), nn.ReLU()]
    for stage in range(1, 5):
        blocks = parts.numbered(f"stages.stage{stage}.stage{stage}-block{{}}", "F.a.0")
        for number, block in enumerate(blocks):
            stride = 1 if number else 2
            body = [*parts.convolution(f"{block}.F.a.0"), nn.SiLU()]
            narrow = len(weights[f"{block}.F.a.0.weight"])
            body += parts.convolution(f"{block}.F.b.0", stride, inputs=narrow)
            body += [*parts.activated_norm(f"{block}.F.b.1"), _Excitation(parts, f"{block}.F.se")]
            body += [*parts.convolution(f"{block}.F.c.0"), parts.norm(f"{block}.F.c.1")]
            shortcut: list[nn.Module] = []
            if number == 0:
                shortcut += parts.convolution(f"{block}.proj.0", stride)
                shortcut.append(parts.norm(f"{block}.proj.1"))
            layers.append(PostActivationBlock(body, shortcut, nn.SiLU()))
    return nn.Sequential(*layers, *parts.head("linear"))


class _ShiftedSiLU(nn.Module):
    slope: Tensor
    shift: Tensor

    def __init__(self, alpha: Tensor, beta: Tensor) -> None:
        super().__init__()
        self.register_buffer("slope", alpha.abs())
        self.register_buffer("shift", beta.abs())

    def forward(self, features: Tensor) -> Tensor:
        return features * ((self.slope * features).sigmoid() - self.shift) / (1 - self.shift)


class _Excitation(nn.Module):
    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__()
        squeeze, excite = parts.convolution(f"{name}.fc1"), parts.convolution(f"{name}.fc2")
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), *squeeze, nn.ReLU(), *excite)

    def forward(self, features: Tensor) -> Tensor:
        return features * self.gate(features).sigmoid()
