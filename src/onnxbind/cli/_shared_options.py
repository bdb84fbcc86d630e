"""The arguments and messages that `check` and `run` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from onnxbind._text import printable

_Command = TypeVar("_Command", bound=Callable[..., Any])


def feeds_options(dims: str) -> Callable[[_Command], _Command]:
    """MODEL, INPUTS, and the options that `read_feeds` takes. `dims` is the default of `--dims`."""
    parameters = (
        click.argument("model", type=click.Path(path_type=Path)),
        click.argument("inputs", type=click.Path(path_type=Path, allow_dash=True)),
        click.option(
            "--dims",
            type=click.Choice(["error", "warn", "ignore"]),
            default=dims,
            show_default=True,
            help="How to treat sizes that disagree with a dimension's name or a sequence's element shape.",
        ),
        click.option(
            "--strict", is_flag=True, help="Refuse an array of another dtype than the declared one."
        ),
        click.option("--encoding", metavar="NAME", help="The encoding of a text file that is not Unicode."),
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a CSV file."),
        click.option("--header/--no-header", default=None, help="Whether a CSV file has a header row."),
    )

    def decorate(function: _Command) -> _Command:
        for parameter in reversed(parameters):
            function = parameter(function)
        return function

    return decorate


def warn(message: str) -> None:
    """Print one warning on standard error."""
    click.echo(f"warning: {printable(message, keep_lines=True)}", err=True)
