"""The library's advice names command-line flags. A page names the boxes that stand for them."""

import re

from dawa_core.models.checkpoints.options import SETTINGS, flag
from dawa_core.views.defenses.words import setting_title

_BOXES = {flag(name): f"“{setting_title(name)}”" for name in SETTINGS}
_SETTING = re.compile(rf"(?<![\w-])(?:{'|'.join(_BOXES)})(?![\w-])")
_REWORDINGS = [
    (r"^.* holds a run with other (.*?)\. .*", r"The run was begun with other \1."),
    (r"outputs=.*? ?or (?=--outputs)", ""),
    (rf"Give ({_SETTING.pattern})(?: as\b|(?= \d))", r"Set \1 to"),
    (rf"give ({_SETTING.pattern})(?: as\b|(?= \d))", r"set \1 to"),
    (rf"Give (?={_SETTING.pattern})", "Set "),
    (rf"give (?={_SETTING.pattern})", "set "),
    (r", or --limit \d+ if only the first were attacked", ""),
    (
        r"Name one after the path, .*? with @all\.",
        "Upload only the rows to test on, without that column.",
    ),
    (
        r"To (?:take another, or all, end|use its \w+ split, give) .*?@\w+\.$",
        "To use other images, upload them alone.",
    ),
    (r", or end the data set's name in @\w+", ""),
    (r"--limit\b", "“Images, at most”"),
    (
        r"start the command or the dashboard with --defense",
        "start DAWA Lab with: dawa app --defense",
    ),
]


def in_page_terms(message: str) -> str:
    """What only the person who starts the server can do stays a whole `dawa app` command."""
    for old, new in _REWORDINGS:
        message = re.sub(old, new, message)
    return _SETTING.sub(lambda match: _BOXES[match[0]], message)


def away_from_the_form(message: str) -> str:
    """For every page but the one with a model's settings."""
    if _SETTING.search(message):
        message += " A model's settings are chosen when it is uploaded, on the Defenses page."
    return in_page_terms(message)
