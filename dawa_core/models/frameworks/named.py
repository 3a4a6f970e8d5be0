"""Models by name, such as `timm:resnet18.a1_in1k`, and the folders that they are downloaded as."""

import importlib.util
import re
import warnings
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

from dawa_core.core.preprocessing import InputShape, Preprocessing
from dawa_core.data.fitting import fit_levels, from_pillow, to_pillow
from dawa_core.models.bundled import BUNDLED
from dawa_core.models.checkpoints.options import Overrides, parse_shape
from dawa_core.models.frameworks.libraries import (
    Fetched,
    from_hugging_face,
    from_timm,
    from_torchvision,
)
from dawa_core.models.frameworks.program import cause_of
from dawa_core.models.supplied import Supplied, for_raw_images
from dawa_core.support.devices import cpu_by_default
from dawa_core.support.errors import DawaError, DawaWarning
from dawa_core.support.extras import import_extra
from dawa_core.support.hashes import seeded_generator
from dawa_core.support.random_streams import RandomStream

_LIBRARIES = {"timm": from_timm, "hf": from_hugging_face, "torchvision": from_torchvision}
# On the test picture, two libraries' filters differ by under one level on average, and a crop
# that is off by one pixel by more than five.
_MAX_LEVELS_APART = 2
_LOG_IN = "log in with: hf auth login"


def names_model(text: str) -> bool:
    library, _, name = text.partition(":")
    return library in _LIBRARIES and bool(name.strip())


def is_model_folder(path: Path) -> bool:
    return (path / "config.json").is_file()


def from_name(source: str, overrides: Overrides) -> Supplied:
    """A name with its library's prefix, or a model folder."""
    label = source if names_model(source) else Path(source).expanduser().resolve().name
    published = _fetch(source, label)
    if published.class_names is None and overrides.classes is None:
        raise DawaError(
            f"{label} does not name its classes. Give --classes: their names in the order of its "
            "outputs, or their number. Leave dummy classes out."
        )
    if overrides.size is not None and published.as_trained:
        trained_shape = _Colours(published.as_trained).shape
        if list(parse_shape(overrides.size, published.channels)) == trained_shape:
            published = published.as_trained
    colours = _Colours(published)
    return Supplied(
        label,
        published.model,
        class_names=published.class_names,
        shape=_input_shape(published, colours, label, warns=overrides.crop is None),
        normalization=colours,
        channel_order=colours.order,
    )


def suggest_name(text: str) -> str | None:
    """What was meant, if the text looks like a model's id without its prefix."""
    text = re.sub(r"^(https?://)?(huggingface\.co|hf\.co)/|^(hf[-_]hub|huggingface):", "", text)
    owner, _, name = text.rpartition("/")
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", text) or (owner and Path(owner).exists()):
        return None
    if owner == "timm" or re.fullmatch(r"\w+\.\w*in\d+k\w*", text):
        return f"timm:{name}"
    if re.search(r"\.[a-z][a-z0-9]*$", name) or any(n.startswith(f"{owner}/") for n in BUNDLED):
        return None  # A file, or a bundled defense.
    if owner:
        return f"hf:{text}"
    from torchvision import models  # Slow to import, and needed only here.

    known = {
        "torchvision": name.partition(".")[0].lower() in models.list_models(models),
        "timm": importlib.util.find_spec("timm") and import_extra("timm", "timm").is_model(name),
    }
    return " or ".join(f"{library}:{name}" for library in known if known[library]) or None


def _fetch(source: str, label: str) -> Fetched:
    library, _, name = source.partition(":")
    if not names_model(source):
        library, name = "hf", str(Path(source).expanduser())
    try:
        # A stream of its own, since building a module draws its initial weights.
        with RandomStream("build").active(), cpu_by_default():
            return _LIBRARIES[library](name.strip())
    except DawaError:
        raise
    except Exception as error:  # Three libraries, a network and somebody's files.
        raise DawaError(f"Cannot load {label}: {_cause_and_remedy(error, name)}.") from error


def _cause_and_remedy(error: Exception, name: str) -> str:
    # By name, since huggingface_hub is optional. transformers wraps its errors in others.
    kinds = {type(each).__name__ for each in (error, error.__cause__, error.__context__)}
    if "GatedRepoError" in kinds:
        return f"it is gated. Accept its terms on its page at huggingface.co, then {_LOG_IN}"
    if "RepositoryNotFoundError" in kinds:
        return f"there is no such repository. Check the name, or for a private one {_LOG_IN}"
    if Path(name).is_dir():
        return f"{cause_of(error)}. Check that the folder holds the model's whole download"
    return f"{cause_of(error)}. Check the name and the connection, or download it and give its path"


class _Colours(nn.Module):
    """What a transform does to each pixel, measured on plain pictures, so it has a gradient."""

    scale: Tensor
    offset: Tensor

    def __init__(self, published: Fetched) -> None:
        super().__init__()
        mode = "L" if published.channels == 1 else "RGB"
        plain = (Image.new(mode, (256, 256), colour) for colour in ("black", "white", "red"))
        inputs = torch.stack([published.transform(picture) for picture in plain]).float()
        _, *self.shape = inputs.shape
        black, white, red = inputs[:, :, self.shape[1] // 2, self.shape[2] // 2, None, None]
        self.register_buffer("scale", white - black)
        self.register_buffer("offset", black.clone())
        self.order = "bgr" if mode == "RGB" and red[0] == black[0] else "rgb"

    def forward(self, images: Tensor) -> Tensor:
        """Of images whose channels are already in the model's order."""
        return images * self.scale + self.offset


def _input_shape(published: Fetched, colours: _Colours, label: str, warns: bool) -> InputShape:
    """With the resize and crop that give the transform's own pixels on a test picture."""
    blotches = torch.rand(published.channels, 40, 57, generator=seeded_generator("picture"))
    picture = to_pillow(blotches).resize((457, 320), Image.Resampling.BICUBIC)
    expected = published.transform(picture)
    to_input = for_raw_images(nn.Identity(), colours, colours.order)

    def levels_apart(shape: InputShape) -> float:
        found = to_input(fit_levels(from_pillow(picture)[None], shape) / 255)[0]
        if found.shape != expected.shape:
            return 255
        return 255 * float(((found - expected) / colours.scale).abs().mean())

    preprocessings = [*published.preprocessings, None, Preprocessing(None, crop_rounds_down=True)]
    best = min((InputShape(colours.shape, each) for each in preprocessings), key=levels_apart)
    if warns and levels_apart(best) > _MAX_LEVELS_APART:
        warnings.warn(
            f"{label} prepares photos in a way that cannot be copied here, so its accuracy may "
            f"differ from the published one. Give images of {best[1]} x {best[2]} to avoid that.",
            DawaWarning,
            stacklevel=2,
        )
    return best
