"""The TensorFlow back ends: a version 2 function, and a version 1 graph with its session."""

import hashlib
import re
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from dawa_core.backends.foreign import Array, ForeignModule, Pullback
from dawa_core.core.conforming import logits_in
from dawa_core.support.extras import import_extra

_NO_GRADIENT = "TensorFlow finds no gradient from the model's output back to its input."
_MAY_VARY = "Random|Rng|Normal$|Multinomial|PyFunc|Assign"
# The others hold names and settings that differ from one process to the next.
_TELLING_ATTRIBUTES = ("value", "strides", "padding", "ksize", "dilations", "alpha", "epsilon")


def declared_inputs(function: Any) -> list[Any]:
    """Those of a tf.function or of a SavedModel's signature."""
    if structured := getattr(function, "structured_input_signature", None):
        return [*structured[0], *structured[1].values()]
    return list(getattr(function, "input_signature", None) or [])


class _OnTensorFlow(ForeignModule):
    @contextmanager
    def in_full_precision(self) -> Iterator[None]:
        config = import_extra("tensorflow", "tensorflow").config.experimental
        was_enabled = config.tensor_float_32_execution_enabled()
        config.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            config.enable_tensor_float_32_execution(was_enabled)


class TensorFlowModule(_OnTensorFlow):
    def __init__(
        self, function: Callable[[Any], Any], example: Array, widths: Collection[int]
    ) -> None:
        super().__init__()
        self.tf = import_extra("tensorflow", "tensorflow")
        self.function, self.example, self.widths = function, example, widths
        self._identity, self._compiled_gradient = uuid.uuid4().hex, None
        with suppress(Exception):  # Whoever calls the model meets that error, and reports it.
            logits, pullback = self.answer_with_pullback(example)
            if pullback(np.ones(logits.shape, np.float32)) is None:
                self.no_gradient = _NO_GRADIENT
            elif self._is_compiled_and_repeatable():
                self._compiled_gradient = self.tf.function(
                    lambda x, gradient: self.tf.gradients(self.answer(x), x, gradient)[0],
                    autograph=False,
                    reduce_retracing=True,
                )

    def answer(self, images: Any) -> Any:
        logits = logits_in(self.function(self.tf.convert_to_tensor(images)), self.widths)
        return self.tf.cast(logits, self.tf.float32)

    def answer_with_pullback(self, images: Array) -> tuple[Any, Pullback]:
        source = self.tf.constant(images)
        if self._compiled_gradient is not None:
            # A second forward pass costs less than a tape, which differentiates the weights too.
            return self.answer(source), partial(self._compiled_gradient, source)
        # Persistent, since some attacks take several gradients of one answer.
        with self.tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(source)
            logits = self.answer(source)

        return logits, lambda gradient: tape.gradient(logits, source, self.tf.constant(gradient))

    @property
    def weight_hash(self) -> str:
        """Of its graph and variables. A function that cannot be traced matches no other."""
        if (traced := self._traced) is None:
            return self._identity
        constants = [each for each in traced.captured_inputs if each.dtype != self.tf.resource]
        return _graph_hash(self._nodes, [*traced.variables, *constants])

    def _is_compiled_and_repeatable(self) -> bool:
        is_compiled = isinstance(self.function, self.tf.types.experimental.Callable)
        return is_compiled and not any(re.search(_MAY_VARY, node.op) for node in self._nodes)

    @cached_property
    def _nodes(self) -> list[Any]:
        graph = self._traced.graph.as_graph_def()
        return [*graph.node, *(node for each in graph.library.function for node in each.node_def)]

    @cached_property
    def _traced(self) -> Any:
        try:
            function = self.tf.function(lambda images: self.answer(images), autograph=False)
            return function.get_concrete_function(self.example)
        except Exception:  # Eager code can fail to trace in any way.
            return None


class SessionModule(_OnTensorFlow):
    def __init__(self, logits: Any, inputs: Any, session: Any, feed: Mapping[Any, Any]) -> None:
        super().__init__()
        self.logits, self.inputs, self.session, self.feed = logits, inputs, session, dict(feed)
        self.tf = import_extra("tensorflow", "tensorflow").compat.v1
        with session.graph.as_default():
            self.upstream = self.tf.placeholder(logits.dtype, logits.shape)
            (self.gradient,) = self.tf.gradients(logits, inputs, self.upstream)
        self.no_gradient = _NO_GRADIENT if self.gradient is None else None

    def answer(self, images: Array) -> Any:
        return self.session.run(self.logits, {**self.feed, self.inputs: images})

    def answer_with_pullback(self, images: Array) -> tuple[Any, Pullback]:
        feed = {**self.feed, self.inputs: images}
        return self.answer(images), lambda gradient: self.session.run(
            self.gradient, {**feed, self.upstream: gradient}
        )

    @property
    def weight_hash(self) -> str:
        """Of the part of the graph that the logits depend on."""
        needed, waiting = set(), [self.logits.op]
        while waiting:
            needed.add(operation := waiting.pop())
            waiting += {each.op for each in operation.inputs} - needed
        variables = self.session.graph.get_collection(self.tf.GraphKeys.GLOBAL_VARIABLES)
        values = self.session.run([each for each in variables if each.op in needed])
        return _graph_hash([each.node_def for each in needed], [*values, *self.feed.values()])


def _graph_hash(nodes: Iterable[Any], values: Iterable[Any]) -> str:
    def described(node: Any) -> bytes:
        attributes = (node.attr[name] for name in _TELLING_ATTRIBUTES if name in node.attr)
        return node.op.encode() + b"".join(each.SerializeToString() for each in attributes)

    digest = hashlib.sha256(b"".join(sorted(map(described, nodes))))
    for value in values:
        digest.update(np.asarray(value).tobytes())
    return digest.hexdigest()
