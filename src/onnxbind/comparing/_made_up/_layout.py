"""What each free size of a call counts, and the inputs whose values must agree with those sizes."""

from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from onnx import GraphProto

from onnxbind.graphs import GraphIndex, InputRoles
from onnxbind.typeinfo import ElementType, NameHint, Signature, TensorInfo, fixed_size, parse_expression
from onnxbind.workers import Sizes, Space, Values

Padding: TypeAlias = Literal["none", "end", "gaps"]
_Axis: TypeAlias = tuple[str, int]

_GAPS = 0.3


class CallSize(NamedTuple):
    """The sizes of a call, by what they count. `past` is the number of tokens in a cache."""

    rows: int
    length: int
    past: int = 0


class Layout:
    """`graph` is the trusted model's, and `names` gives the call's name for each of its inputs.

    `rows` has the variables of `space` that count rows, and `free` those whose meaning is not known.
    """

    def __init__(
        self, signature: Signature, graph: GraphProto, names: Mapping[str, str], given: Collection[str]
    ) -> None:
        self._names = names
        self._signature = signature
        self._roles = InputRoles(
            GraphIndex(graph), {own: signature.inputs[name] for own, name in names.items()}
        )
        self._masks = [name for name, info in signature.inputs.items() if self._is_mask(name, info)]
        past = self._past_axes()
        new = self._new_axes(past) if past else []
        total = [(name, -1) for name in self._masks] if new else []
        self.space = Space(signature, [dim for dim in self._overloaded(past, new, total) if dim not in given])
        self._past = self._variables(past)
        self._new = self._variables(new)
        self._fixed_new = next((fixed_size(self._shape(name)[axis]) for name, axis in new), None) or 0
        self._total = self._variables(total) - self._variables(self._other_axes())
        counted = self._past | self._new | self._total
        self.rows = self._variables([(name, 0) for name in self.space.shapes]) - counted
        self.rows |= {name for name in self.space.variables if NameHint.BATCH.fits(name)}
        self.free = [name for name in self.space.variables if name not in counted | self.rows]
        self.lengths = list(self._new if self._past else self.free)
        self.has_cache = bool(self._past)

    def sizes(self, size: CallSize, others: Sizes, given: Sizes) -> dict[str, int]:
        """A size for each variable. `others` has those that are `free`, and `given` overrules any."""
        sizes = {name: others[name] for name in self.free}
        sizes |= dict.fromkeys(self.rows, size.rows)
        sizes |= dict.fromkeys(self._new, size.length)
        sizes |= dict.fromkeys(self._past, size.past)
        sizes = self.space.nearest(sizes) | dict(given)
        for name in self._total - given.keys():
            sizes[name] = self._size(self._past, sizes) + self._size(self._new, sizes, self._fixed_new)
        return sizes

    def consistent(
        self, call: Values, sizes: Sizes, rng: np.random.Generator, padding: Padding
    ) -> dict[str, Any]:
        """The masks, lengths, positions and cache switch that go with the rest of `call`."""
        past = self._size(self._past, sizes)
        found: dict[str, Any] = {}
        for name in self._masks:
            found[name] = _mask(call[name], rng, "none" if past and padding == "end" else padding)
        has_rows_to_cut = any(len(self._shape(name)) > 1 for name in self._signature.inputs)
        for name in self._having("length") if has_rows_to_cut and padding != "none" else ():
            if call[name].ndim == 1:  # The longest comes first, as PyTorch's packing needs.
                shorter = np.sort(rng.integers(1, np.maximum(call[name], 1), endpoint=True))[::-1]
                found[name] = np.concatenate([call[name][:1], shorter[1:]]).astype(call[name].dtype)
        for name in self._having("positions"):
            is_column = self._shape(name)[-1:] == (1,) and not self.has_cache
            if call[name].ndim and call[name].dtype.kind in "iu" and not is_column:
                found[name] = self._positions(name, call[name], past)
        for name in self._having("cache switch"):
            found[name] = np.full_like(call[name], past > 0)
        return found

    def _positions(self, name: str, like: Any, past: int) -> Any:
        _, highest = self._signature.constraints.ranges.get(name, (None, None))
        positions = np.arange(past, past + like.shape[-1]).clip(0, highest)
        return np.broadcast_to(positions, like.shape).astype(like.dtype, order="C")

    def _having(self, purpose: Any) -> list[str]:
        names = [self._names[own] for own in self._roles.having(purpose)]
        return [name for name in names if isinstance(self._signature.inputs[name], TensorInfo)]

    def _is_mask(self, name: str, info: object) -> bool:
        """Floats of a higher rank are more often a bias, and a single column is a table's."""
        if not isinstance(info, TensorInfo) or not info.shape or info.element_type is ElementType.STRING:
            return False
        if info.shape[-1] == 1:
            return False
        return NameHint.MASK.fits(name) and not (info.element_type.is_floating and len(info.shape) > 2)

    def _shape(self, name: str) -> tuple[Any, ...]:
        return tuple(getattr(self._signature.inputs[name], "shape", None) or ())

    def _past_axes(self) -> list[_Axis]:
        found = []
        for own, name in self._names.items():
            growing = self._roles.growing_axis(own)
            if growing is None:
                continue
            is_named = NameHint.PAST_LENGTH.fits(str(self._shape(name)[growing.value]))
            is_cache = NameHint.CACHE.fits(own)
            if is_named or (is_cache and growing.evidence != "name"):
                found.append((name, growing.value))
        return found

    def _new_axes(self, past: list[_Axis]) -> list[_Axis]:
        """The axis of the new tokens or of their embeddings, and those declared like it in other inputs."""
        caches = {name for name, _ in past}
        data = [name for name in self._signature.inputs if self._shape(name)]
        data = [name for name in data if name not in caches and name not in self._masks]
        data.sort(key=lambda name: name not in self._having("tokens"))
        axes = [(name, min(len(self._shape(name)) - 1, 1)) for name in data]
        dims = [self._shape(name)[axis] for name, axis in axes]
        return [axis for axis, dim in zip(axes, dims, strict=True) if dim == dims[0]]

    def _other_axes(self) -> list[_Axis]:
        shapes = self.space.shapes
        return [
            (name, axis) for name in shapes if name not in self._masks for axis in range(len(shapes[name]))
        ]

    def _overloaded(self, *groups: list[_Axis]) -> set[str]:
        """The names that stand for two of these lengths, as in exports that call them all `sequence`."""
        past, new, total = ({self._shape(name)[axis] for name, axis in group} for group in groups)
        untrue_sums = {dim for dim in total if parse_expression(str(dim))}  # optimum's `past + 1`.
        return {dim for dim in (past & new) | (past & total) | untrue_sums if isinstance(dim, str)}

    def _variables(self, axes: list[_Axis]) -> set[str]:
        shapes = self.space.shapes
        return {shapes[name][axis] for name, axis in axes if shapes[name]} & set(self.space.variables)  # type: ignore[return-value]

    def _size(self, names: set[str], sizes: Sizes, default: int = 0) -> int:
        return max((sizes[name] for name in names), default=default)


def _mask(like: Any, rng: np.random.Generator, padding: Padding) -> Any:
    """Each row keeps its first token, or a causal model would have nothing to attend to there."""
    length = like.shape[-1]
    if padding == "none" or length < 2:
        return np.ones_like(like)
    if padding == "gaps":  # A causal model cannot see padding at the end.
        kept = rng.random(like.shape) > _GAPS
        kept[..., :2] = True, False
        return kept.astype(like.dtype)
    ends = rng.integers(1, length, (*like.shape[:-1], 1))
    if ends.size > 1 and like.dtype != bool:  # Booleans may mark the padding, and a row must keep a token.
        ends.flat[0] = length  # A batch is as long as its longest row.
    return (np.arange(length) < ends).astype(like.dtype)
