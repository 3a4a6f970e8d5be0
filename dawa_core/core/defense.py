"""A classifier under test."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from dawa_core.core.calling import Forward, SafeCall, as_module, device_of, habits_of
from dawa_core.core.conforming import conformed
from dawa_core.core.layout import Layout
from dawa_core.core.preprocessing import InputShape
from dawa_core.core.published import Published
from dawa_core.core.tensors import as_batch, as_labels, check_range, working_copy
from dawa_core.support.batching import Batcher
from dawa_core.support.devices import CPU, reproducible
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import weight_hash
from dawa_core.support.random_streams import RandomStream

_PROBE_IMAGES = 8


class Defense:
    """An image classifier, and what its outputs mean.

    Args:
        module: A torch module or a function, from raw [0, 1] NCHW images to logits. It is always
            run in eval mode and in float32, and is left as it was found. It may return the logits
            first in a tuple or under the name `logits`, take only one batch size, or give one
            logit or probability for two classes.
        num_classes: K. It may be left out if `class_names` or `outputs` is given.
        class_names: A name for each class, for pages and reports.
        input_shape: Channels, height and width. With it, other sizes are refused.
        surrogate: A differentiable stand-in. Attacks read the module's logits and follow the
            surrogate's gradient.
        outputs: The class that each output means, or None for one that rejects the input. Left
            out, there are K outputs, or 2K with y+K meaning y.
        smooth: An easier output of the same model, such as an ensemble's mean, for gradient
            attacks to aim at. Only the module itself decides what is broken.
        name: For pages and reports.
        published: Somebody else's figures for this model, which reports set beside their own.
    """

    def __init__(
        self,
        module: Forward,
        num_classes: int | None = None,
        class_names: Sequence[str] | None = None,
        input_shape: Sequence[int] | None = None,
        surrogate: Forward | None = None,
        *,
        outputs: Iterable[int | None] | Layout | str | None = None,
        smooth: Forward | None = None,
        name: str | None = None,
        published: Published | None = None,
    ) -> None:
        if not callable(module):
            raise DawaError(f"A Defense needs a torch module, not {type(module).__name__}.")
        self._layout = layout = None if outputs is None else Layout.of(outputs)
        if num_classes is None and class_names is not None:
            num_classes = len(class_names)
        if num_classes is None and layout:
            num_classes = layout.num_classes
        if not isinstance(num_classes, int | Integral) or int(num_classes) < 2:
            raise DawaError(f"num_classes must be a whole number, 2 or more, not {num_classes!r}.")
        if class_names is not None and len(class_names) != num_classes:
            raise DawaError(f"There are {len(class_names)} class names for {num_classes} classes.")
        if layout and layout.num_classes != num_classes:
            raise DawaError(f"outputs names {layout.num_classes} classes, not {num_classes}.")
        if input_shape is not None and len(input_shape) != 3:
            raise DawaError(f"input_shape must be (channels, height, width), not {input_shape}.")
        self.module: nn.Module = as_module(module)
        self.num_classes = int(num_classes)
        names = range(self.num_classes) if class_names is None else class_names
        self.class_names = [str(name) for name in names]
        self.input_shape = None if input_shape is None else InputShape(input_shape)
        self.surrogate = None if surrogate is None else as_module(surrogate)
        self.smooth = None if smooth is None else as_module(smooth)
        self.name = name or type(module).__name__
        self.published = published
        self.outputs_given = outputs is not None
        self._conforms = False
        self._stream = RandomStream("defense")

    def __repr__(self) -> str:
        return f"Defense({self.name!r}, num_classes={self.num_classes})"

    @property
    def device(self) -> torch.device:
        """Where the module itself is. Attacks may run a copy of it elsewhere."""
        return device_of(self.module) or CPU

    @property
    def layout(self) -> Layout:
        if self._layout is None and self.input_shape:
            self.logits(torch.full(self.input_shape, 0.5, device=self.device))
        if self._layout is None:
            raise DawaError("The outputs are unknown: give input_shape, or call logits first.")
        return self._layout

    @property
    def has_dummies(self) -> bool:
        return self.layout.has_dummies

    @property
    def draws_random_numbers(self) -> bool:
        """Whether any call so far has used a global random generator."""
        return habits_of(self.module).draws_random_numbers

    @property
    def weight_hash(self) -> str:
        outsiders = habits_of(self.module).outsiders
        return weight_hash(nn.ModuleList([self.module, *outsiders]) if outsiders else self.module)

    def logits(self, images: Tensor, stream: RandomStream | None = None) -> Tensor:
        """The model's own logits in float32. Differentiable if the images ask for it."""
        batch = as_batch(images, self.input_shape)
        check_range(batch)
        differentiable = batch.requires_grad and torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
            rows = batch if len(batch) else batch.new_zeros(1, *batch.shape[1:])
            self._conform(rows)
            call = SafeCall(self.module, stream or self._stream)
            device = call.device or rows.device
            with reproducible(device):
                parts = Batcher(rows, device).map(lambda part: call(rows[part]), len(rows))
            logits = torch.cat(parts)[: len(batch)]
        self._check_width(logits.shape[1])
        return logits if images.ndim == 4 else logits[0]

    def predict(self, images: Tensor) -> Tensor:
        """The class of each image's largest logit, or -1 where that output rejects it."""
        with torch.no_grad():
            logits = self.logits(images)
        return self.layout.predict(logits)

    def is_randomized(self, images: Tensor) -> bool:
        """Whether repeated calls on these images differ by more than rounding."""
        if self._varies(working_copy(images[:_PROBE_IMAGES], images.device)):
            return True
        # It may draw only for some inputs.
        rest = images[_PROBE_IMAGES:].detach()
        return self.draws_random_numbers and len(rest) > 0 and self._varies(rest)

    def checked(self, images: Any, labels: Any) -> tuple[Tensor, Tensor]:
        """The images as NCHW and the labels on their device, or an error that says what is off."""
        batch = as_batch(images, self.input_shape).detach()
        check_range(batch)
        return batch, as_labels(labels, len(batch), self.num_classes).to(batch.device)

    def _conform(self, images: Tensor) -> None:
        if not self._conforms:
            with reproducible(images.device):
                self.module, self._conforms = conformed(self.module, images), True

    def _varies(self, images: Tensor) -> bool:
        stream = RandomStream("randomized?")
        first = self.logits(images, stream).nan_to_num(0, 0, 0)
        rounding = 1e-5 * first.abs().amax(1, keepdim=True)
        # A model that draws may change its answer only now and then.
        repeats = (self.logits(images, stream) for _ in range(8 if stream.was_used else 1))
        return any(
            ((other.nan_to_num(0, 0, 0) - first).abs() > rounding).any() for other in repeats
        )

    def _check_width(self, width: int) -> None:
        if not self.outputs_given and (self._layout is None or self._layout.width != width):
            self._layout = Layout.default(self.num_classes, width)
        elif self.layout.width != width:
            raise DawaError(
                f"The model gives {width} outputs, but outputs= lists {self.layout.width}."
            )


def require_defense(defense: object) -> None:
    if not isinstance(defense, Defense):
        raise DawaError(
            f"Expected a Defense, not {type(defense).__name__}. "
            "Use Defense(module, num_classes=...) or load_defense(name)."
        )
