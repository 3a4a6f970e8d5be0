"""The Defenses page's list of what this visitor has uploaded, and removing it."""

from functools import lru_cache
from pathlib import Path

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from dawa_core.data.images import read_image
from dawa_core.support.text import counted, markdown_text
from dawa_core.ui import catalogue, own_images, runs, shell, tasks, uploads, view, visitor
from dawa_core.ui.components import note, part, show
from dawa_core.ui.own_images import OwnImage
from dawa_core.views.defenses.saved import saved_settings
from dawa_core.views.subjects import DefenseRef
from dawa_core.views.templating import png_url

_THUMBNAIL = (3, 48, 48)


def listing() -> None:
    part("section", "Your uploads", visitor.lifetime())
    models, datasets = visitor.stored("defenses"), visitor.stored("data")
    for name, ref in catalogue.defenses().items():
        if Path(ref.source) in models:
            _model(name, ref)
    for name, source in catalogue.datasets().items():
        if (file := Path(source)) in datasets:
            with _row():
                _describe(name, "is among your data sets on the Audit and Benchmark pages")
                st.button(
                    "Remove", key=f"remove-data-{name}", on_click=visitor.remove, args=(file,)
                )
    if images := own_images.by_key():
        _images(images)
    if not visitor.has_files():
        note("You have none here.")
        return
    counts = {
        "model": len(models),
        "data set": len(datasets),
        "image": len(images),
        "run": len(runs.visitors_runs()),
    }
    with st.popover("Delete all my uploads and runs"):
        *most, last = (counted(count, noun) for noun, count in counts.items())
        st.write(f"You have {', '.join(most)} and {last} here.")
        st.button("Delete them", type="primary", on_click=_remove_all)


def _row() -> DeltaGenerator:
    return st.container(horizontal=True, vertical_alignment="center", border=True)


def _describe(name: str, remark: str) -> None:
    st.markdown(f"**{markdown_text(name)}** {markdown_text(remark)}.", width="stretch")


def _model(name: str, ref: DefenseRef) -> None:
    file = Path(ref.source)
    with _row():
        _describe(name, "is on every page, for you alone")
        settings = st.popover("Settings", key=f"settings-{name}", on_change="rerun")
        st.download_button(
            "Save as one file", file.read_bytes, name, key=f"save-{name}", on_click="ignore"
        )
        st.button("Remove", key=f"remove-{name}", on_click=_remove_model, args=(name, file))
    if settings.open:  # Opening a large model takes a while.
        with settings:
            show("saved_settings.html", settings=saved_settings(file, ref.open()))


def _images(images: dict[str, OwnImage]) -> None:
    box = st.expander("Your images", key="own-images", on_change="rerun")
    if not box.open:  # Photos take a while to decode.
        return
    for key, image in reversed(images.items()):
        with box, _row():
            st.image(_thumbnail(image.file), width=_THUMBNAIL[-1])
            _describe(
                image.file.name, f"is labelled “{image.label}”" if image.label else "has no label"
            )
            if st.button("Open", key=f"open-{key}"):
                view.update(sample=key)
                st.switch_page(shell.page("attack"), query_params=view.choices())
            st.button("Remove", key=f"remove-{key}", on_click=_remove_image, args=(image,))


@lru_cache(maxsize=512)
def _thumbnail(file: Path) -> str:
    return png_url(read_image(file, _THUMBNAIL))


def _remove_model(name: str, file: Path) -> None:
    visitor.remove(file)
    if view.get("defense") == name:
        view.update(defense=None)


def _remove_image(image: OwnImage) -> None:
    image.remove()
    if view.get("sample") == image.key:
        view.update(sample=None)


def _remove_all() -> None:
    uploads.empty_boxes()
    tasks.drop()
    for run in runs.visitors_runs():
        run.delete()
    visitor.remove_all()
    view.update(defense=None, sample=None, run=None, cell=None)
