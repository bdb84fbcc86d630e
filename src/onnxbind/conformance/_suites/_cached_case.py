"""One case of a cached suite, read without touching the others."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from io import BytesIO

from onnx import ModelProto

from onnxbind.errors import FormatError
from onnxbind.testdata_loader import Case, CaseSettings, DataSet
from onnxbind.typeinfo import Signature, TypeInfo
from onnxbind.values import NamedValues, loads


class CachedCase(Case):
    """At `offset` in the file lie the model and then the values, whose sizes are given for each data set."""

    def __init__(
        self,
        name: str,
        path: str,
        offset: int,
        model_size: int,
        value_sizes: list[tuple[list[int], list[int]]],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        super().__init__(name, "", None)
        self._value_sizes = value_sizes
        self._tolerances = CaseSettings(rtol=rtol, atol=atol)
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                self._model = file.read(model_size)
                self._values = file.read(sum(sum(inputs) + sum(outputs) for inputs, outputs in value_sizes))
        except OSError as error:
            raise FormatError(f"{path}: {error.strerror}; the cache was changed during the run") from None

    @cached_property
    def model(self) -> ModelProto:
        return ModelProto.FromString(self._model)

    @cached_property
    def signature(self) -> Signature:
        return Signature.from_model(self.model)

    @cached_property
    def data_sets(self) -> Sequence[DataSet]:
        stream = BytesIO(self._values)

        def read(infos: Mapping[str, TypeInfo | None], sizes: list[int]) -> NamedValues:
            pairs = zip(infos.items(), sizes, strict=True)
            return NamedValues({name: loads(stream.read(size), info) for (name, info), size in pairs})

        return [
            DataSet(
                read(self.signature.inputs, inputs),
                read(self.signature.outputs, outputs),
                name=f"test_data_set_{number}",
            )
            for number, (inputs, outputs) in enumerate(self._value_sizes)
        ]

    @property
    def _settings(self) -> CaseSettings:
        return self._tolerances
