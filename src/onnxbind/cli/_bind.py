"""`onnxbind bind`."""

from pathlib import Path

import click


@click.command("bind")
@click.argument("model", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="Write the module to this file.")
@click.option("--pydantic", is_flag=True, help="Make Inputs and Outputs pydantic models, as FastAPI takes.")
def command(model: Path, output: str | None, pydantic: bool) -> None:
    """Print a typed Python module for a model.

    The module has the classes Inputs, Outputs and Model, passes mypy --strict, and checks that the file it
    loads still fits. MODEL may also be a signature that `onnxbind inspect --json` wrote.

    \b
    Example:
      onnxbind bind model.onnx > classifier.py
    """
    from onnxbind._util import refuse_overwriting, write_atomically
    from onnxbind.bindings import generate
    from onnxbind.graphs import files_of

    source = generate(model, pydantic=pydantic).encode()  # Python source is UTF-8 in any locale.
    if output is None:
        click.echo(source, nl=False)
    else:
        refuse_overwriting([output], files_of(model))
        write_atomically(output, source)
