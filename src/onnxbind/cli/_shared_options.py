"""The options and the output that several commands share."""

import math
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from onnxbind._util import printable

if TYPE_CHECKING:
    from onnxbind.typeinfo import Signature, TypeInfo
    from onnxbind.values import CheckedFeeds

_Command = TypeVar("_Command", bound=Callable[..., Any])

encoding_option = click.option(
    "--encoding", metavar="NAME", help="The encoding of a text file that is not Unicode, such as cp1252."
)


def feeds_options(dims: str, *, inputs_required: bool = True) -> Callable[[_Command], _Command]:
    """MODEL, INPUTS, and the options that `read_feeds` takes. `dims` is the default of `--dims`."""
    parameters = (
        click.argument("model", type=click.Path(path_type=Path)),
        click.argument("inputs", type=click.Path(path_type=Path, allow_dash=True), required=inputs_required),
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
        encoding_option,
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a CSV file."),
        click.option("--header/--no-header", default=None, help="Whether a CSV file has a header row."),
        click.option(
            "--blank-rows",
            type=click.Choice(["keep", "skip"]),
            help="Whether a blank row of a CSV file is a row of missing values, or a gap.",
        ),
    )

    def decorate(function: _Command) -> _Command:
        for parameter in reversed(parameters):
            function = parameter(function)
        return function

    return decorate


def dim_option(parameter: str, text: str) -> Callable[[_Command], _Command]:
    """A repeatable `--dim`, which gives `parameter` the size of each named dimension."""
    return click.option(
        "--dim", parameter, multiple=True, callback=_dim_sizes, metavar="NAME=SIZE", help=text
    )


def _dim_sizes(_ctx: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for text in texts:
        if not (parts := re.fullmatch(r"(.+)=([0-9]{1,18})", text)):
            raise click.BadParameter(f"{text!r} is not NAME=SIZE, such as batch=4.")
        if sizes.setdefault(parts[1], int(parts[2])) != int(parts[2]):
            raise click.BadParameter(f"{parts[1]!r} is given twice.")
    return sizes


def finite_amount(_ctx: click.Context, _option: click.Parameter, number: float | None) -> float | None:
    if number is not None and not 0 <= number < math.inf:
        raise click.BadParameter(f"{number} is not a finite number of at least 0.")
    return number


def named_texts(_ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    """The values of a repeated NAME=VALUE option."""
    values: dict[str, str] = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"{text!r} is not {option.metavar}.")
        if values.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is given twice.")
    return values


def csv_choices(options: dict[str, Any]) -> dict[str, Any]:
    """The values of those `feeds_options` that say how a text file is read."""
    return {name: options[name] for name in ("encoding", "decimal", "header", "blank_rows")}


def given_call(inputs: Path, signature: "Signature", options: dict[str, Any]) -> "CheckedFeeds":
    """The call in INPUTS, read by the values of `feeds_options`."""
    from onnxbind.tables import CsvChoices
    from onnxbind.testdata_loader import read_call

    return read_call(
        inputs,
        signature,
        lambda note: warn(f"{inputs}: {note}"),
        dims=options["dims"],
        strict=options["strict"],
        choices=CsvChoices(**csv_choices(options)),
    )


custom_ops_option = click.option(
    "--custom-ops",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    metavar="LIBRARY",
    help="A shared library of custom operators for onnxruntime. Repeatable.",
)


def warn(message: str) -> None:
    """Print one warning on standard error."""
    click.echo(f"warning: {printable(message, keep_lines=True)}", err=True)


@contextmanager
def printing_warnings() -> Iterator[None]:
    """Print each of the library's warnings as `warn` does."""
    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        yield


def printed_json(value: Any, info: "TypeInfo | None") -> Any:
    """As `to_json`, also for empty containers of no declared type: they have a JSON form all the same."""
    from onnxbind.values import to_json

    if info is None and isinstance(value, list):
        return [printed_json(item, None) for item in value]
    if info is None and isinstance(value, dict):
        return {str(key): printed_json(item, None) for key, item in value.items()}
    return to_json(value, info)
