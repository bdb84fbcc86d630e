"""A whole call against a signature."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from onnxbind._util import MOST_SUGGESTIONS, listed, suggestion, warn
from onnxbind.errors import Problem, SignatureWarning, ValidationError
from onnxbind.typeinfo import OptionalInfo, SequenceInfo, Signature, TensorInfo, TypeInfo, without_optional
from onnxbind.values import _coerce, _tables
from onnxbind.values._infer import describe
from onnxbind.values._shapes import NO_SIZES, Bindings, CompiledShapes

if TYPE_CHECKING:
    from onnxbind.values._constraints import ConstraintChecker

DimsMode: TypeAlias = Literal["error", "warn", "ignore"]


class CheckedFeeds(NamedTuple):
    """A call that may run. `sizes` is shared between calls, and must not be changed."""

    values: dict[str, Any]
    sizes: Mapping[str, int]
    findings: list[Problem]


class CanonicalFeeds(dict[str, Any]):
    """Feeds that have been converted already. To see that again in texts takes a look at each of them."""

    __slots__ = ()


def validate(
    feeds: object, signature: Signature, *, dims: DimsMode = "error", strict: bool = False
) -> dict[str, int]:
    """Check a whole call, and return the size that each dimension name took.

    `feeds` is a mapping of input names to values, a list in the order of the inputs, a table or a list of
    records. One `ValidationError` lists every problem, broken constraints among them. `dims` says what a
    fault is when an untrue signature could be
    its cause: sizes that disagree with a dimension's name, and the shapes of a sequence's elements.

    >>> from onnxbind.typeinfo import parse
    >>> validate({"ids": [[1, 2, 3]]}, Signature({"ids": parse("int64[batch,seq]")}, {}))
    {'batch': 1, 'seq': 3}
    """
    checked = FeedChecker(signature, dims=dims, strict=strict).check(feeds)
    if checked.findings:
        warn(SignatureWarning(str(ValidationError(checked.findings))))
    return dict(checked.sizes)


class FeedChecker:
    """The checks of one signature, resolved once. Threads may share it."""

    def __init__(self, signature: Signature, *, dims: DimsMode = "error", strict: bool = False) -> None:
        if dims not in ("error", "warn", "ignore"):
            raise ValueError(f"dims must be 'error', 'warn' or 'ignore', not {dims!r}")
        self._signature, self._dims, self._strict = signature, dims, strict
        self._infos = {**signature.inputs, **signature.overridable}
        self._constraints = _constraint_checker(signature)
        self._shapes = CompiledShapes(signature.inputs.items())
        self._plain_names = signature.inputs.keys() if self._shapes.covers_all else None
        # The sizes of a call of just the inputs, if it has nothing to convert or to report; else None.
        self.quick_sizes = (
            self._shapes.sizes if self._shapes.covers_all and not self._constraints else self._quick_sizes
        )

    @cached_property
    def _coercers(self) -> dict[str, Callable[[Any], Any]]:
        return {name: _coerce.coercer(info, strict=self._strict) for name, info in self._infos.items()}

    def check(self, feeds: Any) -> CheckedFeeds:
        """The canonical values of a call, or one `ValidationError` with all that is wrong."""
        if type(feeds) is dict and feeds.keys() == self._plain_names:
            sizes = self.quick_sizes(feeds)
            if sizes is not None:
                return CheckedFeeds({name: feeds[name] for name in self._signature.inputs}, sizes, [])
        return self.check_table(*self._by_name(feeds))

    def _quick_sizes(
        self, values: Any, known: Mapping[str, int] = NO_SIZES, also: Any = None
    ) -> Mapping[str, int] | None:
        sizes = self._shapes.sizes(values, known, also) if self._shapes.covers_all else None
        if sizes is None or (self._constraints is not None and self._constraints.problems(values)):
            return None
        return sizes

    def coerced(self, name: str, value: object) -> Any:
        """The canonical value of one input. Its shape is not checked."""
        titles = self._signature.constraints.columns.get(name)
        columns = None if titles is None else _coerce.table_columns(value)
        if titles is not None and columns is not None:
            return _tables.matrix_by_name(columns, titles, self._infos[name], self._strict)
        return self._coercers[name](value)

    def check_table(self, given: Mapping[str, Any], table_problems: list[Problem]) -> CheckedFeeds:
        """Check the feeds that a table gave. `table_problems` account for the inputs that it did not give."""
        problems = list(table_problems)
        strangers = [name for name in given if name not in self._infos]
        bindings = Bindings()
        values: dict[str, Any] = {}
        is_canonical = type(given) is CanonicalFeeds
        for name, info in self._infos.items():
            if name in given:
                try:
                    values[name] = given[name] if is_canonical else self.coerced(name, given[name])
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
        if self._constraints is not None:
            problems += self._constraints.problems(values)
        problems += [
            self._unknown(name, given, index < MOST_SUGGESTIONS) for index, name in enumerate(strangers)
        ]
        if self._dims == "error":
            problems += bindings.findings
        if problems:
            raise ValidationError(problems)
        return CheckedFeeds(values, bindings.sizes, bindings.findings if self._dims == "warn" else [])

    def _by_name(self, feeds: object) -> tuple[Mapping[str, Any], list[Problem]]:
        if isinstance(feeds, Mapping):
            return feeds, []
        columns = _tables.as_table(feeds, self._signature)
        if columns is not None:
            return _tables.split_table(columns, self._signature, self._strict)
        names = list(self._signature.inputs)
        if isinstance(feeds, list | tuple):
            if len(feeds) > len(names):
                expected = f"one value for each input ({listed(names)})"
                raise ValidationError(Problem("", expected, f"{len(feeds)} values"))
            return dict(zip(names, feeds, strict=False)), []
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
        """How canonical `outputs` differ from the declared ones, given the inputs' `sizes`."""
        types = self._signature.outputs
        problems = [
            found for name, value in outputs.items() if (found := _other_type(name, value, types[name]))
        ]
        if self._dims == "ignore":
            return problems
        bindings = Bindings(role="output", sizes=sizes)
        for name, value in outputs.items():
            bindings.check(types[name], value, name)
        bindings.check_arithmetic()
        return problems + bindings.problems + bindings.findings


def _constraint_checker(signature: Signature) -> "ConstraintChecker | None":
    if not signature.constraints:
        return None
    from onnxbind.values._constraints import ConstraintChecker

    return ConstraintChecker(signature) or None


def _other_type(name: str, value: Any, declared: TypeInfo | None) -> Problem | None:
    info = without_optional(declared)
    if isinstance(info, SequenceInfo) and isinstance(value, list) and value:
        return _other_type(f"{name}[0]", value[0], info.element)
    if (
        isinstance(info, TensorInfo)
        and isinstance(value, np.ndarray)
        and value.dtype != info.element_type.dtype
    ):
        return Problem(name, str(declared), describe(value), "the model declares another element type")
    return None


def _missing(name: str, info: TypeInfo | None) -> Problem:
    return Problem(name, "a value" if info is None else str(info), "nothing", "this input is missing")
