"""Which axes are a batch, how outputs are declared, and when a freed batch is refused."""

import numpy as np
import pytest

from onnxbind import SignatureWarning, ValidationError
from onnxbind.editing import edit
from onnxbind.editing._batch import _labels
from tests.editing.models import bare, checked_types, types
from tests.editing.rows import freed, require_rows, traced

CENTRED = "(float[B,3] x) => (float[?,3] y) { m = ReduceMean(x, i0) y = Sub(x, m) }"
X = np.float32([[1, 2, 3], [5, 4, 3]])


def keeps_rows_apart(result):
    return not bare(result, {"x": X})["y"].any()


@pytest.mark.parametrize("name", ["batch", "my_Batch_size", "N", "b", "bsz", "rows", "images", None])
def test_a_first_axis_that_had_one_row_is_a_batch(name):
    assert keeps_rows_apart(freed(*traced(CENTRED), name=name))


@pytest.mark.parametrize("name", ["seq", "length", "n_frames", "T", "past"])
def test_an_axis_that_is_named_as_steps_is_none(name):
    assert not keeps_rows_apart(freed(*traced(CENTRED), name=name))


@pytest.mark.parametrize(
    ("name", "is_batch"), [("batch", True), ("N", True), ("width", False), (None, False)]
)
def test_a_later_axis_is_a_batch_only_by_its_name(name, is_batch):
    subject = traced("(float[2,B] x) => (y) { m = ReduceMean(x, i1) y = Sub(x, m) }")
    assert keeps_rows_apart(freed(*subject, name=name)) is is_batch


@pytest.mark.parametrize("name", ["batch", "N", None])
def test_rows_that_were_traced_together_and_mix_are_refused(name):
    with pytest.raises(ValidationError, match="the ReduceMean node 'm' works across the 2 rows") as caught:
        freed(*traced(CENTRED, rows=2), name=name)
    assert ("such as 'seq'" in str(caught.value)) is (name != "batch")


def test_a_set_of_points_is_no_batch():
    result = freed(*traced(CENTRED, rows=2), name="points")
    assert types(result)["y"] == "float[points,3]"
    assert not keeps_rows_apart(result)


def test_independent_rows_are_a_batch_under_any_name():
    subject, axes = traced("(float[B,2,3] x) => (y) { y = Reshape(x, i2_m1) }", rows=2)
    require_rows(subject, axes, freed(subject, axes, name="images"))


@pytest.mark.parametrize(("name", "is_refused"), [("n", False), ("batch", True)])
def test_a_vector_of_several_numbers_is_a_batch_only_if_it_is_called_one(name, is_refused):
    subject = traced("(float[B] x) => (y) { y = Softmax(x) }", rows=4)
    if is_refused:
        with pytest.raises(ValidationError, match="Softmax"):
            freed(*subject, name=name)
    else:
        assert types(freed(*subject, name=name))["y"] == "float[n]"


def test_traced_rows_that_have_numbers_of_their_own_are_refused():
    subject = traced("(float[B,3] x) => (y) { [shift] y = Add(x, w2x3) }", rows=2)
    with pytest.raises(ValidationError, match="the traced rows are not alike in the Add node 'shift'"):
        freed(*subject)


def test_rows_that_were_traced_together_are_refused_though_made_up_ones_do_not_mix():
    nodes = "c = IsNaN(x) h = Where(c, w1, x) [mean] m = ReduceMean(h) y = Where(c, m, x)"
    with pytest.raises(ValidationError, match="the ReduceMean node 'mean' works across the 2 rows"):
        freed(*traced(f"(float[B,3] x) => (y) {{ {nodes} }}", rows=2))


SELECTED = "c = Greater(x, w1) where = NonZero(c) k = Transpose(where) h = GatherND(x, k)"


@pytest.mark.parametrize("length", ["4", "seq"])
@pytest.mark.parametrize(
    "nodes",
    [
        f"{SELECTED} m = Neg(h) t = ScatterND(x, k, m) y = MatMul(t, w3x2)",
        f"{SELECTED} other = Neg(x) m = ReduceSum(h) y = Add(other, m)",
        f"{SELECTED} m = ReduceSum(h) t = Sub(h, m) u = ScatterND(x, k, t) y = Mul(u, m)",
        f"{SELECTED} m = ReduceSum(h) t = Less(x, m) u = NonZero(t) v = Size(u) "
        "z = Cast<to=1>(v) y = Mul(x, z)",
        f"{SELECTED} t = Cast<to=7>(c) u = Flatten(t) count = ReduceSum(u, i1) size = Reshape(count, i1) "
        "m = Expand(w1, size) v = ScatterND(x, k, m) y = Mul(v, v)",
    ],
    ids=["assigned", "summed", "read twice", "two regions", "two beginnings"],
)
def test_a_part_in_which_rows_have_shapes_of_their_own_runs_row_by_row(nodes, length):
    subject, axes = traced(f"(float[B,{length},3] x) => (y) {{ {nodes} }}")
    result = freed(subject, axes)
    require_rows(subject, axes, result)
    assert {"MatMul", "Add", "Mul"} & {node.op_type for node in result.graph.node}


@pytest.mark.parametrize("nodes", ["y = Squeeze(x)", "h = Squeeze(x) y = ReduceSum<keepdims=0>(h, im1)"])
def test_a_graph_that_squeezes_a_free_size_away_needs_a_range_without_1(nodes):
    subject, axes = traced(f"(float[B,seq,3] x) => (float[] y) {{ {nodes} }}")
    with pytest.raises(ValidationError, match="other ranks where seq is 1; state a range from 2"):
        freed(subject, axes)
    require_rows(subject, axes, freed(subject, axes, ranges={"seq": (2, None)}), "new")


def test_an_open_axis_of_an_output_gets_no_name_that_only_short_calls_bear_out():
    subject = traced("(float[B,seq] x) => (float[1,kept] y) { y = Slice(x, i0, i512, i1) }")
    assert types(freed(*subject))["y"] == "float[batch,kept]"


def test_another_fixed_size_is_reached_in_two_edits():
    subject, axes = traced("(float[B,2,3] x) => (float[1,6] y) { y = Reshape(x, i1_6) }")
    with pytest.raises(ValidationError, match="free the axis under a name first"):
        edit(subject, dims={"x[0]": 4})
    assert types(edit(freed(subject, axes), dims={"batch": 4}))["y"] == "float[4,6]"


def test_an_input_that_is_not_freed_is_shared_by_the_rows():
    subject, axes = traced("(float[B,2] x, float[1,3] z) => (y) { y = Concat<axis=1>(x, z) }")
    result = freed(subject, axes)
    require_rows(subject, axes, result)
    assert checked_types(result) == {"x": "float[batch,2]", "z": "float[1,3]", "y": "float[batch,5]"}


def test_an_input_that_had_the_name_before_joins_the_batch():
    subject, axes = traced(
        "(float[B,2] x, float[batch,3] z) => (y) { h = Concat<axis=1>(x, z) y = Reshape(h, i1_5) }"
    )
    call = {"x": X[:, :2], "z": X}
    assert bare(freed(subject, axes), call)["y"].tolist() == np.hstack([X[:, :2], X]).tolist()


def test_two_batches_are_freed_one_after_the_other():
    subject, _ = traced(
        "(float[1,3] a, float[1,3] b) => (y) { k = Reshape(b, i1_3) h = Transpose(k) y = MatMul(a, h) }"
    )
    result = edit(subject, dims={"a[0]": "images", "b[0]": "texts"}, inputs={"a": X, "b": X})
    assert bare(result, {"a": X, "b": X[:1]})["y"].tolist() == (X @ X[:1].T).tolist()
    assert bare(result, {"a": X[:1], "b": X})["y"].tolist() == (X[:1] @ X.T).tolist()
    assert types(result)["y"] == "float[images,texts]"


def test_a_batch_is_freed_together_with_other_changes():
    subject, _ = traced(
        "(float[1,2,3] x) => (float[1,2,1] y) { h = ReduceMax(x, i2) y = Reshape(h, i1_m1_1) }"
    )
    result = edit(subject, rename={"x": "z"}, types={"z": "double[batch,seq,3]"}, ranges={"batch": (2, 8)})
    assert checked_types(result) == {"z": "double[batch,seq,3]", "y": "float[batch,seq,1]"}
    assert bare(result, {"z": X.astype(float)[:, None]})["y"].tolist() == [[[3]], [[5]]]


@pytest.mark.parametrize("rows", [1, 8])
def test_a_batch_that_is_declared_free_and_works_at_one_size_is_rewritten(rows):
    subject, _ = traced(f"(float[n,2,3] x) => (y) {{ y = Reshape(x, i{rows}_6) }}")
    result = edit(subject, dims={"x[0]": "batch"})
    assert bare(result, {"x": np.ones((3, 2, 3), np.float32)})["y"].shape == (3, 6)
    assert types(result) == {"x": "float[batch,2,3]", "y": "float[batch,6]"}


@pytest.mark.parametrize(
    ("graph", "dims"),
    [
        (CENTRED.replace("B", "n"), {"x[0]": "batch"}),
        ("(float[n,3] x) => (y) { y = Reshape(x, i1_3) }", {"n": "batch"}),
    ],
    ids=["it works", "only renamed"],
)
def test_any_other_free_batch_keeps_its_graph(graph, dims):
    subject, _ = traced(graph)
    assert edit(subject, dims=dims).graph.node == subject.graph.node


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("inputs", "nodes", "declared"),
    [
        ("float[B,2,3] x", "y = Reshape(x, i3_2)", 'float["3*batch",2]'),
        ("float[B,2,3] x", "y = Transpose(x)", "float[3,2,batch]"),
        ("float[B,1,3] x", "y = Squeeze(x)", "float[batch,3]"),
        ("float[B,1] x", "y = Squeeze(x)", "float[batch]"),
        ("float[1,B,3] x", "h = Reshape(x, i1_3) y = Reshape(h, i1_1_3)", "float[1,batch,3]"),
        ("float[B,3] x", "y = Reshape(x, i1_1_3)", "float[batch,1,3]"),
    ],
)
def test_an_output_is_declared_with_its_rows(inputs, nodes, declared, verify):
    subject = traced(f"({inputs}) => (float[7] y) {{ {nodes} }}")
    assert checked_types(freed(*subject, verify=verify))["y"] == declared


@pytest.mark.parametrize(
    ("was", "nodes", "declared"),
    [
        ("float[1,seq,3]", "y = Neg(x)", "float[batch,seq,3]"),
        ("float[seq,3]", "y = Squeeze(x, i0)", "float[batch,seq,3]"),
        ("float[seq,3]", "y = Reshape(x, im1_3)", "float[?,3]"),
        ("float[7]", "y = Neg(x)", "float[batch,?,?]"),
    ],
)
def test_beside_a_free_size_an_unverified_output_keeps_what_it_declared(was, nodes, declared):
    subject = traced(f"(float[B,seq,3] x) => ({was} y) {{ {nodes} }}")
    assert types(freed(*subject, verify=False))["y"] == declared


def test_the_user_can_pick_the_axis_of_an_output():
    subject, axes = traced("(float[B,3] x) => (float[1,1,3] y) { y = Reshape(x, i1_1_3) }")
    result = edit(subject, dims={"x[0]": "batch", "y[1]": "batch"})
    require_rows(subject, axes, result, 1)
    with pytest.raises(ValidationError, match="y: expected batch on axis 2"):
        edit(subject, dims={"x[0]": "batch", "y[2]": "batch"})


def test_an_output_that_a_later_node_reads_keeps_its_name_when_it_is_moved():
    subject, axes = traced("(float[B,1,3] x) => (float[3] y, z) { y = Squeeze(x) z = Unsqueeze(y, i0) }")
    require_rows(subject, axes, freed(subject, axes), {"y": "new", "z": 0})


SELECTING = "(float[B,3] x) => (int64[2,?] y) { [select] y = NonZero(x) }"


@pytest.mark.parametrize(
    ("graph", "opset", "cause"),
    [
        (SELECTING, 18, "the NonZero node 'select' gives a shape that depends on the values of a row"),
        (
            "(float[B,3] x, int64[B] k) => (y) { y = Slice(x, i0, k, i1) }",
            18,
            "the Slice node 'y' gives a shape",
        ),
        ("(float[B,3] x) => (y) { y = ReduceMax(x) }", 8, "the ReduceMax node 'y' takes one row at a time"),
        (
            "(float[B,3] x) => (y) { q = SequenceConstruct(x, x) y = ConcatFromSequence<axis=0>(q) }",
            18,
            "the ConcatFromSequence node 'y' needs the rows of a sequence on another axis",
        ),
    ],
)
def test_the_node_that_cannot_take_rows_is_named(graph, opset, cause):
    with pytest.raises(ValidationError, match=cause):
        freed(*traced(graph, opset=opset))


def test_unverified_such_a_batch_is_only_declared():
    subject, axes = traced(SELECTING)
    with pytest.warns(SignatureWarning, match="only declared.*'select'"):
        result = freed(subject, axes, verify=False)
    assert result.graph.node == subject.graph.node
    assert types(result)["x"] == "float[batch,3]"


def test_a_wrong_rule_is_caught_by_the_rows(monkeypatch):
    monkeypatch.setitem(_labels._RULES, "ReduceMean", _labels._RULES["Neg"])
    subject = traced("(float[B,3] x) => (y) { m = ReduceMean(x, i0) y = Sub(x, m) }")
    with pytest.raises(ValidationError, match="gives another 'y' than the original"):
        freed(*subject)


def test_outputs_that_show_nothing_verify_no_batch():
    subject = traced("(float[B,3] x) => (y) { h = Abs(x) k = Neg(h) m = Sub(k, h) t = Log(m) y = Mul(t, t) }")
    subject[0].graph.node[-1].op_type = "Sub"
    with pytest.raises(ValidationError, match="gave nothing to compare in 'y'"):
        freed(*subject)


PICKY = "(string[B,1] x) => (y) { h = Cast<to=1>(x) y = Reshape(h, i1) }"


def test_a_real_call_of_one_row_frees_a_model_that_refuses_made_up_ones():
    with pytest.raises(ValidationError, match="an original that runs on these inputs"):
        freed(*traced(PICKY))
    result = freed(*traced(PICKY), inputs={"x": [["1.5"]]})
    assert bare(result, {"x": np.array([["1"], ["2"]], object)})["y"].tolist() == [1, 2]


def test_a_real_call_needs_a_row():
    with pytest.raises(ValidationError, match="x: expected a call with at least one row"):
        freed(*traced(PICKY), inputs={"x": np.empty((0, 1), object)})
