"""What a page refuses, it refuses at once, and with advice that can be followed on a page."""

import errno
import io
import zipfile

import numpy as np
import pytest
import streamlit as st
import torch
from streamlit.proto.Common_pb2 import FileURLs
from streamlit.runtime.uploaded_file_manager import UploadedFile, UploadedFileRec

from dawa_core import DawaError
from dawa_core.data.images import encode_png, read_image
from dawa_core.models.checkpoints.options import check_layout
from dawa_core.ui import catalogue, keeping, visitor
from dawa_core.ui.worker import may_pass
from dawa_core.views.defenses.advice import away_from_the_form, in_page_terms

PICTURE = encode_png(torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(0)))


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return "set.zip", buffer.getvalue()


def arrays(labels, last_pixel=0.5):
    buffer, images = io.BytesIO(), np.full((len(labels), 3, 32, 32), 0.5, "float32")
    images[-1, -1, -1, -1] = last_pixel
    np.savez(buffer, images=images, labels=labels)
    return "set.npz", buffer.getvalue()


@pytest.fixture
def add(monkeypatch, tmp_path):
    monkeypatch.setattr(keeping, "root", lambda: tmp_path)
    st.session_state.clear()
    yield lambda name, content: catalogue.add_dataset(
        UploadedFile(UploadedFileRec("id", name, "", content), FileURLs())
    )
    st.session_state.clear()


@pytest.mark.parametrize(
    ("upload", "message"),
    [
        (zipped({"cat/1.png": PICTURE, "dog/2.png": PICTURE[:200]}), r"2\.png"),
        (zipped({"tumour/1.png": PICTURE, "healthy/2.png": PICTURE}), "fits no other defense"),
        (arrays([0, 1, 500]), "labels up to 500"),
        (arrays([0, 1, 2], last_pixel=np.nan), "(?i)nan"),
    ],
    ids=["cut-off image", "foreign classes", "foreign labels", "NaN"],
)
def test_a_bad_data_set_is_refused_at_upload_and_not_kept(add, upload, message):
    with pytest.raises(DawaError, match=message):
        add(*upload)
    assert not visitor.has_files()


def test_a_data_set_for_another_defense_is_kept_and_says_so_before_the_start(add):
    source, offered = add(*arrays([0, 50, 99])), catalogue.defenses()
    catalogue.check_fit(offered["cifar100/pgd-at"], source)
    with pytest.raises(DawaError, match="labels up to 99"):
        catalogue.check_fit(offered["cifar10/pgd-at"], source)


@pytest.mark.parametrize(
    ("message", "on_a_page"),
    [
        ("Give --size as 32 or 28x20.", "Set “Input size” to 32 or 28x20."),
        ("If some are dummies, give --outputs.", "If some are dummies, set “Outputs”."),
        ("Give outputs=[0, None] or --outputs 0,reject.", "Set “Outputs” to 0,reject."),
        ("Take fewer images with --limit.", "Take fewer images with “Images, at most”."),
        (
            "Name one after the path, as in z.zip@2, or take them all with @all.",
            "Upload only the rows to test on, without that column.",
        ),
        ("Take 1 from each, or end the data set's name in @minus1.", "Take 1 from each."),
        ("Run: dawa app --defense my--size.pt", "Run: dawa app --defense my--size.pt"),
    ],
)
def test_advice_names_boxes_and_not_flags(message, on_a_page):
    assert in_page_terms(message) == on_a_page


def test_elsewhere_the_advice_also_says_where_the_boxes_are():
    with pytest.raises(DawaError, match="--classes") as refusal:
        check_layout("m.pt", 11, ["name"] * 10, None)
    advice = away_from_the_form(str(refusal.value))
    assert ("--" in advice, "“Classes”" in advice, "Defenses page" in advice) == (False, True, True)


def test_only_a_fault_of_the_machine_is_worth_another_try():
    for cause in (OSError(errno.ENOSPC, "full"), MemoryError(), torch.OutOfMemoryError()):
        error = DawaError("")
        error.__cause__ = cause
        assert may_pass(error)
    with pytest.raises(DawaError) as refusal:
        read_image(PICTURE[:200], (3, 32, 32), "cut.png")
    assert not may_pass(refusal.value)
