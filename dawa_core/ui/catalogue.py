"""The defenses and data sets on offer to this visitor, each under a name that does not change."""

from functools import lru_cache
from pathlib import Path

import streamlit as st
from streamlit.runtime.uploaded_file_manager import UploadedFile

from dawa_core.data.datasets import list_dataset, load_dataset, relabelled
from dawa_core.data.labelled import Listing
from dawa_core.models.bundled import BUNDLED, DEFAULT
from dawa_core.support.errors import DawaError
from dawa_core.support.text import markdown_text
from dawa_core.ui import startup, view, visitor
from dawa_core.views.subjects import DefenseRef

_SHAPE_TO_CHECK_AT = (3, 32, 32)


def defenses() -> dict[str, DefenseRef]:
    """Those from the command line first, since whoever named them wants to see them."""
    bundled = [DefenseRef(name, name) for name in BUNDLED]
    uploaded = [DefenseRef(path.name, str(path)) for path in visitor.stored("defenses")]
    offered: dict[str, DefenseRef] = {}
    for ref in dict.fromkeys([*startup.defenses(), *bundled, *uploaded]):
        offered[visitor.unused_name(ref.name, offered)] = ref
    return offered


def datasets() -> dict[str, str]:
    """Each one's name, and its source."""
    offered = {"gallery": "gallery"}
    for source in [*startup.datasets(), *map(str, visitor.stored("data"))]:
        offered[visitor.unused_name(Path(source).name, offered)] = source
    return offered


def add_defense(file: Path) -> str:
    """Keep a confirmed model, and return its name."""
    kept = str(visitor.keep(file, "defenses", defenses()))
    return next(name for name, ref in defenses().items() if ref.source == kept)


def add_dataset(upload: UploadedFile) -> str:
    """Keep a data set if all of it can be read and some defense fits it, and return its source."""
    (file,) = visitor.receive([upload])
    try:
        listing = list_dataset(file)
        _check_some_defense_fits(listing)
        listing.read(slice(None), _SHAPE_TO_CHECK_AT)
    except DawaError:
        visitor.remove(file)
        raise
    for remark in listing.notes:
        st.toast(markdown_text(remark), duration="infinite")
    return str(visitor.keep(file, "data", datasets()))


def _check_some_defense_fits(listing: Listing) -> None:
    offered, problems = defenses(), {}
    for name, ref in offered.items():
        try:
            relabelled(listing, ref.class_names)
            return
        except DawaError as error:
            problems[name] = error
    problem = problems.get(view.get("defense") or "", problems[DEFAULT])
    raise DawaError(
        f"{problem} It fits no other defense here either. If it is for a model of your own, add "
        "that first, on the Defenses page."
    )


@lru_cache(maxsize=64)
def check_fit(ref: DefenseRef, source: str) -> None:
    """Raises unless the defense can be attacked on this data set."""
    load_dataset(source, class_names=ref.open().class_names, shape=ref.shape, limit=1)
