"""`onnxbind schema`."""

import json
from pathlib import Path

import click


@click.command("schema")
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--outputs", is_flag=True, help="Describe the outputs as they are written, not the inputs.")
def command(model: Path, outputs: bool) -> None:
    """Print a JSON Schema (2020-12) of a model's inputs.

    MODEL may also be a signature that `onnxbind inspect --json` wrote.

    \b
    Example:
      onnxbind schema model.onnx > inputs.schema.json
    """
    from onnxbind.typeinfo import read_signature
    from onnxbind.values import json_schema

    click.echo(json.dumps(json_schema(read_signature(model), outputs=outputs), indent=2))
