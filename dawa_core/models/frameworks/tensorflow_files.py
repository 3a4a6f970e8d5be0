"""Reading Keras's files and TensorFlow's SavedModels. Both can hold code."""

import json
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import nn

from dawa_core.backends.intake import Intake
from dawa_core.backends.keras import import_keras, keras_module
from dawa_core.backends.tensorflow import TensorFlowModule, declared_inputs
from dawa_core.core.conforming import FixedBatch
from dawa_core.models.frameworks.program import Format, Program, cause_of, one_input_only
from dawa_core.support.errors import DawaError
from dawa_core.support.extras import import_extra


def read_keras(path: Path, widths: Collection[int]) -> Program:
    model = _load_keras(path)
    if len(model.inputs) != 1:
        raise one_input_only(path.name, len(model.inputs))
    intake = Intake.declared(model.inputs[0].shape, path.name)
    module = keras_module(model, intake.example(intake.batch or 2).numpy(), widths)
    return Program(Format.KERAS, _for_any_batch(module, intake), intake, model.count_params())


def read_saved_model(path: Path, widths: Collection[int]) -> Program:
    """From its saved_model.pb. Its graph is run as it was saved, so no layer's code is needed."""
    tf, name = import_extra("tensorflow", "tensorflow"), path.resolve().parent.name
    saved = tf.saved_model.load(str(path.parent))
    signatures = saved.signatures
    if "serving_default" not in signatures and len(signatures) != 1:
        raise DawaError(
            f"{name} has no default signature. Save it with one, or load it in a function, give "
            "that to from_tensorflow, and name package.module:function."
        )
    signature = signatures.get("serving_default") or next(iter(signatures.values()))
    if len(inputs := declared_inputs(signature)) != 1:
        raise one_input_only(name, len(inputs))
    if not inputs[0].dtype.is_floating:
        raise DawaError(f"{name} takes {inputs[0].dtype.name}. Export it for float images.")
    lengths = inputs[0].shape.as_list() if inputs[0].shape.rank else []
    intake = Intake.declared(lengths, name)
    function = tf.function(lambda images: signature(tf.cast(images, inputs[0].dtype)))
    function.saved = saved  # Which owns the variables.
    module = TensorFlowModule(function, intake.example(intake.batch or 2).numpy(), widths)
    parameters = sum(each.shape.num_elements() for each in signature.variables)
    return Program(Format.SAVED_MODEL, _for_any_batch(module, intake), intake, parameters)


def _load_keras(path: Path) -> Any:
    """Keras 3 refuses many of Keras 2's files, and reads some, such as hard_sigmoid, otherwise."""
    version = _keras_version(path)
    if not version.startswith(("1.", "2.")):
        return import_keras().saving.load_model(path, compile=False, safe_mode=True)
    keras = import_extra("tf_keras", "tensorflow")
    try:
        return keras.saving.load_model(str(path), compile=False, safe_mode=True)
    except Exception as error:  # It fails in many ways.
        raise DawaError(
            f"{path.name} was saved by Keras {version[:20]}, and tf_keras cannot open it: "
            f"{cause_of(error)}. Load it in a function, and give package.module:function."
        ) from error


def _keras_version(path: Path) -> str:
    if zipfile.is_zipfile(path):
        return str(json.loads(zipfile.Path(path, "metadata.json").read_bytes())["keras_version"])
    with import_extra("h5py", "keras").File(path) as file:
        if "model_config" not in file.attrs:
            raise DawaError(
                f"{path.name} holds no model, at most its weights. Save it with model.save, or "
                "load it in a function and give package.module:function."
            )
        version = file.attrs.get("keras_version", "")
    return version.decode() if isinstance(version, bytes) else str(version)


def _for_any_batch(module: nn.Module, intake: Intake) -> nn.Module:
    return FixedBatch(module, intake.batch) if intake.batch else module
