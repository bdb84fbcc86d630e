"""Identifiers for a model's names."""

from collections.abc import Callable, Iterable

from onnxbind.bindings._description import BoundField


def distinct(names: Iterable[str], spelling: Callable[[str], str]) -> dict[str, str]:
    """A distinct identifier for each name. A name that `spelling` leaves alone keeps it."""
    stems = {name: spelling(name) for name in names}
    taken = {name for name, stem in stems.items() if name == stem}
    last_number: dict[str, int] = {}
    found = {}
    for name, stem in stems.items():
        identifier = stem
        while name != stem and identifier in taken:
            last_number[stem] = last_number.get(stem, 1) + 1
            identifier = f"{stem.rstrip('_')}_{last_number[stem]}"
        taken.add(identifier)
        found[name] = identifier
    return found


class Identifiers:
    """The identifier of each field. An input and an output may have the same one."""

    def __init__(
        self,
        inputs: list[BoundField],
        outputs: list[BoundField],
        spelling: Callable[[Iterable[str]], dict[str, str]],
    ) -> None:
        self._by_side = {
            "input": spelling(field.name for field in inputs),
            "output": spelling(field.name for field in outputs),
        }

    def __getitem__(self, field: BoundField) -> str:
        return self._by_side[field.side][field.name]
