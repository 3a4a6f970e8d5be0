"""A classifier under test."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from dawa_core.core.calling import (
    Forward,
    SafeCall,
    as_module,
    device_of,
    named_by,
)
from dawa_core.core.conforming import fitting_widths
from dawa_core.core.habits import Habits, find_habits
from dawa_core.core.layout import Layout
from dawa_core.core.preprocessing import InputShape
from dawa_core.core.published import Published
from dawa_core.core.tensors import as_batch, as_labels, check_range
from dawa_core.support.devices import CPU, computing
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import weight_hash
from dawa_core.support.random_streams import RandomStream

_PROBE_IMAGES = 8


class Defense:
    """An image classifier, and what its outputs mean.

    Args:
        module: A torch module or a function, from raw [0, 1] NCHW images to logits. It is always
            run in eval mode and in float32, and is left as it was found. Of several outputs, the
            one named `logits` is taken, else the first that is as wide as the classes need. It may
            take only one batch size, or give one logit or probability for two classes.
        num_classes: K. It may be left out if `class_names` or `outputs` is given.
        class_names: A name for each class, for pages and reports.
        input_shape: Channels, height and width. With it, other sizes are refused.
        surrogate: A differentiable stand-in. Attacks read the module's logits and follow the
            surrogate's gradient.
        outputs: The class that each output means, or None for one that rejects the input. Left
            out, there are K outputs, or 2K with y+K meaning y.
        smooth: An easier output of the same model, such as an ensemble's mean, for gradient
            attacks to aim at. Only the module itself decides what is broken.
        reset: For a model that remembers its queries: a function that makes it forget them. It is
            called before each query, and so before each verdict.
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
        reset: Callable[[], object] | None = None,
        name: str | None = None,
        published: Published | None = None,
    ) -> None:
        if not callable(module):
            raise DawaError(f"A Defense needs a torch module, not {type(module).__name__}.")
        if reset is not None and not callable(reset):
            raise DawaError("reset must be a function that takes no arguments.")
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
        self.reset, self.published = reset, published
        self.outputs_given = outputs is not None
        self.inner: Defense | None = None
        """The defense that this one was built around, whose layout it has taken over."""
        self._habits: Habits | None = None
        self._stream = RandomStream("defense")

    @classmethod
    def around(cls, inner: "Defense", module: Forward, name: str, **more: Any) -> "Defense":
        """A defense that is built on another, with its classes and its input."""
        outer = cls(module, class_names=inner.class_names, input_shape=inner.input_shape, **more)
        outer.name, outer.inner = name, inner
        return outer

    def __repr__(self) -> str:
        return f"Defense({self.name!r}, num_classes={self.num_classes})"

    @property
    def innermost(self) -> "Defense":
        return self.inner.innermost if self.inner else self

    @property
    def device(self) -> torch.device:
        """Where the module itself is. Attacks may run a copy of it elsewhere."""
        if self._habits is None:
            return device_of(self.module) or CPU
        return device_of(self.module, *self._habits.call.outsiders) or self._habits.call.device

    @property
    def network(self) -> nn.Module:
        """The module, inside whatever makes it give one row of logits for each image."""
        self._call_once_if_possible()
        return self._habits.network if self._habits else self.module

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            self._call_once_if_possible()
        if self._layout is None:
            raise DawaError("The outputs are unknown: give input_shape, or call logits first.")
        return self._layout

    @property
    def has_dummies(self) -> bool:
        return self.layout.has_dummies

    @property
    def weight_hash(self) -> str:
        network, habits = self.network, self._habits
        is_known = habits and habits.named == named_by(self.module)
        outsiders = habits.call.outsiders if habits and is_known else named_by(self.module)
        return weight_hash(nn.ModuleList([network, *outsiders]) if outsiders else network)

    def call(self, images: Tensor) -> SafeCall:
        """The module as a function of images like these. Its habits are learnt only once."""
        if self._habits is None or not self._habits.still_hold_for(self.module):
            probe = images.detach() if len(images) else images.new_zeros(1, *images.shape[1:])
            with computing(images.device):
                given = self._layout if self.outputs_given else None
                widths = fitting_widths(self.num_classes, given)
                habits = find_habits(self.module, probe, widths, self.reset)
            self._check_width(habits.width)
            self._habits = habits
        return self._habits.call

    def logits(self, images: Tensor, stream: RandomStream | None = None) -> Tensor:
        """The model's own logits in float32. Differentiable if the images ask for it."""
        batch = as_batch(images, self.input_shape)
        check_range(batch)
        differentiable = batch.requires_grad and torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(differentiable):
            rows = batch if len(batch) else batch.new_zeros(1, *batch.shape[1:])
            call = replace(self.call(rows), stream=stream or self._stream)
            logits = call.in_batches(rows)[: len(batch)]
        self._check_width(logits.shape[1])
        return logits if images.ndim == 4 else logits[0]

    def predict(self, images: Tensor) -> Tensor:
        """The class of each image's largest logit, or -1 where that output rejects it."""
        with torch.no_grad():
            logits = self.logits(images)
        return self.layout.predict(logits)

    def is_randomized(self, images: Tensor) -> bool:
        """Whether repeated calls on these images differ by more than rounding."""
        call = self.call(images)
        with computing(call.device):
            # One that draws may do so to no effect on some inputs.
            parts = [images[:_PROBE_IMAGES], images[_PROBE_IMAGES:] if call.draws else images[:0]]
            return any(call.varies(part) for part in parts if len(part))

    def checked(self, images: Any, labels: Any) -> tuple[Tensor, Tensor]:
        """The images as NCHW and the labels on their device, or an error that says what is off."""
        batch = as_batch(images, self.input_shape).detach()
        check_range(batch)
        return batch, as_labels(labels, len(batch), self.num_classes).to(batch.device)

    def _call_once_if_possible(self) -> None:
        if self._habits is None and self.input_shape:
            self.call(torch.full((1, *self.input_shape), 0.5, device=self.device))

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
