"""The service, through Triton's own client."""

import socket
import threading

import httpx
import numpy as np
import pytest
import uvicorn
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from examples.serve import make_app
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
