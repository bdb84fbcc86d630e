"""The named suites: those that the installed onnx carries, and our own."""

import json
import os
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from onnxbind.conformance._entry import Entry
from onnxbind.conformance._settings import Settings, worker_count
from onnxbind.conformance._suites._cache import EncodedCase, cached_suite, write_suite
from onnxbind.errors import ExecutionError, FormatError
from onnxbind.workers import Pool

if TYPE_CHECKING:
    from onnxbind.testdata_loader import Case

_OWN_SUITES = ("containers", "variants")
_VARIANT_PARTS = 24
_MOST_GENERATORS = 4  # Two of onnx's modules take most of the time, so more would only cost memory.


def suite_names() -> list[str]:
    """The suites that can be run: those of the installed onnx, then `containers` and `variants`."""
    return [*onnx_suite_names(), *_OWN_SUITES]


def onnx_suite_names() -> list[str]:
    # `real` holds only tolerances and addresses: of the light models or, in old wheels, of downloads.
    on_disk = {folder.name for folder in _subfolders(_onnx_tests() / "data")} - {"real", "node"}
    return ["node", *sorted(on_disk)]


def check_suite_name(suite: str) -> None:
    if suite not in suite_names():
        raise FormatError(f"there is no suite {suite!r}; the installed ones are {', '.join(suite_names())}")


def list_suite(suite: str) -> list[Entry]:
    """The cases of a suite, in a fixed order."""
    check_suite_name(suite)
    if suite in _OWN_SUITES:
        return cached_suite(suite, (Path(__file__).parent / suite).rglob("*.py"), partial(_fill, suite))
    if suite == "light":
        return list(_light_entries())
    folders = _subfolders(_onnx_tests() / "data" / suite)
    if suite == "node" and not folders:
        return cached_suite(suite, (_onnx_tests() / "case").rglob("*.py"), partial(_fill, suite))
    return [Entry(folder.name, partial(_load, str(folder)), suite) for folder in folders]


def _onnx_tests() -> Path:
    spec = find_spec("onnx")  # Importing onnx takes a second, which only the workers need to spend.
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent / "backend" / "test"


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    with os.scandir(folder) as children:
        names = sorted(child.name for child in children if child.is_dir())
    return [folder / name for name in names if not name.startswith((".", "__"))]


def _node_modules() -> list[str]:
    root = _onnx_tests() / "case" / "node"
    files = sorted(path for path in root.rglob("*.py") if path.stem != "__init__")
    return [".".join(path.relative_to(root).with_suffix("").parts) for path in files]


def _fill(suite: str, folder: Path) -> None:
    parts = _node_modules() if suite == "node" else [suite]
    if suite == "variants":
        parts = [f"{index}/{_VARIANT_PARTS}" for index in range(_VARIANT_PARTS)]
    cases: dict[str, EncodedCase] = {}
    size = min(len(parts), worker_count(Settings()), _MOST_GENERATORS)
    # onnx gathers its cases in a global list, which other code in this process may have filtered or changed.
    with Pool(os.getpid, size=size, environment={"OMP_NUM_THREADS": "1"}) as pool:
        for _, ending in pool.map(((part, partial(_generate, suite, part)) for part in parts), timeout=None):
            if ending.fault:
                last_line = ending.output.rpartition("\n")[2]
                raise ExecutionError(f"cannot generate the {suite} suite: {last_line or ending.fault}")
            cases |= {case.name: case for case in ending.value}
    write_suite(folder, (cases[name] for name in (sorted(cases) if len(parts) > 1 else cases)))


def _generate(suite: str, part: str) -> list[EncodedCase]:
    from onnxbind.conformance._suites._generate import generate

    return generate(suite, part)


def _load(path: str) -> "Case":
    from onnxbind.testdata_loader import load_case

    return load_case(path)


def _light_entries() -> Iterator[Entry]:
    data = _onnx_tests() / "data"
    for model in sorted((data / "light").glob("light_*.onnx")):
        name = "test_" + model.stem.removeprefix("light_")
        yield Entry(name, partial(_load_light, name, model, data / "real" / name / "data.json"), "light")


def _load_light(name: str, model: Path, settings: Path) -> "Case":
    from onnxbind.testdata_loader import Case

    case = _load(str(model))
    stated = json.loads(settings.read_bytes()) if settings.exists() else {}
    return Case.in_memory(name, case.model, case.data_sets, rtol=stated.get("rtol"), atol=stated.get("atol"))
