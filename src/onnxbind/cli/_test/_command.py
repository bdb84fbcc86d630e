"""`onnxbind test`."""

import re
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from onnxbind.cli._case_options import case_options, warnings_as_notes
from onnxbind.cli._shared_options import custom_ops_option, dim_option, finite_amount

_INTERRUPTED = 130
_COUNT = click.IntRange(min=1)
_FILE = click.Path(dir_okay=False, path_type=Path)


def _shard(_ctx: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (parts := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)):
        raise click.BadParameter(f"{text!r} is not I/N, such as 1/4.")
    return int(parts[1]), int(parts[2])


def _writable(_ctx: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:  # Find out now, and not at the end of a long run.
        path.parent.mkdir(parents=True, exist_ok=True)
    return path


@click.command("test")
@click.argument("paths", metavar="[PATH]...", nargs=-1)
@case_options
@click.option("--shard", callback=_shard, metavar="I/N", help="Run part I of N, counting from 1.")
@click.option("--mapping", type=_FILE, help="JSON that says which input or output each data file holds.")
@click.option(
    "--backend", metavar="BACKEND", help="A registered name, package.module[:attribute] or exec:COMMAND."
)
@click.option(
    "--session", type=click.Choice(["inference", "training"]), help="training also checks gradients."
)
@click.option(
    "-j", "--jobs", type=_COUNT, metavar="N", help="Worker processes. [default: the cores, up to 8]"
)
@click.option("--threads", type=_COUNT, metavar="N", help="Threads for each worker. [default: cores / jobs]")
@click.option(
    "--timeout",
    type=float,
    callback=finite_amount,
    metavar="SECONDS",
    help="For each case; 0 is none. [default: 300]",
)
@click.option(
    "-t", "--rtol", type=float, callback=finite_amount, help="Relative tolerance, in place of each case's."
)
@click.option(
    "-a", "--atol", type=float, callback=finite_amount, help="Absolute tolerance, in place of each case's."
)
@click.option("-r", "--repeat", type=_COUNT, metavar="N", help="Run each data set N times in one session.")
@click.option(
    "-c", "--concurrent", type=_COUNT, metavar="N", help="Run each data set from N threads at once."
)
@click.option(
    "-e",
    "--provider",
    "providers",
    multiple=True,
    metavar="NAME[:K=V,...]",
    help="An execution provider. Repeatable.",
)
@click.option(
    "-o",
    "--optimization",
    type=click.Choice(["disable", "basic", "extended", "all"]),
    help="onnxruntime's graph optimisation.",
)
@click.option("-x", "--parallel-executor", is_flag=True, help="Use onnxruntime's parallel executor.")
@custom_ops_option
@click.option(
    "--against", metavar="BACKEND", help="Take expected outputs from this backend; sample missing inputs."
)
@click.option("--samples", type=_COUNT, metavar="N", help="Sampled calls for --against. [default: 3]")
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Seed of the samples. [default: 0]")
@dim_option("dims", "A dimension of the samples.")
@click.option(
    "--known-failures", multiple=True, type=_FILE, help="Our TOML, or onnxruntime's JSONC. Repeatable."
)
@click.option("--update-known-failures", is_flag=True, help="Make the first TOML file agree with this run.")
@click.option("--json", "json_path", type=_FILE, callback=_writable, help="Write the report as JSON.")
@click.option("--junit", type=_FILE, callback=_writable, help="Write the report as JUnit XML.")
@click.option("--html", type=_FILE, callback=_writable, help="Write the report as one HTML page.")
@click.option("-v", "--verbose", is_flag=True, help="List every case, and show known failures in full.")
@click.option("-s", "--show-output", is_flag=True, help="Let through what the backend prints, unfiltered.")
@click.option("--explain", is_flag=True, help="Show each failure's node, inputs and values.")
@click.option(
    "--pdb", "debug", is_flag=True, help="Run in this process, and stop at the backend's exception."
)
@click.pass_context
def command(
    ctx: click.Context,
    /,
    known_failures: tuple[Path, ...],
    update_known_failures: bool,
    json_path: Path | None,
    junit: Path | None,
    html: Path | None,
    verbose: bool,
    debug: bool,
    **options: Any,
) -> None:
    """Run test cases on a backend.

    Each PATH is a folder tree, an archive or a model. With no PATH and no --suite, the suites of the
    installed onnx run. The exit status is 1 if a case fails that is not a known failure, or none passes.

    \b
    Example:
      onnxbind test --suite node -k 'test_conv*' --html report.html
      onnxbind test cases/ --backend 'exec:./my-runtime' --known-failures known.toml
      onnxbind test model.onnx --against reference --dim batch=4
    """
    import attrs

    from onnxbind import conformance  # It loads a report's writer only if that is used.
    from onnxbind._util import refuse_overwriting
    from onnxbind.cli._test._output import show_progress, show_report
    from onnxbind.conformance import Selection, Settings, SuiteRun, chosen_suites, open_known_failures

    selection = Selection(**{name: options.pop(name) for name in attrs.fields_dict(Selection)})
    given = {name: value for name, value in options.items() if value is not None}
    if "against" not in given and (given["dims"] or given.keys() & {"samples", "seed"}):
        raise click.UsageError("--samples, --seed and --dim need --against.")
    if given.get("timeout") == 0:
        given["timeout"] = None
    settings = Settings(**given)

    read = [*known_failures, selection.mapping, *(path for path in selection.paths if Path(path).is_file())]
    refuse_overwriting([json_path, junit, html], read)
    known, editor = open_known_failures(known_failures, settings.providers, update=update_known_failures)

    debugger = _post_mortem if debug else None
    with (
        warnings_as_notes(),
        _termination_as_interrupt(),
        SuiteRun(selection, settings, known, debugger) as run,
    ):
        try:
            show_progress(run, verbose or debug)
            report = run.report()
        except KeyboardInterrupt:
            report = run.report(interrupted=True)

    change = None
    try:
        if editor and not report.interrupted:
            report, change = editor.update(known, report, chosen_suites(selection))
    finally:  # The files come before the printing, which a closed pipe can cut short.
        if json_path:
            report.save(json_path)
        if junit:
            conformance.write_junit(report, junit)
        if html:
            conformance.write_html(report, html)
    show_report(report, known, verbose)
    if change:
        click.echo(change)
    if report.interrupted:
        ctx.exit(_INTERRUPTED)
    ctx.exit(0 if report.ok else 1)


def _post_mortem(error: BaseException) -> None:
    import pdb

    click.echo("".join(traceback.format_exception(error)))
    pdb.post_mortem(error.__traceback__)


@contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """A CI job that is cancelled gets SIGTERM, and deserves the same partial report as Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
