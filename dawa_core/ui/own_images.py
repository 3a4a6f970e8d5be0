"""The visitor's own images, each with the label that they gave it."""

import json
from dataclasses import dataclass
from pathlib import Path

from dawa_core.support.files import write_atomically
from dawa_core.ui import visitor

FORMAT_VERSION = 1
_KIND, _LABEL_FILE = "image", ".label.json"


@dataclass(frozen=True)
class OwnImage:
    file: Path

    @property
    def key(self) -> str:
        """For the URL. It comes from the content, so that an old link never shows another image."""
        return f"own-{self.file.parent.name[:8]}"

    @property
    def label(self) -> str | None:
        """Empty if the visitor chose the model's own answer, and None if they never chose."""
        try:
            return json.loads(self.file.with_name(_LABEL_FILE).read_bytes())["label"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def set_label(self, label: str) -> None:
        content = {"format_version": FORMAT_VERSION, "label": label}
        write_atomically(self.file.with_name(_LABEL_FILE), json.dumps(content).encode())

    def remove(self) -> None:
        """With any copy that another of the owner's browsers had stored."""
        for image in _every_copy():
            if image.key == self.key:
                visitor.remove(image.file)


def _every_copy() -> list[OwnImage]:
    return [OwnImage(file) for file in visitor.stored(_KIND)]


def by_key() -> dict[str, OwnImage]:
    """The newest last. Of two copies, one with a label counts."""
    images: dict[str, OwnImage] = {}
    for image in _every_copy():
        earlier = images.pop(image.key, None)
        images[image.key] = earlier if earlier and earlier.label and image.label is None else image
    return images


def add(name: str, content: bytes) -> OwnImage:
    return OwnImage(visitor.store_bytes(name, content, _KIND))
