"""Which numbers of a graph are taken for possible bounds. Each that is taken costs long calls."""

import numpy as np
import pytest
from onnx import external_data_helper

from onnxbind.auditing._constants import constants_of
from tests.auditing.models import with_weights

WEIGHTS = {
    "zero": np.array([0]),
    "fifty": np.array([50]),
    "table": np.full(70, 900, np.float32),
    "buffer": np.array([0, 80]),
    "large": np.array(500, np.float32),
    "half": np.array(500, np.float16),
    "masked": np.array(-10000, np.float32),
    "kernel": np.ones((1, 1, 1), np.float32),
}
START = "size = Shape(x) real = Cast<to=1>(size) positions = CumSum(ids, zero)"


def built(nodes):
    return with_weights(f"g(float[n] x, int64[n] ids) => (float[] y) {{ {START} {nodes} }}", **WEIGHTS)


@pytest.mark.parametrize(
    ("nodes", "lengths"),
    [
        ("y = Slice(x, zero, fifty)", [50]),
        ("y = Slice(table, zero, fifty)", []),
        ("all = Range(zero, size, zero) y = Slice(all, zero, fifty)", [50]),
        ("y = Slice(table, zero, size)", [70]),
        ("y = Slice(buffer, zero, size)", [2, 80]),
        ("y = Gather(table, ids)", []),
        ("y = Gather(table, positions)", [70]),
        ("flat = Reshape(ids, size) y = Gather(table, flat)", []),
        ("h = Add(x, table) y = Slice(h, zero, size)", []),
        ("h = Add(ids, fifty) y = Slice(x, zero, h)", []),
        ("h = Add(size, fifty) y = Slice(x, zero, h)", []),
        ("ones = ConstantOfShape(fifty) y = Slice(ones, zero, size)", [50]),
        ("length = Shape(table) y = Slice(x, zero, length)", [70]),
        ("y = Min(positions, fifty)", [50]),
        ("y = Min(ids, fifty)", []),
        ("y = Min(real, large)", [500]),
        ("y = Min(real, table)", []),
        ("y = Min(real, half)", []),
        ("y = Max(real, masked)", []),
        ("h = Add(x, real) y = Min(h, large)", []),
        ("y, places = TopK(x, fifty)", [50]),
        ("y = com.microsoft.RotaryEmbedding(x, zero, table, table)", [1, 70]),
        ("h = Conv<strides=[4]>(x, kernel) y = Slice(h, zero, fifty)", [200]),
        ("h = ConvTranspose<strides=[4]>(x, kernel) y = Slice(h, zero, fifty)", [50]),
    ],
)
def test_a_number_is_taken_where_it_meets_a_size(nodes, lengths):
    assert [each.length for each in constants_of(built(nodes))] == lengths


def test_external_data_is_not_read():
    subject = built("y = Slice(buffer, zero, size)")
    (buffer,) = [tensor for tensor in subject.graph.initializer if tensor.name == "buffer"]
    external_data_helper.set_external_data(buffer, "missing.bin")
    assert [each.length for each in constants_of(subject)] == [2]
