"""The Keras back end, on whichever framework Keras itself runs."""

import hashlib
import importlib.util
import os
from collections.abc import Collection
from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from dawa_core.backends.foreign import Array
from dawa_core.backends.jax import JaxModule
from dawa_core.backends.tensorflow import TensorFlowModule
from dawa_core.core.conforming import logits_in
from dawa_core.support.extras import import_extra


def import_keras() -> Any:
    if importlib.util.find_spec("tensorflow") is None:  # Which Keras asks for unless it is told.
        os.environ.setdefault("KERAS_BACKEND", "torch")
    return import_extra("keras", "keras")


def is_keras_2(model: Any) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(model).__mro__)


def keras_module(model: Any, example: Array, widths: Collection[int]) -> nn.Module:
    framework = "tensorflow" if is_keras_2(model) else import_keras().config.backend()
    function = partial(model, training=False)
    if framework == "torch":
        return _KerasOnTorch(model, widths)
    if framework == "jax":
        return JaxModule(import_extra("jax", "jax").jit(function), example, widths)
    tf = import_extra("tensorflow", "tensorflow")
    compiled = tf.function(lambda images: function(images), reduce_retracing=True)
    return TensorFlowModule(compiled, example, widths)


class _KerasOnTorch(nn.Module):
    """Keras chooses its own device, so its layers are kept from torch's sight."""

    def __init__(self, model: Any, widths: Collection[int]) -> None:
        super().__init__()
        self.widths = widths
        self.function = partial(model.requires_grad_(False), training=False)
        weights = b"".join(weight.tobytes() for weight in model.get_weights())
        self.weight_hash = hashlib.sha256(weights).hexdigest()

    def forward(self, images: Tensor) -> Tensor:
        return logits_in(self.function(images), self.widths).to(images.device)

    def __deepcopy__(self, memo: object) -> Self:
        return self
