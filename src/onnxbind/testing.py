"""For testing a binding layer: a strict assertion, and Hypothesis strategies for types and values.

The strategies need the `testing` extra; `assert_close` does not.

    @given(st.data())
    def test_round_trip(data):
        info = data.draw(type_infos())
        value = data.draw(values(info))
        assert_close(my_decode(my_encode(value, info), info), value, info, rtol=0, atol=0)
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, assert_never

import numpy as np

from onnxbind._util import capped
from onnxbind.errors import FormatError
from onnxbind.typeinfo import (
    MAP_KEY_TYPES,
    ElementType,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    Range,
    SequenceInfo,
    Shape,
    Signature,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    concrete,
)
from onnxbind.values import (
    Array,
    NamedValues,
    SparseTensor,
    ValueRule,
    as_elements,
    check_room,
    choose_sizes,
    compare,
    declared,
    fill_columns,
    has_columns,
    held_choices,
    held_range,
    integer_range,
    no_value,
    size_of,
    to_text,
    value_rule,
)

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy

__all__ = ["assert_close", "element_types", "feeds", "signatures", "type_infos", "values"]

_DIM_TEXTS = ("batch", "seq", "batch + seq", "2*seq", "a name")
_FLOAT_WIDTHS: Mapping[int, Literal[16, 32, 64]] = {2: 16, 4: 32, 8: 64}
_SHOWN_MISMATCHES = 20
_DRAWN_ITEMS = 32  # A larger tensor repeats them, so that Hypothesis's budget holds for any shape.


def assert_close(
    actual: Any, expected: Any, info: TypeInfo | None = None, *, rtol: float = 1e-3, atol: float = 1e-7
) -> None:
    """Raise `AssertionError`, with each mismatch and its path, unless `values.compare` finds none."""
    __tracebackhide__ = True  # pytest then points at the caller.
    if mismatches := compare(actual, expected, info, rtol=rtol, atol=atol):
        lines = capped([str(mismatch) for mismatch in mismatches], _SHOWN_MISMATCHES)
        raise AssertionError("\n".join(lines))


def element_types() -> SearchStrategy[ElementType]:
    """Every element type."""
    from hypothesis import strategies as st

    return st.sampled_from(ElementType)


def type_infos(
    *, elements: SearchStrategy[ElementType] | None = None, max_depth: int = 3, sparse: bool = True
) -> SearchStrategy[TypeInfo]:
    """Types that have values, with up to `max_depth` containers around a tensor of one of `elements`."""
    from hypothesis import strategies as st

    elements = element_types() if elements is None else elements
    dims = st.integers(0, 3) | st.none() | st.sampled_from(_DIM_TEXTS)
    shapes = st.lists(dims, max_size=3) | st.none()
    kinds: list[SearchStrategy[TypeInfo]] = [st.builds(TensorInfo, elements, shapes)]
    if max_depth > 0:
        inner = type_infos(elements=elements, max_depth=max_depth - 1, sparse=sparse)
        kinds += [
            st.builds(SequenceInfo, inner),
            st.builds(MapInfo, st.sampled_from(MAP_KEY_TYPES), inner),
            st.builds(OptionalInfo, inner),
        ]
    if sparse:
        shapes = st.lists(dims, min_size=1, max_size=3) | st.none()
        kinds.append(st.builds(SparseTensorInfo, elements, shapes))
    return st.one_of(kinds)


def signatures(*, infos: SearchStrategy[TypeInfo] | None = None) -> SearchStrategy[Signature]:
    """Signatures of one to four inputs and outputs, whose types come from `infos`."""
    from hypothesis import strategies as st

    names = st.sampled_from(("x", "mask", "class", "past.0.key", "a b")) | st.text(min_size=1, max_size=6)
    named = st.dictionaries(names, type_infos() if infos is None else infos, min_size=1, max_size=4)
    return st.builds(Signature, named, named)


def values(info: TypeInfo, *, dims: Mapping[str, int] | None = None) -> SearchStrategy[Any]:
    """Canonical values of type `info`: empty, absent, extreme, NaN and non-UTF-8 ones among them."""
    return feeds(Signature({"": info}, {}), dims=dims).map(lambda drawn: drawn[""])


def feeds(signature: Signature, *, dims: Mapping[str, int] | None = None) -> SearchStrategy[NamedValues]:
    """Calls that pass `validate`, and so stay inside the signature's constraints.

    `dims` sets the sizes of dimension names; the others vary from 0 up. Where the model ignores unknown
    categories or keys, both known and unknown ones are drawn.
    """
    from hypothesis import strategies as st

    infos = {name: declared(info, name) for name, info in signature.inputs.items()}
    rules = {name: value_rule(name, signature.constraints) for name in infos}
    fallback = choose_sizes(signature, dims or {}, lambda least: least + 2)

    @st.composite
    def calls(draw: DrawFn) -> NamedValues:
        try:
            sizes = choose_sizes(signature, dims or {}, lambda least: least + draw(st.integers(0, 3)))
        except FormatError:
            sizes = fallback
        drawn = {name: _draw_value(draw, info, sizes, rules[name]) for name, info in infos.items()}
        for name, value in drawn.items():
            if has_columns(value, name, signature.constraints):
                picks = _draw_array(draw, ElementType.INT32, value.shape, ValueRule())
                fill_columns(value, name, signature.constraints, picks)
        return NamedValues(drawn)

    return calls()


def _draw_value(
    draw: DrawFn, info: TypeInfo, sizes: Mapping[str, int], rule: ValueRule, in_map: bool = False
) -> Any:
    from hypothesis import strategies as st

    match known := concrete(info):
        case TensorInfo(element_type, shape):
            array = _draw_array(draw, element_type, _draw_shape(draw, shape, sizes, least_rank=0), rule)
            return array.item() if in_map and not array.ndim else array
        case SparseTensorInfo(element_type, shape):
            dense = _draw_shape(draw, shape, sizes, least_rank=1)
            total = min(math.prod(dense), 1 << 62)
            indices = sorted(draw(st.sets(st.integers(0, total - 1), max_size=4))) if total else []
            stored = _draw_array(draw, element_type, (len(indices),), rule)
            return SparseTensor(stored, np.array(indices, np.int64), dense)
        case SequenceInfo(element):
            return [_draw_value(draw, element, sizes, rule) for _ in range(draw(st.integers(0, 3)))]
        case MapInfo(key_type, value):
            is_text = key_type is ElementType.STRING
            key: SearchStrategy[str | int] = (
                st.text(max_size=6) if is_text else st.integers(*integer_range(key_type))
            )
            known_keys = held_choices(rule.keys, key_type)
            if known_keys:
                key = st.sampled_from(known_keys) | key
            keys = draw(st.lists(key, max_size=3, unique=True))
            return {each: _draw_value(draw, value, sizes, rule, in_map=True) for each in keys}
        case OptionalInfo(element):
            return _draw_value(draw, element, sizes, rule, in_map) if draw(st.booleans()) else None
        case OpaqueInfo():
            raise no_value(known)
        case _:
            assert_never(known)


def _draw_shape(draw: DrawFn, shape: Shape, sizes: Mapping[str, int], least_rank: int) -> tuple[int, ...]:
    from hypothesis import strategies as st

    dims = (None,) * draw(st.integers(least_rank, 3)) if shape is None else shape
    return tuple(draw(st.integers(0, 3)) if (size := size_of(dim, sizes)) is None else size for dim in dims)


def _draw_array(draw: DrawFn, element_type: ElementType, shape: tuple[int, ...], rule: ValueRule) -> Array:
    from hypothesis import strategies as st

    check_room(shape, element_type)
    count = min(math.prod(shape), _DRAWN_ITEMS)
    items = draw(st.lists(_elements(element_type, rule), min_size=count, max_size=count))
    return np.resize(np.array(items, element_type.dtype), shape).reshape(shape)


@lru_cache(maxsize=256)
def _elements(element_type: ElementType, rule: ValueRule) -> SearchStrategy[Any]:
    from hypothesis import strategies as st

    known = rule.known_values(element_type)
    if not known:
        return _any_elements(element_type, rule.limits)
    categories = st.sampled_from(as_elements(known, element_type).tolist())
    return categories if rule.is_strict else categories | _any_elements(element_type, rule.limits)


def _any_elements(element_type: ElementType, limits: Range | None) -> SearchStrategy[Any]:
    from hypothesis import strategies as st

    dtype = element_type.dtype
    item: SearchStrategy[Any]
    if element_type is ElementType.STRING:
        item = st.text(max_size=6) | st.binary(max_size=4).map(to_text)
    elif element_type.is_complex:
        item = st.complex_numbers(width=64 if element_type is ElementType.COMPLEX64 else 128)
    elif not element_type.is_floating:
        item = st.integers(*held_range(limits or (None, None), element_type))
    elif limits is not None:
        item = st.floats(*map(float, held_range(limits, element_type)))
    elif element_type.is_native:
        item = st.floats(width=_FLOAT_WIDTHS[dtype.itemsize])
    else:  # Any bit pattern. Passing through a float makes each NaN the usual one.
        codes = st.integers(0, (1 << (element_type.bits or 0)) - 1)
        item = codes.map(lambda code: float(np.array(code, f"u{dtype.itemsize}").view(dtype)))
    return item
