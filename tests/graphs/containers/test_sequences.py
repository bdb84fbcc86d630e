"""Sequences and optionals, built and taken apart inside the graph."""

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxbind import UnsupportedError
from onnxbind.graphs import model_nodes
from onnxbind.values import pack_inputs
from tests.graphs.containers.lowering import (
    assert_keeps_meaning,
    counted,
    declared,
    lowered,
    model,
    signature_of,
)
from tests.small_graphs import runs, runtime

SHAPES = {
    "no item": [],
    "scalars": [(), (), ()],
    "vectors": [(2,), (0,), (3,)],
    "unlike lengths": [(2, 3), (0, 3), (1, 3)],
    "unlike widths": [(2, 3), (2, 1), (2, 3)],
    "unlike ranks": [(2,), (), (1, 2, 3), (1,)],
    "ranks that share a start": [(2, 1), (2,)],
    "a scalar among vectors": [(), (1,)],
    "empty items": [(0,), (2, 0), (0, 0, 3)],
    "alike and empty": [(2, 0), (3, 0)],
    "several blocks": [(index % 3, index % 2 + 1) for index in range(257)],
    "one whole block": [(1,)] * 128,
}


def rebuilding(element="float", opset=17):
    """The sequence is read and made by nodes, so it cannot go straight through."""
    return model(
        f"g (seq({element}[]) x, {element}[1] last) => (seq({element}[]) y)"
        " { longer = SequenceInsert(x, last); y = SequenceErase(longer) }",
        opset,
    )


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_items_of_any_shapes(shapes, opset):
    items = [counted(*shape) + np.float32(place) for place, shape in enumerate(shapes)]
    assert_keeps_meaning(rebuilding(opset=opset), {"x": items, "last": [0]})


@pytest.mark.parametrize(("element", "dtype"), [("string", str), ("uint8", np.uint8), ("bool", bool)])
def test_items_of_other_types(element, dtype):
    last = counted(1, dtype=dtype)
    calls = [
        {"x": [counted(*shape, dtype=dtype) for shape in each], "last": last} for each in SHAPES.values()
    ]
    assert_keeps_meaning(rebuilding(element), *calls)


@pytest.mark.parametrize(
    ("shapes", "inserts"), [("unlike lengths", False), ("scalars", False), ("unlike widths", True)]
)
def test_the_quadratic_loop_runs_only_where_no_split_can_do(shapes, inserts):
    original = model("g (seq(float[]) x) => (int64 y) { y = SequenceLength(x) }")
    result = lowered(original)
    for node in model_nodes(result):
        if node.op_type == "SequenceInsert":  # Makes it fail, at a position that no sequence has.
            node.input.append("far")
    result.graph.initializer.append(onnx.numpy_helper.from_array(np.array(99), "far"))
    feeds = pack_inputs(signature_of(original), {"x": [counted(*shape) for shape in SHAPES[shapes]]})
    assert runs(runtime(result), feeds) is not inserts


@pytest.mark.parametrize(("count", "works"), [(0, False), (4, False), (5, True), (6, False)])
def test_the_model_refuses_values_that_do_not_fit_the_shapes(count, works):
    feeds = {"x.values": counted(count), "x.shapes": np.array([[1, 2], [3, 1]]), "last": counted(1)}
    assert runs(runtime(lowered(rebuilding())), feeds) is works


def test_items_need_not_have_their_declared_shape():
    original = model(
        "g (seq(float[3]) x, float[?] last) => (seq(float[3]) y) { y = SequenceInsert(x, last) }"
    )
    original.graph.value_info.append(original.graph.output[0])
    assert_keeps_meaning(original, {"x": [counted(2, 2)], "last": counted(5)})


def test_a_sequence_that_a_loop_body_and_a_function_read():
    original = model("""
        g (seq(float[?]) x) => (float[?,1] y) {
            count = local.Count(x)
            y = Loop(count, "") <body = b (int64 i, bool go) => (bool on, float[1] total) {
                on = Identity(go); item = SequenceAt(x, i); total = ReduceSum(item)
            }>
        }
        <domain: "local", opset_import: ["": 17]> Count (s) => (n) { n = SequenceLength(s) }
    """)
    assert_keeps_meaning(original, {"x": [counted(2), counted(3)]})
    assert len(lowered(original).functions) == 1


def test_a_sequence_that_goes_straight_through_is_never_built():
    original = model("g (seq(float[?]) x) => (seq(float[?]) y) { z = Identity(x); y = Identity(z) }")
    assert [node.op_type for node in lowered(original).graph.node] == ["Identity", "Identity"]
    assert_keeps_meaning(original, {"x": [counted(2), counted(0)]})


def test_a_sequence_that_is_read_and_also_returned():
    original = model(
        "g (seq(float[?]) x) => (seq(float[?]) x, int64 n, seq(float[?]) y)"
        " { y = Identity(x); n = SequenceLength(y) }"
    )
    assert list(signature_of(original).outputs) == ["x.values", "x.shapes", "n", "y.values", "y.shapes"]
    assert_keeps_meaning(original, {"x": [counted(2), counted(1)]})


def test_an_output_without_a_declared_type():
    original = model("g (float[n] x) => (y, z) { y = SplitToSequence(x); z = Neg(x) }")
    assert declared(signature_of(original).outputs) == {
        "y.values": "float[?]",
        "y.shapes": "int64[?,?]",
        "z": "None",
    }


@pytest.mark.parametrize("opset", [16, 18])
@pytest.mark.parametrize(
    ("info", "values"),
    [
        ("float", [2.0]),
        ("float[n,2]", [counted(3, 2), counted(0, 2)]),
        ("string[?]", [["a", ""], []]),
        ("float[]", [counted(), counted(2, 3), counted(0)]),
        ("seq(float[?])", [[], [counted(0)], [counted(2), counted(1)]]),
    ],
)
def test_optionals_absent_and_present(info, values, opset):
    original = model(
        f"""g (optional({info}) x) => (optional({info}) y, bool has) {{
            has = OptionalHasElement(x)
            y = If(has) <
                then_branch = a () => (some) {{ value = OptionalGetElement(x); some = Optional(value) }},
                else_branch = b () => (none) {{ none = Optional<type: type_proto = {info}>() }}
            >
        }}""",
        opset,
    )
    assert_keeps_meaning(original, {}, *({"x": value} for value in [None, *values]))


def test_an_optional_whose_rank_only_one_side_declares():
    original = model("g (optional(float[2]) x) => (optional(float[]) y) { y = Identity(x) }")
    assert_keeps_meaning(original, {}, {"x": [1, 2]})


@pytest.mark.parametrize(("count", "works"), [(0, True), (1, True), (2, False)])
def test_the_model_refuses_an_optional_of_two_items(count, works):
    original = model("g (optional(float[3]) x) => (bool y) { y = OptionalHasElement(x) }")
    assert runs(runtime(lowered(original)), {"x.item": counted(count, 3)}) is works


def test_an_optional_output_need_not_have_its_declared_shape():
    original = model("g (float[?,?] x) => (optional(float[3]) y) { y = Optional(x) }")
    assert_keeps_meaning(original, {"x": counted(2, 2)})


def test_complex_items_give_a_valid_model():
    onnx.checker.check_model(lowered(rebuilding("complex64")), full_check=True)


def test_an_element_type_that_no_operator_puts_into_a_sequence():
    original = model("g (seq(bfloat16[?]) x) => (int64 y) { y = local.Count(x) }")
    with pytest.raises(UnsupportedError, match=r"'x' of type seq\(bfloat16\[\?\]\).*takes no bfloat16"):
        lowered(original)


def test_the_runtime_has_nothing_to_warn_of(capfd):
    onnxruntime.InferenceSession(lowered(rebuilding()).SerializeToString())
    assert capfd.readouterr().err == ""
