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
@click.option(
    "--inputs",
    "call",
    type=click.Path(path_type=Path, allow_dash=True),
    metavar="FILE",
    help="A real call for the audit to start from, in any form that INPUTS can have.",
)
@click.option(
    "--ignore",
    multiple=True,
    metavar="KIND[:NAME]",
    help="Accept the audit's problems of this kind, or `undecided`; repeatable.",
)
@click.option("--backend", metavar="NAME", help="The backend that the audit runs the model on.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.pass_context
def command(ctx: click.Context, /, model: Path, inputs: Path | None, as_json: bool, **options: Any) -> None:
    """Check INPUTS against the signature of MODEL, without running it. Exits with 1 if they do not fit.

    INPUTS is a .json, .csv or .npz file, a data set's folder, or - for standard input. MODEL may also be a
    signature that `onnxbind inspect --json` wrote.

    Without INPUTS, audit MODEL: run it at many sizes of each dimension. Exits with 1 if its signature is
    untrue, or if a free axis was not seen to work.

    \b
    Example:
      onnxbind check model.onnx passengers.csv
      onnxbind check model.onnx
      onnxbind check model.onnx --inputs call.npz --ignore unused:token_type_ids
    """
    if inputs is None:
        ok = _audit(model, options, as_json)
    elif any(options[name] for name in ("sizes", "backend", "call", "ignore")):
        flags = "--dim, --backend, --inputs and --ignore"
        raise click.UsageError(f"{flags} are for the audit, which takes no INPUTS.", ctx)
    else:
        ok = _check(model, inputs, options, as_json)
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


def _audit(model: Path, options: dict[str, Any], as_json: bool) -> bool:
    from onnxbind.auditing import audit
    from onnxbind.graphs import rereadable
    from onnxbind.typeinfo import Signature

    source = rereadable(model)
    call = None
    if options["call"] is not None:
        signature = Signature.from_model(source, derive=True)
        # Whether the names of the dimensions are true is what the audit is to find out.
        call = given_call(options["call"], signature, options | {"dims": "ignore"}).values
    result = audit(
        source, inputs=call, ignore=options["ignore"], backend=options["backend"], dims=options["sizes"]
    )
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
    yield _conclusion(result) + (f" ({len(result.ignored)} ignored)" if result.ignored else "")


def _conclusion(result: "Audit") -> str:
    if any(problem.kind in ("fails", "mixed") for problem in result.problems):
        return "the model does not work as its signature says"
    if any(problem.kind != "unused" for problem in result.problems):
        return "the signature is untrue; `onnxbind edit --mend` can mend it"
    if result.problems:
        return "an input is unused; `onnxbind edit --output NAME` drops what the named outputs do not need"
    if result.undecided:
        return "undecided: give a real call with --inputs, or accept this with --ignore undecided"
    if result.ignored:
        return "ok: nothing else was found"
    return "ok: the signature held in every call"
