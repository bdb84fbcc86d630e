"""`onnxbind.backend`: ONNX's Backend API on our session."""

import unittest

import numpy as np
import pytest
from onnx import helper

from onnxbind import UnsupportedError, ValidationError, backend
from tests.sessions.models import AFFINE, assert_same, floats, model

X, Y = floats([1, 1, 1]), floats([2, 3, 4])


@pytest.mark.parametrize("inputs", [[X], X, {"x": X}])
def test_outputs_come_by_position_and_by_name(inputs):
    for outputs in (backend.prepare(model(AFFINE)).run(inputs), backend.run_model(model(AFFINE), inputs)):
        assert_same([outputs[0], outputs["y"]], [Y, Y])


def test_keywords_go_to_the_session():
    assert backend.prepare(model(AFFINE), backend="reference").session.backend == "reference"


def test_devices_and_compatibility_are_the_runtimes():
    assert [backend.supports_device(device) for device in ("CPU", "CPU:0", "NONESUCH")] == [True, True, False]
    assert backend.is_compatible(model(AFFINE))
    assert not backend.is_compatible(model("g(float x) => (float y) { y = com.microsoft.Nonesuch(x) }"))
    with pytest.raises(UnsupportedError):
        backend.prepare(model(AFFINE), "NONESUCH")


def test_one_node_runs_without_a_model():
    clip = helper.make_node("Clip", ["x", "", "max"], ["y"])
    (y,) = backend.run_node(clip, [floats(1, 5), np.array(2, np.float32)], opset_version=13)
    assert_same(y, floats(1, 2))
    double = helper.make_node("Add", ["x", "x"], ["y"])
    assert_same(backend.run_node(double, [X, X], outputs_info=[(X.dtype, X.shape)])["y"], 2 * X)
    with pytest.raises(ValidationError, match="2 inputs for Add"):
        backend.run_node(double, [X])


@pytest.mark.parametrize("works", [True, False])
def test_onnxs_own_runner_passes_it_and_can_fail_it(works, monkeypatch):
    from onnx.backend.test import BackendTest, loader, runner

    # Only the cases on disk: the node cases take seconds to generate, and others download models.
    simple = loader.load_model_tests(kind="simple")
    monkeypatch.setattr(runner, "load_model_tests", lambda kind: simple if kind == "simple" else [])
    if not works:
        monkeypatch.setattr(backend.BackendRep, "run", lambda self, inputs: [floats(0)])
    cases = BackendTest(backend, __name__).include(
        r"test_(sequence_model\d|expand_shape_model\d|sign_model)_cpu"
    )
    result = unittest.TestResult()
    suite = cases.test_suite
    total = suite.countTestCases()  # Python 3.12.1 leaves skipped tests out of `testsRun`.
    suite.run(result)
    assert result.errors == []
    assert total - len(result.skipped) == 13
    assert len(result.failures) == (0 if works else 13)
