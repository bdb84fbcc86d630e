"""`onnxbind schema`."""

import json

import click


@click.command("schema")
@click.argument("model", type=click.Path())
@click.option("--outputs", is_flag=True, help="Describe the outputs instead of the inputs.")
def command(model: str, outputs: bool) -> None:
    """Print a JSON Schema (2020-12) of a model's inputs.

    \b
    Example:
      onnxbind schema model.onnx > inputs.schema.json
    """
    from onnxbind.typeinfo import Signature
    from onnxbind.values import json_schema

    signature = Signature.from_model(model)
    click.echo(json.dumps(json_schema(signature.outputs if outputs else signature), indent=2))
