"""What a page says about the link that opened it, and about the run that an image came from."""

import base64
import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
from browsing import eventually
from in_process_pages import components, markup
from toys import GREY, run_in_process, trap

import dawa_core as dawa
from dawa_core.attacks.results import no_progress
from dawa_core.bench.recorded import measured
from dawa_core.core.threat import Threat
from dawa_core.models.bundled import DEFAULT, LARGE
from dawa_core.ui import recorded
from dawa_core.ui.page_run import PageRun
from dawa_core.views.audit import inflation
from dawa_core.views.audit.report import audit_files
from dawa_core.views.audit.study import audit_sample, command_options
from dawa_core.views.benchmark.table import find_cell
from dawa_core.views.budget.words import check_rows, check_verdict
from dawa_core.views.hard_label import study as hard_label
from dawa_core.views.subjects import DefenseRef, gallery_samples

pytest_plugins = ["in_process_pages"]
UNDEFENDED = "cifar10/undefended"


@pytest.fixture(autouse=True)
def _short_studies(monkeypatch):
    for study in (hard_label, inflation):
        monkeypatch.setattr(study, "gallery_samples", lambda ref: gallery_samples(ref)[2:3])


@pytest.mark.parametrize(
    ("page", "name", "noun"),
    [
        ("benchmark", "run", "run"),
        ("audit", "data", "data set"),
        ("audit", "rival", "defense"),
        ("attack", "defense", "defense"),
        ("attack", "attack", "attack"),
        ("attack", "disguise", "disguise"),
    ],
)
def test_a_link_to_what_is_not_here_says_so_until_it_is_answered(open_page, page, name, noun):
    app = open_page(page, steps=1, subject="data", **{name: "lost"})
    for _ in range(2):
        (warning,) = app.warning
        assert warning.value.startswith(f"There is no {noun} lost here, so this page shows ")
        app.run()
    app.button(key=f"missing-{name}").click().run()
    assert not app.warning
    assert name not in app.session_state.view


def test_a_rival_that_becomes_the_defense_is_not_called_missing(open_page):
    assert not open_page("audit", subject="data", defense=UNDEFENDED, rival=UNDEFENDED).warning


def test_another_releases_run_says_so_and_can_be_made_again(open_page, tmp_path):
    def pressed(app, label):
        next(button for button in app.button if button.label == label).click().run()
        eventually(lambda: not any(run.is_running for run in stored()))
        return app.run()

    def stored():
        return sorted(PageRun.all_in(tmp_path, "**/runs/*"), key=lambda run: run.path.name)

    app = open_page("audit", subject="data", defense=UNDEFENDED, limit=1)
    assert not pressed(app, "Start the audit").info
    (first,) = stored()
    plan = json.loads((first.path / "run.json").read_text()) | {"build": "other"}
    plan["provenance"]["versions"]["dawa-lab"] = "0.2.0"
    (first.path / "run.json").write_text(json.dumps(plan))
    assert "computed by DAWA Lab 0.2.0" in app.run().info[0].value
    assert not pressed(app, "Audit again").info
    assert [run.folder.is_complete for run in stored()] == [True, True]

    shutil.copytree(first.path, tmp_path / "dawa-lab" / "runs" / "old")
    assert "computed by DAWA Lab 0.2.0" in open_page("benchmark", run="old").info[0].value
    assert not open_page("benchmark").info


def test_the_command_in_a_gallery_images_report_runs_on_the_image_in_it(tmp_path, monkeypatch):
    ref = DefenseRef(UNDEFENDED, UNDEFENDED)
    sample = gallery_samples(ref)[5]
    audit = next(audit_sample(ref, sample, Threat(), 0, "standard", no_progress))
    files = audit_files(audit, sample.name, command_options(ref, sample, 0))
    link = re.search(r'base64,([^"]+)" download="([^"]+)"', files["report.html"].decode())
    monkeypatch.chdir(tmp_path)
    (tmp_path / link[2]).write_bytes(base64.b64decode(link[1]))
    first = json.loads(files["audit.json"])
    _, printed, _ = run_in_process(*shlex.split(first["command"])[1:], "--json")
    assert json.loads(printed)["provenance"]["pixel_hash"] == first["provenance"]["pixel_hash"]


def test_a_pages_command_keeps_a_zoo_name_whole():
    name = "robustbench:imagenet/Linf/Wong2020Fast"
    assert DefenseRef(name, name).options == {"defense": name}


def test_hard_label_keeps_the_examples_disguise_for_another_defense(open_page):
    app = open_page("hard_label", queries=10)
    app.selectbox[0].select("cifar10/pgd-at").run()
    assert [box.value for box in app.selectbox[:2]] == ["cifar10/pgd-at", "rounding"]
    assert open_page("hard_label", queries=10, defense=UNDEFENDED).selectbox[1].value == "none"


@pytest.mark.parametrize(
    ("attack", "options", "link", "other"),
    [
        ("rays", ["--queries=30"], {"queries": "30"}, {"queries": 20}),
        ("dawa", ["--steps=3", "--c=4"], {"steps": "3", "c": "4.0"}, {"c": 2}),
        ("pgd", ["--steps=3", "--see-through"], {"opened": "True", "steps": "3"}, {"seed": 1}),
        ("audit", ["--level=thorough"], {"level": "thorough"}, {"level": "standard"}),
    ],
)
def test_every_setting_of_a_run_goes_with_its_images(
    open_page, monkeypatch, tmp_path, attack, options, link, other
):
    monkeypatch.setattr("dawa_core.audit.single.QUICK_ATTACKS", ())
    monkeypatch.setattr("dawa_core.audit.single.SLOW_ATTACKS", ())
    monkeypatch.setattr(inflation, "_STAGES", {"apgd-ce": "stage 1"})
    run = [
        "--defense",
        UNDEFENDED,
        "--disguise=rounding",
        "--data=gallery",
        "--limit=1",
        "--seed=7",
    ]
    out = tmp_path / "dawa-lab" / "runs" / "mine"
    status, _, said = run_in_process("bench", *run, "--attacks", attack, *options, "--out", out)
    assert not status, said

    went_to = []
    monkeypatch.setattr(recorded.st, "switch_page", lambda page, **_: went_to.append(page))
    cell = "dawa-c4" if attack == "dawa" else attack
    app = open_page("benchmark", run="mine", cell=cell)
    app.session_state.opened = 0
    app.run()
    choices = app.session_state.view
    assert (link | {"seed": "7", "disguise": "rounding"}).items() <= choices.items()
    page = went_to[0].title.lower().replace(" ", "_")
    assert "Its rounding and random draws differ" in markup(open_page(page, **choices))
    assert f"other settings ({next(iter(other))})" in markup(open_page(page, **choices | other))


def test_every_cell_in_a_worst_case_can_be_opened(open_page):
    (table,) = components(open_page("benchmark"), "clickable")
    line, names = measured(DEFAULT), re.findall(r'<button value="1:([^"]+)"', table["html"])
    assert any(not score.cell.has_usual_c for score in line.scores)
    assert {find_cell(line.scores, name).cell for name in names} == {s.cell for s in line.scores}
    assert "under DAWA, c = 0.1" in markup(
        open_page("benchmark", defense=DEFAULT, cell="dawa-c0.1")
    )


@pytest.mark.parametrize(("link", "leader"), [({}, LARGE), ({"eps": "4/255"}, DEFAULT)])
def test_the_benchmark_opens_on_the_first_defense_that_has_the_budget(link, leader, open_page):
    assert f"{leader} keeps at most" in markup(open_page("benchmark", **link))


def test_the_disguise_chart_has_the_real_autoattack_and_marks_a_bound(monkeypatch):
    monkeypatch.setattr(inflation, "_STAGES", {"apgd-ce": "stage 1"})
    ref = DefenseRef(DEFAULT, DEFAULT, disguise="no-grad")
    (found,) = inflation.inflation(ref, Threat(), 0, no_progress)
    assert found.plain.left == {"AutoAttack, stage 1": 1, "Folded, stage 1": 0, "Audit": 0}
    assert list(found.disguised.left.values()) == [None, None, 0]
    bound = replace(found, disguised=replace(found.disguised, is_bound=True))
    plain, disguised = inflation.inflation_panel(bound).figure.data
    assert ["≤" in bars.text[-1] for bars in (plain, disguised)] == [False, True]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_pair_with_nan_neither_holds_nor_counts(value):
    images, labels = GREY.repeat(2, 1, 1, 1), torch.zeros(2, dtype=torch.long)
    attacked = images.clone()
    attacked[0, 0, 0, 1], attacked[1, 0, 0, 0] = 0.5 + 8 / 255, value
    attacked[0, 0, 0, 0] += 0.00625  # Where the class and its dummy are both at their lowest.
    verdict = dawa.verify(trap(), images, labels, attacked)
    _, broken, spoilt = check_rows(verdict, labels, ["cat", "dog"], Threat())
    assert broken[3:] == ["within", "broken", "broken"]
    assert spoilt[3:] == ["NaN or infinity", "no verdict", "not finite"]
    said = check_verdict(verdict, Threat())
    assert said.headline == "With NaN or infinity: 1 of 2 images."
    assert "Claimed accuracy 0.0%, refereed 0.0%." in said.detail
