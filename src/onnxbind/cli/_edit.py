"""`onnxbind edit`."""

import csv
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from onnxbind._util import printable, shortened
from onnxbind.cli._shared_options import encoding_option, named_texts, printing_warnings

if TYPE_CHECKING:
    from onnxbind.editing import Correction

_Command = TypeVar("_Command", bound=Callable[..., Any])
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,18})")


def _pairs(flag: str, name: str, metavar: str, help: str) -> Callable[[_Command], _Command]:
    return click.option(flag, name, multiple=True, callback=named_texts, metavar=metavar, help=help)


@click.command("edit", short_help="Change a model's names, types, sizes, outputs and constraints.")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "-o", "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The new file."
)
@_pairs("--rename", "rename", "OLD=NEW", "Rename an input or output.")
@_pairs("--type", "types", "NAME=TYPE", "Cast to an element type, such as float16; or give float[batch,3].")
@_pairs("--dim", "dims", "NAME=SIZE", "Fix a dimension (batch=1), or free an axis (x[0]=batch).")
@click.option("--output", "outputs", multiple=True, metavar="NAME", help="Keep this output or inner value.")
@click.option("--no-zipmap", is_flag=True, help="Give probabilities as a matrix, with the classes as labels.")
@_pairs("--range", "ranges", "NAME=LOW:HIGH", "The values of an input, or the sizes of a dimension.")
@_pairs("--columns", "columns", "NAME=A,B,C", "The names of a matrix input's columns.")
@_pairs("--labels", "labels", "NAME=A,B", "The classes of an output.")
@_pairs("--categories", "categories", "NAME=A,B", "The only values that an input takes.")
@_pairs("--multiple", "multiples", "DIM=32", "The number that a dimension's size must be a multiple of.")
@click.option("--mend", is_flag=True, help="Audit the model, and declare what the audit observed.")
@click.option("--tensors-only", is_flag=True, help="Give sequences, maps and optionals the form of tensors.")
@click.option(
    "--inputs",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A call to verify the edit with, where made-up values fail.",
)
@encoding_option
@click.option("--no-verify", is_flag=True, help="Write the result without running it.")
@click.pass_context
def command(ctx: click.Context, /, model: Path, out: Path, **options: Any) -> None:
    """Write a changed copy of MODEL, and print how its signature differs.

    Every option that takes a name may be repeated. The graph is rewritten for a freed batch. The result is
    first run beside the original, and at new sizes of each freed dimension. If that fails, nothing is written
    and the exit status is 1.

    \b
    Example:
      onnxbind edit model.onnx -o served.onnx --rename input.1=image --dim 'image[0]=batch' --range image=0:1
    """
    from onnxbind._util import refuse_overwriting
    from onnxbind.cli._diff import print_changes
    from onnxbind.editing import Changes, Edit, EditFails
    from onnxbind.graphs import checked_source, files_of

    refuse_overwriting([out], [*files_of(model), *filter(None, [options["inputs"]])])
    changes = Changes(
        rename=options["rename"],
        types=options["types"],
        dims={name: _dim(text) for name, text in options["dims"].items()},
        outputs=options["outputs"] or None,
        no_zipmap=options["no_zipmap"],
        ranges={name: _range(text) for name, text in options["ranges"].items()},
        columns={name: _items(text) for name, text in options["columns"].items()},
        labels={name: _labels(text) for name, text in options["labels"].items()},
        categories={name: _items(text) for name, text in options["categories"].items()},
        multiples={name: _multiple(text) for name, text in options["multiples"].items()},
        mend=options["mend"],
        tensors_only=options["tensors_only"],
    )
    if not any(changes):
        raise click.UsageError("Give at least one change.", ctx)
    verify = not options["no_verify"]
    job = Edit(checked_source(model), inputs=options["inputs"], encoding=options["encoding"], verify=verify)
    try:
        with job, printing_warnings():
            job.store.save(job.run(changes), out)
    except EditFails as error:
        click.echo(f"{error}\nNothing was written.", err=True)
        ctx.exit(1)
    click.echo(printable(f"wrote {out}"))
    for note in job.notes:
        click.echo(printable(f"note: {note}"))
    if any(changes._replace(mend=False)):
        print_changes(job.changes)
    if changes.mend:
        _print_corrections(job.corrections)


def _print_corrections(corrections: "list[Correction]") -> None:
    for correction in corrections:
        label = "corrected " if correction.lost is None else click.style("breaking  ", fg="red")
        click.echo(f"{label}  {correction}")
    narrowed = sum(correction.lost is not None for correction in corrections)
    if not corrections:
        click.echo("nothing to mend")
    elif narrowed:
        click.echo(f"{len(corrections) - narrowed} corrected, {narrowed} breaking; no node has changed")
    else:
        click.echo(f"{len(corrections)} corrected; no node has changed, and the calls that worked still fit")


def _dim(text: str) -> int | str | None:
    if text in ("", "?", "-1", "None"):
        return None
    return int(text) if _WHOLE.fullmatch(text) else text


def _bound(text: str) -> int | float | None:
    if not text:
        return None
    with suppress(ValueError):
        return int(text)
    number = float(text)
    if math.isinf(number) and "inf" not in text.lower():  # It would open that end.
        raise click.BadParameter(f"{shortened(text)} is too large for a double.", param_hint="--range")
    return number


def _multiple(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a whole number.", param_hint="--multiple") from None


def _range(text: str) -> list[int | float | None]:
    try:
        low, high = map(_bound, text.split(":"))
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not LOW:HIGH, such as 0:1 or 1:.", param_hint="--range"
        ) from None
    return [low, high]


def _items(text: str) -> list[str]:
    """As a row of a CSV file, so that quotes can hold a comma."""
    try:
        return next(csv.reader([text], skipinitialspace=True), [])
    except csv.Error:
        hint = "put an item that holds a line break or a comma in double quotes"
        raise click.BadParameter(f"{shortened(text)!r} is not a list such as A,B; {hint}.") from None


def _labels(text: str) -> list[Any]:
    items = _items(text)
    return list(map(int, items)) if all(map(_WHOLE.fullmatch, items)) else items
