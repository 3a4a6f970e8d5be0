"""A model as it was found, as plain data: input, pre-processing, core and post-processing."""

import math
from dataclasses import dataclass

from dawa_core.audit.opening.decisions import Decisions
from dawa_core.audit.opening.shadow import Shadow
from dawa_core.audit.opening.view import Core
from dawa_core.support.text import counted

# They only move or rescale values, and would crowd out the steps that tell what a model does.
_BOOKKEEPING = {
    *("to", "type", "float", "cpu", "contiguous", "clone", "copy", "getitem", "setitem", "view"),
    *("reshape", "flatten", "unflatten", "permute", "transpose", "squeeze", "unsqueeze", "expand"),
    *("stack", "cat", "unbind", "requires_grad", "view_as", "expand_as", "alias", "T", "iter"),
}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "clamp", "clip"}
_PLAIN_WORDS = {
    **dict.fromkeys(("numpy", "array", "tolist", "dlpack"), "NumPy"),
    **dict.fromkeys(("gt", "ge", "lt", "le"), "threshold"),
    **dict.fromkeys(("randn_like", "rand_like"), "noise"),
    "data": "detach",
    "backward": "backward pass",
}
_MOST_STEPS = 5


@dataclass(frozen=True)
class Anatomy:
    input_shape: tuple[int, ...]
    before: tuple[str, ...]
    """The torch operations of the pre-processing, each once."""
    core_input: tuple[int, ...]
    cores: int
    layers: int
    weights: int
    """In those layers, without biases and norms."""
    calls: int
    """How many times a core sees each image in one pass."""
    core_outputs: int
    after: tuple[str, ...]
    outputs: int
    voters: int = 1
    """How many heads, or calls of one, have a say in the answer."""
    gates: int = 0
    """How many scores are compared with a threshold that can change the answer."""

    @property
    def core_in_words(self) -> str:
        size = counted(self.layers, "layer")
        return f"a network of {size}" if self.cores == 1 else f"{self.cores} heads on {size}"


def describe(shadow: Shadow, core: Core, outputs: int, decisions: Decisions | None) -> Anatomy:
    layers = {head.layer for head in core.heads}
    readouts = [each for each in shadow.readouts if each.layer in layers or not layers]
    inside = {layer for each in readouts for layer in each.mark.layers}
    # The steps between two calls prepare the second.
    before, position, shape = [], 0, tuple(shadow.images.shape[1:])
    for readout in readouts:
        entered, shape = readout.mark.entry or (position, shape)
        before += [
            shadow.steps[n] for n in range(position, entered) if n not in shadow.past_a_layer
        ]
        position = readout.step + 1
    return Anatomy(
        input_shape=tuple(shadow.images.shape[1:]),
        before=_telling(before),
        core_input=shape,
        cores=max(1, len(core.heads)),
        layers=len(inside),
        weights=sum(math.prod(shape) for shape, _ in inside),
        calls=core.rows.each,
        core_outputs=readouts[0].scores.shape[1] if layers else outputs,
        after=_telling(shadow.steps[position:]),
        outputs=outputs,
        voters=len(decisions.voters) if decisions else 1,
        gates=decisions.gate_count if decisions else 0,
    )


def _telling(steps: list[str]) -> tuple[str, ...]:
    names = [_PLAIN_WORDS.get(name, name) for name in steps if name not in _BOOKKEEPING]
    telling = list(dict.fromkeys(name for name in names if name not in _ARITHMETIC))
    if len(telling) > _MOST_STEPS:
        return (*telling[: _MOST_STEPS - 1], "…")
    return tuple(telling) or (("arithmetic",) if names else ())
