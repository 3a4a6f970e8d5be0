"""The one image reader: from a file to the pixels that a model sees."""

import io
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from pi_heif import register_heif_opener
from PIL import (
    ExifTags,
    Image,
    ImageCms,
    ImageFile,
    ImageOps,
    JpegImagePlugin,
    UnidentifiedImageError,
)
from torch import Tensor

from dawa_core.data.depth import deep_pixels, is_deep
from dawa_core.data.fitting import fit_levels, from_pillow, to_pillow
from dawa_core.data.tags import Tags, take_tags
from dawa_core.support.batching import is_out_of_memory
from dawa_core.support.errors import DawaError

MAX_IMAGE_BYTES = 64 * 1024**2
MAX_PIXELS = 100_000_000
MAX_JPEG_PIXELS = 210_000_000  # Phones take 200 million, and JPEG can be decoded at a smaller size.
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "PPM")

ImageSource = str | Path | bytes

_NO_TAGS = Tags()
_QUARTER_TURNS = (5, 6, 7, 8)
_PILLOWS_LIMIT = threading.Lock()
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error)

register_heif_opener()


def read_image(source: ImageSource, shape: Sequence[int], name: str | None = None) -> Tensor:
    """An image as a model sees it: CHW floats in [0, 1], on whole 8-bit levels.

    Args:
        source: A path, or the bytes of a file: PNG, JPEG, WebP, BMP, TIFF, GIF, AVIF, HEIC or PPM.
            A path that ends in `@12bit` says how many of a 16-bit file's bits are in use.
        shape: (channels, height, width). An image of another size is cropped to its middle and
            resized. Give the defense's own `input_shape`, which brings its preprocessing along.
        name: What error messages call the image. The default is the file's name.
    """
    tags = _NO_TAGS if isinstance(source, bytes) else take_tags(source)[1]
    return fit_levels(decode_image(source, name, tags)[None], shape)[0] / 255


def image_size(source: ImageSource, name: str | None = None) -> tuple[int, int]:
    """Height and width as a viewer shows them."""
    with _opened(source, name) as image:
        # Pillow turns a TIFF as it opens it.
        turned = image.format != "TIFF" and (
            image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        )
        return (image.width, image.height) if turned else (image.height, image.width)


def encode_png(image: Tensor) -> bytes:
    """A CHW image in [0, 1], rounded to 8 bits."""
    file = io.BytesIO()
    to_pillow(image).save(file, "PNG")
    return file.getvalue()


def decode_image(source: ImageSource, name: str | None = None, tags: Tags = _NO_TAGS) -> Tensor:
    """The whole picture as a viewer shows it. CHW: uint8, or floats in [0, 1] if it is deeper."""
    with _opened(source, name) as image:
        if tags.robustbench:  # Their loader turns no photo upright, and applies no profile.
            return from_pillow(image.convert("RGB"))
        was_deep = is_deep(image)
        if image.width * image.height > MAX_PIXELS:
            image.draft(None, (image.width // 4, image.height // 4))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        reopen = partial(_opened, source, name)
        deep = deep_pixels(image, reopen, _name_of(source, name), tags.bits) if was_deep else None
        return from_pillow(_opaque(image)) if deep is None else deep


def has_deep_pixels(source: ImageSource, name: str) -> bool:
    with _opened(source, name) as image:
        return is_deep(image)


def is_image(name: str, source_of: Callable[[str], ImageSource]) -> bool:
    """By the extension, so that a damaged image is reported and not skipped; else by content."""
    if Image.registered_extensions().get(Path(name).suffix.lower()) in (*FORMATS, "MPO"):
        return True
    if name.lower().endswith(".xml"):  # ImageNet comes with half a million of them.
        return False
    try:
        with _opened(source_of(name), name):
            return True
    except DawaError:
        return False


def _name_of(source: ImageSource, name: str | None) -> str:
    return name or ("The image" if isinstance(source, bytes) else take_tags(source)[0].name)


@contextmanager
def _opened(source: ImageSource, name: str | None) -> Iterator[ImageFile.ImageFile]:
    """An image of which only the header has been read, and which is within the limits."""
    name = _name_of(source, name)
    file: io.BytesIO | Path
    if isinstance(source, bytes):
        file, size = io.BytesIO(source), len(source)
    else:
        file = take_tags(source)[0]
        if not file.is_file():
            raise DawaError(f"There is no image file {source}. Check the path.")
        size = file.stat().st_size
    if not size:
        raise DawaError(f"{name} is empty. Copy or download it again.")
    if size > MAX_IMAGE_BYTES:
        raise DawaError(f"{name} is over the limit of 64 MB. Save a smaller copy.")
    too_many_pixels = DawaError(
        f"{name} is over the limit of 100 megapixels (210 for JPEG). Scale it down."
    )
    try:
        with _open_header(file) as image:
            is_jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
            if image.width * image.height > (MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS):
                raise too_many_pixels
            yield image
    except Image.DecompressionBombError:
        raise too_many_pixels from None
    except UnidentifiedImageError:
        raise DawaError(
            f"{name} is not an image that can be read, or is cut off. "
            "Give PNG, JPEG, WebP, BMP, TIFF, GIF, AVIF, HEIC or PPM."
        ) from None
    except PermissionError as error:
        raise DawaError(f"Cannot read {name}: {error.strerror}.") from error
    except _DECODING_ERRORS as error:
        if is_out_of_memory(error):
            raise
        raise DawaError(f"{name} is cut off or damaged. Copy or download it again.") from error


def _open_header(file: io.BytesIO | Path) -> ImageFile.ImageFile:
    """Pillow's own limits are a little below ours, and belong to the whole process."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(file, formats=FORMATS)
    except Image.DecompressionBombError as too_large:
        if isinstance(file, io.BytesIO):
            file.seek(0)
        with _PILLOWS_LIMIT:  # It is raised only while this one header is read.
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_JPEG_PIXELS
            try:
                with warnings.catch_warnings(action="ignore"):
                    return JpegImagePlugin.JpegImageFile(file)
            except SyntaxError:
                raise too_large from None
            finally:
                Image.MAX_IMAGE_PIXELS = limit


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            shown = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
        except ImageCms.PyCMSError:
            shown = None  # Viewers ignore a broken profile too.
        image = shown or image
    return image if image.mode in ("L", "RGB") else image.convert("RGB")
