"""The `dawa` command."""

import codecs
import io
import sys
import traceback
import warnings
from importlib import import_module
from typing import Any

import typer

from dawa_core.support.allocator import tune_memory
from dawa_core.support.errors import DawaError
from dawa_core.support.interrupts import quit_on_ctrl_c, raise_on_ctrl_c

_BAD_INPUT, _CRASHED = 2, 3
_COMMANDS = {
    "app": "Open the dashboard.",
    "audit": "Audit an image or a data set, and write a report.",
    "bench": "Attack defenses over a data set, into a run folder.",
    "verify": "Referee anybody's adversarial images.",
    "export": "Write the lesson as a site that needs no server.",
    "train": "Train a defense.",
    "list": "List the bundled defenses.",
    "doctor": "Check that this machine's GPU is used, and right.",
}


def commands_with(chosen: str) -> typer.Typer:
    """Only the chosen command is imported, since each of them brings in torch."""
    commands = typer.Typer(
        help="Audit the adversarial robustness of image classifiers.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, summary in _COMMANDS.items():
        own = "listing" if name == "list" else name
        work = getattr(import_module(f"{__name__}.{own}"), own) if name == chosen else lambda: None
        commands.command(name, short_help=summary)(work)
    return commands


_SPELLINGS = {"ε": "eps", "α": "alpha", "Δ": "Delta", "∞": "inf", "ᵐ": "^m", "ᵗ": "t", "−": "-"}


def _spelled(error: Any) -> tuple[str, int]:
    """For an output whose encoding lacks the field's symbols, as a pipe on Windows does."""
    return _SPELLINGS.get(error.object[error.start], "?"), error.start + 1


def _say(message: str) -> None:
    from dawa_core.cli.common import say  # It knows where the progress bar is, but is slow to load.

    say(message)


def main() -> None:
    """Python gives a crash status 1, which here says that a model has failed its test."""
    try:
        status = _run(sys.argv[1:] or ["--help"])
    except SystemExit as end:  # From the user's own code, or from a pipe that was closed.
        if not isinstance(end.code, int | None):
            print(end.code, file=sys.stderr)
        status = 0 if sys.argv[1:2] == ["app"] and not end.code else _CRASHED
    except Exception:
        traceback.print_exc()
        status = _CRASHED
    sys.exit(status)


def _run(arguments: list[str]) -> int:
    quit_on_ctrl_c()
    commands = commands_with(next((word for word in arguments if word != "--"), ""))
    raise_on_ctrl_c()
    tune_memory()
    codecs.register_error("spelled", _spelled)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="spelled")
    warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
    try:
        return commands(arguments, prog_name="dawa", standalone_mode=False) or 0
    except (DawaError, typer.TyperException) as error:
        # Typer would put its usage text around a mistake in the options.
        _say(f"Error: {getattr(error, 'format_message', error.__str__)()}")
        return _BAD_INPUT
