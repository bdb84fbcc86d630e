"""What the modules of `onnxbind bind --pydantic` import: the bases of their models, and the codec of a field.

FastAPI answers a body that does not fit with pydantic's errors, as JSON. Those quote the body, which JSON may
be unable to hold: NaN, a lone surrogate, bytes. So every error that leaves here holds only printable text.
"""

import math
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, ClassVar, Self, cast

import pydantic
from pydantic_core import InitErrorDetails, PydanticCustomError, core_schema

from onnxbind._util import printable, shortened
from onnxbind.errors import ExecutionError, OnnxBindError, Problem, UnsupportedError, ValidationError
from onnxbind.sessions import Session, engines_of
from onnxbind.typeinfo import Signature
from onnxbind.values import (
    FeedChecker,
    NamedValues,
    RecordReader,
    TableFeeds,
    from_json,
    record_schema,
    request_problems,
    to_json,
    value_schema,
)

__all__ = ["BaseInputs", "BaseOutputs", "JsonField", "run_request"]

_MOST_ERRORS = 20
_FROM_PYTHON = object()  # The context of a validation whose values are a constructor's arguments.


class JsonField:
    """Reads and writes one input or output as onnxbind's JSON, and gives its schema."""

    def __init__(self, signature: Signature, name: str, *, is_input: bool) -> None:
        self._signature = signature
        self._name = name
        self._is_input = is_input
        self._info = (signature.inputs | signature.overridable if is_input else signature.outputs)[name]

    def _read(self, data: Any) -> Any:
        if data is None and self._name in self._signature.overridable:
            return None
        try:
            return from_json(data, self._info)
        except ValidationError as error:
            raise ValidationError(error.problems[:_MOST_ERRORS]).under(self._name) from None

    def _write(self, value: Any) -> Any:
        return None if value is None else to_json(value, self._info)

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.CoreSchema:
        writer = core_schema.plain_serializer_function_ser_schema(self._write, when_used="json")
        return core_schema.no_info_plain_validator_function(self._read, serialization=writer)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        schema = value_schema(self._signature, self._name, written=not self._is_input)
        if self._is_input and self._name in self._signature.overridable:
            return {"anyOf": [schema, {"type": "null"}]}
        return schema


class BaseOutputs(pydantic.BaseModel):
    """The base of a generated `Outputs`."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, populate_by_name=True, serialize_by_alias=True, protected_namespaces=()
    )


class BaseInputs(pydantic.BaseModel):
    """The base of a generated `Inputs`, which checks the call as a whole and reads records."""

    model_config = BaseOutputs.model_config
    _signature: ClassVar[Signature] = Signature({}, {})
    _checker: ClassVar[FeedChecker] = FeedChecker(_signature)
    _records: ClassVar[RecordReader] = RecordReader(_signature)

    def __init_subclass__(cls, *, signature: Signature | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if signature is not None:
            cls._signature = signature
            cls._checker = FeedChecker(signature)
            cls._records = RecordReader(signature)

    def __init__(self, /, **values: Any) -> None:
        self.__pydantic_validator__.validate_python(values, self_instance=self, context=_FROM_PYTHON)

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # Or validation would call it.

    @classmethod
    def _validated(
        cls, data: Any, validate: core_schema.ValidatorFunctionWrapHandler, info: core_schema.ValidationInfo
    ) -> Self:
        try:
            inputs: Self = validate(cls._records.feeds(data) if cls._records.takes(data) else data)
            if info.context is not _FROM_PYTHON:
                _refuse_infinity(data)
            inputs._check()
            return inputs
        except pydantic.ValidationError as error:
            details = [_detail(each["type"], each["loc"], each["msg"]) for each in error.errors()]
        except ValidationError as error:
            problems = error.problems[:_MOST_ERRORS]
            details = [_detail("value_error", cls._place(each), str(each)) for each in problems]
        except OnnxBindError as error:
            details = [_detail("value_error", (), str(error))]
        raise pydantic.ValidationError.from_exception_data(cls.__name__, details[:_MOST_ERRORS])

    def _check(self) -> None:
        names = self._signature.inputs | self._signature.overridable
        fields = type(self).model_fields
        given = {field.serialization_alias or key: getattr(self, key) for key, field in fields.items()}
        checked = self._checker.check({name: given[name] for name in names if given[name] is not None})
        problems = request_problems(checked.values, self._signature)
        if problems:
            raise ValidationError(problems)

    @classmethod
    def _place(cls, problem: Problem) -> list[str]:
        """The input or column that a problem is about, if it is about one."""
        names = cls._signature.inputs | cls._signature.overridable | cls._records.columns.inputs
        return [name for name in (problem.path, problem.path.partition("[")[0]) if name in names][:1]

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        if cls.__pydantic_complete__:
            return cls.__pydantic_core_schema__
        tensors = handler(source)
        if cls._records.columns.inputs:  # The class's name stays with the tensors, one form of the body.
            return core_schema.with_info_wrap_validator_function(cls._validated, tensors)
        named = handler.resolve_ref_schema(tensors)
        return core_schema.with_info_wrap_validator_function(cls._validated, named, ref=named.pop("ref"))

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
        tensors: dict[str, Any] = handler(schema)
        if not cls._records.columns.inputs or handler.mode != "validation":
            return tensors
        columns = cls._records.columns
        records = {"title": "Records", "type": "array", "items": record_schema(columns)} | cls._records.counts
        return {"anyOf": [tensors, record_schema(columns), records]}


def _detail(kind: str, place: Iterable[str | int], message: str) -> InitErrorDetails:
    steps = tuple(printable(shortened(step)) if isinstance(step, str) else step for step in place)
    error = PydanticCustomError(cast(Any, kind), cast(Any, printable(message, keep_lines=True)))
    return {"type": error, "loc": steps, "input": None}


def _refuse_infinity(data: Any) -> None:
    """Python's `json` reads a number that is too large for any float, such as 1e999, as infinity."""
    if isinstance(data, dict):
        for key, item in data.items():
            if _holds_infinity([item]):
                note = 'write an infinity as the text "Infinity" or "-Infinity"'
                raise ValidationError(Problem(key, "numbers that a double can hold", "a larger one", note))
    elif isinstance(data, list):
        for record in data:
            _refuse_infinity(record)


def _holds_infinity(items: list[Any]) -> bool:
    if set(map(type, items)) <= {float, int, str}:
        return math.inf in items or -math.inf in items
    for item in items:
        if isinstance(item, dict):
            item = list(item.values())
        if isinstance(item, list) and _holds_infinity(item):
            return True
        if isinstance(item, float) and math.isinf(item):
            return True
    return False


def run_request(
    session: Session, feeds: Mapping[str, Any], *, outputs: list[str], timeout: float | None
) -> NamedValues:
    """`session.run`, whose refusal of the feeds FastAPI answers with a 422, where the program uses it."""
    try:
        # The file may have been trained again, and know more categories than the generated module.
        return session.run(TableFeeds(feeds), outputs=outputs, timeout=timeout)
    except OnnxBindError as error:
        # The subclasses of these stand for faults of the backend, and a closed session is the server's.
        kind: type = type(error)
        is_refusal = kind in (ExecutionError, UnsupportedError, ValidationError)
        if not is_refusal or engines_of(session).closed or "fastapi" not in sys.modules:
            raise
        raise _also_for_fastapi(kind)(error) from error.__cause__


@cache
def _also_for_fastapi(kind: type) -> Any:
    """A class of errors that are still caught as `kind`, and that FastAPI's own handler answers."""
    unfit_request: Any = sys.modules["fastapi"].exceptions.RequestValidationError

    class Refused(kind, unfit_request):  # type: ignore[misc]
        __str__ = Exception.__str__

        def __init__(self, error: OnnxBindError) -> None:
            message = printable(str(error), keep_lines=True)
            unfit_request.__init__(
                self, [{"type": "value_error", "loc": ["body"], "msg": message, "input": None}]
            )
            self.__dict__ = vars(self) | vars(error)
            self.args = error.args
            self._plain = error

        def __reduce__(self) -> Any:
            return self._plain.__reduce__()

    return Refused
