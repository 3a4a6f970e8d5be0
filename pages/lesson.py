"""Lesson: what is a dummy class, and why does it fool AutoAttack?"""

import streamlit as st

from dawa_core.export.saving import zipped_site
from dawa_core.ui import controls, samples, shell, tasks, view
from dawa_core.ui.components import mount, note
from dawa_core.views.lesson.lesson import QUESTION, gallery_lesson
from dawa_core.views.lesson.study import Course
from dawa_core.views.subjects import gallery_samples, images_to_record
from dawa_core.views.templating import render

# Forgotten on the way out, so that the other pages open on the lesson's own run.
SETTINGS = (
    *("attack", "left", "right", "version", "disguise", "opened"),
    *("eps", "norm", "seed", "steps", "c", "nu", "target"),
)

controls.heading(QUESTION)
body = st.container()
st.divider()
with controls.row():
    defense = controls.defense()
    wants_copy = st.toggle("Make a copy that needs no server")

with body:
    if lesson := tasks.follow("lesson", gallery_lesson, defense, patience=2.5):
        shown = mount(
            *(
                "live_lesson",
                "lesson",
                lesson,
                render("lesson.html"),
                ("figure", "player_plots", "lesson"),
            ),
            on_opened_change=lambda: None,
        )
        if shown.opened in ("attack", "sink"):
            view.update(sample=lesson["images"].get(shown.opened), **dict.fromkeys(SETTINGS))
            st.switch_page(shell.page(shown.opened), query_params=view.choices())

if wants_copy:
    images = (*gallery_samples(defense)[: images_to_record(defense)], samples.chosen(defense))
    course = Course(defense, tuple(dict.fromkeys(images)))
    wait = "a few minutes" if defense.is_small else "a quarter of an hour or more on a CPU"
    note(
        f"It holds this lesson and the Attack and Sink views of {len(course.samples)} images, and "
        f"no weights. Recording them takes {wait}. Unpack the zip, and open index.html."
    )
    if archive := tasks.follow("export", zipped_site, course, patience=0):
        label = f"Download the site, {len(archive) / 1e6:.0f} MB"
        st.download_button(label, archive, "dawa-lesson.zip", on_click="ignore")
else:
    tasks.drop("export")
