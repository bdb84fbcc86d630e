"""Packing calls and unpacking results by the documented layout, with no runtime between."""

import json

import attrs
import numpy as np
import onnx
import pytest

from onnxbind import FormatError, Session, SignatureWarning, UnsupportedError, ValidationError
from onnxbind.graphs import state_constraints
from onnxbind.typeinfo import Constraints, Signature, parse
from onnxbind.values import RECORD_KEY, coerce, original_signature, pack_inputs, unpack_outputs, validate
from tests.graphs.containers.lowering import assert_same, declared, model, signature_of, through_tensors
from tests.paths import DATA

STORED = DATA / "formats" / "containers-1.onnx"


def returning(info):
    return model(f"g ({info} x) => ({info} x) {{}}")


def as_lists(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


LAYOUTS = [
    ("seq(int64[])", [[[1, 2]], 3, []], {"x.values": [1, 2, 3], "x.shapes": [[1, 2], [-1, -1], [0, -1]]}),
    ("seq(int64)", [4], {"x.values": [4], "x.shapes": [[-1]]}),
    ("seq(string[?])", [], {"x.values": [], "x.shapes": []}),
    ("map(string, float)", {"a": 1, "b": 2}, {"x.keys": ["a", "b"], "x.values": [1, 2]}),
    (
        "seq(map(int64, float))",
        [{5: 1}, {}, {6: 2, 7: 3}],
        {"x.keys": [5, 6, 7], "x.values": [1, 2, 3], "x.counts": [1, 0, 2]},
    ),
    ("optional(int64)", 7, {"x.item": [7]}),
    ("optional(int64[2])", None, {"x.item": []}),
    ("optional(int64[])", [7], {"x.values": [7], "x.shapes": [[1]], "x.present": [True]}),
    ("optional(seq(int64))", [], {"x.values": [], "x.shapes": [], "x.present": [True]}),
    ("optional(seq(int64))", None, {"x.values": [], "x.shapes": [], "x.present": [False]}),
    ("optional(map(int64, float))", {}, {"x.keys": [], "x.values": [], "x.present": [True]}),
    ("optional(map(int64, float))", None, {"x.keys": [], "x.values": [], "x.present": [False]}),
]


@pytest.mark.parametrize(("info", "value", "tensors"), LAYOUTS)
def test_the_layout(info, value, tensors):
    signature = signature_of(returning(info))
    packed = pack_inputs(signature, {"x": value})
    assert as_lists(packed) == tensors
    validate(packed, signature, strict=True)
    assert_same(unpack_outputs(signature, packed), {"x": coerce(value, parse(info))})


@pytest.mark.parametrize(
    "feeds", [{}, {"x": [[1.5]]}, {"x": np.zeros((2, 2))}, {"x": [], "z": 1}, {"x": [[10]]}, {"x.values": []}]
)
def test_a_bad_call_gets_the_error_of_the_original_session(feeds):
    original = returning("seq(int64[?])")
    state_constraints(original, Constraints(ranges={"x": (0, 9)}))
    with pytest.raises(ValidationError) as expected:
        Session(original).run(feeds)
    with pytest.raises(ValidationError) as actual:
        pack_inputs(signature_of(original), feeds)
    assert str(actual.value) == str(expected.value)


def test_an_item_of_another_shape_gets_a_warning():
    with pytest.warns(SignatureWarning, match=r"x\[0\]: expected float\[3\]"):
        pack_inputs(signature_of(returning("seq(float[3])")), {"x": [[1]]})


def test_a_call_by_position():
    assert as_lists(pack_inputs(signature_of(returning("optional(int64)")), [3])) == {"x.item": [3]}


def test_an_absent_optional_fits_the_sizes_and_constraints_of_the_call():
    original = model('g (float[n] a, optional(float[n,"2*n",k,?,3]) x) => (float[n] a) {}')
    state_constraints(original, Constraints(ranges={"k": (4, 8)}))
    assert pack_inputs(signature_of(original), {"a": [1] * 5})["x.item"].shape == (0, 5, 10, 4, 0, 3)


def test_an_absent_optional_whose_size_would_be_negative():
    signature = signature_of(model('g (float[n] a, optional(float[n,"n-6"]) x) => (float[n] a) {}'))
    assert pack_inputs(signature, {"a": [1]})["x.item"].shape == (0, 1, 0)


def test_a_maps_value_may_be_boxed_but_not_longer():
    boxed = signature_of(returning("map(int64, float[?,1])"))
    assert pack_inputs(boxed, {"x": {1: [[2]], 3: 4}})["x.values"].tolist() == [2, 4]
    with pytest.raises(ValidationError, match=r"x\[1\]: expected a single value"):
        pack_inputs(boxed, {"x": {1: [[2], [3]]}})


def test_a_model_of_tensors_passes_them_through():
    signature = Signature({"x": parse("float[n]")}, {"y": parse("float[n]")})
    array = np.float32([1])
    assert pack_inputs(signature, {"x": array})["x"] is array
    assert unpack_outputs(signature, {"y": array})["y"] is array


@pytest.mark.parametrize("function", [pack_inputs, unpack_outputs])
def test_the_signature_of_the_original_is_refused(function):
    with pytest.raises(UnsupportedError, match="'x' has the type seq.*--tensors-only"):
        function(Signature.from_model(returning("seq(float)")), {})


def test_results_may_lack_whole_outputs():
    signature = signature_of(model("g (seq(float) a, float b) => (seq(float) a, float b) {}"))
    assert list(unpack_outputs(signature, {"b": 1})) == ["b"]
    assert list(unpack_outputs(signature, {"a.values": [], "a.shapes": np.empty((0, 1))})) == ["a"]


def test_unpacked_items_share_no_memory():
    values = np.float32([1, 2])
    results = {"x.values": values, "x.shapes": [[1], [1]]}
    items = unpack_outputs(signature_of(returning("seq(float[1])")), results)["x"]
    assert not np.shares_memory(items[0], values)


@pytest.mark.parametrize(
    ("info", "results", "message"),
    [
        ("seq(float)", [], "a mapping of output names"),
        ("seq(float)", {"x.value": []}, "x.value: .* an unknown name; did you mean 'x.values'"),
        ("seq(float)", {"x.values": []}, "x.shapes: .* nothing; it is a part of 'x'"),
        ("seq(float)", {"x.values": [1], "x.shapes": [1]}, "x.shapes: .* the rank must be 2"),
        ("seq(float)", {"x.values": [1], "x.shapes": [[2]]}, "x.values: expected 2 elements, got 1"),
        ("seq(float)", {"x.values": [1] * 4, "x.shapes": [[-2, -2]]}, "x.shapes: expected sizes, or -1"),
        ("seq(float)", {"x.values": [], "x.shapes": [[0, 2**62, 2**62]]}, "x.shapes: "),
        ("map(int64, float)", {"x.keys": [1], "x.values": []}, "x.values: expected 1 elements, got 0"),
        ("seq(map(int64, float))", {"x.keys": [1], "x.values": [1], "x.counts": [2, -1]}, "x.counts: "),
        ("optional(float)", {"x.item": [1, 2]}, "x.item: .* got 2 items"),
        ("optional(float)", {"x.item": 1}, "x.item: "),
    ],
)
def test_results_that_do_not_fit_are_refused(info, results, message):
    with pytest.raises(ValidationError, match=message):
        unpack_outputs(signature_of(returning(info)), results)


def test_the_stored_format_1():
    signature = Signature.from_model(STORED)
    original = original_signature(signature)
    assert declared(original.inputs) == {
        "rows": "seq(float[?,2])",
        "extra": "map(string, float)",
        "bias": "optional(float[2])",
    }
    assert original.constraints == Constraints(keys={"extra": ["b", "a"]})
    outputs = through_tensors(onnx.load(STORED), {"rows": [[[1, 2]]], "extra": {"a": 4}})
    assert outputs == {"scores": [{2**63 - 1: 1.0, 0: 6.0}], "same_bias": None}


def with_record(change):
    signature = Signature.from_model(STORED)
    data = json.loads(signature.metadata.properties[RECORD_KEY])
    text = change(data) or json.dumps(data)
    return attrs.evolve(signature, metadata=attrs.evolve(signature.metadata, properties={RECORD_KEY: text}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(format=2), "it has format 2; this onnxbind reads format 1"),
        (lambda data: "{", "not valid JSON"),
        (lambda data: "[]", "it needs the keys"),
        (lambda data: data["inputs"][0].update(type="seq("), r"inputs\[0\]"),
        (lambda data: data["inputs"][0].update(type="seq(seq(float))"), "has no form as tensors"),
        (
            lambda data: data["inputs"][0].update(tensors=[]),
            "'rows' .* each of 'values', 'shapes'",
        ),
        (lambda data: data["inputs"][0].update(tensors={"values": "rows.values"}), "a name for each of"),
        (lambda data: data["inputs"][0]["tensors"].update(values=1), "a name for each of"),
        (
            lambda data: data["inputs"][0]["tensors"].update(values="v"),
            "model's inputs: .*'rows.values', 'v'",
        ),
        (lambda data: data["outputs"][0]["tensors"].update(matrix="m"), "does not fit the model's outputs"),
        (lambda data: data["outputs"][0].update(keys=["a", "b"]), "its 'keys'"),
        (lambda data: data["outputs"][0].update(keys=[[1, 2]]), "a flat list"),
        (lambda data: data["inputs"][0].update(type="seq(int64[?,2])"), "model's inputs: .*'rows.values'"),
        (lambda data: data["inputs"].__setitem__(0, data["outputs"][0]), "only an output"),
    ],
)
@pytest.mark.parametrize("function", [pack_inputs, unpack_outputs])
def test_a_newer_or_damaged_record_is_refused(function, change, message):
    with pytest.raises(FormatError, match=f"^the metadata entry 'onnxbind.containers': .*{message}"):
        function(with_record(change), {})
