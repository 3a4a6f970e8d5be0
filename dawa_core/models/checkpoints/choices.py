"""Which values of each setting are worth trying, for these weights and these images."""

from dawa_core.models.checkpoints.architecture import Choices, Variant
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.crops import MIDDLE, WHOLE
from dawa_core.models.checkpoints.evidence import Evidence
from dawa_core.models.checkpoints.options import PER_IMAGE, parse_shape, size_text
from dawa_core.models.checkpoints.trials import count_multiply_adds

LEAST_PHOTO_SIDE = 128
_LEAST_SIDE_TO_STRIDE = 56
_TINY_IMAGENET_WIDTHS = (200, 400)


def choices_for(checkpoint: Checkpoint, evidence: Evidence, fixed: Variant) -> Choices:
    """The architecture's, narrowed to those that suit the data, in the order they are tried."""
    usual, channels = checkpoint.architecture.choices, checkpoint.architecture.channels
    native = min(evidence.native_sizes) if len(evidence.native_sizes) == 1 else None
    choices = {
        "normalize": normalizations_for(checkpoint, evidence),
        "size": (fixed["size"],) if "size" in fixed else _sizes(checkpoint, native),
    }
    choices |= {name: values for name, values in usual.items() if name not in choices}
    if channels == 3:
        choices["channel_order"] = ("rgb", "bgr")
    side = max(min(parse_shape(size, channels)[1:]) for size in choices["size"])
    if "crop" in choices and min(side, *native or [side]) < LEAST_PHOTO_SIDE:
        choices["crop"] = (MIDDLE,)
    # Unless the architecture has a crop of its own, its photos may as well have been squashed.
    _, height, width = parse_shape(choices["size"][-1], channels)
    stretches = [rows * width / (columns * height) for rows, columns in evidence.native_sizes]
    if choices.get("crop", (MIDDLE,)) == (MIDDLE,) and any(abs(s - 1) > 0.05 for s in stretches):
        choices["crop"] = (MIDDLE, WHOLE)
    # A strided CIFAR stem is rare: not worth a question, unless this may be Tiny ImageNet.
    may_be_tiny_imagenet = evidence.width in _TINY_IMAGENET_WIDTHS or evidence.images is not None
    if "stem" in choices and not (may_be_tiny_imagenet and side >= _LEAST_SIDE_TO_STRIDE):
        choices["stem"] = tuple(stem for stem in usual["stem"] if stem != "strided")
    applicable = {*choices, "crop", "channel_order"}
    return choices | {name: (value,) for name, value in fixed.items() if name in applicable}


def normalizations_for(checkpoint: Checkpoint, evidence: Evidence) -> tuple[str, ...]:
    if checkpoint.architecture.channels != 3:
        return "none", "mnist", "half", PER_IMAGE, "0-255"
    names = evidence.names or (evidence.images.class_names if evidence.images else [])
    usual = checkpoint.architecture.choices["normalize"]
    has_100 = 100 in (len(names), evidence.width)
    return *(each for each in usual if each != "cifar100" or has_100), PER_IMAGE, "0-255", "caffe"


def _sizes(checkpoint: Checkpoint, native: tuple[int, ...] | None) -> tuple[str, ...]:
    """The usual sizes and the images' own."""
    usual, *others = checkpoint.architecture.choices["size"]
    channels, side, _ = parse_shape(usual, checkpoint.architecture.channels)
    if native is None or min(native) < 4 or max(native) > max(128, 2 * side):
        return (usual, *others)
    network = checkpoint.network({"normalize": "none"})
    if not count_multiply_adds(network, (channels, *native), checkpoint.device):
        return (usual, *others)
    sizes = [size_text(native), usual]
    # Images are usually scaled to suit a stem made for ImageNet, but not to suit a small one.
    sizes = sizes[::-1] if side >= LEAST_PHOTO_SIDE else sizes
    return tuple(dict.fromkeys([*sizes, *others]))
