"""The JAX back end."""

import hashlib
import uuid
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from dawa_core.backends.foreign import Array, ForeignModule, Pullback
from dawa_core.core.conforming import logits_in
from dawa_core.support.extras import import_extra


class JaxModule(ForeignModule):
    """The function runs as it was given: compiling it would freeze what it draws in Python."""

    def __init__(
        self, function: Callable[[Any], Any], example: Array, widths: Collection[int]
    ) -> None:
        super().__init__()
        self.jax = import_extra("jax", "jax")
        self.function, self.example, self.widths = function, example, widths
        self._identity = uuid.uuid4().hex
        # Its gradient is compiled if the function itself is.
        compiled = self.jax.jit if isinstance(function, self.jax.stages.Wrapped) else lambda f: f
        self._forward = compiled(lambda images: self.jax.vjp(self.answer, images))
        self._backward = compiled(lambda pullback, gradient: pullback(gradient)[0])

    def answer(self, images: Array) -> Any:
        outputs = self.function(self.jax.numpy.asarray(images))
        return logits_in(outputs, self.widths).astype(np.float32)

    def in_full_precision(self) -> AbstractContextManager[object]:
        return self.jax.default_matmul_precision("highest")

    def answer_with_pullback(self, images: Array) -> tuple[Any, Pullback]:
        logits, pullback = self._forward(images)
        return logits, partial(self._backward, pullback)

    @property
    def weight_hash(self) -> str:
        """Of its program, which has the weights as constants. Without one, it matches no other."""
        try:
            program = self.jax.jit(lambda images: self.answer(images)).lower(self.example)
        except (self.jax.errors.JAXTypeError, self.jax.errors.JAXIndexError):
            return self._identity
        return hashlib.sha256(program.as_text().encode()).hexdigest()
