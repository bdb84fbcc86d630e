"""Serve a model over the Open Inference Protocol, as KServe and Triton do.

    pip install starlette uvicorn
    python examples/serve.py tests/data/exported-models/sklearn_text_pipeline/model.onnx
    curl localhost:8000/v2/models/model/infer \\
        -d '{"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": ["a short text"]}]}'

tritonclient works too, with its binary tensors and compression. Bad input is answered with a 400 that lists
every problem. The one model answers to any name, and has the version 1.
"""

import sys

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import onnxbind
from onnxbind import Cancelled, OnnxBindError, Session, Signature, limits
from onnxbind.values import open_inference as oip

LARGEST_BODY = 10_000_000
TIMEOUT = 30
VERSION = "1"


async def body_of(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise HTTPException(413, f"send a body of at most {LARGEST_BODY} bytes")
    return bytes(body)


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code)
    return JSONResponse({"error": str(error)}, 504 if isinstance(error, Cancelled) else 400)


def make_app(session: Session, signature: Signature | None = None) -> Starlette:
    """Requests are held to `signature`, which by default is the session's."""
    signature = signature or session.signature

    async def server(request: Request) -> Response:
        extensions = ["binary_tensor_data"]
        return JSONResponse({"name": "onnxbind", "version": onnxbind.__version__, "extensions": extensions})

    async def live(request: Request) -> Response:
        return JSONResponse({"live": True})

    async def ready(request: Request) -> Response:
        return JSONResponse({**request.path_params, "ready": True})

    async def metadata(request: Request) -> Response:
        return JSONResponse(oip.model_metadata(signature, request.path_params["name"], versions=[VERSION]))

    async def infer(request: Request) -> Response:
        call = oip.request_from_bytes(await body_of(request), request.headers, signature)
        outputs = await session.run_async(call.inputs, outputs=call.outputs, timeout=TIMEOUT)
        name = request.path_params["name"]
        body = oip.response_to_bytes(outputs, signature, name, call, model_version=VERSION)
        return Response(body.content, headers=body.headers)

    routes = [Route("/v2", server), Route("/v2/health/live", live), Route("/v2/health/ready", ready)]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/" + VERSION):
        routes.append(Route(model, metadata))
        routes.append(Route(f"{model}/ready", ready))
        routes.append(Route(f"{model}/infer", infer, methods=["POST"]))
    return Starlette(routes=routes, exception_handlers={OnnxBindError: refuse, HTTPException: refuse})


if __name__ == "__main__":
    derived = Signature.from_model(sys.argv[1], derive=True)  # With the categories that the graph knows.
    with limits.override(body_bytes=LARGEST_BODY):
        uvicorn.run(make_app(Session(sys.argv[1], dims="error"), derived), host="127.0.0.1", port=8000)
