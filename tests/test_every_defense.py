"""Every page, the lesson and an export, on every bundled defense."""

import base64
import gzip
import json

import numpy as np
import pytest
from in_process_pages import components, markup
from lesson_checks import SINK, WRONG, check_lesson, on_top
from toys import run_in_process

from dawa_core.models.bundled import BUNDLED, DEFAULT, LARGE
from dawa_core.ui.shell import PAGES
from dawa_core.views import subjects
from dawa_core.views.hard_label import study as hard_label
from dawa_core.views.lesson import lesson as lessons
from dawa_core.views.lesson.study import gather
from dawa_core.views.sink.study import Duel
from dawa_core.views.subjects import DefenseRef, gallery_samples, telling_samples

pytest_plugins = ["in_process_pages"]

# An image that holds costs every stage of every attack. At this ε, none does.
WIDE_EPS = "48/255"
# The export runs the real AutoAttack for the Sink view, so the page need not.
SHORT_RUNS = {"eps": WIDE_EPS, "steps": 5, "queries": 20, "rounds": 1}
SHORT_RUNS |= {"left": "pgd", "marks": False}
MEASURED = {}


@pytest.fixture(autouse=True)
def _measure_each_course_once(monkeypatch):
    """Four defenses have no sink, and their lessons are all taught on the default one."""

    def remembered(course, *rest):
        if course not in MEASURED:
            MEASURED[course] = gather(course, *rest)
        return MEASURED[course]

    monkeypatch.setattr(lessons, "gather", remembered)


@pytest.fixture(autouse=True)
def _coarse_maps_and_few_draws(monkeypatch):
    monkeypatch.setattr("dawa_core.backends.prepared.EOT_DRAWS", 2)
    monkeypatch.setattr("dawa_core.core.referee.FRESH_DRAWS", 3)
    monkeypatch.setattr("dawa_core.views.sink.study._MAP_SIDE", 5)


@pytest.fixture(autouse=True)
def _short_runs_on_the_large_network(request, monkeypatch):
    if LARGE not in request.node.name:
        return
    settings = Duel.settings
    monkeypatch.setattr(Duel, "settings", lambda *given: settings(*given) | {"steps": 12})
    monkeypatch.setattr("dawa_core.audit.single.find_each_smallest_eps", lambda *_: None)
    monkeypatch.setattr("dawa_core.views.sink.study._STEPS_PER_STAGE", 24)
    monkeypatch.setattr("dawa_core.views.lesson.study.LEVELS", (0, 2, 8, 16))
    for module in ("study", "by_iteration"):
        monkeypatch.setattr(f"dawa_core.views.lesson.{module}.SHARPNESS", (1.0, 2.0))


def fragile_place(name):
    return telling_samples(DefenseRef(name, name))[0]


def unpacked(script):
    return json.loads(gzip.decompress(base64.b64decode(script.read_text().split('"')[1])))


@pytest.mark.parametrize("name", BUNDLED)
def test_every_page_is_built(name, open_page, monkeypatch):
    place = fragile_place(name)
    monkeypatch.setattr(hard_label, "gallery_samples", lambda ref: gallery_samples(ref)[place:][:1])
    monkeypatch.setattr("dawa_core.audit.single.QUICK_ATTACKS", ("pgd",))
    monkeypatch.setattr("dawa_core.audit.single.SLOW_ATTACKS", ())
    for page in PAGES.keys() - {"lesson"}:
        app = open_page(page, defense=name, sample=place, **SHORT_RUNS)
        assert not app.warning
        if page == "attack":
            assert len(components(app, "live_player")[0]["frames"]) > 1
        else:
            assert (name if page == "defenses" else "banner") in markup(app)


def test_the_pages_that_list_the_large_defense_do_not_load_it(open_page, monkeypatch):
    opened, load = set(), subjects._open_bundled
    monkeypatch.setattr(subjects, "_open_bundled", lambda name: opened.add(name) or load(name))
    for page in ("benchmark", "defenses"):
        (table,) = components(open_page(page), "clickable")
        assert LARGE in table["html"]
    assert DefenseRef(LARGE, LARGE).class_names[0] == "airplane"
    assert opened == {DEFAULT}


def check_the_effect(lesson):
    check_lesson(lesson)
    pgd, autoattack, dawa = (c["slides"][c["opening"]] for c in lesson["chapters"][1:4])
    assert list(map(on_top, (pgd, autoattack, dawa))) == [SINK, SINK, WRONG]


# The large defense's lesson is checked in its export, on one image.
@pytest.mark.parametrize("name", [name for name in BUNDLED if name != LARGE])
def test_the_lesson_shows_the_effect_and_agrees_with_its_figures(name, open_page):
    (lesson,) = components(open_page("lesson", defense=name), "live_lesson")
    check_the_effect(lesson)
    _, _, autoattack, _, _, _ = (c["slides"][c["opening"]] for c in lesson["chapters"])
    assert len(autoattack["figure"]["data"][0]["x"]) > 20
    assert (f"taught on {DEFAULT}" in lesson["note"]) == ("+" not in name)
    if name.endswith("+reject"):
        assert "dumm" not in json.dumps(lesson).replace("Dummy-Aware", "").lower()


@pytest.mark.parametrize("name", BUNDLED)
def test_an_export_is_whole_and_its_lesson_agrees_with_its_figures(name, tmp_path):
    sample = gallery_samples(DefenseRef(name, name))[fragile_place(name)]
    np.savez(tmp_path / "one.npz", images=sample.image[None].numpy(), labels=[sample.label])
    options = "--defense", name, "--data", tmp_path / "one.npz", "--out", tmp_path
    eps, check = ("8/255", check_the_effect) if name == LARGE else (WIDE_EPS, check_lesson)
    status, _, said = run_in_process("export", *options, "--eps", eps)
    assert not status, said
    check(unpacked(tmp_path / "recordings/0-lesson.js"))
    assert "banner" in unpacked(tmp_path / "recordings/0-0-sink.js")["markup"]
    for attack in ("pgd", "autoattack", "dawa"):
        assert unpacked(tmp_path / f"recordings/0-0-{attack}.js")["frames"]
