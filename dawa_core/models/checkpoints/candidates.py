"""Which values of each setting are worth trying, for these weights and these images."""

from dawa_core.models.checkpoints.architecture import Choices, Variant
from dawa_core.models.checkpoints.checkpoint import Checkpoint
from dawa_core.models.checkpoints.evidence import Evidence
from dawa_core.models.checkpoints.options import PER_IMAGE, parse_shape, size_text
from dawa_core.models.checkpoints.trials import count_multiply_adds

LEAST_PHOTO_SIDE = 128
_LEAST_SIDE_TO_STRIDE = 56
_TINY_IMAGENET_CLASSES = 200


def candidates_for(checkpoint: Checkpoint, evidence: Evidence, fixed: Variant) -> Choices:
    """The architecture's, narrowed to those that suit the data, in the order they are tried."""
    usual, channels = checkpoint.architecture.choices, checkpoint.architecture.channels
    classes, native = len(evidence.readings[0].class_names), evidence.native_size()
    candidates = {
        "normalize": normalizations_for(checkpoint, evidence),
        "size": (fixed["size"],) if "size" in fixed else _sizes(checkpoint, native),
    }
    candidates |= {name: values for name, values in usual.items() if name not in candidates}
    if channels == 3:
        candidates["channel_order"] = ("rgb", "bgr")
    side = max(min(parse_shape(size, channels)[1:]) for size in candidates["size"])
    if "crop" in candidates and min(side, *native or [side]) < LEAST_PHOTO_SIDE:
        candidates["crop"] = ("middle",)
    # A strided CIFAR stem is rare: not worth a question, unless this may be Tiny ImageNet.
    may_be_tiny_imagenet = classes == _TINY_IMAGENET_CLASSES or evidence.images is not None
    if "stem" in candidates and not (may_be_tiny_imagenet and side >= _LEAST_SIDE_TO_STRIDE):
        candidates["stem"] = tuple(stem for stem in usual["stem"] if stem != "strided")
    applicable = {*candidates, "crop", "channel_order"}
    return candidates | {name: (value,) for name, value in fixed.items() if name in applicable}


def normalizations_for(checkpoint: Checkpoint, evidence: Evidence) -> tuple[str, ...]:
    if checkpoint.architecture.channels != 3:
        return "none", "mnist", "half", PER_IMAGE, "0-255"
    has_100 = len(evidence.readings[0].class_names) == 100
    usual = checkpoint.architecture.choices["normalize"]
    return *(each for each in usual if each != "cifar100" or has_100), PER_IMAGE, "0-255", "caffe"


def _sizes(checkpoint: Checkpoint, native: tuple[int, ...] | None) -> tuple[str, ...]:
    """The usual sizes and the images' own."""
    usual, *others = checkpoint.architecture.choices["size"]
    channels, side, _ = parse_shape(usual, checkpoint.architecture.channels)
    if native is None or min(native) < 4 or max(native) > max(128, 2 * side):
        return (usual, *others)
    if count_multiply_adds(checkpoint.network({"normalize": "none"}), (channels, *native)) is None:
        return (usual, *others)
    sizes = [size_text(native), usual]
    # Images are usually scaled to suit a stem made for ImageNet, but not to suit a small one.
    sizes = sizes[::-1] if side >= LEAST_PHOTO_SIDE else sizes
    return tuple(dict.fromkeys([*sizes, *others]))
