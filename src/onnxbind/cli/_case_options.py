"""The options that choose cases, which `test` and `export` share."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from onnxbind._util import printable

F = TypeVar("F", bound=Callable[..., Any])


def _opset_range(_ctx: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if re.fullmatch(r"[0-9]{1,9}", text):
        return int(text), int(text)
    if text != "-" and (ends := re.fullmatch(r"([0-9]{0,9})-([0-9]{0,9})", text)):
        lowest, highest = int(ends[1] or 0), int(ends[2] or 2**63)
        if lowest <= highest:
            return lowest, highest
    raise click.BadParameter(f"{text!r} is not an opset or a range, such as 18, 13-18, 13- or -18.")


_OPTIONS = [
    click.option(
        "--suite",
        "suites",
        multiple=True,
        metavar="NAME",
        help="A suite: node, simple, light, containers, variants, or another that onnx has. Repeatable.",
    ),
    click.option(
        "-k",
        "patterns",
        multiple=True,
        metavar="PATTERN",
        help="Keep names with this substring, or that match this glob.",
    ),
    click.option(
        "-n", "--case", "names", multiple=True, metavar="NAME", help="Keep the case of exactly this name."
    ),
    click.option(
        "--operator",
        "--op",
        "operators",
        multiple=True,
        metavar="OP",
        help="Keep models that use this operator.",
    ),
    click.option(
        "--opset",
        callback=_opset_range,
        metavar="RANGE",
        help="Keep models of this opset: 18, 13-18, 13- or -18.",
    ),
    click.option(
        "--max-opset",
        type=click.IntRange(min=1),
        metavar="N",
        help="Lower each case to this opset where that keeps its meaning, and leave it out otherwise.",
    ),
    click.option(
        "--max-ir-version", type=click.IntRange(min=3), metavar="N", help="The same for the IR version."
    ),
    click.option("--constant-inputs", is_flag=True, help="Make initializers of the inputs after the first."),
]


def case_options(command: F) -> F:
    """Add options that are named as the fields of `Selection`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@contextmanager
def warnings_as_notes() -> Iterator[None]:
    """Show a warning, such as that the cache cannot be written, as one plain line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: click.echo(
            f"note: {printable(str(message))}", err=True
        )
        yield
