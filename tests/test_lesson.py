"""The lesson on its page of the dashboard, and on defenses where it turns out otherwise."""

import io
import zipfile

from lesson_checks import SINK, check_lesson, on_top, right_choice
from playwright.sync_api import expect
from test_browser import plotted, press, pytestmark  # noqa: F401
from toys import GREY, trap

from dawa_core.attacks.results import no_progress
from dawa_core.export.saving import zipped_site
from dawa_core.views.lesson.lesson import lesson_on
from dawa_core.views.lesson.study import Course
from dawa_core.views.subjects import DefenseRef, Sample


def sturdy():
    return trap(lift=1)


def sunk_when_clean():
    return trap(dummy_at=1.1, lift=40)


def course_on(function):
    ref = DefenseRef("toy", function)
    return Course(ref, (Sample.of(ref, "grey", GREY, 0),))


def test_the_attack_page_leads_to_the_lesson_and_back_to_its_image(visit, url):
    page = visit("?steps=3")
    page.get_by_role("link", name="Start with the lesson").click()
    page.locator(".lesson nav button").first.wait_for(timeout=600_000)  # It makes some 20 runs.
    press(page, "Step 4: DAWA")
    press(page, "A wrong class takes the top score")
    broke = page.locator(".lesson [data-part=headline]")
    expect(broke).to_contain_text("DAWA broke it")
    said = broke.inner_text()
    press(page, "Step 6: Was it worth it?")
    page.go_back()
    expect(broke).to_have_text(said)
    page.go_forward()
    page.reload()
    press(page, "The one without")
    press(page, "Step 4: DAWA")
    expect(broke).to_have_text(said)
    press(page, "Step 6: Was it worth it?")
    press(page, "Watch DAWA, step by step")
    expect(page.locator(".player [data-part=detail]")).to_contain_text("The referee confirms it")
    expect(page.locator(".player [data-part=headline]")).to_have_text(said)
    page.go_back()
    expect(page.locator(".lesson [data-part=feedback]")).to_have_text("You were right.")
    press(page, "Clear my answers")
    press(page, "Step 4: DAWA")
    expect(broke).to_be_hidden()


def test_the_right_answers_follow_the_measurement():
    """Where no change within 16/255 breaks the image, no step may say that one did."""
    for function, breaks in [("toys:trap", True), ("test_lesson:sturdy", False)]:
        lesson = lesson_on(course_on(function), no_progress)
        check_lesson(lesson)
        chapters = lesson["chapters"]
        rights = list(map(right_choice, chapters))
        assert rights[0] == ("More than 2, up to 8" if breaks else "More than 8")
        assert rights[1] == "Its dummy takes the top score"
        assert ("wrong class" in rights[3]) == breaks
        assert rights[4] == ("Less than 33%" if breaks else "More than 67%")
        said = chapters[4]["slides"][0]["sentence"]
        assert said["headline"] == f"DAWA leaves {0 if breaks else 100}.0%."
        assert ("points too high" in said["detail"]) == breaks


def test_an_image_that_autoattack_skips_gets_its_scores_and_no_empty_plot():
    lesson = lesson_on(course_on("test_lesson:sunk_when_clean"), no_progress)
    check_lesson(lesson)
    (skipped,) = lesson["chapters"][2]["slides"]
    assert (skipped["figure"], on_top(skipped)) == (None, SINK)
    assert "none of the four attacks ran" in skipped["answer"]["moral"][0]
    assert "wrong class" in right_choice(lesson["chapters"][3])


def test_the_download_is_the_whole_site_and_holds_no_weights():
    (content,) = zipped_site(course_on("toys:trap"), no_progress)
    names = {"lesson", "0-sink", "0-pgd", "0-autoattack", "0-dawa"}
    assert set(zipfile.ZipFile(io.BytesIO(content)).namelist()) == {
        *("index.html", "recordings/plotly.js"),
        *(f"recordings/0-{name}.js" for name in names),
    }
