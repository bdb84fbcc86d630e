"""`bind --pydantic`, in FastAPI itself."""

import onnx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from jsonschema import validate

from onnxbind import testing
from onnxbind.editing import edit
from onnxbind.testdata_loader import load_case
from onnxbind.values import from_json, to_json
from tests.bindings.test_python import AWKWARD, FOLDERS, adder, imported
from tests.paths import ARCHITECTURES
from tests.sessions.models import model


@pytest.fixture
def serve(cli, tmp_path):
    def client(path):
        assert cli("bind", path, "--pydantic", "-o", tmp_path / "bound.py").exit_code == 0
        bound, app = imported(tmp_path / "bound.py"), FastAPI()
        loaded = bound.Model(path, dims="ignore")

        @app.post("/predict")
        def predict(inputs: bound.Inputs) -> bound.Outputs:
            return loaded.run(inputs)

        return TestClient(app)

    return client


@pytest.mark.parametrize(
    "folder", [f for f in FOLDERS if "reused" not in f.name], ids=lambda folder: folder.name
)
def test_exported_models_answer_as_their_frameworks_did(serve, folder):
    case = load_case(folder)
    client = serve(case.model_path)
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    for data_set in case.data_sets:
        body = to_json(data_set.inputs, case.signature)
        validate(body, schemas["Inputs"])
        answer = client.post("/predict", json=body).json()
        for name, info in case.signature.outputs.items():
            testing.assert_close(from_json(answer[name], info), data_set.outputs[name])


def test_shapes_and_constraints_are_shown_and_enforced(serve, tmp_path):
    labelled = edit(ARCHITECTURES / "bert_ts" / "model.onnx", labels={"logits": ["no", "maybe", "yes"]})
    onnx.save(labelled, tmp_path / "m.onnx")
    client = serve(tmp_path / "m.onnx")
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert (
        "int64[batch,seq]; values of 0 to 63" in schemas["Inputs"]["properties"]["input_ids"]["description"]
    )
    assert "'maybe'" in schemas["Outputs"]["properties"]["logits"]["description"]
    for ids, cause in (([[1, 64]], "0 to 63"), ([1, 2], "rank"), ([["a", "b"]], "text"), ([[1]], "seq is 1")):
        answer = client.post("/predict", json={"input_ids": ids, "attention_mask": [[1, 1]]})
        assert (answer.status_code, cause in answer.json()["detail"][0]["msg"]) == (422, True)


def test_awkward_names_are_the_keys_of_the_body(serve, tmp_path):
    names = [*AWKWARD, "schema", "model_config", "pydantic"]
    body = {name: [2**index] for index, name in enumerate(names)}
    answer = serve(adder(tmp_path / "m.onnx", names)).post("/predict", json=body)
    assert answer.json() == {"sum total": [2 ** len(names) - 1]}


def test_categories_stay_text_and_are_enforced(serve, tmp_path):
    echo = model("g(string[n] x) => (string[n] y) { y = Identity(x) }")
    onnx.save(edit(echo, categories={"x": AWKWARD}, multiples={"n": 2}), tmp_path / "m.onnx")
    client = serve(tmp_path / "m.onnx")
    schema = client.get("/openapi.json").json()["components"]["schemas"]["Inputs"]["properties"]["x"]
    assert schema["anyOf"][0]["items"] == {"enum": AWKWARD}
    assert "n is a multiple of 2" in schema["description"]
    assert client.post("/predict", json={"x": AWKWARD}).json() == {"y": AWKWARD}
    for items, cause in ((["self", "slef"], "did you mean 'self'"), (["self"], "a multiple of 2")):
        assert cause in client.post("/predict", json={"x": items}).json()["detail"][0]["msg"]
