"""What a stream holds between two calls."""

from types import MappingProxyType
from typing import Any

import attrs

from onnxbind.sessions._stream._layout import SharedSize
from onnxbind.sessions._stream._rows import Origins


@attrs.define(eq=False, weakref_slot=False)
class Held:
    """Once a stream holds it, it is replaced whole and never changed.

    Attributes:
        values: The state and the constants. Only `SwappingSteps` writes to arrays, and only to its own.
        ties: What the feeds must match; None until a call has checked the values.
        origins: Which rows are known to be copies of one another.
        shapes: Those of the last call, if it left the state's as they were.
        repeats: How many calls before it had them too.
    """

    values: dict[str, Any]
    ties: list[SharedSize] | None = None
    origins: Origins = MappingProxyType({})
    shapes: list[Any] | None = None
    repeats: int = 0
