"""The constraints of a signature, and their JSON form."""

import math
import numbers
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import attrs

from onnxbind._util import naming, parse_json, public, shortened
from onnxbind.errors import FormatError, Problem, ValidationError

METADATA_KEY = "onnxbind.constraints"
_FORMAT = 1
_SECTIONS = ("ranges", "columns", "labels")

Range: TypeAlias = tuple[int | float | None, int | float | None]


def _refused(path: str, expected: str, value: object) -> ValidationError:
    return ValidationError(Problem(path, expected, shortened(repr(value))))


def _entries(section: str, given: object) -> Iterable[tuple[str, list[Any], str]]:
    """Each name of a section, with its list and its path for messages."""
    if not isinstance(given, Mapping):
        raise _refused(section, "a mapping by name", given)
    for name, items in given.items():
        path = f"{section}[{name!r}]"
        if (
            not isinstance(name, str)
            or isinstance(items, str | bytes | Mapping)
            or not isinstance(items, Iterable)
        ):
            raise _refused(path, "a list under a name", items)
        yield name, list(items), path


def _bound(value: object, open_end: float, path: str) -> int | float | None:
    if value is None or value == open_end:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _refused(path, "numbers or None", value)
    if isinstance(value, numbers.Integral):
        return int(value)
    if not math.isfinite(value):
        raise _refused(path, "finite numbers or None", value)
    return float(value)


def _ranges(given: Mapping[str, Iterable[Any]]) -> dict[str, Range]:
    ranges = {}
    for name, ends, path in _entries("ranges", given):
        if len(ends) != 2:
            raise _refused(path, "a lowest and a highest value", ends)
        low, high = _bound(ends[0], -math.inf, path), _bound(ends[1], math.inf, path)
        if low is not None and high is not None and low > high:
            raise _refused(path, "the lowest value first", ends)
        ranges[name] = low, high
    return ranges


def _columns(given: Mapping[str, Iterable[str]]) -> dict[str, tuple[str, ...]]:
    columns = {}
    for name, titles, path in _entries("columns", given):
        if not titles or not all(isinstance(title, str) and title for title in titles):
            raise _refused(path, "one or more names", titles)
        ((commonest, count),) = Counter(titles).most_common(1)
        if count > 1:
            raise ValidationError(Problem(path, "each name once", f"{commonest!r} twice"))
        columns[name] = tuple(map(str, titles))
    return columns


def _labels(given: Mapping[str, Iterable[str | int]]) -> dict[str, tuple[str | int, ...]]:
    labels: dict[str, tuple[str | int, ...]] = {}
    for name, classes, path in _entries("labels", given):
        if not classes or not all(isinstance(each, str | numbers.Integral) for each in classes):
            raise _refused(path, "one or more texts or whole numbers", classes)
        labels[name] = tuple(str(each) if isinstance(each, str) else int(each) for each in classes)
    return labels


@public
@attrs.frozen(kw_only=True)
class Constraints:
    """What a model asks beyond its types. It is false when it holds nothing.

    Attributes:
        ranges: The lowest and highest value of an input's elements, or of a named dimension. Both ends are
            allowed, and `None` leaves one open.
        columns: The names of a matrix input's columns, in order.
        labels: The classes of an output, in order.
        derived: Whether those that the graph proves were looked for. Equality ignores it.
    """

    ranges: dict[str, Range] = attrs.field(factory=dict, converter=_ranges, hash=False)
    columns: dict[str, tuple[str, ...]] = attrs.field(factory=dict, converter=_columns, hash=False)
    labels: dict[str, tuple[str | int, ...]] = attrs.field(factory=dict, converter=_labels, hash=False)
    derived: bool = attrs.field(default=False, eq=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.ranges or self.columns or self.labels)

    def to_json(self) -> dict[str, Any]:
        """Plain JSON data, as a model states it under the metadata key `onnxbind.constraints`."""
        data: dict[str, Any] = {"format": _FORMAT}
        for section in _SECTIONS:
            data[section] = {name: list(items) for name, items in getattr(self, section).items()}
        if self.derived:
            data["derived"] = True
        return data

    @classmethod
    def from_json(cls, data: object) -> "Constraints":
        """The inverse of `to_json`; every key may be left out. Raises `FormatError`."""
        if not isinstance(data, dict):
            raise FormatError("the constraints must be a JSON object")
        if data.get("format", _FORMAT) != _FORMAT:
            raise FormatError(
                f"the constraints have format {data['format']!r}; this onnxbind reads {_FORMAT}"
            )
        for key in data.keys() - {"format", "derived", *_SECTIONS}:
            raise FormatError(f"{shortened(repr(key))} is none of 'ranges', 'columns' and 'labels'")
        try:
            return cls(
                **{key: data[key] for key in _SECTIONS if key in data}, derived=data.get("derived") is True
            )
        except ValidationError as error:
            raise FormatError(str(error)) from None


def stated_in(properties: Mapping[str, str]) -> Constraints:
    """The constraints that a model's `metadata_props` state."""
    if METADATA_KEY not in properties:
        return Constraints()
    with naming(f"its metadata entry {METADATA_KEY!r}"):
        return attrs.evolve(Constraints.from_json(parse_json(properties[METADATA_KEY])), derived=False)
