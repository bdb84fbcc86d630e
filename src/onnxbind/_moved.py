"""Keep the private modules that a release's pickles name importable after they have moved."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, and the one that now offers what a pickle may ask of it.
_NEW_HOMES = {
    "conformance._cached_case": "conformance._suites._cached_case",
    "conformance._report": "conformance._reports._report",
    "sessions._errors": "sessions",
    "testdata_loader._saving": "testdata_loader",
    "testdata_loader._stored_case": "testdata_loader._read._stored_case",
    "training._checkpoint_format": "training._checkpoint._format",
    "training._optimizers": "training",
    "training._seeds": "training",
    "training._trainer_batches": "training",
    "training._trainer_evaluation": "training",
    "training._trainer_parameters": "training",
    "values._clone": "values",
    "values._decode": "values",
    "values._io": "values",
    "values._json_schema": "values",
    "values._named": "values",
    "values._ort": "values",
    "values._validate": "values",
    "values._payloads": "values._proto._payloads",
}


class _MovedModules:
    """A finder and loader of modules that look each name up in its new home."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != "onnxbind" or rest not in _NEW_HOMES:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old_name = module.__name__.removeprefix("onnxbind.")
        home = importlib.import_module(f"onnxbind.{_NEW_HOMES[old_name]}")
        vars(module)["__getattr__"] = lambda name: getattr(home, name)


def install() -> None:
    sys.meta_path.append(_MovedModules())
