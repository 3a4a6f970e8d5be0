"""Choosing the image: a thumbnail from the gallery, or the visitor's own."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile
from torch import Tensor

from dawa_core.core.layout import State
from dawa_core.data.images import MAX_IMAGE_BYTES, encode_png, read_image
from dawa_core.data.labels import find_label
from dawa_core.support.errors import DawaError
from dawa_core.support.hashes import pixel_hash
from dawa_core.ui import own_images, uploads, view, visitor
from dawa_core.ui.components import note, pick_from
from dawa_core.ui.own_images import OwnImage
from dawa_core.views.subjects import DefenseRef, Sample, gallery_samples, wrong_samples
from dawa_core.views.thumbnails import thumbnail

_OWN_IN_STRIP = 3
Marks = Mapping[str, list[State]]
"""For each attack's title, the state in which it left each gallery image."""


def label_choices(ref: DefenseRef) -> list[str]:
    """Each class as the URL holds it: by name, which other defenses share, if that is clear."""
    names = ref.open().class_names
    times = Counter(names)
    return [name if times[name] == 1 else str(number) for number, name in enumerate(names)]


def adopt(name: str, content: bytes, label: str | None = None) -> None:
    """Add this to the visitor's own images, as the one that pages show. It survives a reload."""
    image = own_images.add(name, content)
    if label:
        image.set_label(label)
    view.update(sample=image.key)


def open_labelled(ref: DefenseRef, row: int, image: Tensor, label: int) -> None:
    """Make a data set's image the one that pages show."""
    gallery = [(s.pixels, s.label, s.label_given) for s in gallery_samples(ref)]
    if (wanted := (pixel_hash(image), label, True)) in gallery:
        view.update(sample=gallery.index(wanted))
    else:
        adopt(f"image-{row}.png", encode_png(image), label_choices(ref)[label])


@lru_cache(maxsize=32)
def _fitted(file: Path, ref: DefenseRef) -> Tensor:
    """A phone photo takes a while to decode. A stored file's path is named for its content."""
    return read_image(file, ref.shape)


def _own_sample(ref: DefenseRef, image: OwnImage) -> Sample:
    # A link of release 0.1 carries the label itself.
    if image.label is None and (linked := view.get(f"{image.key}-label")):
        image.set_label(linked)
    chosen, known = image.label or "", label_choices(ref)
    try:
        label = known.index(chosen) if chosen in known else find_label(chosen, known)
    except DawaError:
        label = None
    return Sample.of(ref, image.file.name, _fitted(image.file, ref), label)


def upload_button(ref: DefenseRef) -> None:
    def take(upload: UploadedFile) -> None:
        read_image(upload.getvalue(), ref.shape, upload.name)
        adopt(upload.name, upload.getvalue())

    with st.popover("Your image", icon=":material/upload:"):
        most = MAX_IMAGE_BYTES // 1024**2
        uploads.intake("An image file", "image-upload", take, max_upload_size=most)
        if image := own_images.by_key().get(view.get("sample") or ""):
            _choose_label(ref, image)
        note(
            f"It is cropped and resized to {ref.shape[1]} x {ref.shape[2]} before any attack. "
            f"{visitor.lifetime()} The Defenses page lists them."
        )


def _choose_label(ref: DefenseRef, image: OwnImage) -> None:
    sample, choices = _own_sample(ref, image), label_choices(ref)
    names = {"": "The model's own answer"} | dict(zip(choices, ref.open().class_names, strict=True))
    index = sample.label + 1 if sample.label_given else 0
    label = st.selectbox(
        "Its true class",
        list(names),
        index,
        format_func=names.__getitem__,
        # A new box for each label, or this tab's copy would undo a choice made in another.
        key=f"label-{image.key}-{hash((index, *names))}",
    )
    if label != list(names)[index]:
        image.set_label(label)
        st.rerun()


def is_chosen(ref: DefenseRef) -> bool:
    view.keep_to_gallery(ref.open().class_names)
    return bool(view.get("sample"))


def chosen(ref: DefenseRef, default: int = 0) -> Sample:
    view.keep_to_gallery(ref.open().class_names)
    gallery, wanted = gallery_samples(ref), view.get("sample") or ""
    if image := own_images.by_key().get(wanted):
        return _own_sample(ref, image)
    by_number = {str(number): sample for number, sample in enumerate(gallery)}
    if wanted and wanted not in by_number:
        view.say_missing("image", "sample", "one from the gallery")
    return by_number.get(wanted, gallery[default])


def strip(ref: DefenseRef, selected: Sample, marks: Marks | None = None, seed: int = 0) -> None:
    samples = {str(number): sample for number, sample in enumerate(gallery_samples(ref))}
    own = own_images.by_key()
    shown = {*list(own)[-_OWN_IN_STRIP:], view.get("sample")}
    samples |= {key: _own_sample(ref, image) for key, image in own.items() if key in shown}
    names, wrong, choices = ref.open().class_names, wrong_samples(ref, seed), []
    for number, (value, sample) in enumerate(samples.items()):
        states = {title: s[number] for title, s in (marks or {}).items() if number < len(s)}
        shows = thumbnail(sample, names, states, number in wrong)
        choices.append(shows | {"value": value, "selected": sample == selected})
    pick_from("gallery", choices, lambda value: view.update(sample=value))
    if not selected.label_given:
        image = own.get(view.get("sample") or "")
        other = image.label if image else None
        why = f"This defense has no class “{other[:80]}”" if other else "No label was given"
        note(f"{why}, so the model's likeliest class, “{names[selected.label]}”, stands in.")
