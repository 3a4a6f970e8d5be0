"""The Defenses page's upload: look at a checkpoint, let the visitor confirm, and keep it."""

import hashlib
from dataclasses import dataclass, field, fields
from pathlib import Path

import streamlit as st

from dawa_core.models.checkpoints.options import NAMED_VALUES, Overrides
from dawa_core.models.loading import Detection, Setting, save_defense
from dawa_core.models.outputs.inference import OutputsProposal
from dawa_core.support.text import markdown_text
from dawa_core.ui import catalogue, keeping, tasks, uploads, view, visitor
from dawa_core.ui.components import banner, note, part, show
from dawa_core.ui.run_controls import DATA_FORMATS
from dawa_core.views.defenses.advice import in_page_terms
from dawa_core.views.defenses.matrix import attacked_matrix
from dawa_core.views.defenses.study import Files, examine
from dawa_core.views.defenses.words import layout_remark, setting_title, summary
from dawa_core.views.sentence import Vocabulary

_SETTINGS_IN_A_ROW = 3
_HINTS = {override.name: override.metadata["is"] for override in fields(Overrides)}


@dataclass
class _Form:
    """What the visitor has done about one file of weights."""

    corrections: dict[str, str] = field(default_factory=dict)
    detections: dict[Files, Detection] = field(default_factory=dict)
    """The last that succeeded. It keeps the form in place after a mistyped correction."""


def upload_form() -> None:
    weights_column, extras_column = st.columns([3, 2])
    with weights_column:
        weights = uploads.box("A model file: .safetensors, .pt, .pth, .model or .onnx", "weights")
    with extras_column, st.expander("More evidence, if you have it"):
        config = uploads.box("Its config.json", "config", max_upload_size=16)
        data = uploads.box(f"Labelled images: {DATA_FORMATS}", "evidence")
    if weights is None:
        tasks.drop("checkpoint")
        return
    extras = (visitor.receive([file])[0] if file else None for file in (config, data))
    files = Files(*visitor.receive([weights]), *extras)
    form = st.session_state.setdefault("forms", {}).setdefault(weights.file_id, _Form())
    corrections = tuple(sorted(form.corrections.items()))
    current = tasks.follow("checkpoint", examine, files, corrections, show_error=_show_error)
    if current:
        form.detections[files] = current
    last = form.detections.get(files)
    found = last.settings if last else {}
    with st.container():
        if current:
            _findings(current)
    with st.container():
        _settings(files, found, form.corrections, is_current=current is not None)
    with st.expander("Other settings"):
        unset = {name: Setting("", "", choices=NAMED_VALUES.get(name, ())) for name in _HINTS}
        _settings(files, {n: s for n, s in unset.items() if n not in found}, form.corrections)
    with st.container():
        if current and current.proposal:
            _layout(current, current.proposal)
    with st.container(horizontal=True):
        if last and st.button("Use this model", type="primary", disabled=current is None):
            _keep(files.weights, last)
        if form.corrections and st.button("Undo my corrections"):
            form.corrections.clear()
            st.rerun()


def _show_error(message: str) -> None:
    st.error(markdown_text(in_page_terms(message)))


def _findings(detection: Detection) -> None:
    banner(summary(detection))
    if detection.warning and not detection.guesses:  # The banner says that already.
        st.warning(markdown_text(in_page_terms(detection.warning)))
    for remark in detection.notes:
        note(in_page_terms(remark))


def _layout(detection: Detection, proposal: OutputsProposal) -> None:
    words = Vocabulary(list(detection.class_names), detection.layout)
    matrix = attacked_matrix(proposal.attacked, words)
    with st.container(border=True):
        part("title", "Where attacked images land", layout_remark(proposal, matrix))
        show("matrix.html", matrix=matrix)
        part("legend", "With these outputs:", words.states)


def _settings(
    files: Files,
    settings: dict[str, Setting],
    corrections: dict[str, str],
    is_current: bool = False,
) -> None:
    """`is_current` says that the settings were found with these very corrections."""
    rows = range(0, len(settings), _SETTINGS_IN_A_ROW)
    columns = [column for _ in rows for column in st.columns(_SETTINGS_IN_A_ROW)]
    for column, (name, setting) in zip(columns, settings.items(), strict=False):
        with column:
            _setting(files, name, setting, corrections)
            # For typed text, this says how it was read.
            if setting.evidence and (is_current or name not in corrections):
                note(in_page_terms(setting.evidence))


def _setting(files: Files, name: str, setting: Setting, corrections: dict[str, str]) -> None:
    title, shown = setting_title(name), corrections.get(name, setting.value)
    options = [each for each in dict.fromkeys([shown, setting.value, *setting.choices]) if each]
    chosen = st.selectbox(
        f"**{title}: please check**" if setting.needs_confirmation else title,
        options,
        index=0 if shown else None,
        # A new box for each value, or the browser's copy of the old one would be a correction.
        key=f"setting-{name}-{hash((files, shown, *options))}",
        help=markdown_text(f"{title}: {_HINTS[name]}."),
        placeholder="Not set",
        accept_new_options=True,
    )
    if chosen and chosen != shown:
        corrections[name] = chosen
        st.rerun()


def _keep(weights: Path, detection: Detection) -> None:
    version = hashlib.sha256(repr((weights, detection.overrides)).encode()).hexdigest()[:16]
    saved = visitor.place_for(keeping.INCOMING) / version / f"{weights.stem}.safetensors"
    with st.spinner("Saving…"):
        save_defense(weights, detection, saved)
    view.update(defense=catalogue.add_defense(saved), sample=None)
    uploads.empty_boxes()
    visitor.remove(weights)
    st.rerun()
