"""What the commands share. Results go to standard output, all else to standard error."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text
from typer import Option

from dawa_core.attacks.results import Progress
from dawa_core.core.defense import Defense
from dawa_core.models.checkpoints.options import Overrides, UnusedOptionError, flag
from dawa_core.models.disguises import DISGUISES, disguise
from dawa_core.models.loading import open_defense
from dawa_core.support.errors import DawaError
from dawa_core.support.text import duration, finite_json

DefenseName = Annotated[
    str,
    Option(
        "--defense",
        help="A bundled name, a file, timm:NAME, hf:ID, robustbench:NAME or module:function.",
    ),
]
Data = Annotated[
    str, Option(help="Arrays, class folders, a zip, a CSV, Parquet, cifar10, cifar100 or gallery.")
]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda, cuda:N, mps or xpu.")]
Eps = Annotated[str | None, Option(help="Such as 8/255 (the default for Linf) or 0.031.")]
Norm = Annotated[str, Option(help="Linf or L2; L1 for verify and AutoAttack.")]
Limit = Annotated[int | None, Option(help="Use only this many images.")]
Disguise = Annotated[
    str | None, Option(help=f"Put the defense behind a trick: {', '.join(DISGUISES)}.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Given = dict[str, Any]
"""The model options that were typed, as `load_defense` takes them."""

_SECONDS_BETWEEN_LOG_LINES = 30
_messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    _messages.print(message)


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Offer an option for each field of `Overrides`, and pass them to the command as `given`."""
    options = [
        Parameter(
            field.name,
            Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[str | None, Option(help=f"Your model: {field.metadata['is']}.")],
        )
        for field in fields(Overrides)
    ]

    @wraps(command)
    def gather(**arguments: Any) -> None:
        given = {option.name: arguments.pop(option.name) for option in options}
        command(**arguments, given={name: text for name, text in given.items() if text is not None})

    own = [each for each in signature(command).parameters.values() if each.name != "given"]
    gather.__signature__ = Signature([*own, *options])  # type: ignore[attr-defined]
    return gather


def open_and_tell(
    source: str, device: str | None, data: str | None, given: Given, trick: str | None = None
) -> tuple[Defense, dict[str, str]]:
    """The defense, and the overrides that open the very same one without evidence."""
    evidence = None if data == "gallery" else data
    defense, detection = open_defense(source, device=device, data=evidence, **given)
    for line in detection.lines() if detection else ():
        say(line)
    settled = (detection.overrides if detection else {}) | given
    if detection and not detection.declares_layout:
        settled.pop("outputs", None)  # Nobody has confirmed the default.
    if trick is None:
        return defense, settled
    return disguise(defense, trick), settled | {"disguise": trick}


def open_all(
    sources: Sequence[str],
    device: str | None,
    data: str | None,
    given: Given,
    trick: str | None = None,
) -> list[tuple[Defense, dict[str, str]]]:
    """`open_and_tell` for each, with the options that it takes. One that none takes is refused."""
    opened, unused = [], set(given)
    for source in sources:
        own = given
        try:
            opened.append(open_and_tell(source, device, data, own, trick))
        except UnusedOptionError as error:
            if len(sources) == 1:
                raise
            say(f"{source} is opened without {', '.join(map(flag, error.settings))}.")
            own = {name: text for name, text in given.items() if name not in error.settings}
            opened.append(open_and_tell(source, device, data, own, trick))
        unused -= set(own)
    if sources and unused:
        raise DawaError(f"None of these defenses takes {flag(min(unused))}. Leave it out.")
    return opened


def without_folders(word: str) -> str:
    """Reports and run folders get shared, and absolute paths name people and machines."""
    option, equals, value = word.rpartition("=") if word.startswith("--") else ("", "", word)
    return option + equals + (Path(value).name if Path(value).is_absolute() else value)


def print_json(value: Any) -> None:
    print(json.dumps(finite_json(value), indent=2))


def print_table(rows: list[list[str]], text_columns: int = 1) -> None:
    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(rows[0]):
        table.add_column(Text(title), justify="left" if number < text_columns else "right")
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    # Never narrower than its figures: a cut number is worse than a wrapped line.
    Console(width=1000, highlight=False).print(table)


@contextmanager
def progress_bar(quiet: bool = False) -> Iterator[Progress]:
    """A bar with the time left. Into a log file, a line now and then."""
    started = told = time.monotonic()
    with Bar(console=_messages, transient=True, disable=quiet or not _messages.is_terminal) as bar:
        task = bar.add_task("", total=1)

        def advance(done: float, stage: str) -> None:
            nonlocal told
            bar.update(task, completed=done, description=stage.replace("[", r"\["))
            now = time.monotonic()
            if bar.disable and not quiet and done and now - told > _SECONDS_BETWEEN_LOG_LINES:
                say(f"{stage}: {done:.0%}, about {duration((now - started) * (1 / done - 1))} left")
                told = now

        yield advance
