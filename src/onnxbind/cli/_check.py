"""`onnxbind check`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxbind._util import printable
from onnxbind.cli._shared_options import dim_option, feeds_options, given_call, warn

if TYPE_CHECKING:
    from onnxbind.auditing import Audit
    from onnxbind.errors import Problem


@click.command("check", short_help="Check inputs against a model's signature, or audit the signature.")
@feeds_options(dims="error", inputs_required=False)
@dim_option("sizes", "A size at which the audit starts.")
@click.option("--backend", metavar="NAME", help="The backend that the audit runs the model on.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.pass_context
def command(ctx: click.Context, /, model: Path, inputs: Path | None, as_json: bool, **reading: Any) -> None:
    """Check INPUTS against the signature of MODEL, without running it. Exits with 1 if they do not fit.

    INPUTS is a .json, .csv or .npz file, a data set's folder, or - for standard input. MODEL may also be a
    signature that `onnxbind inspect --json` wrote.

    Without INPUTS, run MODEL at several sizes of each dimension. Exits with 1 if its signature is untrue.

    \b
    Example:
      onnxbind check model.onnx passengers.csv
      onnxbind check model.onnx
    """
    if inputs is None:
        ok = _audit(model, reading["backend"], reading["sizes"], as_json)
    elif reading["backend"] or reading["sizes"]:
        raise click.UsageError("--dim and --backend are for the audit, which takes no INPUTS.", ctx)
    else:
        ok = _check(model, inputs, reading, as_json)
    ctx.exit(0 if ok else 1)


def _check(model: Path, inputs: Path, reading: dict[str, Any], as_json: bool) -> bool:
    from onnxbind.errors import ValidationError
    from onnxbind.typeinfo import signature_for_calls

    signature = signature_for_calls(model)
    try:
        _, sizes, findings = given_call(inputs, signature, reading)
    except ValidationError as error:
        click.echo(_as_json({}, error.problems, []) if as_json else str(error))
        return False
    if as_json:
        click.echo(_as_json(sizes, [], findings))
        return True
    if findings:
        warn(str(ValidationError(findings)))
    bound = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    click.echo(printable(f"ok: the inputs fit, with {bound}" if bound else "ok: the inputs fit"))
    return True


def _as_json(sizes: Mapping[str, int], problems: list["Problem"], warnings: list["Problem"]) -> str:
    import attrs

    report = {"format": 1, "ok": not problems, "sizes": dict(sizes)}
    report["problems"] = [attrs.asdict(problem) for problem in problems]
    report["warnings"] = [attrs.asdict(warning) for warning in warnings]
    return json.dumps(report, indent=2)


def _audit(model: Path, backend: str | None, sizes: dict[str, int], as_json: bool) -> bool:
    from onnxbind.auditing import audit

    result = audit(model, backend=backend, dims=sizes)
    if as_json:
        click.echo(json.dumps(result.to_json(), indent=2))
    else:
        click.echo("\n".join(map(printable, _audit_lines(result))))
    return result.ok


def _audit_lines(result: "Audit") -> Iterator[str]:
    if result.working_calls:
        yield f"observed in {result.working_calls} calls"
        for side, types in (("input ", result.observed.inputs), ("output", result.observed.outputs)):
            yield from (f"  {side}  {name}: {info or '(no type)'}" for name, info in types.items())
    yield from (f"note: {note}" for note in result.notes)
    yield from (f"could not tell: {text}" for text in result.undecided)
    yield from map(str, result.problems)
    if result.problems:
        yield "the signature is untrue; `onnxbind edit` can mend it"
    elif result.undecided:
        yield "no untruth found"
    else:
        yield "ok: the signature held in every call"
