"""One small net in seven forms: its audited accuracy, and the audit's time beside the framework's.

The framework's time is that of the same passes, at the same batch sizes, with nothing of ours
around them. ONNX Runtime has no backward pass, so each gradient there is its forward pass and
torch's gradient. Times are CPU seconds, taken once compilation is over.
"""

import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import jax
import onnxruntime
import shared
import tensorflow as tf
import torch
from picking import official
from torch import nn

import dawa_core as dawa

EPS = 2 / 255
WIDTHS, STRIDES, LAST_SIDE = (3, 32, 64, 64), (1, 2, 2), 8
passes: list[tuple[int, bool]] = []
"""For each call of the model, the number of images and whether a gradient was asked for."""


def trained_net(data) -> nn.Sequential:
    torch.manual_seed(0)
    layers = []
    for (inputs, outputs), stride in zip(pairwise(WIDTHS), STRIDES, strict=True):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.ReLU()]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(WIDTHS[-1] * LAST_SIDE**2, 10))
    optimizer = torch.optim.Adam(net.parameters(), 2e-3)
    for rows in torch.randint(len(data), (300, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(data.images(rows)), data.labels[rows]).backward()
        optimizer.step()
    return net.eval().requires_grad_(False)


def weights_for_channels_last(net: nn.Sequential) -> list:
    weights = [w.permute(2, 3, 1, 0) if w.ndim == 4 else w for w in net.parameters()]
    weights[-2] = weights[-2].view(10, -1, LAST_SIDE, LAST_SIDE).permute(2, 3, 1, 0).flatten(0, 2)
    return [weight.numpy() for weight in weights]


def keras_net(weights: list):
    layers = [tf.keras.layers.Input((32, 32, 3))]
    for width, stride in zip(WIDTHS[1:], STRIDES, strict=True):
        layers += [
            tf.keras.layers.ZeroPadding2D(1),
            tf.keras.layers.Conv2D(width, 3, strides=stride, activation="relu"),
        ]
    model = tf.keras.Sequential([*layers, tf.keras.layers.Flatten(), tf.keras.layers.Dense(10)])
    model.set_weights(weights)
    return model


def tensorflow_net(weights: list, images):
    for kernel, bias, stride in zip(weights[:-2:2], weights[1:-2:2], STRIDES, strict=True):
        images = tf.nn.relu(
            tf.nn.conv2d(images, kernel, stride, [[0, 0], [1, 1], [1, 1], [0, 0]]) + bias
        )
    return tf.reshape(images, (-1, weights[-2].shape[0])) @ weights[-2] + weights[-1]


def jax_net(weights: list, images):
    for kernel, bias, stride in zip(weights[:-2:2], weights[1:-2:2], STRIDES, strict=True):
        orders = ("NHWC", "HWIO", "NHWC")
        images = jax.lax.conv_general_dilated(
            images, kernel, (stride, stride), [(1, 1)] * 2, None, None, orders
        )
        images = jax.nn.relu(images + bias)
    return images.reshape(len(images), -1) @ weights[-2] + weights[-1]


def torch_passes(module):
    def gradient(images):
        images = images.detach().requires_grad_()
        return torch.autograd.grad(module(images).logsumexp(1).sum(), images)

    return lambda images: images, torch.no_grad()(module), gradient


def onnx_passes(path: Path, net: nn.Module):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session, gradient = onnxruntime.InferenceSession(path, options), torch_passes(net)[2]

    def forward(images):
        return session.run(None, {"images": images.numpy()})

    return lambda images: images, forward, lambda images: (forward(images), gradient(images))


def tensorflow_passes(function):
    @tf.function(reduce_retracing=True)
    def gradient(images):
        return tf.gradients(tf.reduce_logsumexp(function(images), 1), images)

    forward = tf.function(function, reduce_retracing=True)
    return lambda images: tf.constant(images.permute(0, 2, 3, 1).numpy()), forward, gradient


def jax_passes(function):
    gradient = jax.jit(jax.grad(lambda images: jax.nn.logsumexp(function(images), 1).sum()))
    return (
        lambda images: jax.numpy.asarray(images.permute(0, 2, 3, 1).numpy()),
        lambda images: function(images).block_until_ready(),
        lambda images: gradient(images).block_until_ready(),
    )


def forms(net: nn.Sequential, folder: Path):
    """Each one's name, its Defense, and the framework's own conversion, forward and gradient."""
    example, shape = torch.rand(2, 3, 32, 32), (3, 32, 32)
    load = partial(dawa.load_defense, normalize="none", classes="cifar10", size=32)
    any_batch = [{0: torch.export.Dim("batch")}]
    yield "Module", dawa.Defense(net, 10), torch_passes(net)
    exported = torch.export.export(net, (example,), dynamic_shapes=any_batch)
    torch.export.save(exported, path := folder / "net.pt2")
    yield "`.pt2`", load(path), torch_passes(exported.module())
    torch.jit.script(net).save(path := folder / "net.pt")
    yield "TorchScript", load(path), torch_passes(torch.jit.load(path))
    axes = {"input_names": ["images"], "dynamic_axes": {"images": {0: "batch"}}}
    torch.onnx.export(net, (example,), path := folder / "net.onnx", dynamo=False, **axes)
    yield "ONNX", load(path), onnx_passes(path, net)
    weights = weights_for_channels_last(net)
    (model := keras_net(weights)).save(path := folder / "net.keras")
    yield "Keras", load(path), tensorflow_passes(model)
    variables = [tf.Variable(weight) for weight in weights]
    function = tf.function(partial(tensorflow_net, variables), [tf.TensorSpec((None, 32, 32, 3))])
    yield "TensorFlow", dawa.from_tensorflow(function, 10), tensorflow_passes(function)
    function = jax.jit(partial(jax_net, weights))
    yield "JAX", dawa.from_jax(function, 10, input_shape=shape), jax_passes(function)


def record(_: nn.Module, inputs: tuple[torch.Tensor]) -> None:
    passes.append((len(inputs[0]), inputs[0].requires_grad and torch.is_grad_enabled()))


def cpu_seconds(work):
    started = time.process_time()
    return work(), time.process_time() - started


def replay(calls: list[tuple[int, bool]], batches: dict, forward, gradient) -> None:
    for size, needs_gradient in calls:
        (gradient if needs_gradient else forward)(batches[size])


def main() -> None:
    arguments = shared.parser(__doc__, images=200).parse_args()
    images, labels = shared.test_images(arguments, "cifar10")
    net = trained_net(official("cifar10", arguments.data, "train", limit=10_000))
    rows = [["Form", "Clean", "Audited", "Audit, s", "Framework, s", "Ratio"]]
    with tempfile.TemporaryDirectory() as folder:
        for name, defense, (convert, *own) in forms(net, Path(folder)):
            with defense.module.register_forward_pre_hook(record):
                audit = partial(dawa.run_audit, defense, images, labels, eps=EPS)
                audit()  # So that everything is compiled.
                passes.clear()
                report, ours = cpu_seconds(audit)
            batches = {n: convert(images[torch.arange(n) % len(images)]) for n, _ in set(passes)}
            replay(2 * list(set(passes)), batches, *own)
            _, theirs = cpu_seconds(partial(replay, passes, batches, *own))
            accuracies = (
                f"{100 * each:.1f}" for each in (report.clean_accuracy, report.robust_accuracy)
            )
            rows.append([name, *accuracies, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}"])
            print(*rows[-1], file=sys.stderr)
    shared.report(rows)


if __name__ == "__main__":
    main()
