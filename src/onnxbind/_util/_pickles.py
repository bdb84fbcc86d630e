"""Pickles of settings that still load after their class has gained a field."""

from typing import Any

import attrs


class PickledByName:
    """For frozen attrs classes with `getstate_setstate=False`: a field that a pickle lacks takes its
    default.
    """

    __slots__ = ()

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)  # type: ignore[arg-type]

    def __setstate__(self, values: dict[str, Any]) -> None:
        for field in attrs.fields(type(self)):  # type: ignore[arg-type]
            if field.name in values:
                value = values[field.name]
            else:
                value = field.default.factory() if hasattr(field.default, "factory") else field.default
            object.__setattr__(self, field.name, value)
