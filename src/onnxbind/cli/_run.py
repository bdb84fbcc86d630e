"""`onnxbind run`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxbind._util import printable
from onnxbind.cli._shared_options import (
    csv_choices,
    custom_ops_option,
    feeds_options,
    given_call,
    named_texts,
    printed_json,
    printing_warnings,
)

if TYPE_CHECKING:
    from onnxbind.sessions import Session
    from onnxbind.typeinfo import Signature


@click.command("run", short_help="Run a model, and print its outputs as JSON or write them as a table.")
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
@click.option(
    "--to",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Score a table of any length into a .parquet, .csv or .jsonl file.",
)
@click.option("--keep", multiple=True, metavar="COLUMN", help="With --to, copy this column; repeatable.")
@click.option(
    "--fill",
    multiple=True,
    callback=named_texts,
    metavar="COLUMN=VALUE",
    help="With --to, what a missing value becomes; repeatable.",
)
@click.option(
    "--batch-size", type=click.IntRange(min=1), metavar="N", help="With --to, the most rows in a call."
)
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="Threads of the runtime.")
@custom_ops_option
@click.option(
    "--profile",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Write a trace of the nodes.",
)
@click.pass_context
def command(ctx: click.Context, /, model: Path, inputs: Path, **options: Any) -> None:
    """Run MODEL on INPUTS, and print its outputs as a JSON object. Exits with 1 if the inputs do not fit.

    INPUTS is a .json or .npz file, a CSV, Parquet or JSON Lines table, a folder of Parquet parts, a data
    set's folder, or - for standard input. With --record, DIR becomes a case for `onnxbind test`; each further
    call of the same model adds a data set to it. With --to, a table is read and scored a batch at a time.

    \b
    Example:
      onnxbind run model.onnx inputs.json --record cases/smoke
      onnxbind run model.onnx passengers.csv --to scores.parquet --keep id --fill age=30
    """
    from onnxbind.typeinfo import signature_for_calls

    signature = signature_for_calls(model)
    _check_options(ctx, signature, options)
    written = [options["to"], options["profile"]]
    if any(written):
        from onnxbind._util import refuse_overwriting
        from onnxbind.graphs import files_of

        refuse_overwriting(written, [*files_of(model), inputs])
    # Last, the working folder: a backend may be a module of the user's project.
    if options["backend"] is not None:
        sys.path.append(str(Path.cwd()))
    with printing_warnings():
        if options["to"]:
            _score(model, inputs, options)
        else:
            _run_once(model, inputs, signature, options)


def _check_options(ctx: click.Context, signature: "Signature", options: dict[str, Any]) -> None:
    for name in options["outputs"]:
        if name not in signature.outputs:
            known = ", ".join(signature.outputs)
            raise click.BadParameter(
                f"{name!r} is not among the outputs ({known}).", ctx, param_hint="--output"
            )
    if options["to"] and options["record"]:
        raise click.UsageError("--record saves one call, so it does not go with --to.", ctx)
    for name in ("keep", "fill", "batch_size"):
        if options[name] and not options["to"]:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --to.", ctx)


@contextmanager
def _session(model: Path, options: dict[str, Any]) -> Iterator["Session"]:
    from onnxbind.sessions import Session, resolve

    runtime_options = None
    if options["to"] and (options["backend"] or resolve(None).name) == "onnxruntime":
        # Its idle threads would spin between calls, on the cores that read and write the table.
        runtime_options = {"session.force_spinning_stop": "1"}
    with Session(
        model,
        backend=options["backend"],
        providers=options["providers"] or None,
        threads=options["threads"],
        options=runtime_options,
        dims=options["dims"],
        strict=options["strict"],
        custom_ops=options["custom_ops"],
        profile=options["profile"] is not None,
    ) as session:
        yield session
        if options["profile"] is not None:
            session.end_profiling().save(options["profile"])


@contextmanager
def _misfits_as_findings() -> Iterator[None]:
    """Inputs that do not fit exit with 1. A bad argument is left to exit with 2."""
    from onnxbind.errors import ValidationError
    from onnxbind.tables import RequestError

    try:
        yield
    except RequestError:
        raise
    except ValidationError as error:
        click.echo(str(error), err=True)
        raise click.exceptions.Exit(1) from None


def _run_once(model: Path, inputs: Path, signature: "Signature", options: dict[str, Any]) -> None:
    from onnxbind import testdata_loader

    record = options["record"]
    if record is not None:
        testdata_loader.check_recordable(record, model)
    with _misfits_as_findings():
        feeds = given_call(inputs, signature, options).values
    with _session(model, options) as session, _misfits_as_findings():
        results = session.run(feeds, outputs=options["outputs"] or None, timeout=options["timeout"])
    lines = [_line(name, value, signature, session.backend) for name, value in results.items()]
    if record is not None:
        testdata_loader.record_call(record, model, (feeds, results))
    click.echo("{\n" + ",\n".join(lines) + "\n}")


def _score(model: Path, table: Path, options: dict[str, Any]) -> None:
    from onnxbind.tables import write_table

    arguments = csv_choices(options)
    if options["batch_size"]:
        arguments["batch_size"] = options["batch_size"]
    with _session(model, options) as session, _misfits_as_findings(), _progress_bar() as progress:
        results = session.run_table(
            "/dev/stdin" if str(table) == "-" else table,
            keep=list(dict.fromkeys(options["keep"])),
            fill=options["fill"],
            outputs=list(dict.fromkeys(options["outputs"])) or None,
            timeout=options["timeout"],
            progress=progress,
            **arguments,
        )
        rows = write_table(results, options["to"])
    noun = "row" if rows == 1 else "rows"
    click.echo(printable(f"wrote {rows:,} {noun} to {options['to']}"))


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, float], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.fields[rows]:,} rows"), BarColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=1, rows=0)
        yield lambda rows, share: progress.update(task, completed=share, rows=rows)


def _line(name: str, value: Any, signature: "Signature", backend: str) -> str:
    from onnxbind.errors import ExecutionError, ValidationError

    try:
        data = printed_json(value, signature.outputs[name])
    except ValidationError as error:
        problem = error.under(name).problems[0]
        raise ExecutionError(
            f"{backend}: output {problem.path} is declared {problem.expected}, but came as {problem.actual}"
        ) from None
    return f"  {json.dumps(name)}: {json.dumps(data, allow_nan=False)}"
