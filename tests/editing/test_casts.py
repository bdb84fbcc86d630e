"""A cast at the boundary is refused if the new type cannot hold the values."""

import numpy as np
import onnx
import pytest

from onnxbind import ValidationError
from onnxbind.editing import edit
from tests.editing.models import IRIS, edited, types
from tests.sessions.models import model


def with_table(rows, graph):
    subject = model(graph)
    subject.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((rows, 1), np.float32), "table"))
    return subject


def embedding(words):
    return with_table(words, "g(int64[n] ids) => (float[n,1] y) { y = Gather(table, ids) }")


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(("narrow", "most"), [("int8", 128), ("uint8", 256), ("float16", 2049)])
def test_token_ids_must_fit_up_to_the_last(narrow, most, verify):
    assert types(edit(embedding(most), types={"ids": narrow}, verify=verify))["ids"] == f"{narrow}[n]"
    for words in (most + 1, most + 2):
        with pytest.raises(
            ValidationError, match=f"ids: expected a type that holds its values, got {narrow}"
        ):
            edit(embedding(words), types={"ids": narrow}, rename={"y": "z"}, verify=verify)


@pytest.mark.parametrize("stated", [{"ranges": {"ids": (0, 99)}}, {"categories": {"ids": [1, 99]}}])
def test_ids_may_be_narrowed_to_what_is_stated(stated):
    assert types(edit(embedding(999), types={"ids": "int8"}, **stated))["ids"] == "int8[n]"


@pytest.mark.parametrize("ends", [(0, 256), (-1, 255), (0.5, 9)])
def test_a_stated_range_must_fit(ends):
    graph = "g(float[n] x) => (float[n] y) { y = Neg(x) }"
    assert types(edited(graph, types={"x": "uint8"}, ranges={"x": (0, 255)}))["x"] == "uint8[n]"
    with pytest.raises(ValidationError, match="x: expected a type that holds its values"):
        edited(graph, types={"x": "uint8"}, ranges={"x": ends})


def test_the_categories_that_an_encoder_knows_must_fit():
    graph = "g(int64[n] x) => (float[n,2] y) {{ y = ai.onnx.ml.OneHotEncoder<cats_int64s=[1, {}]>(x) }}"
    assert types(edited(graph.format(127), types={"x": "int8"}))["x"] == "int8[n]"
    with pytest.raises(ValidationError, match="128 is outside the range of int8"):
        edited(graph.format(128), rename={"x": "code"}, types={"code": "int8"})


@pytest.mark.parametrize("node", ["y = ArgMax<axis=1>(x)", "top, i = TopK(x, k) y = Identity(i)"])
def test_an_index_must_fit_though_no_call_reaches_the_last(node):
    graph = "g(float[n,{}] x) => (int64[n,1] y) <int64[1] k = {{1}}> {{ {} }}"
    assert types(edited(graph.format(128, node), types={"y": "int8"}))["y"] == "int8[n,1]"
    with pytest.raises(ValidationError, match="128 is outside the range of int8"):
        edited(graph.format(129, node), types={"y": "int8"}, verify=False)


def test_the_scores_of_a_topk_are_no_indices():
    graph = "g(int64[n,999] x) => (int64[n,1] y) <int64[1] k = {1}> { y, i = TopK(x, k) }"
    assert types(edited(graph, types={"y": "int8"}, ranges={"x": (0, 9)}))["y"] == "int8[n,1]"


def test_the_labels_of_a_classifier_must_fit():
    graph = """g(float[n,1] x) => (int64[n] y, float[n,2] p) {{ y, p = ai.onnx.ml.LinearClassifier<
        classlabels_ints=[0, {}], coefficients=[1.0, 0.0], intercepts=[0.0, -1e9]>(x) }}"""
    assert types(edited(graph.format(255), types={"y": "uint8"}))["y"] == "uint8[n]"
    assert types(edited(graph.format(70000), types={"p": "double"}))["p"] == "double[n,2]"
    with pytest.raises(ValidationError, match="256 is outside the range of uint8"):
        edited(graph.format(256), types={"y": "uint8"})


def scaled(factor):
    return f"g(float[n,3] x) => (float[n,3] y) <float f = {{{factor}}}> {{ h = Sigmoid(x) y = Mul(h, f) }}"


@pytest.mark.parametrize(
    ("factor", "narrow", "cause"),
    [
        ("1e5", "float16", "outside the range of float16"),
        ("1e-5", "float16", "too small to keep its digits"),
        ("1.0", "int32", "not a whole number"),
    ],
)
def test_what_an_output_returns_must_fit(factor, narrow, cause):
    with pytest.raises(
        ValidationError, match=f"y: expected a type that holds its values, got {narrow}; .*{cause}"
    ):
        edited(scaled(factor), types={"y": narrow})


@pytest.mark.parametrize("factor", ["6e4", "1e-4", "0.0"])
def test_a_float_may_be_rounded(factor):
    assert types(edited(scaled(factor), types={"y": "float16"}))["y"] == "float16[n,3]"


def test_whole_floats_and_integers_go_into_one_another_and_into_text():
    rounded = "g(float[n] x) => (float[n] y) { y = Round(x) }"
    assert types(edited(rounded, types={"y": "int32"}))["y"] == "int32[n]"
    counted = "g(float[n,3] x) => (int64[n,1] y) { y = ArgMax<axis=1>(x) }"
    assert types(edited(counted, types={"y": "float16"}))["y"] == "float16[n,1]"
    assert types(edited(counted, types={"y": "string"}))["y"] == "string[n,1]"


def test_probabilities_without_their_zipmap_are_no_integers():
    with pytest.raises(ValidationError, match="not a whole number"):
        edit(IRIS, no_zipmap=True, types={"output_probability": "uint8"})


@pytest.mark.parametrize(
    "nodes",
    [
        "h = Add(one, ids)",
        "h = Concat<axis=0>(one, ids)",
        "c = Less(ids, one) h = Where(c, one, ids)",
        "h = Slice(ids, one, nine)",
    ],
)
def test_ids_must_fit_a_table_that_they_reach_on_any_way(nodes):
    graph = f"""g(int64[n] ids) => (float[?,1] y) <int64[1] one = {{1}}, int64[1] nine = {{9}}> {{
        {nodes} y = Gather(table, h) }}"""
    assert types(edit(with_table(128, graph), types={"ids": "int8"}, verify=False))["ids"] == "int8[n]"
    with pytest.raises(ValidationError, match="128 is outside the range of int8"):
        edit(with_table(129, graph), types={"ids": "int8"}, verify=False)


@pytest.mark.parametrize("nodes", ["h = CumSum(mask, zero)", "c = Cast<to=9>(mask) h = Where(c, zero, zero)"])
def test_a_mask_need_not_fit_the_table_of_positions(nodes):
    graph = f"g(int64[n] mask) => (float[n,1] y) <int64 zero = {{0}}> {{ {nodes} y = Gather(table, h) }}"
    assert types(edit(with_table(512, graph), types={"mask": "bool"}, verify=False))["mask"] == "bool[n]"


@pytest.mark.parametrize("searched", ["h = Neg(x)", "h = com.microsoft.Gelu(x)"])
def test_an_index_into_a_free_axis_needs_a_wide_type(searched):
    graph = f"g(float[seq] x) => (float[1] y) {{ {searched} i = ArgMax(h) y = Cast<to=1>(i) }}"
    assert types(edited(graph, types={"y": "int32"}))["y"] == "int32[1]"
    with pytest.raises(ValidationError, match="outside the range of int16"):
        edited(graph, types={"y": "int16"})


def test_a_stated_range_bounds_such_an_index():
    graph = "g(float[seq] x) => (int64[1] y) { y = ArgMax(x) }"
    assert types(edited(graph, types={"y": "uint8"}, ranges={"seq": (1, 256)}))["y"] == "uint8[1]"
    with pytest.raises(ValidationError, match="256 is outside the range of uint8"):
        edited(graph, types={"y": "uint8"}, ranges={"seq": (1, 257)})


def test_numbers_as_text_need_a_real_call():
    graph = "g(int64[1] x) => (int64[1] y) { y = Neg(x) }"
    with pytest.raises(ValidationError, match="give inputs that work"):
        edited(graph, types={"x": "string"})
    assert types(edited(graph, types={"x": "string"}, inputs={"x": ["7"]}))["x"] == "string[1]"
