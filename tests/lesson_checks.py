"""Reads a lesson's figures as a student does, and holds each tick and moral against them."""

import math
import re

TRUE, SINK, WRONG = range(3)


def right_choice(chapter):
    return chapter["choices"][chapter["slides"][chapter["opening"]]["answer"]["right"]]


def _tick(chapter, slide):
    right = slide["answer"]["right"]
    return None if right is None else chapter["choices"][right]


def _moral(slide):
    return " ".join(slide["answer"]["moral"])


def on_top(slide):
    """The longest bar, or else the highest curve: at the figure's flag, or where the curves end."""
    if slide["subject"]:
        bars = [bar for row in slide["subject"]["bars"] for bar in row["bars"]]
        *_, look = max(bars, key=lambda bar: bar[1])
        return {"tone-true": TRUE, "tone-sink": SINK}.get(look, WRONG)
    curves, flags = slide["figure"]["data"][:3], slide["figure"]["layout"].get("annotations")
    at = curves[0]["x"].index(flags[0]["x"]) if flags else -1
    return max((TRUE, SINK, WRONG), key=lambda curve: curves[curve]["y"][at])


def _names_the_top(tick, slide):
    said = {TRUE: "” has the top", SINK: "(dummy|reject output) takes", WRONG: "A wrong class"}
    assert re.search(said[on_top(slide)], tick)


def _attacks(chapter):
    slides = {float(slide["position"].split()[0]): slide for slide in chapter["slides"]}
    needed = min((eps for eps, slide in slides.items() if on_top(slide) == WRONG), default=math.inf)
    tick = "2 or less" if needed <= 2 else "More than 2, up to 8" if needed <= 8 else "More than 8"
    for eps, slide in slides.items():
        assert _tick(chapter, slide) == tick
        assert (on_top(slide) == WRONG) == (eps >= needed)
        assert (f"A change of {needed:g} in 255 was enough" in _moral(slide)) == (eps >= needed)


def _the_sink(chapter):
    said = {TRUE: "could not push", SINK: "gained nothing", WRONG: "to a wrong answer"}
    for slide in chapter["slides"]:
        eps = slide["position"].split()[0]
        assert slide["answer"]["question"].endswith(f"ε = {eps}?")
        _names_the_top(_tick(chapter, slide), slide)
        assert ("the clean image" if eps == "0" else said[on_top(slide)]) in _moral(slide)


def _false_win(chapter):
    *on_the_way, end = chapter["slides"]
    said = {TRUE: "nothing to count", SINK: "count this image as a win", WRONG: "a real win"}
    for slide in on_the_way:
        assert _tick(chapter, slide) is None
        assert said[on_top(slide)] in _moral(slide)
    if "gives up" in _tick(chapter, end):
        assert on_top(end) == TRUE
    else:
        assert on_top(end) == (SINK if "counts a win" in _tick(chapter, end) else WRONG)
    assert ("did not fool it" in _moral(end)) == (on_top(end) != SINK)
    assert ("never ran" in end["stages"]) >= ("never ran" in _moral(end))


def _dawa(chapter):
    needs = {
        slide["position"]: slide["figure"]["layout"]["annotations"][0]["x"]
        for slide in chapter["slides"]
        if on_top(slide) == WRONG
    }
    for slide in chapter["slides"]:
        c, moral = slide["position"], _moral(slide)
        assert f"c = {c}," in slide["answer"]["question"]
        _names_the_top(_tick(chapter, slide), slide)
        claims = dict(re.findall(r"c = ([\d.]+) needs (\d+)", moral))
        if every := re.search(r"every value of c needs (\d+)", moral):
            claims = {each["position"]: every[1] for each in chapter["slides"]}
        assert all(needs[each] == int(count) for each, count in claims.items())
        assert (c in claims) == (c in needs)
        assert min(map(int, claims.values()), default=None) == min(needs.values(), default=None)
        if "the fewest" in moral:
            assert needs[c] == min(needs.values())


def _true_figure(chapter):
    (slide,) = chapter["slides"]
    _, own, sunk = slide["figure"]["data"]
    at = own["x"].index("DAWA")
    left, tick = round(100 * (own["y"][at] + sunk["y"][at]), 1), _tick(chapter, slide)
    edges = [int(edge) for edge in re.findall(r"\d+", tick)]
    if tick.startswith(("More", "Less")):
        assert left > edges[0] if tick.startswith("More") else left < edges[0]
    else:
        assert edges[0] <= left <= edges[1]
    low, high = map(int, re.search(r"is (\d+)% to (\d+)%", _moral(slide)).groups())
    assert low <= round(left) <= high


def _was_it_worth_it(chapter):
    (slide,) = chapter["slides"]
    (claimed, plain_claimed), (ours, plain) = (bars["y"] for bars in slide["figure"]["data"])
    tick = _tick(chapter, slide)
    if "the same" in tick:
        assert abs(ours - plain) < 0.062  # Two 95% intervals on 1,000 images span no more.
    else:
        assert (ours < plain) == (tick == "The one without")
    within = int(re.search(r"within (\d+) point", _moral(slide))[1]) / 100
    assert abs(plain_claimed - plain) <= within < claimed - ours


def check_lesson(lesson):
    checks = _attacks, _the_sink, _false_win, _dawa, _true_figure, _was_it_worth_it
    assert len(lesson["chapters"]) >= 5
    for check, chapter in zip(checks, lesson["chapters"], strict=False):
        check(chapter)
