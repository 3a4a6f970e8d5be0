"""The docs' examples run, their links lead somewhere, and their tables are the recorded ones."""

import re
import runpy

import pytest
from toys import GREY, ROOT, trap

import dawa_core as dawa
from dawa_core.attacks.registry import ATTACKS
from dawa_core.models.disguises import DISGUISES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"]
PAGES += sorted((ROOT / "docs").glob("*.md"))


def run_examples(page):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S):
        exec(code, names)
    return names


def test_the_library_page_runs_and_its_probe_sees_the_attack():
    names = run_examples(ROOT / "docs" / "python.md")
    verdict = names["recorded"].result.verdict
    assert verdict.in_budget
    assert verdict.linf.item() == pytest.approx(8 / 255, abs=1e-6)
    assert names["recorded"].result.gradients == 8


def test_the_loss_that_the_architecture_guide_adds_works(monkeypatch):
    monkeypatch.setitem(ATTACKS, "margin", None)
    run_examples(ROOT / "docs" / "architecture.md")
    assert dawa.run_attack(trap(), GREY, 0, "margin").verdict.broken


@pytest.mark.parametrize(("page", "name"), [("README.md", "report"), ("docs/audit.md", "result")])
def test_the_first_examples_run(page, name):
    found = run_examples(ROOT / page)[name]
    assert 0 < found.robust_accuracy < found.clean_accuracy


def test_the_audit_page_names_every_disguise():
    text = (ROOT / "docs" / "audit.md").read_text(encoding="utf-8")
    assert f"one of {len(DISGUISES)} published" in text
    assert [name for name in DISGUISES if f"`{name}`" not in text] == []


def test_the_layouts_page_runs():
    names = run_examples(ROOT / "docs" / "layouts.md")
    assert names["report"].clean_rejection_rate > 0
    assert names["proposal"].outputs == [*range(10), None]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


@pytest.mark.parametrize("page", ["README.md", "docs/results.md"])
def test_the_tables_are_those_of_the_recorded_runs(page):
    filled = runpy.run_path(str(ROOT / "tools" / "results.py"))["filled"]
    text = (ROOT / page).read_text(encoding="utf-8")
    assert "<!-- table" in text
    assert filled(text) == text, "Run python tools/results.py."


def test_no_table_of_results_is_written_by_hand():
    text = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    assert "\n|" not in re.sub(r"<!-- table.*?<!-- end -->", "", text, flags=re.S)
