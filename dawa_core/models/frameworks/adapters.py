"""A Defense from a model that lives in TensorFlow or JAX."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from dawa_core.backends.foreign import Array
from dawa_core.backends.intake import Arranged, Intake, arranged
from dawa_core.backends.jax import JaxModule
from dawa_core.backends.keras import is_keras_2, keras_module
from dawa_core.backends.tensorflow import SessionModule, TensorFlowModule, declared_inputs
from dawa_core.core.conforming import FixedBatch, TwoClasses, agree, fitting_widths
from dawa_core.core.defense import Defense
from dawa_core.core.layout import Layout
from dawa_core.core.preprocessing import InputShape
from dawa_core.support.errors import DawaError
from dawa_core.support.extras import import_extra
from dawa_core.support.hashes import seeded_generator

Outputs = Iterable[int | None] | str | None
Build = Callable[[Array], nn.Module]
"""From an example of the model's input to its back end."""


def from_tensorflow(
    model: Any,
    num_classes: int | None = None,
    class_names: Sequence[str] | None = None,
    input_shape: Sequence[int] | None = None,
    *,
    outputs: Outputs = None,
    channels_last: bool | None = None,
    inputs: Any = None,
    session: Any = None,
    feed: Mapping[Any, Any] | None = None,
    name: str = "TensorFlow model",
) -> Defense:
    """A Defense whose logits and gradients come from TensorFlow.

    Args:
        model: A Keras model or a function, from images in [0, 1] to logits. For TensorFlow 1,
            the tensor of logits.
        num_classes: How many real classes there are, as for `Defense`.
        class_names: Their names, which can stand for `num_classes`.
        input_shape: (channels, height, width), unless the model or its placeholder states it.
        outputs: The class that each output means, as for `Defense`.
        channels_last: Whether the model takes NHWC. Needed only if it runs either way.
        inputs: For TensorFlow 1, the placeholder of the images.
        session: For TensorFlow 1, the session that holds the weights.
        feed: For TensorFlow 1, values for other placeholders, such as `{is_training: False}`.
        name: What reports call it.
    """
    tf = import_extra("tensorflow", "tensorflow")
    layout, widths = _layout_and_widths(num_classes, class_names, outputs)
    build: Build
    if tf.is_tensor(model):
        if inputs is None or session is None:
            raise DawaError("A TensorFlow 1 graph needs inputs=, its placeholder, and session=.")
        build, declared = lambda _: SessionModule(model, inputs, session, feed or {}), [inputs]
    elif isinstance(model, tf.keras.Model) or is_keras_2(model):
        build, declared = partial(keras_module, model, widths=widths), getattr(model, "inputs", [])
    else:
        build, declared = partial(TensorFlowModule, model, widths=widths), declared_inputs(model)
    dimensions = None
    if declared and tf.TensorShape(declared[0].shape).rank:
        dimensions = tf.TensorShape(declared[0].shape).as_list()
    module, shape = _adapted(build, dimensions, input_shape, channels_last, name)
    return _checked(Defense(module, num_classes, class_names, shape, outputs=layout, name=name))


def from_jax(
    function: Callable[[Any], Any],
    num_classes: int | None = None,
    class_names: Sequence[str] | None = None,
    input_shape: Sequence[int] | None = None,
    *,
    outputs: Outputs = None,
    channels_last: bool | None = None,
    name: str = "JAX model",
) -> Defense:
    """A Defense whose logits and gradients come from JAX.

    Args:
        function: From a batch of images in [0, 1] to logits. It is faster under `jax.jit`.
        num_classes: How many real classes there are, as for `Defense`.
        class_names: Their names, which can stand for `num_classes`.
        input_shape: (channels, height, width).
        outputs: The class that each output means, as for `Defense`.
        channels_last: Whether the function takes NHWC. Needed only if it runs either way.
        name: What reports call it.
    """
    layout, widths = _layout_and_widths(num_classes, class_names, outputs)
    build = partial(JaxModule, function, widths=widths)
    module, shape = _adapted(build, None, input_shape, channels_last, name)
    return _checked(Defense(module, num_classes, class_names, shape, outputs=layout, name=name))


def _layout_and_widths(
    num_classes: int | None, class_names: Sequence[str] | None, outputs: Outputs
) -> tuple[Layout | None, tuple[int, ...]]:
    layout = None if outputs is None else Layout.of(outputs)
    return layout, fitting_widths(num_classes if class_names is None else len(class_names), layout)


def _adapted(
    build: Build,
    declared: Sequence[int | None] | None,
    input_shape: Sequence[int] | None,
    channels_last: bool | None,
    name: str,
) -> tuple[nn.Module, Sequence[int]]:
    """The model as a module that takes NCHW, and its input shape."""
    stated = None if declared is None else Intake.declared(declared, name)
    if input_shape is not None and len(input_shape) == 3:
        given = Intake.declared([None, *input_shape], name)
    elif stated is not None and stated.size and input_shape is None:
        given = stated
    else:
        raise DawaError(f"The {name} needs input_shape=(channels, height, width), as (3, 32, 32).")
    shape = InputShape(
        (given.channels, *(given.size or ())), InputShape(input_shape or ()).preprocessing
    )
    orders = ["NHWC", "NCHW"]
    if channels_last is not None:
        orders = ["NHWC" if channels_last else "NCHW"]
    elif stated is not None or given.order == "NHWC":
        orders = [(stated or given).order]

    probe, working, errors = torch.rand(2, *shape, generator=seeded_generator("probe")), [], []
    for order in orders:
        module = build(arranged(probe, order).numpy())
        module = Arranged(
            FixedBatch(module, stated.batch) if stated and stated.batch else module, order
        )
        try:
            working.append((module, module(probe)))
        except RuntimeError as error:
            errors.append(f"As {order}: {error}")
    if not working:
        raise DawaError(f"The {name} fails on images of shape {tuple(shape)}. {' '.join(errors)}")
    # Flattening hides the order, and the wrong one would scramble every image.
    if len(working) == 2 and not agree(working[0][1], working[1][1], 1e-5):
        raise DawaError(
            f"The {name} runs with the channels first and with the channels last. "
            "Say which it was trained on, with channels_last=True or channels_last=False."
        )
    module, logits = working[0]
    return TwoClasses(module, probe) if logits.shape[1] == 1 else module, shape


def _checked(defense: Defense) -> Defense:
    """Fails here, and not in the middle of a run, if the classes do not fit."""
    defense.predict(torch.full(defense.input_shape or (), 0.5, device="cpu"))
    return defense
