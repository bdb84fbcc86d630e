"""`onnxbind export`."""

from pathlib import Path
from typing import Any

import click

from onnxbind._util import printable
from onnxbind.cli._case_options import case_options, warnings_as_notes


@click.command("export")
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@case_options
def command(directory: Path, suites: tuple[str, ...], **filters: Any) -> None:
    """Write a suite to disk in the standard layout.

    The default suite is node. Each case is DIR/NAME, with a model.onnx and test_data_set_N folders.
    With several suites it is DIR/SUITE/NAME.

    \b
    Example:
      onnxbind export cases --suite node --operator Conv --opset 13-22
    """
    from onnxbind.conformance import Selection, export

    with warnings_as_notes():
        count = export(directory, Selection(suites=suites or "node", **filters))
    noun = "case" if count == 1 else "cases"
    click.echo(printable(f"wrote {count} {noun} to {directory}"))
