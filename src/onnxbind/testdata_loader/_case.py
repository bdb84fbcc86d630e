"""A test case and its data sets, wherever they are kept."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

from onnxbind._util import public
from onnxbind.testdata_loader._settings import CaseSettings

if TYPE_CHECKING:
    from onnx import ModelProto

    from onnxbind.typeinfo import Signature
    from onnxbind.values import NamedValues

DEFAULT_RTOL = 1e-3
DEFAULT_ATOL = 1e-7


@public
@attrs.frozen(eq=False)
class DataSet:
    """One call of a model: its `inputs`, and the `outputs` expected, which are empty if none are stored.

    `notes` tells of files that were left out, and of stored names that were overruled.
    """

    inputs: NamedValues
    outputs: NamedValues
    name: str = attrs.field(default="", kw_only=True)
    notes: tuple[str, ...] = attrs.field(default=(), kw_only=True)


GivenDataSet: TypeAlias = DataSet | tuple[Any, Mapping[str, Any] | Sequence[Any]]


@public
class Case(ABC):
    """A model with the values that it should give. Get one from `discover`, `load_case` or `in_memory`.

    `name` is its folder's name. `location` is that folder's path under the root that was searched, which
    tells namesakes apart. `model_path` is `None` for a case in memory. All else is read on demand, and
    raises `FormatError` if the case's files are broken.
    """

    def __init__(self, name: str, location: str, model_path: Path | None) -> None:
        self.name = name
        self.location = location
        self.model_path = model_path

    @staticmethod
    def in_memory(
        name: str,
        model: ModelProto,
        data_sets: Iterable[GivenDataSet],
        *,
        rtol: float | None = None,
        atol: float | None = None,
    ) -> Case:
        """A case made of canonical values: `DataSet`s, or `(inputs, outputs)` pairs of dicts or lists."""
        return _MemoryCase(name, model, data_sets, CaseSettings(rtol=rtol, atol=atol))

    @property
    @abstractmethod
    def model(self) -> ModelProto:
        """The model, with its external data read in."""

    @property
    @abstractmethod
    def signature(self) -> Signature:
        """What the model takes and returns. No weights are read for it."""

    @property
    @abstractmethod
    def data_sets(self) -> Sequence[DataSet]:
        """The calls to make. One on disk is read each time that it is taken, and is not kept."""

    @property
    @abstractmethod
    def _settings(self) -> CaseSettings: ...

    @property
    def rtol(self) -> float:
        """The relative tolerance: the case's own, or ONNX's default."""
        return DEFAULT_RTOL if self._settings.rtol is None else self._settings.rtol

    @property
    def atol(self) -> float:
        """The absolute tolerance: the case's own, or ONNX's default."""
        return DEFAULT_ATOL if self._settings.atol is None else self._settings.atol

    @property
    def states_rtol(self) -> bool:
        """Whether `rtol` is the case's own. ONNX loosens only its default for bfloat16."""
        return self._settings.rtol is not None

    @property
    def post_processing(self) -> bool:
        """Whether actual values are clamped to 0..255 before they are compared."""
        return self._settings.post_processing

    @property
    def notes(self) -> tuple[str, ...]:
        """What lies beside the model and was left out: stray files and unknown settings."""
        return self._settings.notes

    def __repr__(self) -> str:
        return f"<Case {self.name!r}>"


class _MemoryCase(Case):
    def __init__(
        self, name: str, model: ModelProto, data_sets: Iterable[GivenDataSet], settings: CaseSettings
    ) -> None:
        super().__init__(name, "", None)
        self._model = model
        self._given_sets = list(data_sets)
        self._given_settings = settings

    @property
    def model(self) -> ModelProto:
        return self._model

    @cached_property
    def signature(self) -> Signature:
        from onnxbind.typeinfo import Signature

        return Signature.from_model(self._model)

    @cached_property
    def data_sets(self) -> Sequence[DataSet]:
        return [named_data_set(given, index, self.signature) for index, given in enumerate(self._given_sets)]

    @property
    def _settings(self) -> CaseSettings:
        return self._given_settings


def named_data_set(given: GivenDataSet, index: int, signature: Signature) -> DataSet:
    """`given`, with its values under the names of `signature` and in its order."""
    from onnxbind.testdata_loader._given_values import name_inputs, name_outputs

    name = f"test_data_set_{index}"
    if isinstance(given, DataSet):
        inputs, outputs = name_inputs(given.inputs, signature), name_outputs(given.outputs, signature)
        return DataSet(inputs, outputs, name=given.name or name, notes=given.notes)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"a data set is a DataSet or an (inputs, outputs) pair, not {type(given).__name__}")
    return DataSet(name_inputs(given[0], signature), name_outputs(given[1], signature), name=name)
