"""Fusing batch norm into the convolution before it, in any module.

The pairs are found by running the module once. torch.fx would fail on control flow, and it
patches `nn.Module` for the whole process while it traces, which breaks other threads.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

LayerPair = tuple[str, str]


def find_fusable_pairs(module: nn.Module, probe: Tensor) -> list[LayerPair]:
    """Names of each (convolution, batch norm) where the norm alone reads the convolution."""
    names = {layer: name for name, layer in module.named_modules()}
    calls: Counter[nn.Module] = Counter()
    convolution_of: dict[Any, nn.Module] = {}
    candidates: list[tuple[nn.Module, nn.Module, Any]] = []

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls[layer] += 1
        if isinstance(layer, nn.Conv2d):
            convolution_of[output.grad_fn] = layer
        elif inputs and layer.running_var is not None:
            node = inputs[0].grad_fn
            if node is not None and node in convolution_of:
                candidates.append((convolution_of[node], layer, node))

    # Exact types only: a subclass may do more in its forward pass.
    watched = [layer for layer in names if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(watch) for layer in watched]
    try:
        with torch.enable_grad():
            readers = _count_readers(module(probe.detach().requires_grad_().clone()))
    finally:
        for hook in hooks:
            hook.remove()
    return [
        (names[convolution], names[norm])
        for convolution, norm, node in candidates
        if calls[convolution] == calls[norm] == readers[node] == 1
    ]


def fuse_pairs(module: nn.Module, pairs: list[LayerPair]) -> nn.Module:
    """Fuse each norm's running statistics into its convolution, in place."""
    for pair in pairs:
        convolution = module.get_submodule(pair[0])
        convolution.weight, convolution.bias = fused_weights(module, pair)
        module.set_submodule(pair[1], nn.Identity())
    return module


def fused_weights(module: nn.Module, pair: LayerPair) -> tuple[nn.Parameter, nn.Parameter]:
    """The weight and bias of one convolution that does the work of both layers."""
    convolution: Any = module.get_submodule(pair[0])
    norm: Any = module.get_submodule(pair[1])
    return fuse_conv_bn_weights(
        convolution.weight,
        convolution.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )


def _count_readers(output: Tensor) -> Counter[Any]:
    """How many operations read each node of the autograd graph."""
    readers: Counter[Any] = Counter()
    waiting = [output.grad_fn] if output.grad_fn else []
    while waiting:
        for node, _ in waiting.pop().next_functions:
            readers[node] += 1
            if node is not None and readers[node] == 1:
                waiting.append(node)
    return readers
