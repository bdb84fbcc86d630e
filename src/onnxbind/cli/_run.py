"""`onnxbind run`."""

import filecmp
import itertools
import json
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxbind.cli._feeds_options import feeds_options, warn

if TYPE_CHECKING:
    from onnxbind.typeinfo import Signature
    from onnxbind.values import NamedValues


@click.command("run", short_help="Run a model, and print its outputs as JSON.")
@feeds_options(dims="warn")
@click.option(
    "--output", "outputs", multiple=True, metavar="NAME", help="Compute only this output; repeatable."
)
@click.option("--backend", metavar="NAME", help="A backend as `onnxbind test` takes it.")
@click.option(
    "--provider", "providers", multiple=True, metavar="NAME", help="An execution provider; repeatable."
)
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), metavar="SECONDS", help="Stop a longer call."
)
@click.option(
    "--record", type=click.Path(path_type=Path), metavar="DIR", help="Save the call as a test case."
)
@click.pass_context
def command(
    ctx: click.Context,
    /,
    model: Path,
    inputs: Path,
    outputs: tuple[str, ...],
    backend: str | None,
    providers: tuple[str, ...],
    timeout: float | None,
    record: Path | None,
    **reading: Any,
) -> None:
    """Run MODEL on INPUTS, and print its outputs as a JSON object. Exits with 1 if the inputs do not fit.

    INPUTS is a .json, .csv or .npz file, a data set's folder, or - for standard input. With --record, DIR
    becomes a case for `onnxbind test`; each further call of the same model adds a data set to it.

    \b
    Example:
      onnxbind run model.onnx inputs.json --record cases/smoke
    """
    from onnxbind.cli._feeds_files import read_feeds
    from onnxbind.errors import SignatureWarning, ValidationError
    from onnxbind.sessions import Session
    from onnxbind.typeinfo import Signature

    signature = Signature.from_model(model)
    for name in outputs:
        if name not in signature.outputs:
            known = ", ".join(signature.outputs)
            raise click.BadParameter(
                f"{name!r} is not among the outputs ({known}).", ctx, param_hint="--output"
            )
    is_recorded = record is not None and _holds_case_of(record, model)
    try:
        feeds = read_feeds(inputs, signature, lambda note: warn(f"{inputs}: {note}"), **reading).values
    except ValidationError as error:
        click.echo(str(error), err=True)
        ctx.exit(1)

    if backend is not None:  # Last, the working folder: a backend may be a module of the user's project.
        sys.path.append(str(Path.cwd()))
    session = Session(model, backend=backend, providers=providers or None, dims=reading["dims"])
    with session, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SignatureWarning)
        results = session.run(feeds, outputs=outputs or None, timeout=timeout)
    if caught:
        warn("\n  ".join(str(warning.message) for warning in caught))

    lines = [_line(name, value, signature, session.backend) for name, value in results.items()]
    if record is not None:
        _record(record, model, signature, feeds, results, is_recorded)
    click.echo("{\n" + ",\n".join(lines) + "\n}")


def _line(name: str, value: Any, signature: "Signature", backend: str) -> str:
    from onnxbind.cli._values_json import printed_json
    from onnxbind.errors import ExecutionError, ValidationError

    try:
        data = printed_json(value, signature.outputs[name])
    except ValidationError as error:
        problem = error.under(name).problems[0]
        raise ExecutionError(
            f"{backend}: output {problem.path} is declared {problem.expected}, but came as {problem.actual}"
        ) from None
    return f"  {json.dumps(name)}: {json.dumps(data, allow_nan=False)}"


def _holds_case_of(folder: Path, model: Path) -> bool:
    """Whether `folder` has a copy of `model`. A recording never replaces another model's case."""
    from onnxbind.testdata_loader._layout import MODEL_FILE
    from onnxbind.testdata_loader._writing import external_files

    if not (folder / MODEL_FILE).exists():
        return False
    for name, source in {MODEL_FILE: model, **external_files(model)}.items():
        if not ((folder / name).is_file() and filecmp.cmp(folder / name, source, shallow=False)):
            raise click.BadParameter(
                f"{folder} holds another model; name a new folder.", param_hint="--record"
            )
    return True


def _record(
    folder: Path,
    model: Path,
    signature: "Signature",
    feeds: dict[str, Any],
    results: "NamedValues",
    is_recorded: bool,
) -> None:
    from onnxbind._files import atomic_directory
    from onnxbind.testdata_loader import save_case
    from onnxbind.testdata_loader._case import named_data_set
    from onnxbind.testdata_loader._writing import write_data_set

    if not is_recorded:
        save_case(folder, model, [(feeds, results)])
        return
    number = next(number for number in itertools.count() if not (folder / f"test_data_set_{number}").exists())
    with atomic_directory(folder / f"test_data_set_{number}") as staging:
        write_data_set(staging, named_data_set((feeds, results), number, signature), signature)
