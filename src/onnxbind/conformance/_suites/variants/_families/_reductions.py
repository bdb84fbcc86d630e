"""Reductions, running totals and rankings along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxbind.conformance._suites.variants._core import ORDERED, SUMMED, Array, Draw, recipe, wide
from onnxbind.values import integer_range

_LENGTHS = ("plain", "ties", "nan", "inf")


def _log_sum_exp(x: Array, axis: tuple[int, ...], keepdims: bool) -> Any:
    for each in axis:
        x = np.logaddexp.reduce(x, each, keepdims=True, initial=-np.inf)
    return x if keepdims else x.squeeze(axis)


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMean": np.mean,
    "ReduceL1": lambda x, **where: np.sum(np.asarray(np.abs(x), x.dtype), **where),
    "ReduceL2": lambda x, **where: np.sqrt(np.sum(x * x, **where)),
    "ReduceSumSquare": lambda x, **where: np.sum(np.asarray(x * x, x.dtype), **where),
    "ReduceLogSum": lambda x, **where: np.log(np.sum(x, **where)),
    "ReduceLogSumExp": _log_sum_exp,
}
_WHOLE = ("ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare")


def _where(d: Draw, shape: Sequence[int]) -> dict[str, Any]:
    """Choose the axes. Gives the arguments of a numpy reduction."""
    rank = len(shape)
    keepdims, skips = d.option("keepdims", 0, 0, 1), d.option("noop_with_empty_axes", 1, 0, default=0)
    axes = d.axes(rank) if rank and not d.flag("allaxes", 0.25) else []
    if axes or (d.has("noop_with_empty_axes") and d.flag("emptyaxes")):
        d.put("axes", axes)
    chosen = tuple(axis % rank for axis in axes) or (() if skips else tuple(range(rank)))
    d.discard_if(any(shape[axis] == 0 for axis in chosen) and (d.version < 13 or d.op_type == "ReduceMean"))
    return {"axis": chosen, "keepdims": bool(keepdims)}


def _reduce(d: Draw) -> Any:
    # Nothing says how a mean, root or logarithm is rounded to an integer.
    d.discard_if(d.is_integer and d.op_type not in _WHOLE)
    shape = d.shape()
    low, high = {"ReduceLogSum": (0.1, 4), "ReduceProd": (-1.5, 1.5)}.get(d.op_type, (-4, 4))
    d.give(x := d.data(shape, low, high))
    where = _where(d, shape)
    terms = math.prod(shape[axis] for axis in where["axis"])
    result = _REDUCTIONS[d.op_type](wide(x), **where)
    if d.op_type == "ReduceProd":
        d.allow(2 * terms + 2, 1e-3)
    elif d.is_float:
        cancels = d.op_type in ("ReduceSum", "ReduceMean")
        d.allow(16, _REDUCTIONS[d.op_type](np.abs(wide(x)), **where) if cancels else 1, terms=terms)
    return np.asarray(result, wide(x).dtype)


recipe("ReduceSum", "ReduceL1", "ReduceProd", "ReduceMean", kinds=SUMMED, weight=3)(_reduce)
recipe("ReduceL2", "ReduceSumSquare", "ReduceLogSum", kinds=_LENGTHS, weight=2)(_reduce)
recipe("ReduceLogSumExp", kinds=("plain", "large", "nan"), weight=2)(_reduce)


@recipe("ReduceMax", "ReduceMin", kinds=ORDERED, weight=3)
def extreme(d: Draw) -> Any:
    d.give(x := d.data(shape := d.shape()))
    least, most = (-np.inf, np.inf) if d.is_float else integer_range(d.element_type)
    where = _where(d, shape)
    return x.max(**where, initial=least) if d.op_type == "ReduceMax" else x.min(**where, initial=most)


def _along_one_axis(d: Draw) -> tuple[Array, int]:
    d.give(x := d.data(d.shape(1)))
    axis = d.axis_option(x.ndim)
    return x, axis


@recipe("ArgMax", "ArgMin", kinds=(*ORDERED, "ties"), weight=3)
def position(d: Draw) -> Any:
    x, axis = _along_one_axis(d)
    d.discard_if(not x.shape[axis])
    find, keepdims = np.argmax if d.op_type == "ArgMax" else np.argmin, bool(d.option("keepdims", 0))
    if d.option("select_last_index", 1):
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=keepdims)
    return find(x, axis, keepdims=keepdims)


@recipe("TopK", kinds=(*ORDERED, "ties"), weight=3)
def top_k(d: Draw) -> Any:
    x, axis = _along_one_axis(d)
    d.discard_if(not x.shape[axis])
    k = d.number(1, x.shape[axis])
    d.put(*(("k", k) if d.has("k") else ("K", [k])))
    order = np.argsort(-wide(x) if d.option("largest", 0, default=1) else wide(x), axis, kind="stable")
    places = order.take(range(k), axis)
    return np.take_along_axis(x, places, axis), places


@recipe("CumSum", "CumProd", kinds=SUMMED, weight=3)
def running(d: Draw) -> Any:
    is_sum = d.op_type == "CumSum"
    x = d.data(d.shape(1), *((-4, 4) if is_sum else (-1.3, 1.3)))
    axis = d.axis(x.ndim)
    d.give(x, np.array(axis, d.other_type("T2")))
    step = -1 if d.option("reverse", 1) else 1
    terms = np.moveaxis(wide(x), axis, 0)[::step]
    if d.option("exclusive", 1):
        terms = np.concatenate([np.full_like(terms[:1], int(not is_sum)), terms[:-1]])
    if is_sum:
        d.allow(8, np.abs(terms.astype(float)).cumsum(0), terms=len(terms))
    else:
        d.allow(2 * len(terms) + 2, 1e-3, terms=len(terms))
    return np.moveaxis((np.cumsum if is_sum else np.cumprod)(terms, 0)[::step], 0, axis)


@recipe("LogCumSumExp", kinds=("plain", "large", "nan", "inf"))
def running_logarithm(d: Draw) -> Any:
    x, axis = _along_one_axis(d)
    d.allow(32, 1, terms=x.shape[axis])
    return np.logaddexp.accumulate(wide(x), axis)


def _rows(d: Draw) -> tuple[Array, int]:
    """Before opset 13 these operators take all the axes from `axis` on as one."""
    x, axis = _along_one_axis(d)
    if d.version >= 13:
        return wide(x), axis
    return wide(x).reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), 1


@recipe("Softmax", "LogSoftmax", kinds=("plain", "ties", "large", "nan"), weight=3)
def softmax(d: Draw) -> Any:
    x, axis = _rows(d)
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    logarithms = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    d.allow(64, 0.1 if d.op_type == "Softmax" else 1, terms=x.shape[axis])
    return (np.exp(logarithms) if d.op_type == "Softmax" else logarithms).reshape(d.inputs[0].shape)


@recipe("Hardmax", kinds=(*ORDERED, "ties"), weight=2)
def hardmax(d: Draw) -> Any:
    x, axis = _rows(d)
    result = np.zeros_like(x)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result.reshape(d.inputs[0].shape)


@recipe("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", weight=3)
def class_loss(d: Draw) -> Any:
    shape = d.shape(2, 4, empty=False)
    scores, classes = d.data(shape), shape[1]
    labels = d.random.randint(0, classes, [shape[0], *shape[2:]]).astype(d.other_type("Tind"))
    ignored = d.option("ignore_index", 0, -1, classes + 3)
    if ignored is not None:
        labels.flat[0] = ignored
    weights = d.plain([classes], 0.5, 2) if d.flag("weights") else None
    d.give(scores, labels, weights)
    logarithms = wide(scores)
    if d.op_type == "SoftmaxCrossEntropyLoss":
        logarithms = logarithms - np.logaddexp.reduce(logarithms, 1, keepdims=True)
    safe = np.where(labels == ignored, 0, labels)
    shares = (labels != ignored) * (np.ones(classes) if weights is None else wide(weights))[safe]
    losses = -np.take_along_axis(logarithms, safe[:, None], 1)[:, 0] * shares
    reduction = d.option("reduction", "none", "sum")
    d.discard_if(reduction == "mean" and not shares.any())
    d.allow(64, np.abs(losses).sum() if reduction == "sum" else 4, terms=losses.size)
    loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}[reduction]
    return (loss, logarithms) if len(d.schema.outputs) > 1 and d.flag("logprob") else loss
