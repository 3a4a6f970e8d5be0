"""The chapters about a defense's robust accuracy."""

from dawa_core.core.layout import State
from dawa_core.support.text import counted
from dawa_core.views.lesson import figures
from dawa_core.views.lesson.chapter import Chapter, Slide, Solution, prose
from dawa_core.views.lesson.study import Material, levels_of
from dawa_core.views.lesson.tally import Tally
from dawa_core.views.sentence import Sentence, price_of_rejection


def true_figure(found: Material) -> Chapter:
    tally, words = found.tally, found.comparison.words
    claimed, dawa = tally.robust["autoattack"].value, tally.robust["dawa"]
    low, high = (max(thirds, round(100 * claimed * thirds / 3)) for thirds in (1, 2))
    left = round(100 * dawa.value, 1)
    gap = round(100 * claimed, 1) - left
    detail = "On these images, AutoAttack's figure is not too high."
    if gap > 0:
        detail = f"AutoAttack's figure is at least {gap:.1f} points too high."
    if audit := tally.robust.get("audit"):
        detail += f" The audit, the strongest test in DAWA Lab, leaves {audit.value:.1%}."
    detail += price_of_rejection(words.layout, tally.clean_rejection_rate)
    ending = Sentence(State.BROKEN if gap > 0 else None, f"DAWA leaves {dawa.value:.1%}.", detail)
    images = counted(tally.images, "test image" if found.is_recorded else "image")
    caption = f"{found.course.defense.name}, {images}, ε = {levels_of(found.course.threat):g}."
    if not found.is_recorded and not all(sample.label_given for sample in found.course.samples):
        caption += " Where one has no label, the model's own answer stands in."
    moral = [
        prose(
            "Amber marks the images that an attack left in the sink. A stronger attack may always "
            "come, so the true figure is at most the lowest bar."
        ),
        prose(
            "Other images would give a somewhat different figure. For DAWA's, the 95% interval is "
            "{share.low:.0%} to {share.high:.0%}.",
            share=dawa,
        ),
    ]
    answer = Solution("How many will be left after DAWA?", (left <= high) + (left < low), moral)
    return Chapter(
        name="The true figure",
        title="How robust is it really?",
        paragraphs=[
            prose(
                "One image is an anecdote. A paper reports <b>robust accuracy</b>: the share of "
                "images that a defense gets right, and that an attack then fails to break."
            ),
            prose(
                "Of {images}, this defense gets {clean:.1%} right with no attack. After "
                "AutoAttack, <b>{claimed:.1%}</b> are left. That is the figure that a paper would "
                "print.",
                images=images,
                clean=tally.clean,
                claimed=claimed,
            ),
        ],
        choices=[f"More than {high}%", f"{low}% to {high}%", f"Less than {low}%"],
        before=Slide(figure=figures.survivors(tally, words, secret=("dawa", "audit"))),
        slides=[Slide(sentence=ending, figure=figures.survivors(tally, words), answer=answer)],
        caption=caption,
    )


def fair_comparison(found: Material, plain: Tally) -> Chapter:
    trick = "dummies" if found.comparison.words.layout.has_dummies else "rejection"
    ours, theirs = found.tally.robust["audit"], plain.robust["audit"]
    right = 0 if ours.low > theirs.high else 2 if theirs.low > ours.high else 1
    headline = (
        f"The defense with {trick} is the more robust.",
        "They are too close to call.",
        f"The defense without {trick} is the more robust.",
    )[right]
    detail = f"The audit leaves {ours.value:.1%} with {trick}, and {theirs.value:.1%} without."
    moral = prose(
        "Without {trick}, AutoAttack comes within {gap} of the audit, so it is a good attack. With "
        "{trick}, it was playing the wrong game.",
        trick=trick,
        gap=counted(int(100 * abs(plain.robust["autoattack"].value - theirs.value)) + 1, "point"),
    )
    ending = Slide(
        sentence=Sentence(None, headline, detail),
        figure=figures.side_by_side(found.tally, plain, trick),
        answer=Solution("Which is really the more robust?", right, [moral]),
    )
    sizes = "Both are small models that this project trained."
    if not found.course.defense.is_small:
        sizes = f"This project trained both, and the one without {trick} is a far smaller network."
    return Chapter(
        name="Was it worth it?",
        title=f"Did {trick} help?",
        paragraphs=[
            prose(
                "The usual defense has no sink. It is simply trained on attacked images, which is "
                "called <b>adversarial training</b>."
            ),
            prose(
                "AutoAttack gives such a model {theirs:.1%}, and the one with {trick} {ours:.1%}. "
                "Now both face the audit, which is not fooled by a sink.",
                theirs=plain.robust["autoattack"].value,
                trick=trick,
                ours=found.tally.robust["autoattack"].value,
            ),
        ],
        choices=[f"The one with {trick}", "They are about the same", "The one without"],
        before=Slide(figure=figures.side_by_side(found.tally, plain, trick, secret=True)),
        slides=[ending],
        caption=f"{plain.images:,} test images. {sizes}",
    )
