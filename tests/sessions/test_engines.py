"""A third party's runtime, through the public `Engine`."""

import threading

import numpy as np
import pytest

from onnxbind import Cancelled, UnsupportedError, ValidationError
from onnxbind.sessions import Engine
from tests.sessions.models import floats, model, session

NEGATE = "g(float[n] x) => (float[n] y) { y = Neg(x) }"


class Negator(Engine):
    name, version = "negator", "2"

    def route(self, inputs, outputs):
        return lambda feeds, stop: [-feeds["x"]]


def test_it_gets_checked_feeds_and_serves_out():
    negator, buffer = session(NEGATE, Negator), floats(0, 0)
    assert negator.run([[1, 2]], out={"y": buffer})["y"] is buffer
    assert (negator.backend, buffer.tolist()) == ("negator", [-1, -2])
    with pytest.raises(ValidationError):
        negator.run([["one"]])
    with pytest.raises(UnsupportedError, match="optimization"):
        session(NEGATE, Negator, optimization="all")


def test_calls_overlap_and_copy_nothing():
    both, x, seen = threading.Barrier(2, timeout=30), floats(1), []

    class Meeting(Engine):
        def bound_route(self, inputs, outputs, on_device):
            def run(feeds, buffers, stop):
                seen.append(feeds["x"] is x)
                both.wait()
                return [np.negative(feeds["x"], buffers["y"])]

            return run

        route = Negator.route

    meeting, buffers = session(NEGATE, Meeting), [floats(0), floats(0)]
    threads = [threading.Thread(target=meeting.run, args=([x],), kwargs={"out": {"y": y}}) for y in buffers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (seen, np.ravel(buffers).tolist()) == ([True, True], [-1, -1])


def test_a_timeout_interrupts_the_runtime():
    class Blocking(Engine):
        def route(self, inputs, outputs):
            def work(interrupted):
                interrupted.wait()
                raise RuntimeError("interrupted")

            def run(feeds, stop):
                interrupted = threading.Event()
                return stop.interruptible(interrupted.set, work, interrupted)

            return run

    with pytest.raises(Cancelled, match="timeout"):
        session(NEGATE, Blocking).run([[1]], timeout=0.05)


class Refusing(Engine):
    def __init__(self, model, settings):
        raise UnsupportedError("no such operator")

    def route(self, inputs, outputs):
        raise NotImplementedError


@pytest.mark.parametrize(("operator", "is_pointed_to_autodiff"), [("Gradient", True), ("Momentum", False)])
def test_a_refused_model_is_pointed_to_autodiff_if_it_has_a_gradient_node(operator, is_pointed_to_autodiff):
    preview = model(f"g(float x) => (float y) {{ y = ai.onnx.preview.training.{operator}(x) }}")
    preview.opset_import.add(domain="ai.onnx.preview.training", version=1)
    with pytest.raises(UnsupportedError, match="no such operator") as caught:
        session(preview, Refusing)
    assert ("onnxbind.autodiff.gradient" in str(caught.value)) == is_pointed_to_autodiff
