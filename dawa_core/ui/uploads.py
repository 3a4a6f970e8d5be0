"""Upload boxes that can be emptied, and that never lose a file or its refusal."""

from collections.abc import Callable
from typing import Any

import streamlit as st
from streamlit.runtime import forward_msg_queue
from streamlit.runtime.uploaded_file_manager import UploadedFile

from dawa_core.support.errors import DawaError
from dawa_core.ui import components
from dawa_core.ui.guard import upload_cap_mb


def keep_answers_across_reruns() -> None:
    """A rerun empties Streamlit's queue for the browser, but for the kinds on a private list.

    With it would go the answer that lets an upload or a download begin, and the file would be
    ignored in silence. A page that follows a study reruns just when nobody expects it.
    """
    names, kept = vars(forward_msg_queue), "_LIFECYCLE_MSG_TYPES"
    names[kept] = {*names.get(kept, ()), "file_urls_response", "backend_operation_response"}


def box(label: str, key: str, **options: Any) -> Any:
    """What `st.file_uploader` gives."""
    options.setdefault("max_upload_size", upload_cap_mb())
    with st.container(key=key):
        return st.file_uploader(label, key=f"{key}-{_edition()}", **options)


def _edition() -> int:
    return st.session_state.get("upload_boxes", 0)


def empty_boxes() -> None:
    """A file that stayed in its box would be stored again at once."""
    st.session_state.upload_boxes = _edition() + 1


def intake(label: str, key: str, take: Callable[[UploadedFile], object], **options: Any) -> None:
    """A box whose file goes to `take` once. A DawaError shows for as long as the file is there.

    Not a callback: Streamlit may cut one off for a newer rerun, and never calls it again.
    """
    upload: UploadedFile | None = box(label, key, **options)
    if upload is None:
        return
    refusals: dict[str, str | None] = st.session_state.setdefault("refusals", {})
    if upload.file_id not in refusals:
        try:
            take(upload)
        except DawaError as error:
            refusals[upload.file_id] = str(error)
        else:
            refusals[upload.file_id] = None
            st.rerun()  # What was drawn before this box does not know of the file yet.
    if refusal := refusals[upload.file_id]:
        components.error(refusal)
