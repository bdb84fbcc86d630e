"""Products of matrices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxbind.conformance._suites.variants._core import SUMMED, Array, Draw, is_integer, recipe, wide
from onnxbind.typeinfo import ElementType
from onnxbind.values import integer_range


def _product(d: Draw, compute: Callable[..., Any], terms: int, *operands: Array) -> Any:
    exact = [wide(each) for each in operands]
    if d.is_float:
        d.allow(8, compute(*map(np.abs, exact)), terms=terms)
    return np.asarray(compute(*exact), exact[0].dtype)


def _matrix_shapes(d: Draw, *, vectors: bool = True) -> tuple[list[int], list[int]]:
    rows, inner, columns = d.number(1, 4), d.pick((1, 2, 3, 5, 17, 40)), d.pick((1, 2, 3, 5, 17))
    if d.kind == "plain" and vectors and d.flag("empty", 0.15):
        rows, inner, columns = d.pick(((0, inner, columns), (rows, 0, columns), (rows, inner, 0)))
    batch = d.numbers(d.number(1, 2), 1, 3) if d.flag("batch") else []
    left = [inner] if vectors and d.flag("leftvector", 0.2) else [*d.broadcast(batch), rows, inner]
    right = [inner] if vectors and d.flag("rightvector", 0.2) else [*d.broadcast(batch), inner, columns]
    return left, right


@recipe("MatMul", kinds=SUMMED, weight=4)
def matmul(d: Draw) -> Any:
    left, right = _matrix_shapes(d)
    d.give(a := d.data(left), b := d.plain(right))
    return _product(d, np.matmul, left[-1], a, b)


@recipe("Gemm", kinds=SUMMED, weight=4)
def gemm(d: Draw) -> Any:
    rows, inner, columns = d.number(1, 4), d.pick((1, 2, 3, 5, 17)), d.pick((1, 2, 3, 5, 17))
    a, b = d.data([rows, inner]), d.plain([inner, columns])
    c = d.plain(d.broadcast([rows, columns])) if d.version < 11 or d.flag("bias", 0.7) else None
    d.give(a.T.copy() if d.option("transA", 1) else a, b.T.copy() if d.option("transB", 1) else b, c)
    alpha = d.option("alpha", 0.5, -2.0) if d.is_float else 1
    beta = d.option("beta", 0.25, -1.0, 0.0) if d.is_float else 1
    bias = np.zeros((), d.dtype) if c is None else c
    d.allow(8, abs(alpha) * (np.abs(a.astype(float)) @ np.abs(b.astype(float))) + 4, terms=inner)
    return alpha * (wide(a) @ wide(b)) + beta * wide(bias)


_EQUATIONS = {
    "transpose": "ij->ji",
    "implicit": "kj,ji",
    "trace": "ii->",
    "diagonal": "...ii->...i",
    "sum": "ijk->j",
    "inner": "i,i",
    "outer": "i,j->ij",
    "batched": "bij,bjk->bik",
    "ellipsis": "...ij,...jk->...ki",
    "three": "ij,jk,kl->li",
    "hadamard": "ij,ij->ij",
    "capitals": "iJ,Ja->ai",
    "spaces": "b i j, b j -> b i",
}


@recipe("Einsum", kinds=("plain", "past53"), weight=4)
def einsum(d: Draw) -> Any:
    equation = d.attributes["equation"] = _EQUATIONS[d.choose(*_EQUATIONS)]
    sizes = {letter: d.number(1, 4) for letter in "abijklJ"}
    batch = d.numbers(d.number(0, 2), 1, 3)
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    shapes = [batch * term.startswith(".") + [sizes[letter] for letter in term.lstrip(".")] for term in terms]
    d.give(d.data(shapes[0]), *map(d.plain, shapes[1:]))
    return _product(d, functools.partial(np.einsum, equation), 16, *d.inputs.values())


@recipe("Det")
def determinant(d: Draw) -> Any:
    size = d.number(1, 4)
    d.give(x := d.data([*d.numbers(d.number(0, 2), 1, 3), size, size], -2, 2))
    d.tag(f"r{x.ndim}")
    d.allow(32, np.linalg.norm(wide(x), axis=-1).prod(-1))
    return np.linalg.det(wide(x))


@recipe("GroupedMatMul")
def grouped_matmul(d: Draw) -> Any:
    rows, inner, columns, groups, chosen = d.numbers(5, 1, 4)
    x, weights = d.data([rows, inner]), d.data([groups, inner, columns])
    places = d.indices([rows, chosen], groups, since=99)
    bias = d.data([groups, columns]) if d.flag("bias") else None
    d.give(x, weights.swapaxes(1, 2).copy() if d.option("transB", 1) else weights, places, bias)
    d.allow(8, 16 * inner, terms=inner)
    products = np.einsum("mk,mskn->msn", wide(x), wide(weights)[places])
    return products + (0 if bias is None else wide(bias)[places])


def quantised(d: Draw, shape: Sequence[int], dtype: Any) -> Array:
    """Bytes small enough that no pair of products leaves 16 bits, where x86's instructions saturate."""
    d.discard_if(not is_integer(np.dtype(dtype)))
    return d.plain(shape, -20, 20, dtype)


def _centred(levels: Array, zero: Array | None) -> Any:
    return wide(levels) - wide(0 if zero is None else zero)


@recipe("MatMulInteger", weight=3)
def matmul_integer(d: Draw) -> Any:
    left, right = _matrix_shapes(d, vectors=False)
    a, b = quantised(d, left, d.dtype), quantised(d, right, d.other_type("T2"))
    a_zero = quantised(d, [], a.dtype) if d.flag("azero") else None
    b_zero = None
    if d.flag("bzero"):
        is_per_column = len(right) == 2 and d.flag("percolumn")
        b_zero = quantised(d, right[-1:] if is_per_column else [], b.dtype)
    d.give(a, b, a_zero, b_zero)
    return _centred(a, a_zero) @ _centred(b, b_zero)


def requantised(d: Draw, exact: Array, zero: Array) -> Any:
    """A result too near a tie is left open, as the precision of the scaling is."""
    d.discard_if((np.abs(exact - np.floor(exact) - 0.5) < 1e-3).any())
    return np.clip(np.rint(exact) + int(zero), *integer_range(ElementType.from_dtype(zero.dtype)))


@recipe("QLinearMatMul", weight=3)
def qlinear_matmul(d: Draw) -> Any:
    left, right = _matrix_shapes(d, vectors=False)
    a, b = quantised(d, left, d.dtype), quantised(d, right, d.other_type("T2", "int8", "uint8"))
    scales = [d.plain([], low, 2 * low, "f") for low in (0.05, 0.05, 0.2)]
    zeros = [quantised(d, [], dtype) for dtype in (a.dtype, b.dtype, a.dtype)]
    d.give(a, scales[0], zeros[0], b, scales[1], zeros[1], scales[2], zeros[2])
    sums = (_centred(a, zeros[0]) @ _centred(b, zeros[1])).astype(float)
    return requantised(d, sums * float(scales[0]) * float(scales[1]) / float(scales[2]), zeros[2])
