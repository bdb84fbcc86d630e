"""Freeing the batch of a small model, and holding each row to the original on onnxruntime alone."""

import re
from collections import Counter

import numpy as np
import onnx

from onnxbind import Signature
from onnxbind.editing import edit
from onnxbind.graphs import nested_nodes
from tests.editing.models import bare

OTHER_SIZES = {"seq": 5, "other": 3}


def traced(text, rows=1, opset=18):
    """A model whose `B` is fixed at `rows`, and the axis of `B` in each input.

    A name such as `w3x4` is a random weight, and `i1_m1` the integers [1, -1].
    """
    header = f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1]>'
    subject = onnx.parser.parse_model(header + " g " + text)
    axes = {}
    for value in subject.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param == "B":
                axes[value.name] = axis
                dim.dim_value = rows
    rng = np.random.default_rng(0)
    for name in sorted(set(re.findall(r"\bw[0-9x]+\b", text))):
        weights = rng.normal(size=[int(size) for size in name[1:].split("x")]).astype(np.float32)
        subject.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    for name in sorted(set(re.findall(r"\b[is]m?[0-9][0-9m_]*\b", text))):
        numbers = np.array([int(each.replace("m", "-")) for each in name[1:].split("_")])
        subject.graph.initializer.append(
            onnx.numpy_helper.from_array(numbers if name[0] == "i" else numbers[0], name)
        )
    return subject, axes


def freed(subject, axes, name="batch", **options):
    return edit(subject, dims={f"{each}[{axis}]": name for each, axis in axes.items()}, **options)


def call_of(subject, axes, rows, sizes=OTHER_SIZES):
    """Each row is louder than the one before, so that a maximum or a mean over rows would show."""
    rng = np.random.default_rng(rows)
    call = {}
    for name, info in Signature.from_model(subject).inputs.items():
        shape = [sizes.get(dim, dim) for dim in info.shape]
        loudness = 1
        if name in axes:
            shape[axes[name]] = rows
            loudness = np.arange(1, rows + 1).reshape(-1, *[1] * (len(shape) - axes[name] - 1))
        dtype = info.element_type.dtype
        values = rng.normal(size=shape) * loudness if dtype.kind == "f" else rng.integers(0, 2, shape)
        call[name] = np.asarray(values, dtype)
    return call


def require_rows(subject, axes, result, output_axes=0, counts=(1, 4, 7), sizes=OTHER_SIZES):
    """`output_axes` is the axis that joins the rows, "new", or None if they share the output."""
    traced_rows = Signature.from_model(subject).inputs[next(iter(axes))].shape[next(iter(axes.values()))]
    for count in counts:
        call = call_of(subject, axes, count, sizes)
        alone = [
            bare(
                subject,
                call | {name: call[name].take([row] * traced_rows, axis) for name, axis in axes.items()},
            )
            for row in range(count)
        ]
        for name, actual in bare(result, call).items():
            axis = output_axes[name] if isinstance(output_axes, dict) else output_axes
            expected = _joined([outputs[name] for outputs in alone], axis, traced_rows)
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def _joined(rows, axis, traced_rows):
    if axis is None:
        return rows[0]
    if axis == "new":
        return np.stack(rows)
    return np.concatenate([np.split(row, traced_rows, axis)[0] for row in rows], axis)


def added(subject, result):
    """How many more nodes of each operator the result has, at any depth."""
    before, after = (
        Counter(node.op_type for node in nested_nodes(each.graph.node)) for each in (subject, result)
    )
    return after - before
