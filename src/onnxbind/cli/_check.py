"""`onnxbind check`."""

import json
from pathlib import Path
from typing import Any

import click

from onnxbind._text import printable
from onnxbind.cli._feeds_options import feeds_options, warn


@click.command("check", short_help="Check inputs against a model's signature, without running it.")
@feeds_options(dims="error")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.pass_context
def command(ctx: click.Context, /, model: Path, inputs: Path, as_json: bool, **reading: Any) -> None:
    """Check INPUTS against the signature of MODEL, without running it. Exits with 1 if they do not fit.

    INPUTS is a .json, .csv or .npz file, a data set's folder, or - for standard input. MODEL may also be a
    signature that `onnxbind inspect --json` wrote.

    \b
    Example:
      onnxbind check model.onnx passengers.csv
    """
    import attrs

    from onnxbind.cli._feeds_files import read_feeds
    from onnxbind.cli._signature_files import read_signature
    from onnxbind.errors import ValidationError

    signature = read_signature(model)
    try:
        _, sizes, findings = read_feeds(inputs, signature, lambda note: warn(f"{inputs}: {note}"), **reading)
        problems = []
    except ValidationError as error:
        sizes, findings, problems = {}, [], error.problems

    if as_json:
        report = {"format": 1, "ok": not problems, "sizes": sizes}
        report["problems"] = [attrs.asdict(problem) for problem in problems]
        report["warnings"] = [attrs.asdict(finding) for finding in findings]
        click.echo(json.dumps(report, indent=2))
    elif problems:
        click.echo(str(ValidationError(problems)))
    else:
        if findings:
            warn(str(ValidationError(findings)))
        bound = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        click.echo(printable(f"ok: the inputs fit{', with ' if bound else ''}{bound}"))
    if problems:
        ctx.exit(1)
