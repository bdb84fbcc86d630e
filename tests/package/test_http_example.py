import json
import threading
from http.client import HTTPConnection

import pytest
from jsonschema import validate

from examples.serve_sklearn import make_server
from onnxbind import Session
from onnxbind.testdata_loader import load_case
from tests.paths import EXPORTED_MODELS

CASE = load_case(EXPORTED_MODELS / "sklearn_zipmap_string_labels")


@pytest.fixture(scope="module")
def call():
    with Session(CASE.model_path) as session, make_server(session, 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def request(method, path, body=None):
            connection = HTTPConnection("127.0.0.1", server.server_port, timeout=30)
            connection.request(method, path, body)
            response = connection.getresponse()
            answer = response.status, json.load(response)
            connection.close()
            return answer

        yield request
        server.shutdown()


def test_predictions_are_scikit_learns(call):
    data_set = CASE.data_sets[0]
    request = {"X": data_set.inputs["X"].tolist()}
    validate(request, call("GET", "/schema")[1])
    status, answer = call("POST", "/predict", json.dumps(request))
    assert status == 200
    assert answer["output_label"] == data_set.outputs["output_label"].tolist()
    assert answer["output_probability"][0] == pytest.approx(
        data_set.outputs["output_probability"][0], rel=1e-3
    )


def test_bad_input_gets_a_422_with_every_problem(call):
    status, answer = call("POST", "/predict", json.dumps({"X": [[1, "2", 3, 4]], "debug": True}))
    assert status == 422
    assert [problem["path"] for problem in answer["problems"]] == ["X", "debug"]
    assert answer["problems"][0]["expected"] == "float[?,4]"


def test_a_body_that_is_not_json_gets_a_400(call):
    assert call("POST", "/predict", "{")[0] == 400
