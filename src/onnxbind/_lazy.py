"""Package attributes that are imported on first use."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any


def lazy_exports(
    namespace: dict[str, Any], names_by_module: Mapping[str, Iterable[str]], submodules: Iterable[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package whose globals are `namespace`.

    Assign them under `if not TYPE_CHECKING`: a visible `__getattr__` makes type checkers accept any name.
    """
    package = namespace["__name__"]
    homes = {name: module for module, names in names_by_module.items() for name in names}
    children = frozenset(submodules)

    def load(name: str) -> Any:
        if name in children:
            return import_module(f"{package}.{name}")
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(import_module(f"{package}.{homes[name]}"), name)
        return namespace[name]

    def names() -> list[str]:
        return sorted({*homes, *children, *(name for name in namespace if name.startswith("__"))})

    return load, names
