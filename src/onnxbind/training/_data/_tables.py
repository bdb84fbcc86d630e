"""Arrays from an .npz file, or from a table with a label column."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from onnxbind._util import write_atomically
from onnxbind.cli._shared_options import warn
from onnxbind.cli._train._labels import Classes, label_numbers
from onnxbind.errors import OnnxBindError, Problem, UnsupportedError, ValidationError
from onnxbind.graphs import load_model, state_constraints
from onnxbind.tables import CsvChoices, TableRequest, TableSource
from onnxbind.testdata_loader import read_npz
from onnxbind.training import Array
from onnxbind.typeinfo import Dim, Signature, TensorInfo, TypeInfo
from onnxbind.values import FeedChecker, from_items

_USUAL_LABELS = ("label", "labels", "target")
_BLOCK = 65536


class TableReader:
    """Reads the training table and then the test table, with the same columns and classes."""

    def __init__(
        self, model: Path, labels: Sequence[str], settings: Mapping[str, Any], choices: CsvChoices
    ) -> None:
        self._model, self._labels, self._choices = model, list(labels), choices
        self._loss = settings.get("loss")
        self._has_new_head = "new_head" in settings
        self._scores = settings.get("loss_input")
        self._classes: Classes | None = None
        self._columns: dict[str, tuple[str, ...]] = {}

    def read(self, path: Path) -> dict[str, Array]:
        with open(path, "rb") as file:
            if path.suffix.lower() == ".npz" or file.read(2) == b"PK":
                return read_npz(path)
        if self._model.is_dir():
            raise UnsupportedError(f"{path}: with a folder of artifacts, DATA must be an .npz file")
        self._labels = self._labels or self._usual_label(path)
        feeds, columns = self._rows(path, self._labels)
        if self._loss == "cross_entropy" or (self._loss is None and self._labels[0] != "target"):
            if len(columns) > 1:
                raise ValidationError(Problem("--label", "one column, for cross_entropy", str(len(columns))))
            self._classes = self._classes or Classes(columns[0], self._stated_classes())
            return feeds | {"labels": self._classes.numbers(columns[0], self._labels[0], path)}
        target = np.stack(
            [label_numbers(column, name, path) for name, column in zip(self._labels, columns, strict=True)], 1
        )
        output = next(iter(self._declared.outputs.values()))
        is_vector = isinstance(output, TensorInfo) and len(output.shape or ()) == 1 and len(columns) == 1
        return feeds | {"target": target[:, 0] if is_vector else target}

    def state_names(self, trained: Path) -> None:
        """Write the names of the table's columns and classes into the trained model, where they fit."""
        words = self._classes.words if self._classes else []
        if not self._columns and not words:
            return
        signature = Signature.from_model(trained)
        matrices = [name for name, info in signature.inputs.items() if len(_row_shape(info)) == 1]
        columns = {name: titles for name, titles in self._columns.items() if name in matrices}
        output = self._scored_output(signature)
        labels = {output: words} if _row_shape(signature.outputs.get(output)) == (len(words),) else {}
        stated = signature.constraints
        known = attrs.evolve(stated, columns=columns | stated.columns, labels=labels | stated.labels)
        model = load_model(trained, external_data=False)
        state_constraints(model, known)
        # Not `save_model`, which would remove the data file that the model still uses.
        write_atomically(trained, model.SerializeToString())

    @cached_property
    def _declared(self) -> Signature:
        return Signature.from_model(self._model)

    def _scored_output(self, signature: Signature) -> str:
        return self._scores or next(iter(signature.outputs))

    def _stated_classes(self) -> Sequence[str | int]:
        """In the order in which the model's last layer scores them."""
        if self._has_new_head:
            return []
        return self._declared.constraints.labels.get(self._scored_output(self._declared), ())

    def _usual_label(self, path: Path) -> list[str]:
        for name in _USUAL_LABELS:
            try:
                next(self._source(path, [name], quiet=True).blocks())
            except OnnxBindError as error:
                if repr(name) not in str(error):
                    raise
            else:
                return [name]
        note = "give the table a header, and name the column with --label"
        raise ValidationError(Problem(str(path), "a column named label, labels or target", "none", note))

    def _signature(self) -> Signature:
        signature = self._declared
        inputs = {
            name: TensorInfo(info.element_type, (None, *info.shape[1:]))
            if isinstance(info, TensorInfo) and info.shape
            else info
            for name, info in signature.inputs.items()
        }
        columns = {**self._columns, **signature.constraints.columns}
        constraints = attrs.evolve(signature.constraints, columns=columns)
        return attrs.evolve(signature, inputs=inputs, overridable={}, constraints=constraints)

    def _source(self, path: Path, labels: Sequence[str], *, quiet: bool = False) -> TableSource:
        def note(text: str) -> None:
            if not quiet:
                warn(f"{path}: {text}")

        return TableSource(
            path, TableRequest(self._signature(), labels), self._choices, _BLOCK, note, from_items
        )

    def _rows(self, path: Path, labels: Sequence[str]) -> tuple[dict[str, Array], list[list[Any]]]:
        signature = self._signature()
        check = FeedChecker(signature, dims="ignore", strict=False).check
        parts, columns = [], [[] for _ in labels]  # type: ignore[var-annotated]
        try:
            for block in self._source(path, labels).blocks():
                if block.rows:
                    parts.append(block.feeds(0, block.rows, signature, False, check)[0])
                for column, kept in zip(columns, block.kept, strict=True):
                    column += kept.to_pylist()
        except ValidationError as error:
            raise error.under(f"{path}: ") from None
        if not parts:
            raise ValidationError(Problem(str(path), "rows to train on", "none"))
        self._remember_columns(block.uses.header, block.uses.plan.matrices)
        return {name: np.concatenate([part[name] for part in parts]) for name in signature.inputs}, columns

    def _remember_columns(self, header: Sequence[str], matrices: Mapping[str, Sequence[int]]) -> None:
        """The test data is then matched by name, in whatever order it has its columns."""
        for name, places in matrices.items():
            titles = tuple(header[place] for place in places)
            if all(titles) and len(set(titles)) == len(titles):
                self._columns.setdefault(name, titles)


def _row_shape(info: TypeInfo | None) -> tuple[Dim, ...]:
    return tuple((info.shape or ())[1:]) if isinstance(info, TensorInfo) else ()
