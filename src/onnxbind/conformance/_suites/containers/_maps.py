"""Maps and sequences of maps: through the three operators of ONNX-ML that know them, and straight through."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import NodeProto

from onnxbind.conformance._suites.containers._build import (
    ML_DOMAIN,
    WORDS,
    Array,
    build,
    constant,
    hard_values,
    node,
    unchanged,
)
from onnxbind.testdata_loader import Case
from onnxbind.typeinfo import MAP_KEY_TYPES, ElementType, MapInfo, OptionalInfo, SequenceInfo, TensorInfo

_INT64 = ElementType.INT64
_STRING = ElementType.STRING
_FLOAT = ElementType.FLOAT
_VALUE_TYPES = (_FLOAT, ElementType.DOUBLE, _INT64, _STRING)
# Out of order, as a runtime may keep a map sorted and a binding may rely on that.
_KEYS: dict[ElementType, dict[str, list[Any]]] = {
    _STRING: {"": ["dog", "cat", "bird", "Cat"], "_non_ascii": list(WORDS)},
    _INT64: {"": [7, 0, 3, 100], "_extreme": [2**63 - 1, -(2**63), 2**53 + 1, 2**53, -1, 0, 2**32]},
}


def map_cases() -> Iterator[Case]:
    for key in _KEYS:
        yield from _zip_maps(key)
        for value in _VALUE_TYPES:
            yield from _maps(key, value)
            if key != value:  # DictVectorizer takes the six other pairings.
                yield from _dict_vectorizers(key, value)
    yield from _cast_maps()
    yield from _beyond_onnx_ml()


def _map_info(key: ElementType, value: ElementType) -> MapInfo:
    return MapInfo(key, TensorInfo(value, []))


def _filled(keys: list[Any], value: ElementType, *, start: int = 0) -> dict[Any, Any]:
    return dict(zip(keys, np.roll(hard_values(value), -start).tolist(), strict=False))


def _labels(key: ElementType, keys: list[Any], for_strings: str, for_integers: str) -> dict[str, Any]:
    return {for_strings if key is _STRING else for_integers: keys, "domain": ML_DOMAIN}


def _flattened(source: str) -> list[NodeProto]:
    """The specification's result is 1-D and onnxruntime's is one row; either is accepted."""
    return [constant("flat", np.array([-1], np.int64)), node("Reshape", f"{source} flat", "y")]


def _zip_maps(key: ElementType) -> Iterator[Case]:
    plain = _KEYS[key][""]
    variants = [(suffix, keys, (3, 1)) for suffix, keys in _KEYS[key].items()]
    for suffix, keys, row_counts in [*variants, ("_one_key", plain[:1], (2,)), ("_no_rows", plain, (0,))]:
        matrices = [np.resize(hard_values(_FLOAT), (rows, len(keys))) for rows in row_counts]
        yield build(
            f"zipmap_{key}{suffix}",
            [node("ZipMap", "x", "y", **_labels(key, keys, "classlabels_strings", "classlabels_int64s"))],
            {"x": TensorInfo(_FLOAT, ["rows", len(keys)])},
            {"y": SequenceInfo(_map_info(key, _FLOAT))},
            [([x], [[dict(zip(keys, row, strict=True)) for row in x.tolist()]]) for x in matrices],
        )


def _maps(key: ElementType, value: ElementType) -> Iterator[Case]:
    info = _map_info(key, value)
    maps = [_filled(keys, value, start=start) for start, keys in enumerate(_KEYS[key].values())]
    yield unchanged(f"map_{key}_{value}", info, maps)
    yield unchanged(f"map_{key}_{value}_empty", info, [{}])
    # Each map differs from the first, in its keys too.
    name, sequence = f"sequence_of_maps_{key}_{value}", SequenceInfo(info)
    yield unchanged(name, sequence, [[*maps, _filled(_KEYS[key][""], value, start=5)], maps[:1]])
    yield unchanged(f"{name}_empty", sequence, [[], [{}], [maps[0], {}]])


def _dict_vectorizers(key: ElementType, value: ElementType) -> Iterator[Case]:
    plain = _KEYS[key][""]
    variants = [(suffix, keys, keys[::-1]) for suffix, keys in _KEYS[key].items()]
    if value is not _STRING:  # A missing key gives zero, and no string is said to be that.
        variants += [("_missing_keys", plain, plain[1:3]), ("_empty", plain, [])]
    for suffix, vocabulary, keys in variants:
        given = _filled(keys, value)
        attributes = _labels(key, vocabulary, "string_vocabulary", "int64_vocabulary")
        yield build(
            f"dictvectorizer_{key}_{value}{suffix}",
            [node("DictVectorizer", "x", "row", **attributes), *_flattened("row")],
            {"x": _map_info(key, value)},
            {"y": TensorInfo(value, [len(vocabulary)])},
            [([given], [np.array([given.get(word, 0) for word in vocabulary], value.dtype)])],
        )


def _cast_maps() -> Iterator[Case]:
    for source in (_FLOAT, _STRING):
        for target in (_FLOAT, _INT64, _STRING):
            numbers = [-3, 12, 40] if target is _INT64 else [-2.5, 0.125, 40.0]
            ordered: list[Any] = list(WORDS[2:5]) if source is target is _STRING else numbers
            items = [float(item) if source is _FLOAT else str(item) for item in ordered]
            given = {4: items[2], 0: items[0], 3: items[1]}
            # How a float is spelled is left open, so such text is read back as a number.
            result = _FLOAT if (source, target) == (_FLOAT, _STRING) else target
            name = f"castmap_{source}_to_{target}"
            yield _cast_map(name, source, target, given, np.array(ordered, result.dtype))
            if target is not _STRING:  # Nor is it said which string fills a gap.
                spread = np.array([ordered[0], 0, 0, ordered[1], ordered[2], 0], target.dtype)
                yield _cast_map(f"{name}_sparse", source, target, given, spread, map_form="SPARSE", max_map=6)
    given = _filled(_KEYS[_INT64]["_extreme"], _FLOAT)
    by_key = np.array([given[key] for key in sorted(given)], np.float32)
    yield _cast_map("castmap_extreme_keys", _FLOAT, _FLOAT, given, by_key)
    zeros = np.zeros(3, np.float32)
    yield _cast_map("castmap_empty", _FLOAT, _FLOAT, {}, zeros, map_form="SPARSE", max_map=3)


def _cast_map(
    name: str, source: ElementType, target: ElementType, given: dict[int, Any], expected: Array, **form: Any
) -> Case:
    result = ElementType.from_dtype(expected.dtype)
    nodes = [node("CastMap", "x", "row", domain=ML_DOMAIN, cast_to=f"TO_{target.name}", **form)]
    if result is not target:
        nodes.append(node("Cast", "row", "read_back", to=result.code))
    nodes += _flattened(nodes[-1].output[0])
    outputs = {"y": TensorInfo(result, expected.shape)}
    return build(name, nodes, {"x": _map_info(_INT64, source)}, outputs, [([given], [expected])])


def _beyond_onnx_ml() -> Iterator[Case]:
    """Types that the IR allows and no operator takes."""
    for key in MAP_KEY_TYPES:
        if key not in _KEYS:
            limits = np.iinfo(key.dtype)
            given = _filled([limits.max, limits.min, 1], _FLOAT)
            yield unchanged(f"map_{key}_float", _map_info(key, _FLOAT), [given])
    floats, vector = hard_values(_FLOAT), TensorInfo(_FLOAT, [None])
    scores = _filled(_KEYS[_STRING][""], _FLOAT)
    yield unchanged("map_of_tensors", MapInfo(_STRING, vector), [{"all": floats, "none": floats[:0]}])
    lists = {2: [floats, floats[:1]], 1: []}
    yield unchanged("map_of_sequences", MapInfo(_INT64, SequenceInfo(vector)), [lists])
    yield unchanged("map_of_maps", MapInfo(_INT64, _map_info(_STRING, _FLOAT)), [{2: scores, 1: {}}])
    yield unchanged("optional_map", OptionalInfo(_map_info(_STRING, _FLOAT)), [scores, None, {}])
