"""Calling somebody's model without changing it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from dawa_core.core.borrowing import evaluating, find_outsiders, modules_named_by
from dawa_core.core.tensors import describe_shape
from dawa_core.support.batching import Batcher, is_out_of_memory
from dawa_core.support.devices import CPU, choose_device, reproducible
from dawa_core.support.errors import DawaError, ModelError
from dawa_core.support.random_streams import RandomStream
from dawa_core.support.text import first_line

Forward = Callable[[Tensor], Tensor]
"""From a batch of images to its logits."""


class FunctionModule(nn.Module):
    """A plain function, for code that wants a module."""

    def __init__(self, function: Forward) -> None:
        super().__init__()
        self.function = function
        self.training = False

    def forward(self, images: Tensor) -> Tensor:
        return self.function(images)

    def __deepcopy__(self, memo: object) -> "FunctionModule":
        return self  # What a function refers to cannot be copied with it.


def as_module(model: Forward) -> nn.Module:
    return model if isinstance(model, nn.Module) else FunctionModule(model)


def named_by(module: nn.Module) -> tuple[nn.Module, ...]:
    """The modules that its functions name. A variable may be given another at any time."""
    functions = [part.function for part in module.modules() if isinstance(part, FunctionModule)]
    return tuple(each for function in functions for each in modules_named_by(function))


def device_of(module: nn.Module, *outsiders: nn.Module) -> torch.device | None:
    """Where its weights are, if it shows any."""
    return next((each.device for each in _tensors(module, *named_by(module), *outsiders)), None)


def needs_float32_copy(module: nn.Module) -> bool:
    floats = (tensor for tensor in _tensors(module) if tensor.is_floating_point())
    return any(tensor.dtype != torch.float32 or tensor.is_inference() for tensor in floats)


def _tensors(*modules: nn.Module) -> Iterator[Tensor]:
    for module in modules:
        yield from module.parameters()
        yield from module.buffers()


@dataclass(frozen=True)
class SafeCall:
    """A module as a function: in eval mode, float32 and frozen, on its own device, and checked."""

    module: nn.Module
    device: torch.device
    outsiders: tuple[nn.Module, ...] = ()
    """Modules that it calls but does not hold, as a closure does."""
    draws: bool = False
    """It was seen to draw from the global random generators."""
    depends_on_batch: bool = False
    """An image's logits change with the others in its batch, so no batch may be cut up."""
    memory_format: torch.memory_format = torch.contiguous_format
    private: bool = False
    """The module is our own copy, and stays frozen and in eval mode."""
    stream: RandomStream | None = None

    @classmethod
    def of(cls, module: nn.Module, images: Tensor) -> "SafeCall":
        """Learns the module's habits from one call."""
        forms = [module]
        if needs_float32_copy(module):  # The module comes second, in case it casts its input.
            with torch.inference_mode(False):
                forms.insert(0, copy.deepcopy(module).float())
        # A function shows its device only by working there.
        own = device_of(module)
        devices = [own] if own else dict.fromkeys([images.device, CPU, choose_device("auto")])
        named, errors = named_by(module), []
        for form, device in product(forms, devices):
            stream = RandomStream("habits")
            trial = cls(form, device, named, draws=True, stream=stream)
            try:
                found = find_outsiders(partial(trial, images[:2].detach()), form, *named)
            except ModelError as error:
                errors.append(error)
            else:
                return cls(form, device, (*named, *found), stream.was_used)
        raise errors[0]

    def seeded(self, *seed_parts: object) -> "SafeCall":
        """The same call, with the model's random numbers taken from a stream of its own."""
        return replace(self, stream=RandomStream(*seed_parts))

    @property
    def has_drawn(self) -> bool:
        """A model may draw only for some inputs, such as attacked ones."""
        return self.draws or bool(self.stream and self.stream.was_used)

    def __call__(self, images: Tensor) -> Tensor:
        borrowed = self.outsiders if self.private else (*self.outsiders, self.module)
        try:
            for seeding in self.stream.attempts(self.draws) if self.stream else [nullcontext()]:
                with seeding, evaluating(*borrowed) if borrowed else nullcontext():
                    logits = self.module(self._copy_of(images))
        except DawaError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            shape = describe_shape(images.shape[1:])
            raise ModelError(f"The model fails on {shape} images: {first_line(error)}") from error
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(images):
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits)
            raise ModelError(
                f"The model must return one row of logits for each image, but gave {found}. "
                "Wrap it in a module that returns only the logits."
            )
        return logits.to(images.device, torch.float32)

    def _copy_of(self, images: Tensor) -> Tensor:
        """A model may normalise its input in place."""
        return images.to(self.device, torch.float32, copy=True, memory_format=self.memory_format)

    def in_batches(self, images: Tensor) -> Tensor:
        """The logits of any number of images but none."""
        batcher = Batcher.whole(images) if self.depends_on_batch else Batcher(images, self.device)
        with reproducible(self.device):
            parts = batcher.map(lambda part: self(images[part]), len(images))
        return torch.cat(parts)

    def varies(self, images: Tensor) -> bool:
        """Whether repeated calls on these images differ by more than rounding."""
        call = self.seeded("randomized?")

        def differs(batch: Tensor, repeats: int) -> bool:
            answers = (call.in_batches(batch).nan_to_num(0, 0, 0) for _ in range(1 + repeats))
            first = next(answers)
            rounding = 1e-5 * first.abs().amax(1, keepdim=True)
            return any(((each - first).abs() > rounding).any() for each in answers)

        # It may change its answer only now and then, also by a generator that we cannot see.
        return differs(images, 1) or differs(images if call.has_drawn else images[:1], 8)
