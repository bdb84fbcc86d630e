"""The constraints of a signature, and their JSON form."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypedDict

import attrs

from onnxbind._util import listed, naming, public, shortened
from onnxbind.errors import FormatError, Problem, ValidationError

METADATA_KEY = "onnxbind.constraints"
_FORMATS = (1, 2)
_FIRST_SECTIONS = ("ranges", "columns", "labels")
_LATER_SECTIONS = ("categories", "keys", "multiples", "lenient", "column_categories")  # Since format 2.
_SECTIONS = (*_FIRST_SECTIONS, *_LATER_SECTIONS)
_TOO_LONG = 10**4300  # Python neither prints nor parses an integer of more digits.
_COLUMN_NUMBER = "0|[1-9][0-9]{0,17}"  # JSON's keys are texts.

Range: TypeAlias = tuple[int | float | None, int | float | None]
Choices: TypeAlias = tuple[str | int, ...]


class CategoryList(TypedDict):
    categories: Choices
    lenient: bool


def _refused(path: str, expected: str, value: object) -> ValidationError:
    try:
        text = shortened(repr(value))
    except ValueError:
        text = "an integer of thousands of digits"
    return ValidationError(Problem(path, expected, text))


def _whole(value: Any, path: str) -> int:
    if abs(int(value)) >= _TOO_LONG:
        raise _refused(path, "numbers that JSON can hold", value)
    return int(value)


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
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _refused(path, "numbers or None", value)
    if isinstance(value, numbers.Integral):
        return _whole(value, path)
    if value == open_end:
        return None
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise _refused(path, "finite numbers or None", value)
    return number or 0.0  # Not -0.0, which some take to lie below 0.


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


def _choices(section: str, given: Mapping[str, Iterable[str | int]]) -> dict[str, Choices]:
    found: dict[str, Choices] = {}
    for name, items, path in _entries(section, given):
        if not items or not all(isinstance(each, str | numbers.Integral) for each in items):
            raise _refused(path, "one or more texts or whole numbers", items)
        found[name] = tuple(str(each) if isinstance(each, str) else _whole(each, path) for each in items)
    return found


def _labels(given: Mapping[str, Iterable[str | int]]) -> dict[str, Choices]:
    return _choices("labels", given)


def _categories(given: Mapping[str, Iterable[str | int]]) -> dict[str, Choices]:
    return {name: tuple(dict.fromkeys(items)) for name, items in _choices("categories", given).items()}


def _keys(given: Mapping[str, Iterable[str | int]]) -> dict[str, Choices]:
    return {name: tuple(dict.fromkeys(items)) for name, items in _choices("keys", given).items()}


def _multiples(given: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise _refused("multiples", "a mapping by name", given)
    for name, step in given.items():
        if isinstance(step, bool) or not isinstance(step, numbers.Integral) or not 0 < step < 2**63:
            raise _refused(f"multiples[{name!r}]", "a whole number from 1 to 2**63 - 1", step)
    return {name: int(step) for name, step in given.items()}


def _lenient(given: Iterable[str]) -> frozenset[str]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise _refused("lenient", "a list of names", given)
    names = list(given)
    if not all(isinstance(name, str) for name in names):
        raise _refused("lenient", "a list of names", names)
    return frozenset(names)


def _column_categories(given: Mapping[str, Mapping[Any, Any]]) -> dict[str, dict[int, CategoryList]]:
    if not isinstance(given, Mapping):
        raise _refused("column_categories", "a mapping by name", given)
    found: dict[str, dict[int, CategoryList]] = {}
    for name, columns in given.items():
        path = f"column_categories[{name!r}]"
        if not isinstance(name, str) or not isinstance(columns, Mapping):
            raise _refused(path, "a mapping by column under a name", columns)
        for column, entry in columns.items():
            number = str(_whole(column, path)) if isinstance(column, numbers.Integral) else column
            if not isinstance(number, str) or not re.fullmatch(_COLUMN_NUMBER, number):
                raise _refused(path, "columns that are counted from 0", column)
            match entry:
                case {"categories": items, "lenient": bool(lenient)} if len(entry) == 2:
                    categories = tuple(dict.fromkeys(_choices(path, {number: items})[number]))
                    found.setdefault(name, {})[int(number)] = {"categories": categories, "lenient": lenient}
                case _:
                    raise _refused(f"{path}[{number!r}]", "'categories', and 'lenient' as a boolean", entry)
    return found


@public
@attrs.frozen(kw_only=True)
class Constraints:
    """What a model asks beyond its types. It is false when it holds nothing.

    Attributes:
        ranges: The lowest and highest value of an input's elements, or of a named dimension. Both ends are
            allowed, and `None` leaves one open.
        columns: The names of a matrix input's columns, in order.
        labels: The classes of an output, in order.
        categories: The values that an input's elements take.
        keys: The keys that a map input knows. The model ignores any other key, so that is no error.
        multiples: The number that the size of a named dimension must be a multiple of.
        lenient: The inputs whose model ignores a value outside their categories, so that is no error.
        column_categories: For single columns of an input, by their position on its last axis, the
            `categories` and whether the column is `lenient`. They hold beside those of the whole input.
        derived: Whether the ranges and labels that the graph proves were looked for. Equality ignores it.
        derived_categories: The same, for categories, keys and multiples.
    """

    ranges: dict[str, Range] = attrs.field(factory=dict, converter=_ranges, hash=False)
    columns: dict[str, tuple[str, ...]] = attrs.field(factory=dict, converter=_columns, hash=False)
    labels: dict[str, tuple[str | int, ...]] = attrs.field(factory=dict, converter=_labels, hash=False)
    categories: dict[str, tuple[str | int, ...]] = attrs.field(
        factory=dict, converter=_categories, hash=False
    )
    keys: dict[str, tuple[str | int, ...]] = attrs.field(factory=dict, converter=_keys, hash=False)
    multiples: dict[str, int] = attrs.field(factory=dict, converter=_multiples, hash=False)
    lenient: frozenset[str] = attrs.field(factory=frozenset, converter=_lenient)
    column_categories: dict[str, dict[int, CategoryList]] = attrs.field(
        factory=dict, converter=_column_categories, hash=False
    )
    derived: bool = attrs.field(default=False, eq=False, repr=False)
    derived_categories: bool = attrs.field(default=False, eq=False, repr=False)

    def __bool__(self) -> bool:
        return any(getattr(self, section) for section in _SECTIONS)

    def to_json(self) -> dict[str, Any]:
        """Plain JSON data, as a model states it under the metadata key `onnxbind.constraints`.

        It has the oldest format that can hold these constraints, so that more releases read it.
        """
        data: dict[str, Any] = {"format": 1}
        for section in _FIRST_SECTIONS:
            data[section] = _as_lists(getattr(self, section))
        if any(getattr(self, section) for section in _LATER_SECTIONS):
            data["format"] = 2
            data["categories"] = _as_lists(self.categories)
            data["keys"] = _as_lists(self.keys)
            data["multiples"] = dict(self.multiples)
            data["lenient"] = sorted(self.lenient)
            data["column_categories"] = {
                name: {
                    str(column): {**entry, "categories": list(entry["categories"])}
                    for column, entry in columns.items()
                }
                for name, columns in self.column_categories.items()
            }
        if self.derived:
            data["derived"] = True
        return data

    @classmethod
    def from_json(cls, data: object) -> "Constraints":
        """The inverse of `to_json`; every key may be left out. Raises `FormatError`."""
        if not isinstance(data, dict):
            raise FormatError("the constraints must be a JSON object")
        if data.get("format", 1) not in _FORMATS:
            raise FormatError(f"the constraints have format {data['format']!r}; this onnxbind reads 1 and 2")
        for key in data.keys() - {"format", "derived", *_SECTIONS}:
            raise FormatError(f"{shortened(repr(key))} is none of {listed(_SECTIONS)}")
        try:
            return cls(
                **{key: data[key] for key in _SECTIONS if key in data}, derived=data.get("derived") is True
            )
        except ValidationError as error:
            raise FormatError(str(error)) from None


def _as_lists(section: Mapping[str, Iterable[object]]) -> dict[str, list[object]]:
    return {name: list(items) for name, items in section.items()}


def column_lists(name: str, constraints: Constraints) -> dict[int, CategoryList]:
    """The categories of an input's columns, without those that a strict list of the whole input forbids."""
    columns = constraints.column_categories.get(name, {})
    if not columns or name not in constraints.categories or name in constraints.lenient:
        return columns
    allowed = set(constraints.categories[name])
    return {
        column: {**entry, "categories": tuple(filter(allowed.__contains__, entry["categories"]))}
        for column, entry in columns.items()
    }


def column_path(name: str, column: int) -> str:
    return f"{name}[:, {column}]"


def stated_in(properties: Mapping[str, str]) -> Constraints:
    """The constraints that a model's `metadata_props` state."""
    if METADATA_KEY not in properties:
        return Constraints()
    from onnxbind._util import parse_json

    with naming(f"its metadata entry {METADATA_KEY!r}"):
        return attrs.evolve(Constraints.from_json(parse_json(properties[METADATA_KEY])), derived=False)
