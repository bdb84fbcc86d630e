"""`onnxbind run --to`: a table in, a table out, and a progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxbind.cli._shared_options import reading_choices, warn
from onnxbind.sessions import Session, TableRun, engines_of
from onnxbind.tables import Typed, write_table

_BATCH_SIZE = 65536


def score_table(session: Session, table: Path, options: dict[str, Any]) -> int:
    """Gives the number of rows."""
    _keep_pandas_unloaded()
    run = TableRun(
        engines_of(session),
        Path("/dev/stdin") if str(table) == "-" else table,
        tuple(dict.fromkeys(options["outputs"] or session.signature.outputs)),
        keep=list(dict.fromkeys(options["keep"])),
        fill={column: Typed(text) for column, text in options["fill"].items()},
        batch_size=options["batch_size"] or _BATCH_SIZE,
        choices=reading_choices(options)["choices"],
        note=lambda note: warn(f"{table}: {note}"),
        timeout=options["timeout"],
    )
    rows = 0

    def counted(show: Callable[[float, int], None]) -> Iterator[Any]:
        nonlocal rows
        for batch in run.batches():
            rows += batch.num_rows
            show(run.source.progress, rows)
            yield batch

    with _progress_bar() as show:
        write_table(options["to"], run.schema, counted(show))
    return rows


class _NoPandas:
    """A finder of modules that refuses pandas."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ImportError(name)


def _keep_pandas_unloaded() -> None:
    """pyarrow looks for pandas once, and imports it if it can. That costs 0.25 s and 50 MB."""
    import pyarrow

    finder: Any = _NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(finder)


@contextmanager
def _progress_bar() -> Iterator[Callable[[float, int], None]]:
    if not sys.stderr.isatty():
        yield lambda share, rows: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.fields[rows]:,} rows"), BarColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=1, rows=0)
        yield lambda share, rows: progress.update(task, completed=share, rows=rows)
