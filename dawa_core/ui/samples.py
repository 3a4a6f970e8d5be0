"""Choosing the image: a thumbnail from the gallery, or the visitor's own."""

from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import streamlit as st

from dawa_core.data.images import MAX_IMAGE_BYTES, read_image
from dawa_core.data.labels import find_label
from dawa_core.errors import DawaError
from dawa_core.explain.sentence import STATE_WORDS
from dawa_core.fold import State
from dawa_core.studies.subjects import DefenseRef, Sample, gallery_samples
from dawa_core.templating import png_url, tone
from dawa_core.text import markdown_text
from dawa_core.ui import view, visitor
from dawa_core.ui.components import note, pick_from

OWN = "own"
Marks = Mapping[str, list[State]]
"""For each attack's title, the state in which it left each gallery image."""


def adopt(name: str, content: bytes) -> None:
    """Make this the visitor's own image, and the one that pages show. It survives a reload."""
    earlier = _own_file()
    kept = visitor.store_bytes(name, content, "image")
    if earlier and earlier != kept:
        earlier.unlink(missing_ok=True)
        view.update(label=None)
    view.update(sample=OWN)


def _own_file() -> Path | None:
    return next(visitor.folder().glob("image/*/[!.]*"), None)


# A phone photo takes a while to decode. A stored file's path is named for its content.
_fitted = lru_cache(maxsize=32)(read_image)


def _own_sample(ref: DefenseRef) -> Sample | None:
    if (file := _own_file()) is None:
        return None
    try:
        label = find_label(view.get("label") or "", ref.open().class_names)
    except DawaError:
        label = None
    return Sample.of(ref, file.name, _fitted(file, ref.shape), label)


def upload_button(ref: DefenseRef) -> None:
    def receive() -> None:
        st.session_state.image_error = None
        if upload := st.session_state["image-upload"]:
            try:
                read_image(upload.getvalue(), ref.shape, upload.name)
                adopt(upload.name, upload.getvalue())
            except DawaError as error:
                st.session_state.image_error = str(error)

    with st.popover("Your image", icon=":material/upload:"):
        most = MAX_IMAGE_BYTES // 1024**2
        st.file_uploader(
            "An image file", key="image-upload", on_change=receive, max_upload_size=most
        )
        if st.session_state.get("image_error") and st.session_state.get("image-upload"):
            st.error(markdown_text(st.session_state.image_error))
        labels = {"": "The model's own answer"} | {name: name for name in ref.open().class_names}
        view.select("Its true class", "label", labels)
        note(f"It is cropped and resized to {ref.shape[1]} x {ref.shape[2]} before any attack.")


def chosen(ref: DefenseRef, default: int = 0) -> Sample:
    gallery, wanted = gallery_samples(ref), view.get("sample")
    own = _own_sample(ref) if wanted == OWN else None
    if wanted == OWN and own is None:
        st.toast("That link's image is not here. Uploads are private, and expire.")
        view.update(sample=None)
    return own or {str(n): s for n, s in enumerate(gallery)}.get(wanted or "", gallery[default])


def strip(ref: DefenseRef, selected: Sample, marks: Marks | None = None) -> None:
    samples = {str(number): sample for number, sample in enumerate(gallery_samples(ref))}
    if own := _own_sample(ref):
        samples[OWN] = own
    names, choices = ref.open().class_names, []
    for number, (value, sample) in enumerate(samples.items()):
        states = {title: s[number] for title, s in (marks or {}).items() if number < len(s)}
        choices.append(
            {
                "value": value,
                "image": png_url(sample.image),
                "caption": names[sample.label],
                "title": ". ".join(
                    [sample.name, *(f"{t}: {STATE_WORDS[s]}" for t, s in states.items())]
                ),
                "selected": sample == selected,
                "marks": [tone(state) for state in states.values()],
            }
        )
    pick_from("gallery", choices, lambda value: view.update(sample=value))
    if not selected.label_given:
        note(
            f"No label was given, so the model's own answer, “{names[selected.label]}”, stands in."
        )
