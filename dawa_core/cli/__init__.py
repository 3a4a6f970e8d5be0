"""The `dawa` command."""

import sys

import typer

from dawa_core.cli.common import say
from dawa_core.cli.train import train
from dawa_core.errors import DawaError

commands = typer.Typer(
    help="Audit the adversarial robustness of image classifiers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
commands.command()(train)


def main() -> None:
    try:
        commands(prog_name="dawa")
    except DawaError as error:
        say(f"Error: {error}")
        sys.exit(2)
