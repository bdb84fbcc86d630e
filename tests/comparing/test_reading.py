"""What is read from two graphs before any call, and from the outputs after them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxbind.comparing._made_up._amounts import restricted_integers, sizing_values, stored_examples
from onnxbind.comparing._made_up._response import responds
from onnxbind.comparing._made_up._unseen import changed_rows, unseen_changes
from onnxbind.comparing._measure import Outline
from tests.comparing.models import texts
from tests.sessions.models import model


def graph(nodes):
    return model(f"g(int64[n] x, float[n,2] data) => (float[] y) {{ {nodes} }}")


@pytest.mark.parametrize(
    ("nodes", "is_sizing"),
    [
        ("y = Expand(data, x)", True),
        ("more = Add(x, x) y = ConstantOfShape(more)", True),
        ("size = Shape(x) y = ConstantOfShape(size)", False),
        ("size = Shape(data) y = Expand(x, size)", False),
    ],
)
def test_which_values_may_set_a_size(nodes, is_sizing):
    assert ("x" in sizing_values(graph(nodes).graph)) == is_sizing


@pytest.mark.parametrize(
    ("nodes", "is_restricted"),
    [
        ("y = Gather(data, x)", True),
        ("y = Div(x, x)", True),
        ("y = CumSum(data, x)", True),
        ("more = com.microsoft.Unknown(x) y = Cast<to=1>(more)", True),
        ("same = com.microsoft.Unknown() both = Max(x, same) y = Gather(data, both)", True),
        ("size = Shape(x) y = Gather(data, size)", False),
        ("amount = Cast<to=1>(x) y = Exp(amount)", False),
        ("more = Add(x, x) y = Cast<to=1>(more)", False),
    ],
)
def test_which_integers_cannot_be_any_number(nodes, is_restricted):
    assert ("x" in restricted_integers(Outline(graph(nodes)))) == is_restricted


@pytest.mark.parametrize(
    ("node", "names"),
    [
        ("com.microsoft.CDist(data, rows)", ["data"]),
        ("com.microsoft.CDist(data, wider)", []),
        ("com.microsoft.CDist(data, data)", []),
        ("Add(data, rows)", []),
    ],
)
def test_which_inputs_have_examples(node, names):
    rows = "rows = Constant<value = float[1,2] {1, 2}>() wider = Constant<value = float[1,3] {1, 2, 3}>()"
    assert list(stored_examples(graph(f"{rows} y = {node}").graph)) == names


def with_table(rows, node="Gather(table, x)", name="table", dtype=np.float32):
    result = graph(f"y = {node}")
    result.graph.initializer.append(numpy_helper.from_array(np.array(rows, dtype), name))
    return result


def test_the_rows_of_a_table_that_differ():
    assert changed_rows(with_table([[1], [2], [3]]), with_table([[1], [2.5], [3]]))["x"].tolist() == [1]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (with_table([[1, 2]]), with_table([[1, 2.00001]])),
        (with_table([[1, 2]]), with_table([[1, 2], [3, 4]])),
        (with_table([[1, 2]]), with_table([[1, 3]], dtype=np.float16)),
        (with_table([[1, 2]]), with_table([[1, 3]], name="other")),
        (with_table([[1, 2]], "Gather<axis=1>(table, x)"), with_table([[1, 3]])),
        (with_table([[1, 2]], "Add(table, x)"), with_table([[1, 3]])),
    ],
    ids=["rounding", "shape", "type", "name", "columns", "no lookup"],
)
def test_tables_that_name_no_row(ours, theirs):
    assert changed_rows(ours, theirs) == {}


@pytest.mark.parametrize("side", [0, 1])
def test_a_table_in_external_data_is_not_read(side):
    models = [with_table([[1, 2]]), with_table([[1, 3]])]
    onnx.external_data_helper.set_external_data(models[side].graph.initializer[0], "absent.data")
    assert changed_rows(*models) == {}
    assert unseen_changes(*models, are_equal=True) == []


@pytest.mark.parametrize(
    ("nodes", "ours", "theirs", "counts"),
    [
        ("y = LeakyRelu<alpha={}>(data)", 0.1, 0.2, False),
        ('y = Gelu<approximate="{}">(data)', "none", "tanh", True),
        ("table = Constant<value_floats=[{}]>() y = Gather(table, x)", 0.1, 0.2, True),
        ("table = Constant<value_floats=[0.5{}]>() y = Gather(table, x)", "", ", 0.5", True),
        ("y = ai.onnx.ml.TreeEnsembleRegressor<nodes_values=[{}]>(data)", "1.0, 2.0", "2.0, 1.0", True),
        ("y = ai.onnx.ml.OneHotEncoder<cats_int64s=[{}]>(x)", "1, 2", "2, 1", False),
        ("end = Constant<value_ints=[{}]>() y = Slice(data, x, end)", 2**31 - 2, 2**31 - 1, True),
    ],
)
def test_which_changes_count_where_the_outputs_differ_by_rounding(nodes, ours, theirs, counts):
    found = unseen_changes(graph(nodes.format(ours)), graph(nodes.format(theirs)), are_equal=False)
    assert found == (["y"] if counts else [])


def test_a_new_order_of_many_categories_counts():
    def encoding(codes):
        return graph(f"y = ai.onnx.ml.OneHotEncoder<cats_int64s={list(codes)}>(x)")

    assert unseen_changes(encoding(range(600)), encoding(reversed(range(600))), are_equal=True) == ["y"]


def test_models_that_are_wired_in_other_ways_are_not_read_side_by_side():
    ours = graph("y = LeakyRelu<alpha=0.1>(data)")
    assert unseen_changes(ours, graph("y = Elu<alpha=0.2>(data)"), are_equal=True) == []


NAN = np.float32([np.nan])


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (np.float32([1, 2]), np.float32([2, 1]), True),
        (np.int64([2**60]), np.int64([2**60 + 1]), True),
        (np.float32([1]), np.float32([1, 1.00001]), False),
        (np.float32([1]), np.float32([1, 2]), True),
        (np.float32([1]), NAN, False),
        (np.float32([]), np.float32([1]), False),
        (texts("a"), texts("a", "a"), False),
        (texts("a"), texts("b"), True),
        ([texts("a")], [texts("b")], True),
        ({1: "a"}, {1: "b"}, True),
        ([{"a": 0.5}], [{"a": 0.5}, {"a": 0.5}], False),
    ],
)
def test_an_output_answers_if_it_differs_in_more_than_its_number_of_rows(one, other, expected):
    assert responds([{"y": one}, {"y": other}]) == expected
