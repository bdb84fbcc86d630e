"""`onnxbind inspect`."""

import json
from pathlib import Path

import click

from onnxbind._util import printable


@click.command("inspect", short_help="Show a model's signature, a .pb value or a checkpoint.")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--type", "declared", metavar="TYPE", help="The type of a .pb value, such as 'seq(float[])'.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON. A model's can be the OLD of `diff`.")
@click.option("--parameters", is_flag=True, help="List a model's weights: what would be trained, and why.")
def command(file: Path, declared: str | None, as_json: bool, parameters: bool) -> None:
    """Show what FILE holds: a model's signature, a .pb value or a training checkpoint.

    A model's weights are not read. A .pb file does not say what kind of message it is, so it is shown as the
    first kind that it can be, unless --type says.

    \b
    Example:
      onnxbind inspect model.onnx --json > signature.json
    """
    from onnxbind.cli._inspect._views import ParametersView, view_of

    view = ParametersView(file) if parameters else view_of(file, declared)
    if as_json:
        click.echo(json.dumps(view.to_json(), indent=2, allow_nan=False))
    else:
        click.echo("\n".join(map(printable, view.lines())))
