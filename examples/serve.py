"""Serve a model over the Open Inference Protocol, as KServe and Triton do.

    pip install starlette uvicorn
    python examples/serve.py tests/data/exported-models/sklearn_text_pipeline/model.onnx
    curl localhost:8000/v2/models/model/infer \\
        -d '{"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1], "data": ["a short text"]}]}'

tritonclient works too, with its binary tensors. Bad input is answered with a 400 that lists every problem.
"""

import sys

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from onnxbind import Cancelled, OnnxBindError, Session
from onnxbind.values import open_inference as oip

LARGEST_BODY = 10_000_000
TIMEOUT = 30


def make_app(session: Session) -> Starlette:
    async def ready(request: Request) -> Response:
        return Response()

    async def metadata(request: Request) -> Response:
        return JSONResponse(oip.model_metadata(session.signature, request.path_params["name"]))

    async def infer(request: Request) -> Response:
        length = request.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > LARGEST_BODY:
            return JSONResponse({"error": f"send a body of at most {LARGEST_BODY} bytes"}, 413)
        call = oip.request_from_bytes(await request.body(), request.headers, session.signature)
        outputs = await session.run_async(call.inputs, outputs=call.outputs, timeout=TIMEOUT)
        body = oip.response_to_bytes(outputs, session.signature, request.path_params["name"], call)
        return Response(body.content, headers=body.headers)

    async def refuse(request: Request, error: Exception) -> Response:
        return JSONResponse({"error": str(error)}, 504 if isinstance(error, Cancelled) else 400)

    routes = [
        Route("/v2/health/ready", ready),
        Route("/v2/models/{name}", metadata),
        Route("/v2/models/{name}/infer", infer, methods=["POST"]),
    ]
    return Starlette(routes=routes, exception_handlers={OnnxBindError: refuse})


if __name__ == "__main__":
    uvicorn.run(make_app(Session(sys.argv[1], dims="error")), host="127.0.0.1", port=8000)
