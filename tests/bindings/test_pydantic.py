"""`bind --pydantic`, in FastAPI itself."""

import json
import math
import pickle
import sys

import numpy as np
import onnxruntime
import pydantic
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator, validate

from onnxbind import Cancelled, ExecutionError, Signature, UnsupportedError, ValidationError, testing
from onnxbind.bindings import generate
from onnxbind.editing import edit
from onnxbind.testdata_loader import load_case
from onnxbind.typeinfo import parse
from onnxbind.values import from_json, sample, to_json
from tests.bindings.test_python import AWKWARD, FOLDERS, adder
from tests.paths import ARCHITECTURES, PIPELINES
from tests.sessions.models import COUNTER, FOREVER, model


class Service:
    """The manual's app. An error that FastAPI would answer with a 500 is raised in the test."""

    def __init__(self, source, **options):
        bound = {"__name__": "bound"}
        exec(generate(source, pydantic=True), bound)
        self.Inputs, self.signature = bound["Inputs"], bound["SIGNATURE"]
        self.model, app = bound["Model"](source, threads=1, **options), FastAPI()

        @app.post("/predict")
        def predict(inputs: bound["Inputs"]) -> bound["Outputs"]:  # noqa: F821
            return self.model.run(inputs)

        self.client = TestClient(app)
        self.api = self.client.get("/openapi.json").json()
        self.schemas = self.api["components"]["schemas"]
        request = self.api["paths"]["/predict"]["post"]["requestBody"]
        self.body_schema = request["content"]["application/json"]["schema"]

    def post(self, body, content_type="application/json"):
        content = body if isinstance(body, str | bytes) else json.dumps(body)
        return self.client.post("/predict", content=content, headers={"Content-Type": content_type})

    def answer(self, body):
        response = self.post(body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, body, **options):
        """The first error of the 422."""
        response = self.post(body, **options)
        assert response.status_code == 422, response.text
        return response.json()["detail"][0]

    def describes(self, body):
        return Draft202012Validator(self.api | self.body_schema).is_valid(body)


@pytest.mark.parametrize(
    "folder", [f for f in FOLDERS if "reused" not in f.name], ids=lambda folder: folder.name
)
def test_exported_models_answer_as_their_frameworks_did(folder):
    case = load_case(folder)
    service = Service(case.model_path, dims="ignore")
    for data_set in case.data_sets:
        body = to_json(data_set.inputs, case.signature)
        validate(body, service.schemas["Inputs"])
        answer = service.answer(body)
        if "untrue" not in folder.name:
            validate(answer, service.schemas["Outputs"])
        for name, info in case.signature.outputs.items():
            testing.assert_close(from_json(answer[name], info), data_set.outputs[name])


def test_shapes_and_constraints_are_shown_and_enforced():
    service = Service(
        edit(ARCHITECTURES / "bert_ts" / "model.onnx", labels={"logits": ["no", "maybe", "yes"]})
    )
    assert (
        "int64[batch,seq]; values of 0 to 63"
        in service.schemas["Inputs"]["properties"]["input_ids"]["description"]
    )
    assert "'maybe'" in service.schemas["Outputs"]["properties"]["logits"]["description"]
    for ids, cause in (([[1, 64]], "0 to 63"), ([1, 2], "rank"), ([["a", "b"]], "text"), ([[1]], "seq is 1")):
        assert cause in service.refusal({"input_ids": ids, "attention_mask": [[1, 1]]})["msg"]


def test_awkward_names_are_the_keys_of_the_body(tmp_path):
    names = [*AWKWARD, "schema", "model_config", "pydantic", "SIGNATURE", "JsonField", "_signature"]
    service = Service(adder(tmp_path / "m.onnx", names))
    total = {"sum total": [2 ** len(names) - 1]}
    assert service.answer({name: [2**index] for index, name in enumerate(names)}) == total
    assert service.answer({name: 2**index for index, name in enumerate(names)}) == total


def test_categories_stay_text_and_are_enforced():
    echo = model("g(string[n] x) => (string[n] y) { y = Identity(x) }")
    service = Service(edit(echo, categories={"x": AWKWARD}, multiples={"n": 2}))
    schema = service.schemas["Inputs"]["properties"]["x"]
    assert schema["anyOf"][0]["items"] == {"enum": AWKWARD}
    assert "n is a multiple of 2" in schema["description"]
    assert service.answer({"x": AWKWARD}) == {"y": AWKWARD}
    for items, cause in ((["self", "slef"], "did you mean 'self'"), (["self"], "a multiple of 2")):
        assert cause in service.refusal({"x": items})["msg"]


def test_an_initializer_is_overridden_only_when_given(tmp_path):
    service = Service(adder(tmp_path / "m.onnx", ["x", "w"], "float[1]", weights=["w"]))
    assert service.answer({"x": [1], "w": [2]}) == {"sum total": [3]}
    assert service.answer({"x": [1], "w": None}) == {"sum total": [101]}
    assert service.answer({"x": 1}) == {"sum total": [101]}
    assert service.Inputs(x=[1]).model_dump(mode="json") == {"x": [1], "w": None}
    assert "None is a missing value" in service.refusal({"x": None, "w": [2]})["msg"]


@pytest.mark.parametrize("side", ["inputs", "outputs"])
def test_a_type_without_a_json_form_is_refused_when_it_is_bound(side):
    with pytest.raises(UnsupportedError, match="no JSON form"):
        generate(Signature(**{"inputs": {}, "outputs": {}, side: {"x": parse("opaque(a)")}}), pydantic=True)


@pytest.fixture(scope="module")
def ratio():
    return Service(model("g(double[n,2] x) => (double[n,2] y) <double one = {1}> { y = Div(one, x) }"))


@pytest.mark.parametrize(
    ("body", "place", "cause"),
    [
        ('{"x": [[1, NaN, 3]]}', ["x"], "axis 1 must have size 2"),
        ('{"x": [[1, 1e999]]}', ["x"], "numbers that a double can hold"),
        ('{"x": [[-1e999, "NaN"]]}', ["x"], "numbers that a double can hold"),
        ('{"x": [[true, 1e999]]}', ["x"], "numbers that a double can hold"),
        ('{"x": {"shape": [1, 2], "data": [1, Infinity]}}', ["x"], 'as the text "Infinity"'),
        ('{"x": [[1, 1' + "0" * 400 + "]]}", ["x"], "x: expected double"),
        (r'{"x": [[1, "\ud800"]]}', ["x"], "not parsed as a number"),
        ('{"x": [[1, 2]], "z": NaN}', ["z"], "Extra inputs"),
        ('{"y": NaN}', ["x"], "required"),
        ('{"x": [[1, 2], [3]]}', ["x"], "differ in length"),
        ('{"x": ' + "[" * 600 + "]" * 600 + "}", ["x"], "nested more deeply"),
        ('{"x": {"shape": ' + str([1] * 65) + ', "data": [1]}}', ["x"], "rank limit"),
        ("[NaN]", [], "dictionary"),
        (r'"\ud800"', [], "dictionary"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_body_that_does_not_fit_is_told_where_and_why(ratio, body, place, cause):
    refusal = ratio.refusal(body)
    assert refusal["loc"] == ["body", *place]
    assert cause in refusal["msg"]


@pytest.mark.parametrize("content_type", ["application/json", "text/plain"])
@pytest.mark.parametrize(
    "body",
    [b"\xff\xfe\xfd", b"", b"null", r'{"\ud800": 1}', "[" * 100_000, "1" * 5000],
    ids=lambda each: repr(each[:9]),
)
def test_a_body_that_is_hardly_json_is_the_clients_fault(ratio, body, content_type):
    assert ratio.post(body, content_type).status_code in (400, 422)


def test_an_answer_does_not_grow_with_the_faults_of_a_body(ratio):
    assert len(ratio.post({f"{index}{'k' * 1000}": 1 for index in range(1000)}).content) < 5000


def test_numbers_that_json_lacks_go_both_ways_as_text(ratio):
    answer = ratio.answer('{"x": [[0, NaN], ["-Infinity", "NaN"]]}')
    assert answer == {"y": [["Infinity", "NaN"], [0, "NaN"]]}
    validate(answer, ratio.schemas["Outputs"])


def test_a_boolean_beside_a_fraction_is_read(ratio):
    assert ratio.answer({"x": [[True, 0.5]]}) == {"y": [[1, 2]]}


def test_an_empty_batch_has_an_empty_answer(ratio):
    answer = ratio.answer({"x": []})
    assert answer == {"y": {"shape": [0, 2], "data": []}}
    validate(answer, ratio.schemas["Outputs"])


def test_the_schema_of_outputs_is_of_what_is_written(ratio):
    assert not Draft202012Validator(ratio.schemas["Outputs"]).is_valid({"y": [[True, 1]]})


def test_a_caller_in_python_may_give_infinity_and_arrays(ratio):
    assert ratio.model(x=[[math.inf, 2]]).y.tolist() == [[0, 0.5]]
    assert ratio.model.run(ratio.Inputs(x=np.full((1, 2), 4))).y.tolist() == [[0.25, 0.25]]
    with pytest.raises(pydantic.ValidationError, match="axis 1 must have size 2"):
        ratio.Inputs(x=[[1]])


def test_inputs_can_be_extended_and_nested(ratio):
    class Tagged(ratio.Inputs):
        tag: str

    class Batch(pydantic.BaseModel):
        calls: list[Tagged]

    batch = Batch.model_validate_json('{"calls": [{"x": [[1, 2]], "tag": "a"}]}')
    assert json.loads(batch.model_dump_json()) == {"calls": [{"x": [[1, 2]], "tag": "a"}]}
    with pytest.raises(pydantic.ValidationError, match=r"calls\.0\.x"):
        Batch.model_validate({"calls": [{"x": [[1]], "tag": "a"}]})


ADDING = "g(float[?] a, float[?] b) => (float[?] y) { y = Add(a, b) }"


def test_what_the_runtime_refuses_is_the_clients_fault():
    assert "broadcast" in Service(model(ADDING)).refusal({"a": [1, 2], "b": [1, 2, 3]})["msg"]


def test_what_the_session_refuses_is_the_clients_fault():
    service = Service(model("g(map(string, float[]) m) => (map(string, float[]) m) {}"))
    assert "scalars only" in service.refusal({"m": {"a": [1, 2]}})["msg"]


def test_a_refusal_is_still_our_own_error(monkeypatch):
    adding = Service(model(ADDING)).model
    with pytest.raises(ExecutionError, match="^onnxruntime: ") as caught:
        adding(a=[1, 2], b=[1, 2, 3])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is ExecutionError
    assert str(copy) == str(caught.value)
    monkeypatch.delitem(sys.modules, "fastapi")
    with pytest.raises(ExecutionError) as caught:
        adding(a=[1, 2], b=[1, 2, 3])
    assert type(caught.value) is ExecutionError


def test_a_refusal_keeps_its_problems():
    service = Service(model(ADDING))
    with pytest.raises(ValidationError) as caught:
        service.model.run(service.Inputs.model_construct(a=["text"], b=[1]))
    assert [problem.path for problem in caught.value.problems] == ["a"]


def test_a_closed_session_and_a_timeout_are_not_blamed_on_the_client():
    service = Service(model(COUNTER))
    with pytest.raises(Cancelled) as caught:
        service.model.run(service.Inputs(n=FOREVER), timeout=0.01)
    assert type(caught.value) is Cancelled
    service.model.close()
    with pytest.raises(ExecutionError, match="closed"):
        service.post({"n": 1})


@pytest.mark.parametrize(("shape", "row"), [("[?,1]", [1]), ("[?]", 1)])
def test_columns_have_equally_many_rows_though_one_would_broadcast(shape, row):
    service = Service(model(ADDING.replace("[?]", shape)))
    refusal = service.refusal({"a": [row], "b": [row, row]})
    assert refusal["msg"] == "b: expected as many rows as 'a' has (1), got 2"


def test_a_matrix_with_stated_columns_has_as_many_rows_as_a_column():
    graph = "g(float[?,2] a, float[?,1] b) => (float[?,2] y) { y = Add(a, b) }"
    body = {"a": [[1, 2], [3, 4]], "b": [[1]]}
    assert Service(model(graph)).post(body).status_code == 200
    stated = edit(model(graph), columns={"a": ["p", "q"]}, verify=False)
    assert "as many rows" in Service(stated).refusal(body)["msg"]


def test_vectors_of_several_rows_may_differ_in_length():
    service = Service(model("g(float[?] a, float[?] b) => (float[?] y) { y = Concat<axis = 0>(a, b) }"))
    assert service.post({"a": [1, 2], "b": [3, 4, 5]}).json() == {"y": [1, 2, 3, 4, 5]}


def test_the_empty_rows_of_a_sequence_are_counted_together():
    service = Service(model("g(seq(float[?,?]) s) => (int64 n) { n = SequenceLength(s) }"))
    empty = {"shape": [2**20, 0], "data": []}
    assert service.post({"s": [empty]}).json() == {"n": 1}
    assert "s[1]: expected at most 1048576 empty rows" in service.refusal({"s": [empty] * 2})["msg"]


def test_the_limit_on_empty_rows_spares_full_ones_and_sizes_that_the_model_fixes():
    service = Service(model("g(bool[?] x, float[?,2000000] e) => (bool[?] y) { y = Not(x) }"))
    outputs = service.model(x=np.zeros(2**20 + 1, bool), e=np.zeros((0, 2_000_000), np.float32))
    assert outputs.y.all()


def test_the_spellings_are_those_of_the_file_that_is_loaded(tmp_path):
    graph = (
        "g(string[?] city) => (float[?,?] y) {{ y = ai.onnx.ml.OneHotEncoder<cats_strings = [{}]>(city) }}"
    )
    service = Service(model(graph.format('"Oslo"')))
    retrained = type(service.model)(model(graph.format('"Lima", "Oslo"')))
    with pytest.raises(ValidationError, match="expected the category 'Lima', got 'LIMA'"):
        retrained(city=["LIMA"])


@pytest.mark.parametrize(("rows", "ranges", "allowed"), [("1", {}, [1]), ("n", {"n": (2, 3)}, [2, 3])])
def test_the_schema_counts_records_as_the_service_does(rows, ranges, allowed):
    graph = model(f"g(float[{rows}] a) => (float[{rows}] y) {{ y = Neg(a) }}")
    service = Service(edit(graph, ranges=ranges, verify=False) if ranges else graph)
    schema = Draft202012Validator(service.Inputs.model_json_schema())
    assert [count for count in range(5) if schema.is_valid([{"a": 1}] * count)] == allowed
    assert [count for count in range(5) if service.post([{"a": 1}] * count).status_code == 200] == allowed


def test_the_schema_takes_an_initializer_that_is_left_as_it_is():
    service = Service(
        model("g(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    )
    validate(json.loads(service.Inputs(x=[1, 2]).model_dump_json()), service.Inputs.model_json_schema())


@pytest.mark.parametrize("other", ["float[m]", "float[m,1]", "float[]"])
def test_inputs_that_are_not_all_columns_may_broadcast(other):
    service = Service(model(f"g(float[?,1] a, {other} b) => (float[] y) {{ y = Add(a, b) }}"))
    assert np.ravel(
        service.answer({"a": [[1], [2]], "b": [1] if other == "float[m]" else [[1]]})["y"]
    ).tolist() == [2, 3]


PERSON = {"income": 52.5, "age": 40, "rate": 0.1, "city": "Oslo", "plan": "pro"}
OTHER = {"plan": "basic", "city": "São Paulo", "rate": 0.3, "age": 22, "income": 12}
LOAN = {"income": 52.5, "age": 40, "rate": 0.1, "branch": 205, "term": 24}


def in_onnxruntime(name, feeds):
    return onnxruntime.InferenceSession(PIPELINES / f"{name}.onnx").run(None, feeds)


@pytest.fixture(scope="module")
def forest():
    return Service(PIPELINES / "columns_forest.onnx")


@pytest.fixture(scope="module")
def loans():
    return Service(edit(PIPELINES / "matrix_mixed_ridge.onnx", columns={"X": list(LOAN)}))


@pytest.mark.parametrize("body", [PERSON, [PERSON], [PERSON, OTHER]], ids=["record", "list", "two"])
def test_records_feed_one_input_for_each_column(forest, body):
    rows = body if isinstance(body, list) else [body]
    kinds = {key: object if isinstance(cell, str) else np.float32 for key, cell in PERSON.items()}
    feeds = {key: np.array([[row[key]] for row in rows], kind) for key, kind in kinds.items()}
    labels, scores = in_onnxruntime("columns_forest", feeds)
    assert forest.answer(body) == {"output_label": labels.tolist(), "output_probability": scores}
    assert forest.describes(body)


def test_records_feed_a_matrix_by_its_stated_columns(loans):
    shuffled = dict(reversed((LOAN | {"term": 36}).items()))
    (expected,) = in_onnxruntime(
        "matrix_mixed_ridge", {"X": np.float32([[52.5, 40, 0.1, 205, 24], [52.5, 40, 0.1, 205, 36]])}
    )
    assert loans.answer([LOAN, shuffled]) == {"variable": expected.tolist()}
    assert loans.answer(LOAN) == loans.answer({"X": [list(LOAN.values())]})
    assert loans.describes(LOAN)
    assert loans.describes([LOAN, shuffled])
    assert loans.describes({"X": [list(LOAN.values())]})


def test_one_tensor_with_a_shape_is_no_record():
    service = Service(model("g(string[n] x) => (string[n] y) { y = Identity(x) }"))
    assert service.answer({"x": {"shape": [2], "data": ["a", "b"]}}) == {"y": ["a", "b"]}
    assert service.answer({"x": {"base64": "/w=="}}) == {"y": [{"base64": "/w=="}]}
    assert service.answer([]) == {"y": []}
    assert service.refusal({})["loc"] == ["body", "x"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            [PERSON, PERSON | {"age": "old"}],
            "age: expected float[?], got list of 2 items; at [1], the text 'old'",
        ),
        (PERSON | {"age": None}, "None is a missing value"),
        (PERSON | {"city": 7}, "7 is not turned into text"),
        ([PERSON | {"age": [40]}], "the rank must be 1"),
        ([PERSON, 7], "[1]: expected a record of 'income', 'age'"),
        (
            [PERSON, {"age": 40}],
            "[1]: expected a record with 'income', 'rate', 'city', 'plan' too, got one with 'age'",
        ),
        (PERSON | {"id": 1}, "got one with 'id'"),
        ({key.replace("city", "cty"): cell for key, cell in PERSON.items()}, "did you mean 'city'?"),
        ([PERSON | {"age": math.inf}], "age: expected numbers that a double can hold"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_record_that_does_not_fit_is_refused_as_the_schema_says(forest, body, cause):
    assert cause in forest.refusal(body)["msg"]
    assert not forest.describes(body)


def test_the_constraints_of_a_matrix_hold_for_its_records(loans):
    assert "categories of column 4 (12, 24, 36)" in loans.refusal(LOAN | {"term": 101})["msg"]
    assert loans.describes(LOAN | {"term": 24.5})
    assert loans.answer(LOAN | {"term": 24.5}) == loans.answer(LOAN)


def test_the_schema_of_a_record_has_each_columns_own_constraints():
    towns = Service(edit(PIPELINES / "matrix_strings_logistic.onnx", columns={"X": ["city", "plan"]}))
    assert towns.describes({"city": "Oslo", "plan": "pro"})
    assert not towns.describes({"city": "pro", "plan": "pro"})
    assert towns.refusal([{"city": "Oslo", "plan": "Oslo"}])["loc"] == ["body", "plan"]
    ranged = Service(edit(model(ADDING), ranges={"a": (0, 1)}, categories={"b": [1, 2]}))
    assert ranged.describes({"a": 1, "b": 2})
    assert not ranged.describes({"a": 2, "b": 2})
    assert not ranged.describes({"a": 1, "b": 3})


@pytest.mark.parametrize("declared", ["float[n,2]", "float[3]", "float[n,1,1]", "seq(float[1])"])
def test_a_model_that_is_not_tabular_takes_no_records(declared):
    service = Service(model(f"g({declared} x, float[n] w) => ({declared} y) {{ y = Identity(x) }}"))
    assert not service.describes([{"x": 1, "w": 1}])
    assert not service.describes([{"w": 1}])
    assert "dictionary" in service.refusal([{"x": 1, "w": 1}])["msg"]


def test_the_schema_offers_each_form_of_a_body_once(forest, ratio):
    assert [form.get("title") for form in forest.body_schema["anyOf"]] == [None, "Record", "Records"]
    assert ratio.body_schema == {"$ref": "#/components/schemas/Inputs"}
    assert forest.Inputs.model_json_schema(mode="serialization")["title"] == "Inputs"


def test_a_record_leaves_an_optional_input_out():
    service = Service(model("g(float[n] x, optional(float[2]) b) => (float[n] y) { y = Neg(x) }"))
    assert service.answer({"x": 1}) == {"y": [-1]}


@pytest.mark.parametrize(
    ("given", "known"),
    [("OSLO", "Oslo"), (" Oslo", "Oslo"), ("Ｏｓｌｏ", "Oslo"), ("Sa\u0303o\xa0 Paulo", "São Paulo")],
)
def test_a_misspelt_category_is_not_scored_as_an_unknown_one(forest, given, known):
    record = PERSON | {"city": given}
    for body in (record, [PERSON, record], {key: [[cell]] for key, cell in record.items()}):
        assert f"expected the category {known!r}" in forest.refusal(body)["msg"]


def test_an_unknown_category_is_refused_only_where_the_encoder_would(forest):
    assert forest.answer(PERSON | {"city": "Oslo!"}) == forest.answer(PERSON | {"city": "Bergen"})
    assert forest.describes(PERSON | {"city": "Bergen"})
    strict = Service(PIPELINES / "catboost_categories.onnx")
    assert "one of the categories" in strict.refusal(PERSON | {"city": "Bergen"})["msg"]


def test_a_misspelt_key_is_not_ignored():
    service = Service(PIPELINES / "dictionary_trees.onnx")
    assert "expected the key 'city=Oslo'" in service.refusal({"X": {"age": 40, "city=OSLO": 1}})["msg"]
    assert service.answer({"X": {"age": 40, "city=Bergen": 1}}) == service.answer({"X": {"age": 40}})


ODD = st.sampled_from(
    [
        math.nan,
        math.inf,
        -1e308,
        2**64,
        -(10**400),
        0,
        True,
        None,
        "\ud800",
        "\0",
        "",
        "NaN",
        "OSLO",
        [],
        [[]],
        {},
    ]
)
ANY_JSON = st.recursive(
    ODD,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["shape", "data", "base64", "\udc00", "age"]), inner, max_size=2)
        | st.fixed_dictionaries(
            {"shape": st.lists(st.sampled_from([0, 1, 2**62]), max_size=3), "data": inner}
        )
    ),
    max_leaves=3,
)


def damaged(data, body):
    """`body`, with one part of it replaced, dropped or doubled."""
    if not isinstance(body, list | dict) or not body or data.draw(st.integers(0, 4)) == 4:
        return data.draw(ANY_JSON)
    body = body.copy()
    key = data.draw(st.sampled_from(list(body) if isinstance(body, dict) else range(len(body))))
    change = data.draw(st.sampled_from(["replace", "replace", "replace", "drop", "double"]))
    if change == "replace":
        body[key] = damaged(data, body[key])
    elif change == "drop":
        del body[key]
    elif isinstance(body, list):
        body.append(body[key])
    return body


@pytest.mark.filterwarnings("ignore::onnxbind.SignatureWarning")
@pytest.mark.parametrize(
    "path",
    [PIPELINES / "columns_logistic.onnx", PIPELINES / "dictionary_trees.onnx", FOLDERS[-1] / "model.onnx"],
    ids=["columns", "map", "optional"],
)
def test_no_body_gets_a_500(path):
    service = Service(path)
    bodies = [
        to_json(sample(service.signature), service.signature),
        PERSON | {"branch": 101},
        [PERSON | {"branch": 1}],
    ]

    @settings(max_examples=100)
    @given(st.data())
    def check(data):
        body = damaged(data, data.draw(st.sampled_from(bodies)))
        assert service.post(json.dumps(body)).status_code in (200, 422)

    check()
