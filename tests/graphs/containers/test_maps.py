"""The operators that know maps, rewritten to do what onnxruntime's kernels do."""

import onnx
import pytest

from onnxbind import Session
from onnxbind.values import pack_inputs
from tests.graphs.containers.lowering import (
    assert_keeps_meaning,
    counted,
    declared,
    lowered,
    model,
    signature_of,
    through_tensors,
)
from tests.small_graphs import runs, runtime

VECTORIZE = 'DictVectorizer<string_vocabulary = ["b", "a"]>'
ZIP = 'ZipMap<classlabels_strings = ["b", "a"]>'


def zipping(labels, key="string", shape="[n,?]", opset=17):
    kind = "strings" if key == "string" else "int64s"
    node = f"y = ZipMap<classlabels_{kind} = {labels}>(x)"
    return model(f"g (float{shape} x) => (seq(map({key}, float)) y) {{ {node} }}", opset)


@pytest.mark.parametrize("opset", [0, 1, 9, 17])
@pytest.mark.parametrize(
    ("labels", "key"), [('["é", "b", "B"]', "string"), ("[7, -1, 3]", "int64"), ("[7, 3, 7]", "int64")]
)
def test_a_zipmap_gives_the_same_maps_in_the_same_order(labels, key, opset):
    original = zipping(labels, key, opset=opset)
    assert_keeps_meaning(original, {"x": counted(0, 3)})
    feeds = {"x": counted(2, 3)}
    assert repr(through_tensors(lowered(original), feeds)["y"]) == repr(Session(original).run(feeds)["y"])


@pytest.mark.parametrize("opset", [9, 17])
def test_a_zipmap_of_a_vector(opset):
    assert_keeps_meaning(zipping('["b", "a"]', shape="[2]", opset=opset), {"x": counted(2)})


def test_a_zipmap_of_any_rank():
    original = zipping('["b", "a"]', shape="[]")
    for scores in (counted(2), counted(3, 2)):
        expected = Session(original).run({"x": scores})["y"]
        assert through_tensors(lowered(original), {"x": scores})["y"] == expected


def test_a_zipmap_becomes_its_matrix_with_labels():
    original = zipping('["b", "a"]')
    signature = signature_of(original)
    assert declared(signature.outputs) == {"y": "float[?,2]"}
    assert signature.constraints.labels == {"y": ("b", "a")}
    assert len(lowered(original).graph.node) == 1


def test_a_label_that_is_not_utf8():
    original = zipping('["b", "a"]')
    original.graph.node[0].attribute[0].strings[0] = b"\xff"
    assert through_tensors(lowered(original), {"x": [[1, 2]]})["y"] == [{"a": 2.0, b"\xff": 1.0}]


def test_a_zipmap_behind_identity_and_returned_twice():
    original = model(f"""g (float[n,2] x) => (seq(map(string, float)) y, seq(map(string, float)) z) {{
        maps = {ZIP}(x); y = Identity(maps); z = Identity(y)
    }}""")
    rows = [{"b": 1.0, "a": 2.0}]
    assert through_tensors(lowered(original), {"x": [[1, 2]]}) == {"y": rows, "z": rows}


@pytest.mark.parametrize("opset", [0, 8, 9, 10, 11, 21])
@pytest.mark.parametrize(
    ("key", "element"),
    [(key, element) for key in ("string", "int64") for element in ("float", "double")]
    + [("string", "int64"), ("int64", "string")],
)
def test_a_dictvectorizer_with_missing_unknown_and_repeated_keys(key, element, opset):
    words = ["b", "", "b", "é", "unknown"] if key == "string" else [2**63 - 1, -5, 2**63 - 1, 0, 2**63 - 2]
    original = model(f"g (map({key}, {element}) x) => ({element}[1,4] y) {{ y = DictVectorizer(x) }}", opset)
    original.graph.node[0].attribute.append(onnx.helper.make_attribute(f"{key}_vocabulary", words[:4]))
    kind = str if element == "string" else int
    full = {word: kind(place + 1) for place, word in enumerate(words[::-1])}
    assert_keeps_meaning(original, {"x": full}, {"x": {words[1]: kind(9)}}, {"x": {}})


def test_a_dictvectorizer_whose_values_are_declared_as_vectors():
    original = model(f"g (map(string, float[?]) x) => (float[1,2] y) {{ y = {VECTORIZE}(x) }}")
    assert through_tensors(lowered(original), {"x": {"a": [3]}})["y"].tolist() == [[0, 3]]


def test_a_large_vocabulary():
    original = model("g (map(string, float[1]) x) => (float[1,?] y) { y = DictVectorizer(x) }")
    words = [f"word {number}" for number in range(100_000)]
    original.graph.node[0].attribute.append(onnx.helper.make_attribute("string_vocabulary", words))
    feeds = {"x": dict(zip(words[::-1], range(len(words)), strict=True))}
    assert through_tensors(lowered(original), feeds)["y"].tolist() == [list(range(len(words)))[::-1]]


def casting(element, target, form, after="y = Identity(row)", result=None):
    attributes = f'cast_to = "TO_{target.upper()}", map_form = "{form}", max_map = 4'
    nodes = f"row = CastMap<{attributes}>(x); {after}"
    return model(f"g (map(int64, {element}) x) => ({result or target}[1,?] y) {{ {nodes} }}")


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize(
    ("element", "target"),
    [("float", "float"), ("float", "int64"), ("string", "float"), ("string", "int64"), ("string", "string")],
)
def test_a_castmap_with_gaps_and_keys_past_its_end(element, target, form):
    kind = str if element == "string" else float
    given = {9: kind(1.5), 3: kind(-2.75), 4: kind(7), 1: kind(0.1)}
    assert_keeps_meaning(casting(element, target, form), {"x": given}, {"x": {}})


@pytest.mark.parametrize(("form", "works"), [("DENSE", True), ("SPARSE", False)])
def test_a_negative_key_fails_where_it_failed_before(form, works):
    original = casting("float", "float", form)
    feeds = {"x": {-1: 1.0, 2: 3.0}}
    assert runs(runtime(original), feeds) is works
    assert runs(runtime(lowered(original)), pack_inputs(signature_of(original), feeds)) is works


@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
@pytest.mark.parametrize(("code", "result"), [(1, "float"), (11, "double")])
def test_numbers_that_a_castmap_writes_and_a_cast_reads_back(code, result, form):
    original = casting("float", "string", form, f"y = Cast<to = {code}>(row)", result)
    numbers = [0.12345678, -1e-9, 3e38, 0.0078125, 123456.789]
    assert_keeps_meaning(original, *({"x": {2: number}} for number in numbers))


def test_a_map_that_is_read_in_branches_and_functions_and_returned():
    original = model(f"""
        g (map(string, float) x, bool flag) => (float[1,2] y, map(string, float) x) {{
            y = If(flag) <
                then_branch = a () => (float[1,2] direct) {{ direct = {VECTORIZE}(x) }},
                else_branch = b () => (float[1,2] called) {{ called = local.Outer(x) }}
            >
        }}
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Outer (m) => (negated) {{ row = local.Inner<words = ["a", "c"]>(m); negated = Neg(row) }}
        <domain: "local", opset_import: ["ai.onnx.ml": 1]>
        Inner <words> (m) => (row) {{ row = DictVectorizer<string_vocabulary: strings = @words>(m) }}
    """)
    result = lowered(original)
    given = {"c": 1.0, "a": 2.0}
    assert through_tensors(result, {"x": given, "flag": True})["y"].tolist() == [[0, 2]]
    assert through_tensors(result, {"x": given, "flag": False})["y"].tolist() == [[-2, -1]]
    assert through_tensors(result, {"x": given, "flag": False})["x"] == given
    assert len(result.functions) == 0


def test_a_zipmap_in_a_function_of_a_model_that_lacks_its_import():
    original = model(f"""
        g (float[n,2] x) => (seq(map(string, float)) y) {{ y = local.Zip(x) }}
        <domain: "local", opset_import: ["ai.onnx.ml": 1]>
        Zip (m) => (maps) {{ unit = ai.onnx.ml.Normalizer<norm = "MAX">(m); maps = {ZIP}(unit) }}
    """)
    del original.opset_import[1]
    result = lowered(original)
    onnx.checker.check_model(result)
    assert through_tensors(result, {"x": [[1, 2]]})["y"] == [{"b": 0.5, "a": 1.0}]


def test_a_map_behind_identity():
    original = model(f"g (map(string, float) x) => (float[1,2] y) {{ m = Identity(x); y = {VECTORIZE}(m) }}")
    assert through_tensors(lowered(original), {"x": {"a": 3}})["y"].tolist() == [[0, 3]]


def test_a_returned_map_is_in_the_order_of_the_runtime():
    original = model("g (map(string, float) x) => (map(string, float) x) {}")
    feeds = {"x": {"é": 1.0, "b": 2.0, "B": 3.0}}
    assert list(through_tensors(lowered(original), feeds)["x"]) == list(Session(original).run(feeds)["x"])
