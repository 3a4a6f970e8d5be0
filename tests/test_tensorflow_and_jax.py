"""TensorFlow's and JAX's models give the logits and gradients of the same net in torch."""

import copy
import json
import os
import subprocess
import sys

import h5py
import jax
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from test_docs import run_examples
from test_model_files import assert_same_model
from toys import ROOT, random_images

import dawa_core as dawa
from dawa_core.support.hashes import weight_hash

SHAPE = (3, 6, 4)
IMAGES = random_images(5, SHAPE)


def weights(seed):
    draws = np.random.default_rng(seed)
    return [draws.normal(size=shape).astype(np.float32) for shape in ((3, 2), (6 * 4 * 2, 4))]


def in_torch(images, seed=0):
    mix, head = map(torch.from_numpy, weights(seed))
    return (images.permute(0, 2, 3, 1) @ mix).tanh().flatten(1) @ head


def in_tensorflow(mix, head):
    return lambda images: tf.reshape(tf.tanh(images @ mix), (-1, 48)) @ head


def jax_function(seed):
    mix, head = weights(seed)
    function = jax.jit(lambda images: jax.numpy.tanh(images @ mix).reshape(-1, 48) @ head)
    return dawa.from_jax(function, 4, input_shape=SHAPE)


def eager_function(seed):
    return dawa.from_tensorflow(in_tensorflow(*weights(seed)), 4, input_shape=SHAPE)


def compiled_for_two_images(seed):
    function = in_tensorflow(*map(tf.Variable, weights(seed)))
    named = tf.function(lambda x: {"a": x, "logits": function(x)}, [tf.TensorSpec((2, 6, 4, 3))])
    return dawa.from_tensorflow(named, 4)


def keras_model(seed):
    layers = tf.keras.layers
    model = tf.keras.Sequential(
        [
            layers.Input((6, 4, 3)),
            layers.Dense(2, "tanh", use_bias=False),
            layers.Dropout(0.5),
            layers.Flatten(),
            layers.Dense(4, use_bias=False),
        ]
    )
    model.set_weights(weights(seed))
    return dawa.from_tensorflow(model, 4)


def version_1_graph(seed):
    v1 = tf.compat.v1
    with tf.Graph().as_default():
        images, gain = v1.placeholder(tf.float32, (None, 6, 4, 3)), v1.placeholder(tf.float32, ())
        logits = gain * in_tensorflow(*map(v1.Variable, weights(seed)))(images)
        session = v1.Session()
        session.run(v1.global_variables_initializer())
    return dawa.from_tensorflow(logits, 4, inputs=images, session=session, feed={gain: 1})


FORMS = [jax_function, eager_function, compiled_for_two_images, keras_model, version_1_graph]


@pytest.mark.parametrize("form", FORMS)
def test_logits_gradients_and_attacks_are_torchs(form):
    defense, images = form(0), IMAGES.clone().requires_grad_()
    found, expected = defense.logits(images), in_torch(images)
    assert defense.input_shape == SHAPE
    torch.testing.assert_close(found, expected)
    for output in (0, 1):  # Twice from one answer, as FAB asks.
        torch.testing.assert_close(
            *(
                torch.autograd.grad(each[:, output].sum(), images, retain_graph=True)
                for each in (found, expected)
            )
        )
    ours, torchs = (
        dawa.run_attack(each, IMAGES, expected.argmax(1), "pgd", steps=3)
        for each in (defense, dawa.Defense(in_torch, 4))
    )
    torch.testing.assert_close(ours.adversarial, torchs.adversarial)


@pytest.mark.parametrize("form", FORMS)
def test_the_hash_follows_the_weights_and_nothing_else(form):
    first, again, other = (form(seed).module for seed in (0, 0, 1))
    assert weight_hash(first) == weight_hash(again) == weight_hash(copy.deepcopy(first))
    assert weight_hash(first) != weight_hash(other)


def test_a_function_that_cannot_be_traced_matches_no_other():
    def in_numpy(images):
        return np.asarray(images)[:, 0, 0]

    for adapt in (dawa.from_jax, dawa.from_tensorflow):
        one, other = (adapt(in_numpy, 3, input_shape=(6, 4, 3)).module for _ in range(2))
        assert weight_hash(one) == weight_hash(one) != weight_hash(other)


def test_an_order_of_channels_that_cannot_be_told_is_asked_for():
    head = np.random.default_rng(0).normal(size=(72, 4)).astype(np.float32)

    def flat(images):
        return images.reshape(len(images), -1) @ head

    with pytest.raises(dawa.DawaError, match="channels_last="):
        dawa.from_jax(flat, 4, input_shape=SHAPE)
    defense = dawa.from_jax(flat, 4, input_shape=SHAPE, channels_last=False)
    torch.testing.assert_close(defense.logits(IMAGES), IMAGES.flatten(1) @ torch.from_numpy(head))


def test_a_cut_gradient_gives_a_black_box_bound():
    function = in_tensorflow(*weights(0))
    defense = dawa.from_tensorflow(lambda x: function(tf.stop_gradient(x)), 4, input_shape=SHAPE)
    report = dawa.run_audit(defense, IMAGES[:1], in_torch(IMAGES[:1]).argmax(1), eps=0.3)
    assert report.black_box_bound
    assert any("TensorFlow finds no gradient" in each.evidence for each in report.findings)


def test_a_random_model_gets_the_gradient_of_its_own_draw():
    function = tf.function(lambda x: tf.random.normal(()) * x[:, 0, 0])
    images = IMAGES.clone().requires_grad_()
    logits = dawa.from_tensorflow(function, 3, input_shape=(6, 4, 3)).logits(images)
    (gradient,) = torch.autograd.grad(logits.sum(), images)
    torch.testing.assert_close((gradient * images).sum(), logits.sum())


def test_a_layout_is_passed_on():
    function, outputs = in_tensorflow(*weights(0)), [0, 1, 1, None]
    for defense in (
        dawa.from_tensorflow(function, input_shape=SHAPE, outputs=outputs),
        dawa.from_jax(lambda x: x[:, 0, :, 0], input_shape=(6, 4, 3), outputs=outputs),
    ):
        assert list(defense.layout.outputs) == outputs


def test_the_examples_in_the_docs_run():
    assert run_examples(ROOT / "docs" / "frameworks.md")["defense"].num_classes == 10


def test_running_out_of_memory_shrinks_the_batch():
    function = in_tensorflow(*weights(0))

    def small(images):
        if images.shape[0] > 2:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")
        return function(images)

    defense = dawa.from_tensorflow(small, 4, input_shape=SHAPE)
    torch.testing.assert_close(defense.logits(IMAGES), in_torch(IMAGES))


def test_mistakes_are_named(monkeypatch):
    function = in_tensorflow(*weights(0))
    with pytest.raises(dawa.DawaError, match="needs input_shape"):
        dawa.from_tensorflow(function, 4)
    with pytest.raises(dawa.DawaError, match="4 outputs"):
        dawa.from_tensorflow(function, 7, input_shape=SHAPE)
    with pytest.raises(dawa.DawaError, match=r"fails on images of shape \(3, 5, 5\)"):
        dawa.from_tensorflow(function, 4, input_shape=(3, 5, 5))
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(dawa.DawaError, match=r"\.\[jax\]"):
        dawa.from_jax(function, 4, input_shape=SHAPE)


def test_the_logits_need_not_come_first():
    mix, head = weights(0)

    def in_jax(images):
        features = jax.numpy.tanh(images @ mix).reshape(-1, 48)
        return features, features @ head

    third = tf.function(lambda x: (tf.reduce_sum(x), x[:, 0, 0], in_tensorflow(mix, head)(x)))
    for adapt, function in ((dawa.from_jax, in_jax), (dawa.from_tensorflow, third)):
        defense = adapt(function, 4, input_shape=SHAPE, channels_last=True)
        assert_same_model(defense, in_torch, IMAGES)


def test_answers_are_computed_without_tf32():
    """The CPU has no TF32, so only the frameworks' switches can be seen here."""
    is_rough, seen = tf.config.experimental.tensor_float_32_execution_enabled, []

    def in_jax(images):
        seen.append(jax.config.jax_default_matmul_precision != "highest")
        return images.mean((1, 2))

    def eager(images):
        seen.append(is_rough())
        return tf.reduce_mean(images, (1, 2))

    for adapt, function in ((dawa.from_jax, in_jax), (dawa.from_tensorflow, eager)):
        defense = adapt(function, 3, input_shape=SHAPE, channels_last=True)
        seen.clear()
        defense.logits(IMAGES)
        defense.logits(IMAGES.clone().requires_grad_())
        assert len(seen) >= 2 and not any(seen)
    assert is_rough() and jax.config.jax_default_matmul_precision is None


def test_a_command_keeps_both_frameworks_from_taking_a_whole_gpu():
    """In a process of its own, since the settings are the whole process's."""
    names = ("TF_FORCE_GPU_ALLOW_GROWTH", "XLA_PYTHON_CLIENT_PREALLOCATE")
    code = (
        "import os; from dawa_core.support.allocator import tune_memory; tune_memory(); "
        f"print(*map(os.environ.get, {names}))"
    )
    unset = {name: value for name, value in os.environ.items() if name not in names}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=unset, text=True)
    assert printed.split() == ["true", "false"]


def keras_2_model(kind):
    layers, images = tf_keras.layers, tf_keras.Input((8, 8, 3))
    if kind == "mobile":  # The layers of MobileNets, with their arithmetic on tensors.
        features = layers.DepthwiseConv2D(3)(layers.Conv2D(4, 1, name="conv/1")(images))
        features = layers.ReLU(6.0)(layers.BatchNormalization()(features) + 3.0) * (1 / 6)
    else:  # Keras 3 has another hard_sigmoid.
        features = tf_keras.Sequential([layers.Conv2D(4, 3, activation="hard_sigmoid")])(images)
    return tf_keras.Model(images, layers.Dense(4)(layers.Flatten()(features)))


def assert_gives_what_keras_does(defense, model):
    images = random_images(3, (3, 8, 8)).requires_grad_()
    with tf.GradientTape() as tape:
        tape.watch(source := tf.constant(images.detach().permute(0, 2, 3, 1).numpy()))
        expected = model(source, training=False)
        total = tf.reduce_sum(expected[:, 1])
    logits = defense.logits(images)
    gradient = torch.autograd.grad(logits[:, 1].sum(), images)[0].permute(0, 2, 3, 1)
    np.testing.assert_allclose(logits.detach(), expected, atol=1e-5)
    np.testing.assert_allclose(gradient, tape.gradient(total, source), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "name"),
    [("mobile", "m.h5"), ("nested", "m.h5"), ("nested", "m.keras"), ("mobile", "saved")],
)
def test_what_keras_2_saved(tmp_path, kind, name):
    model = keras_2_model(kind)
    model.save(str(tmp_path / name))
    defense = dawa.load_defense(tmp_path / name, normalize="none", classes=4)
    assert defense.name == name
    assert_gives_what_keras_does(defense, model)


def test_a_keras_2_model_in_memory_and_a_saved_model_of_keras_3(tmp_path):
    model = keras_2_model("nested")
    assert_gives_what_keras_does(dawa.from_tensorflow(model, 4), model)
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Input((8, 8, 3)), layers.Flatten(), layers.Dense(4)])
    model.export(tmp_path, verbose=False)
    assert_gives_what_keras_does(dawa.load_defense(tmp_path, normalize="none", classes=4), model)
    with pytest.raises(dawa.DawaError, match="can hold code"):
        dawa.inspect_checkpoint(tmp_path / "saved_model.pb")


def write_keras_2_1(path, version="2.1.4", last="Dense"):
    """Before Keras 2.2.3, a Sequential's config was a bare list. It always answers class 3."""
    layers = [
        {"class_name": "Flatten", "config": {"name": "flat", "batch_input_shape": [None, 6, 4, 3]}},
        {"class_name": last, "config": {"name": "dense", "units": 10}},
    ]
    config = json.dumps({"class_name": "Sequential", "config": layers})
    with h5py.File(path, "w") as file:
        file.attrs.update(keras_version=version, backend="tensorflow", model_config=config)
        stored = file.create_group("model_weights")
        stored.attrs.update(layer_names=["flat", "dense"], keras_version=version)
        stored.create_group("flat").attrs["weight_names"] = []
        dense = stored.create_group("dense")
        dense.attrs["weight_names"] = ["kernel:0", "bias:0"]
        dense["kernel:0"], dense["bias:0"] = np.zeros((72, 10), "f4"), np.eye(10, dtype="f4")[3]
    return path


@pytest.mark.filterwarnings("ignore:.*may be guessing")
def test_old_keras_files_load_or_name_their_cause(tmp_path, monkeypatch):
    path, given = tmp_path / "old.h5", {"normalize": "none", "classes": 10, "crop": "middle"}
    assert dawa.load_defense(write_keras_2_1(path), **given).predict(IMAGES).tolist() == [3] * 5
    with pytest.raises(dawa.DawaError, match=r"saved by Keras 1\.2\.2.*MaxoutDense"):
        dawa.load_defense(write_keras_2_1(path, "1.2.2", "MaxoutDense"), **given)
    keras_2_model("nested").save_weights(str(tmp_path / "weights.h5"))
    with pytest.raises(dawa.DawaError, match="holds no model, at most its weights"):
        dawa.load_defense(tmp_path / "weights.h5", **given)
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    with pytest.raises(dawa.DawaError, match=r"needs tf_keras.*\[tensorflow\]"):
        dawa.load_defense(path, **given)
