"""What lowering does to the model as a whole: names, constraints, weights and refusals."""

import json

import onnx
import pytest

from onnxbind import UnsupportedError
from onnxbind.graphs import lower_containers, state_constraints
from onnxbind.typeinfo import Constraints, Signature
from onnxbind.values import original_signature, sample
from tests.graphs.containers.lowering import (
    assert_keeps_meaning,
    counted,
    declared,
    lowered,
    model,
    signature_of,
    through_tensors,
)
from tests.in_process import workers_in_process  # noqa: F401
from tests.paths import EXPORTED_MODELS
from tests.small_graphs import runs, runtime

MIXED = """g (float[n] a, seq(int64[k]) s, map(string, float) m, optional(float[n,3]) o, string[?,2] z)
    => (float[n] b, int64 count, float[1,2] row, bool has, optional(float[n,3]) wrapped) {
    b = Neg(a); count = SequenceLength(s); has = OptionalHasElement(o)
    row = DictVectorizer<string_vocabulary = ["x", "y"]>(m)
    wrapped = Optional<type: type_proto = float[n,3]>()
}"""


def test_the_tensors_stand_where_their_container_stood():
    signature = signature_of(model(MIXED))
    assert list(declared(signature.inputs).items()) == [
        ("a", "float[n]"),
        ("s.values", "int64[?]"),
        ("s.shapes", "int64[?,?]"),
        ("m.keys", "string[m_count]"),
        ("m.values", "float[m_count]"),
        ("o.item", "float[o_count,n,3]"),
        ("z", "string[?,2]"),
    ]
    assert str(signature.outputs["wrapped.item"]) == "float[?,?,3]"


def test_a_model_without_containers_is_left_alone():
    original = model("g (float[n] x) => (float[n] y) { s = SplitToSequence(x); y = ConcatFromSequence(s) }")
    assert lowered(original) == original
    assert original_signature(Signature.from_model(original)) is None


def test_lowering_twice_changes_nothing():
    once = lowered(model(MIXED))
    assert lowered(once) == once


def test_names_that_are_taken():
    original = model("""g (seq(float[?]) x, float[m_count] "x.values", map(int64, float) m)
        => (seq(float[?]) y, float[1,?] "y.shapes") {
        ["containers/flatten/Loop"] "x.shapes" = Neg("x.values")
        y = SequenceInsert(x, "x.shapes"); "y.shapes" = CastMap(m)
    }""")
    assert declared(signature_of(original).inputs) == {
        "x.values_1": "float[?]",
        "x.shapes_1": "int64[?,?]",
        "x.values": "float[m_count]",
        "m.keys": "int64[m_count_1]",
        "m.values": "float[m_count_1]",
    }
    assert_keeps_meaning(original, {"x": [counted(1)], "x.values": counted(2), "m": {1: 2.0}})


def test_a_name_that_only_a_stale_declaration_has():
    original = model('g (float[n] x) => (seq(float[1]) y) <string[2] "y.values"> { y = SplitToSequence(x) }')
    assert list(signature_of(original).outputs) == ["y.values_1", "y.shapes"]


def test_a_name_that_looks_like_arithmetic_gives_a_plain_dimension():
    original = model('g (map(int64, float) "2-a") => (float[1,?] y) { y = CastMap("2-a") }')
    assert signature_of(original).inputs["2-a.keys"].shape == ("_2_a_count",)


def test_an_overridable_input_is_passed_on_when_it_is_given():
    original = model(
        "g (seq(float[?]) x, float[1] w) => (seq(float[?]) y) <float[1] w = {5}> { y = SequenceInsert(x, w) }"
    )
    assert_keeps_meaning(original, {"x": []}, {"x": [], "w": [7]})


STATED = Constraints(
    ranges={"a": (0, 1), "s": (0, 9), "n": (2, 8), "k": (1, 4), "o": (-1, 1)},
    multiples={"n": 2, "k": 2},
    keys={"m": ["x", "y"]},
    categories={"z": ["p", "q"], "s": [1, 2]},
    lenient=["s"],
    columns={"z": ["left", "right"], "o": ["r", "g", "b"]},
    labels={"row": ["x", "y"], "wrapped": ["r", "g", "b"]},
    column_categories={"z": {0: {"categories": ["p"], "lenient": False}}},
)


@pytest.fixture
def constrained():
    original = model(MIXED)
    state_constraints(original, STATED)
    original.metadata_props.add(key="author", value="someone")
    return original


def test_constraints_move_to_the_tensors_that_hold_their_values(constrained):
    assert signature_of(constrained).constraints == Constraints(
        ranges={"a": (0, 1), "s.values": (0, 9), "n": (2, 8), "o.item": (-1, 1), "o_count": (0, 1)},
        multiples={"n": 2},
        categories={"z": ["p", "q"], "s.values": [1, 2], "m.keys": ["x", "y"]},
        lenient=["s.values", "m.keys"],
        columns={"z": ["left", "right"]},
        labels={"row": ["x", "y"]},
        column_categories=STATED.column_categories,
    )


def test_the_original_signature_comes_back_from_saved_json(constrained):
    saved = json.dumps(signature_of(constrained).to_json())
    again = original_signature(Signature.from_json(json.loads(saved)))
    assert again.to_json() == Signature.from_model(constrained).to_json()


def test_the_original_signature_lacks_the_constraints_that_lowering_added():
    original = model(MIXED)
    assert original_signature(signature_of(original)).to_json() == Signature.from_model(original).to_json()


def test_weights_are_neither_read_nor_copied():
    original = model("""g (seq(float[?]) x) => (seq(float[?]) y) {
        c = Constant<value = float[1] {1}>(); sum = Add(c, w); y = SequenceInsert(x, sum)
    }""")
    weight = original.graph.initializer.add(name="w", data_type=1, dims=[2**30], data_location=1)
    weight.external_data.add(key="location", value="missing.bin")
    constant = original.graph.node[0]
    lower_containers(original)
    constant.name = "the same node"
    assert "the same node" in [node.name for node in original.graph.node]
    assert original.graph.initializer[0] is weight


REFUSED = {
    "g (seq(seq(float)) x) => (int64 y) { [n] y = local.F(x) }": (
        r"input 'x' of type seq\(seq\(float\)\) .* nesting .* local.F \(node 'n'\)"
    ),
    "g (float x) => (seq(optional(float)) y) { [n] y = local.F(x) }": r"output 'y' .* nesting .*\(node 'n'\)",
    "g (map(int64, float) x) => (float y) { [n] y = local.F(x) }": r"input 'x' .*\(node 'n'\) reads it",
    "g (map(int64, float) x) => (float y) { y = local.CastMap(x) }": "local.CastMap .* reads it",
    "g (map(int64, float) x) => (seq(map(int64, float)) x) {}": "an input of another type gives it",
    "g (seq(map(int64, float)) x) => (float y) { [n] y = CastMap(x) }": r"\(node 'n'\) reads it",
    "g (float x) => (map(int64, float) y) { [n] y = local.F(x) }": r"output 'y' .*\(node 'n'\) gives it",
    "g (map(int64, float[2]) x) => (map(int64, float[2]) x) {}": "values must be scalars",
    "g (map(int64, float) x) => (float[] y) { [n] y = DictVectorizer(x) }": r"'n'\) has no vocabulary",
    'g (map(int64, float) x) => (float[] y) { [n] y = CastMap<cast_to = "TO_X">(x) }': "unknown 'cast_to'",
    'g (map(int64, float) x) => (string[] y) { [n] y = CastMap<cast_to = "TO_STRING">(x) }': (
        r"\(node 'n'\) writes numbers as text"
    ),
    'g (map(int64, float) x) => (bool y) { s = CastMap<cast_to = "TO_STRING">(x); y = Cast<to = 9>(s) }': (
        "writes numbers as text"
    ),
    "g (optional(float[1]) x) => (bool y) <float[1] x = {1}> { y = OptionalHasElement(x) }": "an initializer",
    'g (float[1,1] x) => (seq(map(int64, float)) y) { [n] y = ZipMap<classlabels_strings = ["a"]>(x) }': (
        r"\(node 'n'\) gives another type"
    ),
    "g (float[1,1] x) => (seq(float) y) { y = ZipMap<classlabels_int64s = [1]>(x) }": "gives another type",
    """g (float[1,1] x) => (seq(map(int64, float)) y, float z) {
        y = ZipMap<classlabels_int64s = [1]>(x); [n] z = local.F(y)
    }""": r"output 'y' .*\(node 'n'\) reads it too",
    """g (map(int64, float) x, bool c) => (float y) {
        [n] m = If(c) <then_branch = a () => (p) { p = Identity(x) }, else_branch = b () => (x) {}>
        y = CastMap(m)
    }""": r"If \(node 'n'\) returns it from a subgraph",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=range(len(REFUSED)))
def test_a_refusal_names_the_cause_and_changes_nothing(text, message):
    # A sequence that can be lowered comes first.
    text = text.replace("g (", "g (seq(float[?]) first, ", 1).replace("=> (", "=> (int64 count, ", 1)
    original = model(text)
    original.graph.node.append(onnx.helper.make_node("SequenceLength", ["first"], ["count"]))
    before = original.SerializeToString()
    with pytest.raises(UnsupportedError, match=message):
        lower_containers(original)
    assert original.SerializeToString() == before


def test_a_body_that_has_its_own_value_of_the_maps_name():
    original = model("""g (map(int64, float) x, int64 n, float[1] start) => (float[1,?] row, float[1] y) {
        row = CastMap(x)
        y = Loop(n, "", start) <body = b (int64 i, bool go, float[1] x) => (bool on, float[1] next) {
            on = Identity(go); next = Neg(x)
        }>
    }""")
    assert through_tensors(lowered(original), {"x": {}, "n": 1, "start": [2]})["y"].tolist() == [-2]


def test_a_map_that_only_one_branch_reads_while_the_other_has_its_own_value():
    original = model("""g (map(int64, float) x, bool flag) => (float[1,1] y) {
        y = If(flag) <
            then_branch = a () => (float[1,1] row) { row = CastMap(x) },
            else_branch = b () => (float[1,1] other) <float[1,1] x = {2}> { other = Neg(x) }
        >
    }""")
    assert through_tensors(lowered(original), {"x": {}, "flag": False})["y"].tolist() == [[-2]]


@pytest.mark.parametrize(
    "name",
    ["sklearn_zipmap_string_labels", "sklearn_dictvectorizer_map_input", "torchscript_optional_to_list"],
)
def test_made_up_calls_work_on_a_lowered_export(name, cli, tmp_path):
    result = lowered(onnx.load(EXPORTED_MODELS / name / "model.onnx"))
    onnx.save(result, tmp_path / "model.onnx")
    assert runs(runtime(result), sample(Signature.from_model(result)))
    assert cli("check", tmp_path / "model.onnx").exit_code == 0
