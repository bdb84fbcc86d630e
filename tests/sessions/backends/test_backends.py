import importlib.util
import sys
import unittest
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxbind import ExecutionError, UnsupportedError
from onnxbind.sessions._backends import _registry
from onnxbind.sessions._backends._registry import resolve
from onnxbind.sessions._engine import MalformedOutputs
from tests.sessions.models import (
    AFFINE,
    assert_same,
    floats,
    model,
    needs_onnxruntime,
    passing_through,
    session,
    strings,
)

PLUGIN = """
__version__ = "3.1"

class Doubler:
    @classmethod
    def prepare(cls, model, device):
        return cls()

    def run(self, inputs):
        return [2 * inputs[0]]

prepare = Doubler.prepare
"""


def answering(answer, **attributes):
    """A Backend API object whose every run gives `answer`, or raises it."""

    def run(inputs):
        if isinstance(answer, Exception):
            raise answer
        return answer

    return SimpleNamespace(prepare=lambda model, device: SimpleNamespace(run=run), **attributes)


def answer_as(info, answer):
    constant = passing_through(y=info)
    del constant.graph.input[:]
    return session(constant, answering(answer), dims="ignore").run({})["y"]


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """An installed distribution that registers one working backend and one broken one."""
    (tmp_path / "doubling_runtime.py").write_text(PLUGIN)
    record = tmp_path / "doubling_runtime-3.1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: doubling-runtime\nVersion: 3.1\n")
    (record / "entry_points.txt").write_text(
        "[onnxbind.backends]\ndoubler = doubling_runtime:Doubler\nbroken = doubling_runtime_gone\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    _registry._registered.cache_clear()
    yield
    _registry._registered.cache_clear()
    sys.modules.pop("doubling_runtime", None)


@pytest.mark.parametrize("spec", ["doubler", "doubling_runtime", "doubling_runtime:Doubler"])
def test_a_backend_is_a_registered_name_a_module_or_an_attribute(plugin, spec):
    assert resolve(spec).name == spec
    assert resolve(spec).version == "3.1"
    assert_same(session(AFFINE, spec).run([[[1, 2, 3]]])["y"], floats([2, 4, 6]))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("nonesuch", "no backend 'nonesuch'; give one of onnxruntime, reference, .*doubler"),
        ("../up", "no backend"),
        ("", "no backend"),
        ("broken", "cannot be loaded.*doubling_runtime_gone"),
        ("doubling_runtime:Nonesuch", "cannot be loaded.*Nonesuch"),
        ("json", "has no prepare"),
    ],
)
def test_an_unusable_backend_is_refused_with_the_reason(plugin, spec, message):
    with pytest.raises(UnsupportedError, match=message):
        resolve(spec)


@needs_onnxruntime
@pytest.mark.filterwarnings("ignore:onnx.version is deprecated")
def test_onnxruntimes_own_backend_module_runs_and_declines():
    graph = model(AFFINE)
    del graph.opset_import[1:]
    assert_same(session(graph, "onnxruntime.backend").run([[[1, 1, 1]]])["y"], floats([2, 3, 4]))
    graph = model("g(bfloat16 x) => (bfloat16 y) { y = Mod<fmod = 1>(x, x) }")
    del graph.opset_import[1:]
    with pytest.raises(UnsupportedError, match="Mod"):
        session(graph, "onnxruntime.backend")


def test_a_backend_gets_the_device_the_options_and_the_callers_arrays():
    seen = []

    class Recording:
        def prepare(self, model, device, **options):
            seen.append((device, options, [tensor.name for tensor in model.graph.initializer]))
            return SimpleNamespace(run=lambda inputs: (seen.append(inputs), inputs[:1])[1])

    graph = """g(float[1] x, optional(float) absent, float[1] w) => (float[1] y) <float[1] w = {1}> {
        y = Mul(x, w)
    }"""
    recording = session(graph, Recording(), providers=[("cuda", {"device_id": 1})], options={"level": 2})
    x, w = floats(1), floats(2)
    assert not np.shares_memory(recording.run([x])["y"], x)
    recording.run({"w": w, "x": x})
    assert seen[0::2] == [("CUDA:1", {"level": 2}, ["w"]), ("CUDA:1", {"level": 2}, [])]
    assert [[id(value) for value in inputs] for inputs in seen[1::2]] == [[id(x), id(None)], [id(x), id(w)]]


@pytest.mark.parametrize(
    ("backend", "error"),
    [
        (answering([], is_compatible=lambda model: False), UnsupportedError),
        (answering([], supports_device=lambda device: False), UnsupportedError),
        (answering(unittest.SkipTest("no")), UnsupportedError),
        (answering(UnsupportedError("no")), UnsupportedError),
        (answering(NotImplementedError()), UnsupportedError),
        (answering(RuntimeError("not supported")), ExecutionError),
        (SimpleNamespace(prepare=lambda model, device: 1 / 0), ExecutionError),
        (SimpleNamespace(prepare=lambda model, device: None), ExecutionError),
    ],
)
def test_declining_and_failing_are_told_apart(backend, error):
    with pytest.raises(error) as raised:
        session(AFFINE, backend).run([[[1, 2, 3]]])
    assert type(raised.value) is error


@pytest.mark.parametrize(
    ("info", "answer"),
    [
        ("float[1]", None),
        ("float[1]", []),
        ("float[1]", floats(1)),
        ("float[1]", [floats(1), floats(1)]),
        ("float[1]", [None]),
        ("float[1]", [[1.0]]),
        ("float[1]", {"z": floats(1)}),
        ("float", [1.0]),
        ("string[1]", [strings(None)]),
        ("seq(float[1])", [floats([1])]),
        ("seq(float[1])", [[None]]),
        ("map(int64, float)", [[]]),
        ("map(int64, float)", [{1: None}]),
        ("sparse_tensor(float[1])", [floats(1)]),
    ],
)
def test_the_wrong_number_or_kind_of_outputs_is_malformed(info, answer):
    with pytest.raises(MalformedOutputs):
        answer_as(info, answer)


@pytest.mark.parametrize(
    ("info", "answer", "expected"),
    [
        ("float", (np.float32(1),), np.array(1, np.float32)),
        ("float[1]", {"y": np.array([1], ">f4")}, floats(1)),
        ("float[1]", [onnx.numpy_helper.from_array(floats(1))], floats(1)),
        ("string[2]", [np.array([b"a", b"\xff"])], strings("a", b"\xff")),
        ("string[1]", [np.array(["é"])], strings("é")),
        ("seq(float[1])", [(floats(1),)], [floats(1)]),
        ("map(string, float)", [{b"a": np.float32(2)}], {"a": 2.0}),
        ("optional(float)", [None], None),
    ],
)
def test_other_spellings_of_a_value_become_canonical(info, answer, expected):
    assert repr(answer_as(info, answer)) == repr(expected)


def test_a_wrong_dtype_or_shape_is_not_repaired():
    assert_same(answer_as("float[2]", [np.ones((1, 2))]), np.ones((1, 2)))
    assert answer_as("map(int64, float)", [{1: np.float64(2)}])[1].dtype == np.float64


def test_the_reference_keeps_a_maps_element_type_and_unboxes_an_optional():
    vectorize = session(
        "g(map(string, float) counts) => (float[] y)"
        ' { y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a"]>(counts) }',
        "reference",
    )
    assert vectorize.run([{"a": 1}])["y"].dtype == np.float32
    for kind, value in (("float[1]", floats(1)), ("seq(float[1])", [floats(1)])):
        wrap = session(f"g({kind} x) => (optional({kind}) y) {{ y = Optional(x) }}", "reference")
        assert_same(wrap.run([value])["y"], value)


def installed(name):
    return pytest.param(
        name, marks=pytest.mark.skipif(not importlib.util.find_spec(name), reason=f"needs {name}")
    )


on_adapters = pytest.mark.parametrize("backend", [installed("openvino"), installed("tract")])


@on_adapters
def test_an_adapter_runs_whole_models_and_parts(backend):
    graph = """g(float unused, float[2,3] x) => (float[2,3] y, int64[2] shape) <float[3] w = {1, 2, 3}> {
        y = Mul(x, w)
        shape = Shape(x)
    }"""
    adapted, x = session(graph, backend), floats([1, 4], [2, 5], [3, 6]).T
    first = adapted.run([0, x])
    adapted.run([0, 2 * x])
    assert_same(list(first.values()), [floats([1, 4, 9], [4, 10, 18]), np.array([2, 3])])
    assert_same(adapted.run({"x": x}, outputs=["shape"])["shape"], np.array([2, 3]))
    assert resolve(backend).version[0].isdigit()


@on_adapters
def test_an_adapter_declines_what_its_runtime_lacks(backend):
    with pytest.raises(UnsupportedError, match=f"^{backend}: [^\n]*Nonesuch"):
        session("g(float x) => (float y) { y = com.microsoft.Nonesuch(x) }", backend)
    for info, value in (("seq(float)", []), ("complex64", 1j), ("optional(float)", None)):
        with pytest.raises(UnsupportedError):
            session(passing_through(x=info), backend).run([value])
    with pytest.raises(UnsupportedError, match="NONESUCH"):
        session(AFFINE, backend, providers=["nonesuch"])


@pytest.mark.parametrize("backend", [installed("openvino")])
@pytest.mark.parametrize(("element", "code"), [("bfloat16", 16), ("float8_e5m2", 19), ("int4", 22)])
def test_openvino_carries_the_types_that_numpy_lacks(backend, element, code):
    name, x = element.replace("_", ""), floats(1, -2, 3)
    narrow = session(f"g(float[3] x) => ({name}[3] y) {{ y = Cast<to = {code}>(x) }}", backend).run([x])["y"]
    assert_same(narrow, x.astype(getattr(ml_dtypes, element)))
    assert_same(
        session(f"g({name}[3] x) => (float[3] y) {{ y = Cast<to = 1>(x) }}", backend).run([narrow])["y"], x
    )
