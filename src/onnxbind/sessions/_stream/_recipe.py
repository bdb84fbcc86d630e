"""A stream as plain data, for code that carries the state without this package.

A stream works out its first state from the first call. Here the same `StateLayout` is shown made-up calls
of several sizes, and each size of the state is written down as a number or as that of a feed's axis.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from onnxbind._protos import GraphProto, ModelProto
from onnxbind._util import StrPath
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import StateAxes, outline, prune
from onnxbind.sessions._engines import Engines, open_engines
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings
from onnxbind.sessions._stream._layout import SharedSize, StateLayout, UntoldShape
from onnxbind.sessions._stream._pairs import known_pairs
from onnxbind.typeinfo import ElementType, NameHint, Signature, TensorInfo, TypeInfo, fixed_size, is_anonymous

_Place = tuple[str, int]  # A feed, and one of its axes.
_Sizes = Mapping[tuple[_Place, ...], int]  # A made-up call: the size that each group of axes has.
_SMALL = 7
_LARGE = 1031  # It shows a size that is a small fraction of another.
_UNKNOWN_SIZE = -1


class FirstSize(NamedTuple):
    """`factor` times the largest size among `places`, or `factor` alone if there is none."""

    factor: int
    places: tuple[_Place, ...] = ()


class StateRecipe(NamedTuple):
    """How a state that is a tensor starts, and which sizes of a call it must match.

    It starts as zeros of the shape `first`. If nothing tells that, `first` is the cause.
    """

    first: tuple[FirstSize, ...] | str
    ties: tuple[SharedSize, ...]


class StreamRecipe:
    """What `Session.stream()` would do. `pairs` is empty if it would find none.

    `read_model` gives the model without its external data, which lies in `folder`; or None, if only the
    signature is at hand.
    """

    def __init__(
        self, signature: Signature, read_model: Callable[[], ModelProto | None], folder: StrPath | None
    ) -> None:
        @cache
        def graph() -> StateAxes:
            model = read_model()
            nodes = GraphProto() if model is None else outline(model)
            return StateAxes(nodes, signature.inputs | signature.overridable)

        def part(value: str) -> Engines:
            stored = StoredModel(prune(read_model() or ModelProto(), [value]), folder)
            return open_engines(stored, None, EngineSettings(threads=1), "ignore", False)

        self.pairs = known_pairs(signature, lambda: graph().roles)
        self._states = dict.fromkeys(self.pairs.values())
        others = [name for name in signature.inputs if name not in self._states]
        flags = [name for name in others if _is_flag(signature.inputs[name])]
        self.switch = next(filter(NameHint.CACHE_SWITCH.fits, flags), None)
        self._fed = [name for name in others if name != self.switch]
        self._types = signature.inputs | signature.overridable
        self._read_model = read_model
        self._layout = StateLayout(signature, graph, part, self.pairs, self._fed, self.switch is not None, {})

    def tensor_states(self) -> dict[str, StateRecipe]:
        """Each state that is a tensor. A container starts empty, or absent."""
        free = self._free_sizes()
        ones = dict.fromkeys(free, 1)
        distinct = {places: size for size, places in enumerate(free, _SMALL)}
        calls = [ones, distinct, *(ones | {places: size} for places in free for size in (_SMALL, _LARGE))]
        results = [self._first_shapes(sizes) for sizes in calls]
        held = {name: self._or_unknown(name, shape) for name, shape in results[1].items()}
        ties = defaultdict(list)
        for tie in self._layout.all_ties(held, self._feeds(distinct)):
            if tie.dim or self._read_model() is not None:
                ties[tie.held].append(tie)
        return {
            name: StateRecipe(_first(calls, [shapes[name] for shapes in results]), tuple(ties[name]))
            for name in held
        }

    def _or_unknown(self, name: str, shape: list[int] | str) -> tuple[int, ...]:
        return (_UNKNOWN_SIZE,) * len(self._layout.dims(name)) if isinstance(shape, str) else tuple(shape)

    def _dims(self, name: str) -> tuple[Any, ...]:
        """Of a feed. One of unknown rank is tried with one axis, which may hold the rows."""
        info = self._types[name]
        return (None,) if isinstance(info, TensorInfo) and info.shape is None else self._layout.dims(name)

    def _free_sizes(self) -> list[tuple[_Place, ...]]:
        """The sizes that a call chooses, each as the axes that have it."""
        found: dict[object, list[_Place]] = defaultdict(list)
        for name in self._fed:
            for axis, dim in enumerate(self._dims(name)):
                if fixed_size(dim) is None:
                    found[(name, axis) if is_anonymous(dim) else dim].append((name, axis))
        return [tuple(places) for places in found.values()]

    def _feeds(self, sizes: _Sizes) -> dict[str, Any]:
        size_at = {place: size for places, size in sizes.items() for place in places}
        feeds: dict[str, Any] = {}
        for name in [*self._fed, *filter(None, [self.switch])]:
            info = self._types[name]
            feeds[name] = None
            if isinstance(info, TensorInfo):
                shape = [size_at.get((name, axis), dim) for axis, dim in enumerate(self._dims(name))]
                shape = [size if isinstance(size, int) and size >= 0 else 1 for size in shape]
                feeds[name] = np.broadcast_to(np.zeros((), info.element_type.dtype), shape)
        return feeds

    def _first_shapes(self, sizes: _Sizes) -> dict[str, list[int] | str]:
        """The first shape of each tensor for a call of these sizes, or why it is unknown."""
        feeds = self._feeds(sizes)
        dims = {self._dims(name)[axis]: size for ((name, axis), *_), size in sizes.items()}
        named = {dim: size for dim, size in dims.items() if not is_anonymous(dim)}
        tensors = [name for name in self._states if isinstance(self._types[name], TensorInfo)]
        return {name: self._first_shape(name, feeds, named) for name in tensors}

    def _first_shape(self, name: str, feeds: dict[str, Any], named: dict[str, int]) -> list[int] | str:
        unnamed = [
            axis for axis in self._layout.free_axes(name) if self._layout.dims(name)[axis] not in named
        ]
        if unnamed and self._read_model() is None:  # Its batch would be a guess.
            return f"only the model's nodes tell the size of axis {unnamed[0]}, and a signature has none"
        try:
            return self._layout.first_shape(name, feeds, named)
        except UntoldShape as cause:
            return str(cause)
        except OnnxBindError:  # The part that was to be measured refused the made-up call.
            return "only a real call tells its sizes"


def _is_flag(info: TypeInfo | None) -> bool:
    """Whether an input takes the `bool[1]` that a stream gives its switch."""
    return isinstance(info, TensorInfo) and info.element_type is ElementType.BOOL and info.shape != ()


def _first(calls: Sequence[_Sizes], shapes: Sequence[list[int] | str]) -> tuple[FirstSize, ...] | str:
    """The sizes that give each call its shape. In the first call, every free size is 1."""
    least = shapes[0]
    if isinstance(least, str):
        return least
    # A model may refuse a call that is too large for it.
    tried = [(call, shape) for call, shape in zip(calls, shapes, strict=True) if not isinstance(shape, str)]
    sizes = []
    for axis, factor in enumerate(least):
        followed: dict[tuple[_Place, ...], None] = {}
        for call, shape in tried:
            varied = [places for places, size in call.items() if size != 1]
            if len(varied) == 1 and shape[axis] != factor:
                followed[varied[0]] = None
        if any(
            shape[axis] != factor * max(map(call.__getitem__, followed), default=1) for call, shape in tried
        ):
            return f"the size of axis {axis} is no multiple of one that a call has"
        sizes.append(FirstSize(factor, tuple(places[0] for places in followed)))
    return tuple(sizes)
