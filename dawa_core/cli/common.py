"""What the commands share. Results go to standard output, all else to standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from rich.console import Console
from rich.progress import Progress
from typer import Option

Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda, cuda:N or mps.")]

_messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    _messages.print(message)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """A bar with the time left, moved by calling with the share done."""
    with Progress(console=_messages, transient=True, disable=not _messages.is_terminal) as bar:
        task = bar.add_task(title, total=1)
        yield lambda done: bar.update(task, completed=done)
