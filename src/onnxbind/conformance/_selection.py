"""Choosing cases for a run, and writing the chosen ones to disk in the standard layout."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import attrs
from attrs.validators import ge, optional

from onnxbind._util import StrPath, atomic_directory, naming, public, resolve_inside
from onnxbind.conformance._entry import Entry
from onnxbind.conformance._suites import check_suite_name, list_suite, onnx_suite_names
from onnxbind.errors import FormatError

if TYPE_CHECKING:
    from onnxbind.testdata_loader import Case

T = TypeVar("T")


def texts(items: StrPath | Iterable[StrPath]) -> tuple[str, ...]:
    """One text or path, or several, as a tuple without repeats."""
    several = [items] if isinstance(items, str | os.PathLike) else items
    return tuple(dict.fromkeys(os.fspath(item) for item in several))


def is_glob(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")


@public
@attrs.frozen(kw_only=True)
class Selection:
    """Cases from `paths` (folders or archives) and `suites`; with neither, the installed onnx's suites.

    A case is kept if it passes every filter that is given. `patterns` are substrings or globs of its name,
    `names` are whole names, `operators` may be anywhere in its model, and `opset` is an inclusive range
    for the default domain. `shard=(i, n)` then keeps every n-th case, starting at the i-th.
    `mapping` is a JSON file that says which input or output each data file holds.

    `max_opset` and `max_ir_version` lower each case where that keeps its meaning, and leave it out otherwise.
    `constant_inputs` makes initializers of the inputs after the first.
    """

    paths: tuple[str, ...] = attrs.field(default=(), converter=texts)
    suites: tuple[str, ...] = attrs.field(default=(), converter=texts)
    patterns: tuple[str, ...] = attrs.field(default=(), converter=texts)
    names: tuple[str, ...] = attrs.field(default=(), converter=texts)
    operators: tuple[str, ...] = attrs.field(default=(), converter=texts)
    opset: tuple[int, int] | None = None
    shard: tuple[int, int] | None = None
    mapping: StrPath | None = None
    max_opset: int | None = attrs.field(default=None, validator=optional(ge(1)))
    max_ir_version: int | None = attrs.field(default=None, validator=optional(ge(3)))
    constant_inputs: bool = False

    def __attrs_post_init__(self) -> None:
        if self.shard is not None and not 1 <= self.shard[0] <= self.shard[1]:
            raise FormatError(f"there is no shard {self.shard[0]}/{self.shard[1]}: shards count from 1 to N")
        for suite in self.suites:
            check_suite_name(suite)

    def cases(self) -> Iterator["Case"]:
        """The chosen cases, each read when it is reached."""
        return (entry.open() for entry in chosen_entries(self))


def chosen_suites(selection: Selection) -> tuple[str, ...]:
    return selection.suites if selection.suites or selection.paths else tuple(onnx_suite_names())


def fit_settings(selection: Selection) -> dict[str, int | bool | None]:
    """The choices that change cases, and not only pick them."""
    return {name: getattr(selection, name) for name in ("max_opset", "max_ir_version", "constant_inputs")}


def chosen_entries(selection: Selection, listed: Callable[[Entry], None] | None = None) -> Iterator[Entry]:
    """The chosen cases, in a fixed order. `listed` also sees those that the filters leave out."""

    def kept() -> Iterator[Entry]:
        # Each path is opened before any case runs, so that an unusable one does not waste a run.
        trees = [_list_path(path, selection) for path in selection.paths]
        for entry in chain(*map(list_suite, chosen_suites(selection)), *trees):
            if listed is not None:
                listed(entry)
            if _has_name(selection, entry.name) and _has_operator(selection, entry):
                fitted = _fitted(selection, entry)
                if fitted is not None and _has_opset(selection, fitted):
                    yield fitted

    index, count = selection.shard or (1, 1)
    return islice(kept(), index - 1, None, count)


def _list_path(root: str, selection: Selection) -> Iterator[Entry]:
    from onnxbind.testdata_loader import discover

    def entry(case: "Case") -> Entry:
        folder = os.path.join(root, case.location)
        location = Path(folder).as_posix() if len(selection.paths) > 1 else case.location
        path = folder if case.location and os.path.exists(folder) else root
        return Entry(case.name, partial(_itself, case), path=path, location=location)

    cases = discover(root, mapping=selection.mapping)
    if (first := next(cases, None)) is None:
        raise FormatError(f"{root}: no test case here; a case is a folder that holds an .onnx file")
    return map(entry, chain([first], cases))


def _itself(value: T) -> T:
    return value


def _has_name(selection: Selection, name: str) -> bool:
    if selection.names and name not in selection.names:
        return False
    return not selection.patterns or any(
        pattern in name or (is_glob(pattern) and fnmatchcase(name, pattern)) for pattern in selection.patterns
    )


def _fitted(selection: Selection, entry: Entry) -> Entry | None:
    if not any(fit_settings(selection).values()):
        return entry
    from onnxbind.conformance._fitting import Fit, fitted_entry

    return fitted_entry(entry, Fit(selection.max_opset, selection.max_ir_version, selection.constant_inputs))


def _has_opset(selection: Selection, entry: Entry) -> bool:
    if selection.opset is None:
        return True
    opset = entry.read_facts().opset
    return opset is not None and selection.opset[0] <= opset <= selection.opset[1]


def _has_operator(selection: Selection, entry: Entry) -> bool:
    if not selection.operators:
        return True
    operators = entry.read_facts().operators
    present = {name.lower() for full in operators for name in (full, full.rpartition(".")[2])}
    return any(operator.lower() in present for operator in selection.operators)


def export(directory: StrPath, selection: Selection | None = None) -> int:
    """Write the chosen cases, by default the `node` suite, and give their number.

    Each case gets a folder in `directory`, or in `directory/SUITE` when several suites are chosen.
    A new `directory` appears whole or not at all. In one that exists, each case does, in place of an
    earlier export of it; nothing else there is touched.
    """
    selection = selection or Selection(suites="node")
    entries = list(chosen_entries(selection))
    if not entries:
        raise FormatError("no case matches, so there is nothing to export")
    several = len({entry.suite for entry in entries}) > 1 or len(selection.suites) > 1
    places = {_place(entry, several): entry for entry in entries}
    if len(places) < len(entries):
        raise FormatError("two cases would be written to one folder; export them apart")
    if not os.path.lexists(directory):
        try:
            with atomic_directory(directory) as unfinished:
                _write(unfinished, places, directory)
            return len(entries)
        except OSError:
            if not os.path.isdir(directory):  # Else another export has made it meanwhile.
                raise
    _write(Path(directory), places, directory)
    return len(entries)


def _place(entry: Entry, by_suite: bool) -> str:
    return f"{entry.suite}/{entry.name}" if by_suite and entry.suite else entry.name


def _write(folder: Path, places: Mapping[str, Entry], shown_as: StrPath) -> None:
    from onnxbind.testdata_loader import DEFAULT_ATOL, save_case

    for place, entry in places.items():
        try:
            with naming(entry.name):
                case = entry.open()
                save_case(
                    resolve_inside(folder, place),
                    case.model_path or case.model,
                    case.data_sets,
                    rtol=case.rtol if case.states_rtol else None,
                    atol=None if case.atol == DEFAULT_ATOL else case.atol,
                )
        except OSError as error:
            raise OSError(error.errno, error.strerror or str(error), os.path.join(shown_as, place)) from None
