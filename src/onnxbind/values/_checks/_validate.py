"""A whole call against a signature."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from onnxbind.errors import Problem, SignatureWarning, ValidationError
from onnxbind.typeinfo import ElementType, OptionalInfo, Signature, TensorInfo, TypeInfo
from onnxbind.values._coerce import coercer
from onnxbind.values._coerce_foreign import table_columns
from onnxbind.values._infer import describe
from onnxbind.values._tables import split_table
from onnxbind.values._validate_names import listed, suggestion
from onnxbind.values._validate_shapes import Bindings

DimsMode: TypeAlias = Literal["error", "warn", "ignore"]

_REMEMBERED_SHAPES = 256
_SUGGESTIONS = 10  # Each compares a name with every input's.


class CheckedFeeds(NamedTuple):
    """A call that may run. `sizes` is shared between calls, and must not be changed."""

    values: dict[str, Any]
    sizes: dict[str, int]
    findings: list[Problem]


def validate(
    feeds: object, signature: Signature, *, dims: DimsMode = "error", strict: bool = False
) -> dict[str, int]:
    """Check a whole call, and return the size that each dimension name took.

    `feeds` is a mapping of input names to values, a list in the order of the inputs, or a table. One
    `ValidationError` lists every problem. `dims` says what a fault is when an untrue signature could be
    its cause: sizes that disagree with a dimension's name, and the shapes of a sequence's elements.

    >>> from onnxbind.typeinfo import parse
    >>> validate({"ids": [[1, 2, 3]]}, Signature({"ids": parse("int64[batch,seq]")}, {}))
    {'batch': 1, 'seq': 3}
    """
    checked = FeedChecker(signature, dims=dims, strict=strict).check(feeds)
    if checked.findings:
        warnings.warn(SignatureWarning(str(ValidationError(checked.findings))), stacklevel=2)
    return checked.sizes


class FeedChecker:
    """The checks of one signature, resolved once. Threads may share it."""

    def __init__(self, signature: Signature, *, dims: DimsMode = "error", strict: bool = False) -> None:
        if dims not in ("error", "warn", "ignore"):
            raise ValueError(f"dims must be 'error', 'warn' or 'ignore', not {dims!r}")
        self._signature, self._dims, self._strict = signature, dims, strict
        self._infos = {**signature.inputs, **signature.overridable}
        self._coercers = {name: coercer(info, strict=strict) for name, info in self._infos.items()}
        # When every input is a numeric tensor, canonical arrays are judged by their shapes alone.
        self._dtypes = [
            (name, info.element_type.dtype)
            for name, info in signature.inputs.items()
            if isinstance(info, TensorInfo) and info.element_type is not ElementType.STRING
        ]
        self._plain_count = len(self._dtypes) if len(self._dtypes) == len(signature.inputs) else -1
        self._verdicts: dict[tuple[Any, ...], tuple[dict[str, int], list[Problem]]] = {}

    def check(self, feeds: Any) -> CheckedFeeds:
        """The canonical values of a call, or one `ValidationError` with all that is wrong."""
        if type(feeds) is not dict or len(feeds) != self._plain_count:
            return self._check_fully(feeds)
        values = {}
        shapes: tuple[Any, ...] = ()
        for name, dtype in self._dtypes:
            value = values[name] = feeds.get(name)
            if type(value) is not np.ndarray or value.dtype is not dtype:
                return self._check_fully(feeds)
            shapes += (value.shape,)
        if (verdict := self._verdicts.get(shapes)) is None:
            checked = self._check_fully(feeds)
            if len(self._verdicts) >= _REMEMBERED_SHAPES:
                self._verdicts.clear()
            self._verdicts[shapes] = checked[1:]
            return checked
        return tuple.__new__(CheckedFeeds, (values, verdict[0], verdict[1]))  # Skips a Python-level call.

    def _check_fully(self, feeds: object) -> CheckedFeeds:
        return self.check_table(*self._by_name(feeds))

    def check_table(self, given: Mapping[str, Any], table_problems: list[Problem]) -> CheckedFeeds:
        """Check the feeds that a table gave. `table_problems` account for the inputs that it did not give."""
        problems = list(table_problems)
        strangers = [name for name in given if name not in self._infos]
        bindings = Bindings()
        values: dict[str, Any] = {}
        for name, info in self._infos.items():
            if name in given:
                try:
                    values[name] = self._coercers[name](given[name])
                except ValidationError as error:
                    bindings.problems += error.under(name).problems
                    if isinstance(given[name], np.ndarray) and given[name].dtype.kind not in "OV":
                        bindings.check(info, given[name], name)  # Its shape may be wrong as well.
                else:
                    bindings.check(info, values[name], name)
            elif name in self._signature.overridable or table_problems:
                continue
            elif isinstance(info, OptionalInfo):
                values[name] = None
            else:
                bindings.problems.append(_missing(name, info))
        bindings.check_arithmetic()
        problems += bindings.problems
        problems += [self._unknown(name, given, index < _SUGGESTIONS) for index, name in enumerate(strangers)]
        if self._dims == "error":
            problems += bindings.findings
        if problems:
            raise ValidationError(problems)
        return CheckedFeeds(values, bindings.sizes, bindings.findings if self._dims == "warn" else [])

    def _by_name(self, feeds: object) -> tuple[Mapping[str, Any], list[Problem]]:
        if isinstance(feeds, Mapping):
            return feeds, []
        names = list(self._signature.inputs)
        if isinstance(feeds, list | tuple):
            if len(feeds) > len(names):
                expected = f"one value for each input ({listed(names)})"
                raise ValidationError(Problem("", expected, f"{len(feeds)} values"))
            return dict(zip(names, feeds, strict=False)), []
        if (columns := table_columns(feeds)) is not None:
            return split_table(columns, self._signature, self._strict)
        expected = f"a mapping, a list or a table of the inputs ({listed(names)})"
        raise ValidationError(Problem("", expected, describe(feeds)))

    def _unknown(self, name: object, given: Mapping[str, Any], suggest: bool) -> Problem:
        note = ""
        if name in self._signature.outputs:
            note = "it is an output"
        elif suggest:
            unfed = [known for known in self._infos if known not in given]
            note = suggestion(str(name), unfed) or suggestion(str(name), self._infos)
        return Problem(
            str(name), f"one of the inputs ({listed(self._signature.inputs)})", "an unknown name", note
        )

    def check_outputs(self, outputs: Mapping[str, Any], sizes: Mapping[str, int]) -> list[Problem]:
        """How the shapes of canonical `outputs` differ from the declared ones, given the inputs' `sizes`."""
        if self._dims == "ignore":
            return []
        bindings = Bindings(role="output", sizes=sizes)
        for name, value in outputs.items():
            bindings.check(self._signature.outputs.get(name), value, name)
        bindings.check_arithmetic()
        return bindings.problems + bindings.findings


def _missing(name: str, info: TypeInfo | None) -> Problem:
    return Problem(name, "a value" if info is None else str(info), "nothing", "this input is missing")
