"""The function that finite differences are taken of: a case's model, in the widest type that runs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
from onnx import ModelProto, TensorProto

from onnxbind.conformance._gradients._differences import Array, Point
from onnxbind.conformance._gradients._models import coarsest_epsilon, widened
from onnxbind.errors import OnnxBindError
from onnxbind.graphs.opsets import lower_opset
from onnxbind.sessions import Session, checked_settings, open_for_judging, resolve
from onnxbind.typeinfo import TensorInfo

_MOST_FOR_REFERENCE = 2000  # Elements. Several of its operators loop over them in Python.
_SAME_FUNCTION = 1e-3


@attrs.frozen
class BackendUnderTest:
    """The backend under test, and its settings."""

    backend: str | None
    providers: Sequence[Any] | None = None
    threads: int | None = None

    @property
    def name(self) -> str:
        return resolve(self.backend).name

    def open(self, model: ModelProto) -> Session:
        """An inference session, at the opset that a training session would use."""
        newest = resolve(self.backend).engine.newest_opset()
        if newest is not None:
            model = lower_opset(model, newest)
        return open_for_judging(
            model, self.backend, checked_settings(providers=self.providers, threads=self.threads)
        )


@attrs.frozen
class Oracle:
    session: Session
    feeds: Mapping[str, Any]
    outputs: Sequence[str]

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that it gives an output in."""
        infos = [self.session.signature.outputs[name] for name in self.outputs]
        width = min(info.element_type.dtype.itemsize for info in infos if isinstance(info, TensorInfo))
        return np.dtype(f"f{width}")

    def arrays(self, point: Point) -> list[Array]:
        feeds = {**self.feeds, **point}
        signature = self.session.signature
        for name, info in {**signature.inputs, **signature.overridable}.items():
            if isinstance(info, TensorInfo) and info.element_type.is_floating and name in feeds:
                feeds[name] = np.asarray(feeds[name]).astype(info.element_type.dtype)
        results = self.session.run(feeds)
        return [results[name] for name in self.outputs]

    def __call__(self, point: Point) -> Array:
        return flattened(self.arrays(point))


def flattened(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.astype(np.float64).reshape(-1) for array in arrays])


def find_oracle(
    model: ModelProto, feeds: Mapping[str, Any], answers: Mapping[str, Array], runtime: BackendUnderTest
) -> Oracle | None:
    """The most precise way to run `model` that gives the `answers` that the backend gave."""
    wanted = flattened(list(answers.values()))
    size = wanted.size + sum(np.size(value) for value in feeds.values() if isinstance(value, np.ndarray))
    finite = np.isfinite(wanted)
    tolerance = max(_SAME_FUNCTION, 8 * coarsest_epsilon(model)) * abs(wanted[finite]).max(initial=1)
    for candidate, where in _candidates(model, runtime, size):
        session = None
        try:
            session = where.open(candidate)
            oracle = Oracle(session, feeds, list(answers))
            found = oracle({})
            if found.shape == wanted.shape and (abs(found - wanted)[finite] <= tolerance).all():
                return oracle
        except OnnxBindError:
            pass  # No kernel for that type; the next candidate is narrower or runs elsewhere.
        if session is not None:
            session.close()
    return None


def _candidates(
    model: ModelProto, runtime: BackendUnderTest, size: int
) -> Iterator[tuple[ModelProto, BackendUnderTest]]:
    name = runtime.name
    double = widened(model, TensorProto.DOUBLE)
    if name == "reference" and size > _MOST_FOR_REFERENCE:
        yield double, BackendUnderTest("onnxruntime", threads=1)
        yield widened(model, TensorProto.FLOAT), BackendUnderTest("onnxruntime", threads=1)
    if resolve(runtime.backend).engine.computes_double:  # Others may take float64 and compute in float32.
        yield double, runtime
    if name != "reference" and size <= _MOST_FOR_REFERENCE:
        yield double, BackendUnderTest("reference")
    yield widened(model, TensorProto.FLOAT), runtime
    yield model, runtime
    yield double, BackendUnderTest("reference")
