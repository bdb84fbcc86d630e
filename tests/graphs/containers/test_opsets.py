"""The opset rises only where the new nodes need it, and the old nodes keep their meaning."""

import pytest

from onnxbind import UnsupportedError
from onnxbind.graphs import opset_versions
from tests.graphs.containers.lowering import assert_keeps_meaning, counted, lowered, model

VECTORIZE = "DictVectorizer<int64_vocabulary = [2, 1]>"


def reading_a_map(reader, node, opset):
    return model(f"g (map(int64, float) x) => (float[1,?] y) {{ row = {reader}(x); [n] y = {node} }}", opset)


@pytest.mark.parametrize(
    ("reader", "node", "before", "after"),
    [
        (VECTORIZE, "Identity(row)", 1, 9),
        (VECTORIZE, "Cast<to = 1>(row)", 6, 9),
        (VECTORIZE, "Clip<max = 2.0>(row)", 10, 10),
        ("CastMap", "Clip<max = 2.0>(row)", 9, 11),
        ("CastMap", "Slice<starts = [1], ends = [2], axes = [1]>(row)", 8, 11),
    ],
)
def test_a_map_input(reader, node, before, after):
    original = reading_a_map(reader, node, before)
    assert opset_versions(lowered(original)) == {"": after, "ai.onnx.ml": 1, "local": 1}
    assert_keeps_meaning(original, {"x": {1: 3.0, 2: 1.0}})


def test_a_zipmap_needs_no_later_opset():
    original = model(
        "g (float[n,1] x) => (seq(map(int64, float)) y) { y = ZipMap<classlabels_int64s = [1]>(x) }", 7
    )
    assert opset_versions(lowered(original))[""] == 7


def test_operators_that_opset_13_changed_in_the_graph_a_branch_and_a_function():
    original = model(
        """g (seq(float[2,3]) x, bool flag) => (seq(float[?,?]) y) {
            stacked = ConcatFromSequence<axis = 0, new_axis = 1>(x)
            soft = If(flag) <
                then_branch = a () => (float[] p) { p = Softmax(stacked) },
                else_branch = b () => (float[] q) { q = LogSoftmax(stacked) }
            >
            sum = local.Sum(soft)
            y = SplitToSequence(sum)
        }
        <domain: "local", opset_import: ["": 11]>
        Sum (t) => (s) { s = ReduceSum<axes = [1], keepdims = 0>(t) }""",
        11,
    )
    assert opset_versions(lowered(original))[""] == 13
    assert_keeps_meaning(original, *({"x": [counted(2, 3)] * 2, "flag": flag} for flag in (True, False)))


def test_an_optional_at_opset_15():
    original = model("g (optional(float[1]) x) => (bool y) { y = OptionalHasElement(x) }", 15)
    assert_keeps_meaning(original, {}, {"x": [1]})


@pytest.mark.parametrize(
    ("node", "opset", "message"),
    [
        ("Add<broadcast = 1>(row, row)", 6, r"which would change Add \(node 'n'\)"),
        ("Scan(row)", 8, r"and Scan \(node 'n'\) has no equal"),
        ("Clip<max = 2.0>(unknown); unknown = local.F(row)", 9, r"and the input of Clip \(node 'n'\) has no"),
    ],
)
def test_a_node_that_the_later_opset_cannot_express(node, opset, message):
    with pytest.raises(UnsupportedError, match=f"the input 'x' of type .* it needs opset 11, {message}"):
        lowered(reading_a_map("CastMap", node, opset))
