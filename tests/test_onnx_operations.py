"""ONNX's operations, in the forms that exporters write, convert to what ONNX Runtime computes."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from test_model_files import GIVEN, IMAGES, SHAPE

import dawa_core as dawa
from dawa_core.backends.onnx.conversion import Conversion
from dawa_core.backends.onnx.graph import Graph
from dawa_core.backends.onnx.runtime import OnnxRuntime
from dawa_core.models.frameworks.onnx_files import read_onnx
from dawa_core.support.devices import CPU

CPU_ONLY = ["CPUExecutionProvider"]


def graph_file(path, operation, *constants, opset=17, **attributes):
    """One operation on the images, and four of the values that it gives."""
    names = [f"constant{n}" for n in range(len(constants))]
    stored = [*map(onnx.numpy_helper.from_array, map(np.asarray, constants), names)]
    nodes = [
        helper.make_node(operation, ["images", *names], ["done"], **attributes),
        helper.make_node("Flatten", ["done"], ["flat"]),
        helper.make_node("Sin", ["flat"], ["bent"]),
        helper.make_node("Gather", ["bent", "some"], ["logits"], axis=1),
    ]
    stored.append(onnx.numpy_helper.from_array(np.array([0, 3, 17, -1]), "some"))
    images, logits = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", *shape])
        for name, shape in (("images", SHAPE), ("logits", [4]))
    )
    graph = helper.make_graph(nodes, "test", [images], [logits], stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(model, path)
    return path


KERNEL = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype(np.float32)
SCALES = np.float32([1, 1, 0.7, 1.7])
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2]}


@pytest.mark.parametrize(
    ("operation", "constants", "attributes"),
    [
        ("Conv", [KERNEL], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("Conv", [KERNEL], {"pads": [0, 1, 2, 0], "dilations": [2, 1]}),
        ("MaxPool", [], WINDOW | {"auto_pad": "SAME_LOWER"}),
        ("MaxPool", [], WINDOW | {"ceil_mode": 1}),
        ("AveragePool", [], WINDOW | {"pads": [0, 0, 1, 1]}),
        ("AveragePool", [], WINDOW | {"pads": [1, 1, 1, 1], "count_include_pad": 1}),
        ("Pad", [[0, 0, 1, 0, 0, 0, 0, 2]], {"mode": "reflect"}),
        ("Pad", [], {"pads": [0, 1, 0, 0, 0, 0, 1, 0], "value": 0.5, "opset": 9}),
        ("Slice", [[-1], [-9], [1], [-1]], {}),
        ("ReduceMean", [], {"axes": [2]}),
        ("ReduceMax", [[-1]], {"opset": 18}),
        ("Clip", [], {"min": 0.1, "max": 0.9, "opset": 9}),
        ("LRN", [], {"size": 3}),
        ("HardSigmoid", [], {}),
        ("Softmax", [], {"opset": 11}),
        ("Softmax", [], {"axis": 2, "opset": 9}),
        ("LogSoftmax", [], {"axis": -3, "opset": 12}),
        ("Softmax", [], {"axis": 2}),
        ("CumSum", [2], {}),
        ("CumSum", [-1], {"exclusive": 1, "reverse": 1}),
        ("Upsample", [], {"scales": [1.0, 1.0, 2.0, 1.5], "opset": 7}),
        ("Upsample", [SCALES.clip(1)], {"mode": "linear", "opset": 9}),
        ("Resize", [SCALES], {"opset": 10}),
        ("Resize", [SCALES], {"mode": "linear", "opset": 10}),
    ],
)
def test_operations_as_other_exporters_write_them(tmp_path, operation, constants, attributes):
    """The conversion is used only if it gives ONNX Runtime's logits."""
    path = graph_file(tmp_path / "model.onnx", operation, *constants, **attributes)
    assert dawa.load_defense(path, **GIVEN).logits(IMAGES.clone().requires_grad_()).requires_grad


def assert_converts_whole(path, operation, *constants, reshaped=(-1, *SHAPE), **attributes):
    """Every value of the operation, and not only the four that `graph_file` keeps."""
    model = onnx.load(graph_file(path, operation, *constants, **attributes))
    model.graph.node[0].input[0] = "reshaped"
    model.graph.node.insert(0, helper.make_node("Reshape", ["images", "shape"], ["reshaped"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(reshaped), "shape"))
    model.graph.output.add(name="done")
    graph = Graph(model, None, model.graph.input[0], "done")
    torch.testing.assert_close(Conversion(graph)(IMAGES), OnnxRuntime(graph, CPU)(IMAGES))


@pytest.mark.parametrize(
    "places", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"nearest_mode": "floor"},
        {"nearest_mode": "round_prefer_ceil"},
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
        {"mode": "linear", "antialias": 1, "exclude_outside": 1, "opset": 18},
        {"mode": "linear", "antialias": 1, "opset": 18},
    ],
)
def test_every_way_to_resize(tmp_path, places, sampling):
    none, options = np.float32([]), {"coordinate_transformation_mode": places, **sampling}
    assert_converts_whole(tmp_path / "m", "Resize", none, SCALES, **options)
    assert_converts_whole(tmp_path / "m", "Resize", none, none, [5, 3, 13, 4], **options)


@pytest.mark.parametrize(
    ("operation", "constants", "attributes"),
    [
        ("Conv", [KERNEL[..., 0]], {"pads": [1, 1]}),
        ("Conv", [KERNEL[..., 0]], {"auto_pad": "SAME_UPPER", "strides": [2]}),
        ("MaxPool", [], {"kernel_shape": [3]}),
        ("AveragePool", [], {"kernel_shape": [3], "pads": [0, 1]}),
        ("Pad", [[0, 0, 1, 0, 0, 2]], {"mode": "reflect"}),
    ],
)
def test_windows_along_one_axis(tmp_path, operation, constants, attributes):
    assert_converts_whole(tmp_path / "m", operation, *constants, reshaped=(0, 3, 64), **attributes)


@pytest.mark.parametrize(
    ("operation", "attributes", "fault"),
    [
        ("Hardmax", {}, "has no conversion"),
        ("Round", {}, "has no gradient"),
        ("Selu", {"gamma": 2.0}, "converts to torch with another result"),
    ],
)
def test_the_operation_that_stops_the_gradient_is_named(tmp_path, operation, attributes, fault):
    path = graph_file(tmp_path / "model.onnx", operation, **attributes)
    with pytest.warns(dawa.DawaWarning, match=f"operation {operation} {fault}"):
        defense = dawa.load_defense(path, **GIVEN)
    report = dawa.run_audit(defense, IMAGES[:1], defense.predict(IMAGES[:1]), eps=0.5)
    assert report.black_box_bound
    assert any(f"operation {operation} {fault}" in each.evidence for each in report.findings)


@pytest.mark.parametrize("has_cuda", [True, False])
def test_a_gpu_is_used_in_true_float32_or_named_as_unused(tmp_path, monkeypatch, has_cuda):
    """With a stand-in for ONNX Runtime's CUDA build, which computes on the CPU."""
    asked, cuda = [], "CUDAExecutionProvider"

    class Session(onnxruntime.InferenceSession):
        def __init__(self, content, options, providers):
            asked.extend(providers)
            super().__init__(content, options, ["CPUExecutionProvider"])

        def get_providers(self):
            return [each[0] if isinstance(each, tuple) else each for each in asked]

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    if has_cuda:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [cuda, *CPU_ONLY])
    else:
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: CPU_ONLY)
    content = graph_file(tmp_path / "m", "Relu").read_bytes()
    program = read_onnx(content, "m", (), torch.device("cuda:1"))
    if has_cuda:
        (provider, options), fallback = asked
        assert (provider, options["device_id"], options["use_tf32"]) == (cuda, 1, 0)
        assert [fallback] == CPU_ONLY and not program.notes
    else:
        assert asked == CPU_ONLY and "onnxruntime-gpu" in program.notes[0]
