"""Writing cases to disk in the standard layout."""

import os
from collections.abc import Mapping
from pathlib import Path

from onnxbind._util import StrPath, atomic_directory, naming, resolve_inside
from onnxbind.conformance._entry import Entry
from onnxbind.conformance._selection import Selection, chosen_entries
from onnxbind.errors import FormatError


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
