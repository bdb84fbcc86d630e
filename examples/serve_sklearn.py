"""Serve a scikit-learn model, exported with skl2onnx, over HTTP.

    python examples/serve_sklearn.py tests/data/exported-models/sklearn_zipmap_string_labels/model.onnx
    curl localhost:8000/predict -d '{"X": [[5.1, 3.5, 1.4, 0.2]]}'

`GET /schema` gives the JSON Schema of a request. Bad input is answered with a 422 that lists every problem.
"""

import argparse
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import attrs

from onnxbind import ExecutionError, FormatError, Session, ValidationError
from onnxbind.values import from_json, json_schema, to_json

LARGEST_BODY = 10_000_000


def predict(session: Session, body: bytes) -> tuple[HTTPStatus, Any]:
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        return HTTPStatus.BAD_REQUEST, {"error": f"the body is not JSON: {error}"}
    try:
        outputs = session.run(from_json(data, session.signature))
    except ValidationError as error:
        return HTTPStatus.UNPROCESSABLE_ENTITY, {"problems": list(map(attrs.asdict, error.problems))}
    except (
        ExecutionError,
        FormatError,
    ) as error:  # Such as row counts that differ, which no signature tells.
        return HTTPStatus.UNPROCESSABLE_ENTITY, {"error": str(error), "problems": []}
    return HTTPStatus.OK, to_json(outputs, session.signature.outputs)


def make_server(session: Session, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path == "/schema":
                self.answer(HTTPStatus.OK, json_schema(session.signature))
            else:
                self.answer(HTTPStatus.NOT_FOUND, {"error": "try GET /schema or POST /predict"})

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            if not length.isdecimal() or int(length) > LARGEST_BODY:
                self.answer(HTTPStatus.BAD_REQUEST, {"error": f"send a body of at most {LARGEST_BODY} bytes"})
                return
            body = self.rfile.read(int(length))
            if self.path == "/predict":
                self.answer(*predict(session, body))
            else:
                self.answer(HTTPStatus.NOT_FOUND, {"error": "try POST /predict"})

        def answer(self, status: HTTPStatus, data: Any) -> None:
            body = json.dumps(data, allow_nan=False).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    with Session(arguments.model, dims="error") as session, make_server(session, arguments.port) as server:
        print(f"Serving on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
