"""`onnxbind bind`."""

from pathlib import Path

import click

from onnxbind._util import printable


@click.command("bind", short_help="Write typed Python, TypeScript or C++ that calls a model.")
@click.argument("model", type=click.Path(path_type=Path))
@click.option(
    "--language",
    metavar="NAME",
    help="python, typescript or cpp. By default the suffix of the output tells it, or else it is python.",
)
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="Write the code to this file.")
@click.option("--pydantic", is_flag=True, help="Make Inputs and Outputs pydantic models, as FastAPI takes.")
@click.option("--check", is_flag=True, help="Write nothing, and exit with 1 if the output is out of date.")
@click.pass_context
def command(
    ctx: click.Context, /, model: Path, language: str | None, output: str | None, pydantic: bool, check: bool
) -> None:
    """Print typed code that calls a model.

    The code has Inputs, Outputs and Model, checks each call, and checks that the file it loads still fits.
    MODEL may also be a signature that `onnxbind inspect --json` wrote. For a model with sequences, maps or
    optionals, TypeScript loads NAME.tensors.onnx, which -o writes beside the code.

    \b
    Example:
      onnxbind bind model.onnx --language typescript -o classifier.ts
    """
    from onnxbind.bindings import generate, stale_files, write_binding

    if output is None:
        if check:
            raise click.UsageError("--check needs the file to check, as -o FILE.", ctx)
        source = generate(model, language=language or "python", pydantic=pydantic)
        click.echo(source.encode(), nl=False)  # It is UTF-8 in any locale.
    elif check:
        stale = stale_files(model, output, language=language, pydantic=pydantic)
        for path in stale:
            state = "out of date" if path.exists() else "missing"
            click.echo(printable(f"{path} is {state}; run the same command without --check"))
        ctx.exit(1 if stale else 0)
    else:
        for path in write_binding(model, output, language=language, pydantic=pydantic)[1:]:
            click.echo(printable(f"wrote {path}, which {output} loads"))
