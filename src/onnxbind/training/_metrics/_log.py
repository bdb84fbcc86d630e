"""The metrics file of `onnxbind train`: JSON Lines, a header and then a record for each event."""

import json
import math
from pathlib import Path
from typing import Any

from onnxbind._util import write_atomically
from onnxbind.errors import FormatError
from onnxbind.training._metrics._plot import loss_plot
from onnxbind.training._trainer import Evaluation, TrainingStep

FORMAT = 1


class MetricsLog:
    """Appends records to `path`. What an earlier run wrote is kept as far as `resumed_step`."""

    def __init__(self, path: Path, resumed_step: int) -> None:
        self._path = path
        self._losses: dict[str, dict[int, float]] = {"step": {}, "evaluation": {}}
        earlier = read_metrics(path) if resumed_step and path.exists() else []
        kept = [record for record in earlier if record["step"] <= resumed_step]
        write_atomically(path, "".join(map(_line, [{"format": FORMAT}, *kept])))
        for record in kept:
            self._remember(record)

    def add_step(self, step: TrainingStep) -> None:
        self._add("step", step=step.step, epoch=step.epoch, loss=step.loss, learning_rate=step.learning_rate)

    def add_evaluation(self, found: Evaluation) -> None:
        self._add(
            "evaluation", step=found.step, loss=found.loss, accuracy=found.accuracy, samples=found.samples
        )

    def save_plot(self, path: Path) -> None:
        plot = loss_plot(list(self._losses["step"].items()), list(self._losses["evaluation"].items()))
        write_atomically(path, plot)

    def _add(self, kind: str, **fields: float | None) -> None:
        record: dict[str, Any] = {"kind": kind}
        for name, value in fields.items():  # JSON has no NaN.
            record[name] = value if value is not None and math.isfinite(value) else None
        if record["step"] not in self._losses[kind]:
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(_line(record))
            self._remember(record)

    def _remember(self, record: dict[str, Any]) -> None:
        self._losses[record["kind"]][record["step"]] = math.nan if record["loss"] is None else record["loss"]


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The records of a metrics file. A last line without an end, which a kill leaves, is left out."""
    try:
        header, *records = map(json.loads, path.read_bytes().split(b"\n")[:-1])
        version = header["format"]
        sound = version != FORMAT or all(map(_is_record, records))
    except (ValueError, LookupError, TypeError, RecursionError):
        sound = False
    if not sound:
        raise FormatError(f"{path}: not a metrics file, or a damaged one; move it away to start a new one")
    if version != FORMAT:
        raise FormatError(
            f"{path}: metrics format {version!r} is not supported; a newer onnxbind may read it"
        )
    return records


def _is_record(record: Any) -> bool:
    step, loss = record["step"], record["loss"]
    return record["kind"] in ("step", "evaluation") and type(step) is int and isinstance(loss, float | None)


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record) + "\n"
