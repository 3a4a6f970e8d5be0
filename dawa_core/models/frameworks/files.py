"""A model file as a checkpoint, so that evidence settles what no format records about its input."""

import shlex
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from dawa_core.backends.intake import Arranged, Intake
from dawa_core.core.conforming import FixedBatch, TwoClasses, fitting_widths
from dawa_core.models.checkpoints.architecture import Architecture
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.options import (
    Overrides,
    Size,
    parse_classes,
    parse_shape,
    size_text,
)
from dawa_core.models.checkpoints.stated import (
    Config,
    Stated,
    read_config,
    stated_class_count,
    stated_size,
)
from dawa_core.models.checkpoints.weights import Weights
from dawa_core.models.frameworks.code_files import read_program
from dawa_core.models.frameworks.onnx_files import read_onnx
from dawa_core.models.frameworks.program import Format, Program, cause_of, in_training_mode
from dawa_core.models.storage import MAX_FILE_BYTES
from dawa_core.support.errors import DawaError
from dawa_core.support.random_streams import RandomStream

ONNX_KEY = "onnx"
"""A confirmed ONNX model is one tensor of this name: the bytes of its file."""

_NORMALIZATIONS = ("none", "imagenet", "half", "cifar10", "cifar10-narrow", "cifar100")
_COMMON_SIZES, _RARER_SIZES = ("32", "224"), ("28", "64", "96", "128", "256", "299", "384")
_IMAGENET_CLASSES = 1000
_NEVER_CODE = (".safetensors", ".onnx")
"""People open a stranger's file because its name ends like this."""


def open_model_file(
    path: Path,
    kind: Format,
    given: Overrides,
    config: Config | None,
    device: torch.device,
    is_trusted: bool = False,
) -> Checkpoint:
    """Only a trusted file may hold code, or name other files."""
    name = path.absolute().parent.name if kind is Format.SAVED_MODEL else path.name
    if kind is not Format.ONNX and name.lower().endswith(_NEVER_CODE):
        raise DawaError(
            f"{name} is really a {kind.value} file, which can hold code, so it was not opened. "
            f"If you trust it, give it a name that does not end in .{name.rpartition('.')[2]}."
        )
    if kind is not Format.ONNX and not is_trusted:
        raise DawaError(
            f"{path.name} is a {kind.value} file, which can hold code, so it was not opened. "
            f"Export it to ONNX. Or, if you trust it, run: dawa app --defense "
            + shlex.quote(path.name)
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DawaError(f"{path.name} is over the limit of 2 GiB. Give package.module:function.")
    statements = [] if config is None else [read_config(config)]
    count = len(parse_classes(given.classes)) if given.classes else stated_class_count(statements)
    content, widths = bytearray(), fitting_widths(count, given.layout)
    if kind is Format.ONNX:
        content += path.read_bytes()
        program = read_onnx(
            bytes(content), path.name, widths, device, path.parent if is_trusted else None
        )
    else:
        program = read_program(path, kind, widths, device)
    stated = Stated()
    size = given.size or stated_size(statements)
    architecture = _architecture(program, name, size, stated, device)
    for statement in statements:
        stated.add(statement, architecture, given)
    weights = {ONNX_KEY: torch.frombuffer(content, dtype=torch.uint8)} if content else {}
    return Checkpoint(name, weights, architecture, stated, device)


def confirmed_onnx(
    weights: Weights, name: str, settings: Overrides, stated: Stated, device: torch.device
) -> Architecture:
    widths = fitting_widths(len(stated.class_names or ()), stated.layout)
    program = read_onnx(weights[ONNX_KEY].numpy().tobytes(), name, widths, device)
    return _architecture(program, name, settings.size, stated, device)


def _architecture(
    program: Program, name: str, size: Size | None, stated: Stated, device: torch.device
) -> Architecture:
    declared = program.intake
    stated.notes += program.notes
    if declared.size:
        stated.variant["size"], stated.sources["size"] = size_text(declared.size), "The file"
    wanted = None if size is None else parse_shape(size, declared.channels)[1:]
    if declared.size and wanted not in (None, declared.size):
        raise DawaError(f"{name} takes only the size {size_text(declared.size)}. Give that.")
    known = declared.size or wanted
    program.module.to(device)
    records = [buffer.clone() for buffer in program.module.buffers() if buffer.ndim == 1]
    with RandomStream("sizes").active():
        network, widths = _working_form(program, name, known, device)
    now = (buffer for buffer in program.module.buffers() if buffer.ndim == 1)
    if not all(map(torch.equal, records, now)):
        raise in_training_mode(name)
    width = next(iter(widths.values()))
    if width == 1:
        intake = Intake(None, declared.channels, parse_shape(next(iter(widths)), 1)[1:])
        two = TwoClasses(network, intake.example(2).to(device))
        network, width, kind = two, 2, "probability" if two.is_probability else "logit"
        stated.notes.append(f"Its one output is taken for the {kind} of the second class.")
    causes = (getattr(part, "no_gradient", None) for part in network.modules())
    if cause := next(filter(None, causes), None):
        stated.notes.append(f"{cause} An audit of it gives only a black-box bound.")
    is_imagenet = width >= _IMAGENET_CLASSES
    sizes = sorted(widths, key=lambda each: (each == "224") != is_imagenet)
    candidates = {"normalize": _NORMALIZATIONS, "size": (*sizes,)}
    if is_imagenet:
        candidates |= {"normalize": ("imagenet", "half", "none"), "crop": ("0.875",)}
    return Architecture(
        f"{program.format.value} model",
        declared.channels,
        width,
        candidates,
        lambda _: network,
        hidden_parameters=program.parameters,
    )


def _working_form(
    program: Program, name: str, size: tuple[int, ...] | None, device: torch.device
) -> tuple[nn.Module, dict[str, int]]:
    """The model as a network for NCHW, and its number of outputs at each size that it takes."""
    errors: list[Exception] = []
    for sizes in ([size_text(size)],) if size else (_COMMON_SIZES, _RARER_SIZES):
        for network in _forms(program):
            widths = {}
            for each in sizes:
                images = torch.full((2, *parse_shape(each, program.intake.channels)), 0.5)
                try:
                    widths[each] = network(images.to(device)).shape[1]
                except (RuntimeError, AssertionError, ValueError, torch.jit.Error) as error:
                    errors.append(error)
            if widths:
                return network, widths
    tried = f"images of size {size_text(size)}" if size else "images of every usual size"
    remedy = "Export it again" if program.intake.size else "Give its own with --size"
    raise DawaError(f"{name} fails on {tried}: {cause_of(errors[0])}. {remedy}.")


def _forms(program: Program) -> Iterator[nn.Module]:
    yield Arranged(program.module, program.intake.order)
    if program.format is Format.TORCHSCRIPT:  # Which declares nothing.
        yield Arranged(program.module, "NHWC")
        yield Arranged(FixedBatch(program.module, 1), "NCHW")
