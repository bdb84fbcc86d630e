"""Strategies and an equality that does not depend on `compare`."""

import numpy as np
from hypothesis import strategies as st

from onnxbind import testing
from onnxbind.values import SparseTensor

typed_values = testing.type_infos().flatmap(lambda info: st.tuples(st.just(info), testing.values(info)))


def fingerprint(value):
    """Equal for two values only if kinds, order, dtypes, shapes and items are; all NaNs are alike."""
    match value:
        case np.ndarray():
            return value.dtype, value.shape, repr(value.tolist())
        case SparseTensor():
            return "sparse", value.shape, fingerprint(value.values), fingerprint(value.indices)
        case list():
            return [fingerprint(item) for item in value]
        case dict():
            return "map", [(key, fingerprint(item)) for key, item in value.items()]
        case _:
            return repr(value)


def arrays_in(value):
    match value:
        case np.ndarray():
            yield value
        case SparseTensor():
            yield from (value.values, value.indices)
        case list() | dict():
            for item in value.values() if isinstance(value, dict) else value:
                yield from arrays_in(item)
