"""The service, through Triton's own client."""

import gzip
import socket
import threading

import httpx
import numpy as np
import pytest
import uvicorn
from starlette.testclient import TestClient
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from examples.serve import LARGEST_BODY, make_app
from onnxbind.values import open_inference as oip
from tests.sessions.models import session

ECHO = """g(float[n,2] x, string[n] text, int64[n] id) => (float[n,2] y, string[n] same, int64[n] next)
    <int64 one = {1}> { y = Neg(x) same = Identity(text) next = Add(id, one) }"""
FEEDS = {
    "x": np.float32([[1, 2], [3, -0.5]]),
    "text": np.array(["é", ""], object),
    "id": np.int64([2**53 + 1, -1]),
}


@pytest.fixture(scope="module")
def address():
    server = uvicorn.Server(uvicorn.Config(make_app(session(ECHO)), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        thread.start()
        yield f"127.0.0.1:{listening.getsockname()[1]}"
        server.should_exit = True
        thread.join()


def inputs(feeds, binary):
    made = [triton.InferInput(name, a.shape, np_to_triton_dtype(a.dtype)) for name, a in feeds.items()]
    return [each.set_data_from_numpy(feeds[each.name()], binary_data=binary) for each in made]


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_gets_its_answers(address, binary):
    with triton.InferenceServerClient(address) as client:
        assert client.get_model_metadata("echo")["inputs"][0]["shape"] == [-1, 2]
        result = client.infer("echo", inputs(FEEDS, binary), request_id="7")
        asked = [triton.InferRequestedOutput("next", binary), triton.InferRequestedOutput("y", not binary)]
        mixed = client.infer("echo", inputs(FEEDS, binary), outputs=asked)
    assert result.get_response()["id"] == "7"
    assert result.as_numpy("same").tolist() == ["é".encode(), b""]
    for each in (result, mixed):
        assert each.as_numpy("y").tolist() == [[-1, -2], [-3, 0.5]]
        assert each.as_numpy("next").tolist() == [2**53 + 2, 0]
    assert ["data" in output for output in mixed.get_response()["outputs"]] == [not binary, binary]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_tritonclient_may_compress(address, binary, coding):
    codings = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    with triton.InferenceServerClient(address) as client:
        result = client.infer("echo", inputs(FEEDS, binary), model_version="1", **codings)
    assert result.as_numpy("y").tolist() == [[-1, -2], [-3, 0.5]]


def test_tritonclient_sees_health_and_metadata(address):
    with triton.InferenceServerClient(address) as client:
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("echo")
        assert client.is_model_ready("echo", "1")
        assert not client.is_model_ready("echo", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        assert client.get_model_metadata("echo", "1")["versions"] == ["1"]
        with pytest.raises(InferenceServerException, match="Not Found"):
            client.get_model_metadata("echo", "2")


def test_tritonclient_reads_the_answer_to_a_raw_request():
    client = TestClient(make_app(session("g(float[n,2] x) => (float[n,2] y) { y = Neg(x) }")))
    headers = {"Inference-Header-Content-Length": "0"}
    answer = client.post("/v2/models/m/infer", content=FEEDS["x"].tobytes(), headers=headers)
    length = int(answer.headers["Inference-Header-Content-Length"])
    result = triton.InferenceServerClient.parse_response_body(answer.content, header_length=length)
    assert result.as_numpy("y").tolist() == [[-1, -2], [-3, 0.5]]


def test_a_body_is_bounded_as_it_comes_and_as_it_expands():
    client, url = TestClient(make_app(session(ECHO))), "/v2/models/m/infer"
    assert client.post(url, content=bytes(LARGEST_BODY + 1)).status_code == 413
    bomb = gzip.compress(bytes(1 << 20)) * 5000
    assert (
        "body_bytes limit"
        in client.post(url, content=bomb, headers={"Content-Encoding": "gzip"}).json()["error"]
    )


def test_bad_input_is_named(address):
    with triton.InferenceServerClient(address) as client, pytest.raises(InferenceServerException) as caught:
        client.infer("echo", inputs(FEEDS | {"x": np.float32([[1, 2, 3]])}, True))
    assert "x: expected float[n,2], got float[1,3]" in str(caught.value)


def test_our_own_client_side(address):
    signature = session(ECHO).signature
    body = oip.request_to_bytes(FEEDS | {"text": [b"\xff", "a"]}, signature, outputs=["same"])
    url = f"http://{address}/v2/models/echo/infer"
    answer = httpx.post(url, content=body.content, headers=body.headers, trust_env=False)
    assert oip.response_from_bytes(answer.content, answer.headers)["same"].tolist() == [b"\xff", "a"]
    assert httpx.post(url, content=b"{", trust_env=False).status_code == 400
