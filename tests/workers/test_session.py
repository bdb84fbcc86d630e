"""A session in a worker, and the search for sizes that it takes."""

import numpy as np
import onnx

from onnxbind import Session
from onnxbind.auditing import audit
from onnxbind.workers import WorkerSession
from tests.in_process import workers_in_process  # noqa: F401
from tests.sessions.models import model


def test_a_new_model_closes_the_one_before_it(monkeypatch):
    closed = []
    close = Session.close
    monkeypatch.setattr(Session, "close", lambda self: (closed.extend(self.signature.outputs), close(self)))
    with WorkerSession(timeout=None) as session:
        session.load(model("g(float[1] x) => (float[1] first) { first = Neg(x) }"))
        session.load(model("g(float[1] x) => (float[1] second) { second = Abs(x) }"))
        assert closed == ["first"]
        assert session.run({"x": np.float32([-2])}).outputs == {"second": 2}


def test_a_shape_in_external_data_is_no_hint_and_no_obstacle(tmp_path):
    subject = model("g(float[n] x) => (float[?,?] y) { y = Reshape(x, shape) }")
    subject.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([1, -1]), "shape"))
    onnx.save(subject, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert audit(tmp_path / "m.onnx", backend="reference").working_calls > 0
