"""The key, the visitor's cookie, the lifetime of their files, and checking their pairs."""

import csv
import io
import os
import time
import zipfile

import numpy as np
import pytest
import streamlit as st
import torch
from browsing import DAWA_APP, UPGRADE, ask, server
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg
from streamlit.runtime.forward_msg_queue import ForwardMsgQueue

from dawa_core.attacks.results import no_progress
from dawa_core.core.threat import Threat
from dawa_core.data.images import encode_png
from dawa_core.support.text import csv_text
from dawa_core.ui import door, invitation, keeping, uploads, visitor
from dawa_core.views.budget.pairs import NamedFile, check_pairs
from dawa_core.views.subjects import DefenseRef

UNDEFENDED = DefenseRef("cifar10/undefended", "cifar10/undefended")


def test_only_the_key_lets_in_and_a_cached_page_still_gets_its_cookie():
    with server(DAWA_APP, "--key", "grün 7") as url:
        for path in ("/", "/?key=grun", "/?key=", invitation.PATH, "/media/a.png"):
            assert ask(url, path, Cookie="dawa_key=grün".encode()).status == 403
        assert ask(url, "/_stcore/stream", **UPGRADE).status == 403
        assert ask(url, "/_stcore/upload_file/a/b", "PUT", Content_Length="0").status == 403
        assert 'name="seed" value="&lt;3"' in ask(url, "/sink?seed=<3").read().decode()

        entered = ask(url, "/sink?seed=3&key=gr%C3%BCn+7")
        assert (entered.status, entered.headers["location"]) == (303, "./sink?seed=3")
        cookie = entered.headers["set-cookie"].partition(";")[0]
        assert ask(url, "/_stcore/stream", Cookie=cookie, **UPGRADE).status == 101
        assert f"{url}/?key=gr%C3%BCn+7" in ask(url, invitation.PATH, Cookie=cookie).read().decode()

        known = {"Cookie": cookie, "Accept": "text/html"}
        again = ask(url, If_None_Match=ask(url, **known).headers["etag"], **known)
        assert again.status == 304
        assert again.headers["set-cookie"].startswith(keeping.VISITOR_COOKIE)
        assert f"Max-Age={400 * 86400}" in again.headers["set-cookie"]


@pytest.mark.parametrize(
    ("address", "variable", "length"),
    [("127.0.0.1", None, 0), ("0.0.0.0", None, 12), ("0.0.0.0", "", 0)],
)
def test_a_server_for_other_machines_makes_up_a_key(monkeypatch, address, variable, length):
    options = {"server.address": address, "server.allowedHosts": []}
    monkeypatch.setattr(st, "get_option", options.get)
    monkeypatch.setattr(os, "environ", {} if variable is None else {door.KEY_VARIABLE: variable})
    assert len(door.entry_key.__wrapped__()) == length


def test_in_a_classroom_uploads_and_runs_expire_together_and_scratch_copies_sooner(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(keeping, "root", lambda: tmp_path)
    monkeypatch.setattr(keeping, "is_shared", lambda: True)
    for name, hours in (("here", 1), ("away", 29 * 24), ("gone", 31 * 24)):
        for kind in ("incoming", "data", "runs"):
            (tmp_path / name / kind / "a").mkdir(parents=True)
        os.utime(tmp_path / name, (time.time() - 3600 * hours,) * 2)
    keeping.sweep()
    left = {path.parent.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*/a")}
    assert left == {"here/incoming", "here/data", "here/runs", "away/data", "away/runs"}
    assert time.time() - (tmp_path / "away").stat().st_mtime > 28 * 86400


def test_a_classroom_never_deletes_what_a_private_server_has_kept(monkeypatch, tmp_path):
    def a_year_later(is_shared):
        for folder in tmp_path.iterdir():
            os.utime(folder, (time.time() - 366 * 86400,) * 2)
        monkeypatch.setattr(keeping, "is_shared", lambda: is_shared)
        keeping.sweep()
        return {folder.name for folder in tmp_path.iterdir()}

    monkeypatch.setattr(keeping, "root", lambda: tmp_path)
    (tmp_path / "released").mkdir()
    for name, is_shared in (("student", True), ("own", False)):
        monkeypatch.setattr(keeping, "is_shared", lambda answer=is_shared: answer)
        keeping.make(tmp_path / name)
    assert a_year_later(is_shared=False) == {"released", "student", "own"}
    assert a_year_later(is_shared=True) == {"released", "own"}


def test_a_rerun_does_not_swallow_the_answer_that_an_upload_waits_for():
    uploads.keep_answers_across_reruns()
    queue, answer = ForwardMsgQueue(), ForwardMsg(file_urls_response={"response_id": "7"})
    queue.enqueue(answer)
    queue.enqueue(ForwardMsg(delta={"new_element": {"text": {"body": "stale"}}}))
    queue.clear(retain_lifecycle_msgs=True)
    assert queue.flush() == [answer]


def test_long_names_pair_up_and_keep_their_order(gallery, tmp_path):
    def side(folder, images):
        for number, image in images.items():
            name = f"{'long ' * 12}{number}.png"
            yield NamedFile(name, visitor._write(tmp_path / folder, name, encode_png(image)))

    cat, ship = gallery[0][:2]
    sides = (*side("a", {10: ship, 2: cat}),), (*side("b", {2: cat, 10: 1 - ship}),)
    (checked,) = check_pairs(UNDEFENDED, *sides, "cat, ship", Threat(), no_progress)
    assert [name.split()[-1] for name in checked.names] == ["2.png", "10.png"]
    assert (checked.labels.tolist(), checked.verdict.in_budget.tolist()) == ([3, 8], [True, False])


def test_the_few_pairs_over_budget_come_first_and_can_be_downloaded(tmp_path):
    images, labels = torch.full((60, 3, 32, 32), 0.5), torch.arange(60) % 10
    attacked = images.clone()
    attacked[17] += 0.1
    attacked[55] -= 0.2
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    np.savez(tmp_path / "b.npz", images=attacked)
    sides = [(NamedFile(name, tmp_path / name),) for name in ("a.npz", "b.npz")]
    (checked,) = check_pairs(UNDEFENDED, *sides, "", Threat(), no_progress)
    assert checked.faulty_first()[:4] == [55, 17, 0, 1]
    saved = np.load(io.BytesIO(checked.faulty_npz))
    assert (saved["pairs"].tolist(), saved["labels"].tolist()) == (["55", "17"], [5, 7])
    assert np.array_equal(saved["adversarial"], attacked[[55, 17]])


def test_pairs_in_two_zips_are_named_by_their_files(gallery, tmp_path):
    cat, ship = gallery[0][:2]
    for name, images in (("a.zip", (ship, cat)), ("b.zip", (1 - ship, cat))):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for file, image in zip(("ship/x.png", "cat/y.png"), images, strict=True):
                archive.writestr(file, encode_png(image))
    sides = [(NamedFile(name, tmp_path / name),) for name in ("a.zip", "b.zip")]
    (checked,) = check_pairs(UNDEFENDED, *sides, "", Threat(), no_progress)
    assert [(checked.names[n], int(checked.labels[n])) for n in checked.faulty] == [
        ("ship/x.png", 8)
    ]


def test_a_file_name_stays_text_in_a_spreadsheet():
    assert next(csv.reader([csv_text([["=1+1.png", "a,b", -1]])])) == ["'=1+1.png", "a,b", "-1"]
