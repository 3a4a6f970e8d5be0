"""From a cell of the benchmark table to its images."""

from functools import lru_cache

import streamlit as st
from platformdirs import user_cache_path
from torch import Tensor

from dawa_core.bench.plan import image_names
from dawa_core.bench.scores import Score
from dawa_core.data.datasets import Dataset, load_dataset
from dawa_core.support.errors import DawaError
from dawa_core.support.text import counted
from dawa_core.ui import catalogue, recorded, shell, view
from dawa_core.ui.components import note, pick_from
from dawa_core.ui.guard import is_shared
from dawa_core.ui.run_controls import data_uploader
from dawa_core.views.benchmark.words import ENDINGS, ending
from dawa_core.views.subjects import DefenseRef
from dawa_core.views.templating import png_url, tone

_PER_PAGE = 60
_CIFAR_FOLDERS = {"cifar10": "cifar-10-batches-py", "cifar100": "cifar-100-python"}


@lru_cache(maxsize=4)
def _index(source: str, ref: DefenseRef) -> tuple[Dataset, dict[str, int]] | None:
    try:
        data = load_dataset(source, class_names=ref.open().class_names, shape=ref.shape)
    except DawaError:  # It belongs to another defense.
        return None
    return data, {name: place for place, name in enumerate(image_names(data))}


def _find_images(names: list[str], ref: DefenseRef) -> dict[str, Tensor]:
    """Runs hold pixel hashes, not images, so look for them in every data set at hand."""
    cached = [
        n for n, folder in _CIFAR_FOLDERS.items() if (user_cache_path("dawa-lab") / folder).is_dir()
    ]
    found: dict[str, Tensor] = {}
    for source in [*catalogue.datasets().values(), *cached]:
        if len(found) < len(set(names)) and (index := _index(source, ref)):
            data, places = index
            found |= {
                n: data.images(slice(places[n], places[n] + 1))[0] for n in names if n in places
            }
    return found


def show_cell(score: Score) -> None:
    planned, states = score.planned, score.outcomes.verdict.state.tolist()
    offered = recorded.find_defense(planned)
    if offered is None:
        note(f"Load {planned.name} on the Defenses page to see its images.")
        return
    name, ref = offered
    kinds = [ending(score, row) for row in range(len(states))]
    options = {k: f"{ENDINGS[k]} ({kinds.count(k):,})" for k in ENDINGS if k in kinds}
    with st.container(horizontal=True, vertical_alignment="bottom"):
        kind = view.select("Images that end", "ending", options, width=230)
        rows = [row for row, its_kind in enumerate(kinds) if its_kind == kind]
        pages = -(-len(rows) // _PER_PAGE)
        page = view.number(f"Page, of {pages}", "page", 1, 1, pages, width=130) if pages > 1 else 1
    rows = rows[(page - 1) * _PER_PAGE :][:_PER_PAGE]
    found = _find_images([planned.images[row] for row in rows], ref.bare)
    choices = [
        {
            "value": str(row),
            "image": png_url(found[planned.images[row]]),
            "caption": planned.class_names[planned.labels[row]],
            "title": f"Image {row}, margin {score.outcomes.verdict.margin[row]:+.2f}",
            "selected": False,
            "marks": [tone(states[row])],
        }
        for row in rows
        if planned.images[row] in found
    ]
    if choices:
        opens = shell.PAGES[recorded.page_for(score)]
        note(f"Click an image to run this attack on it again, on the {opens} page.")
    pick_from(
        "cell-images", choices, lambda row: st.session_state.update(opened=int(row)), wrap=True
    )
    if (row := st.session_state.pop("opened", None)) in rows:
        recorded.open_image(score, name, ref, row, found[planned.images[row]])
    if len(choices) < len(rows):
        _explain_missing(len(rows) - len(choices), planned.data, ref)


def _explain_missing(count: int, data: str, ref: DefenseRef) -> None:
    note(
        f"{counted(count, 'image')} of this page cannot be shown: a run keeps outcomes and pixel "
        f"hashes, and no copy of {data} is here. Add one below. The recorded run on the gallery "
        "needs no download."
    )
    cifar = ref.name.partition("/")[0]
    if ref.is_bundled and not is_shared() and st.button(f"Download {cifar} (about 170 MB)"):
        with st.spinner("Downloading…"):
            load_dataset(cifar, limit=1)
        st.rerun()
    data_uploader("cell-data")
