"""What works on onnxruntime's session gives the same result on ours."""

import collections
import copy
import gc
import os
import threading
import uuid
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxbind
from onnxbind import FormatError, SignatureWarning
from tests.paths import EXPORTED_MODELS
from tests.sessions.drop_in.models import assert_same_form, both, identity, ours, serialized, vectorizer
from tests.sessions.models import AFFINE, built, declared, floats, model, strings

pytestmark = pytest.mark.filterwarnings("error::onnxbind.SignatureWarning", "ignore:overflow:RuntimeWarning")

ORT_VALUE = onnxruntime.OrtValue.ortvalue_from_numpy(floats(1, 2))
ACCEPTED = {
    identity("float[n]"): [
        *(floats(1, 2), floats(1, 2, 3)[::2], floats(), ORT_VALUE, np.ma.array(floats(1, 2))),
        *([1, 2], ["3.5"], [None], [1e300], [2**24 + 1], [], [True], [np.float64(1.1)]),
    ],
    identity("float[n,2]"): [[floats(1, 2)], [(1, 2)], np.asfortranarray(np.float32([[1, 2], [3, 4]]))],
    identity("float"): [np.array(1, np.float32), floats(1, 2), [1.0]],
    identity("float16[n]"): [[1.1], [1e9]],
    identity("int64[n]"): [[1.0], ["3"], [2**63 - 1], [True], np.array([1], np.longlong)],
    identity("bool[n]"): [[2], [0.5], [True]],
    identity("string[n]"): [
        *(["a", "bc"], [1, 2.5], ["a\0b"], np.array(["é", "東京"]), np.array([b"ab"], "V2")),
        *(strings("a", ""), strings(1, float("nan"), uuid.UUID(int=1)), strings()),
    ],
    identity("string"): [np.array(5, object), np.array("a")],
    identity("seq(float[2])"): [[], [floats(1, 2)], [floats(1), floats(1, 2, 3)]],
    identity("seq(string[1])"): [[strings("a"), strings(7)]],
    identity("optional(float[2])"): [None, [1, 2], [None, "2"], floats(1, 2)],
    identity("optional(seq(float[2]))"): [None, [], [floats(1, 2)]],
    vectorizer("string"): [{"a": 1}, {"a": 1.0, 1: 2.0}, {"a": 1e300}, {"a": 2**24 + 1}, {"a": True}],
    vectorizer("int64"): [{1: 1}, {np.int64(2): np.float32(3)}],
}


@pytest.mark.parametrize("graph", ACCEPTED)
def test_each_value_that_onnxruntime_takes(graph):
    theirs, session = both(graph)
    for value in ACCEPTED[graph]:
        assert_same_form(session.run(None, {"x": value}), theirs.run(None, {"x": value}))


@pytest.mark.parametrize("graph", ACCEPTED)
def test_the_same_beside_a_value_that_needs_converting(graph):
    wider = model(graph)
    wider.graph.input.extend(model(identity("int32[1]")).graph.input)
    wider.graph.input[-1].name = "other"
    theirs, session = both(wider)
    for value in ACCEPTED[graph]:
        expected = theirs.run(None, {"x": value, "other": np.int32([1])})
        assert_same_form(session.run(None, {"x": value, "other": np.int64([1])}), expected)


@pytest.mark.parametrize("names", [None, [], ("z", "y"), ["y", "y"], np.array(["y"]), [b"z"]])
@pytest.mark.parametrize("x", [floats(1), np.float64([1])])
def test_each_way_to_name_the_outputs(names, x):
    theirs, session = both("g(float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")
    assert_same_form(session.run(names, {"x": x}), theirs.run(names, {"x": floats(1)}))


def test_feeds_in_another_mapping_by_keyword_and_with_an_absent_stranger():
    theirs, session = both(AFFINE)
    feeds = collections.OrderedDict({"x": np.float32([[1, 1, 1]]), "stranger": None})
    call = {"output_names": None, "input_feed": feeds, "run_options": onnxruntime.RunOptions()}
    assert_same_form(session.run(**call), theirs.run(**call))


def test_untrue_names_of_dimensions_get_no_warning():
    theirs, session = both("g(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    expected = theirs.run(None, {"a": floats(1), "b": floats(1, 2)})
    assert_same_form(session.run(None, {"a": np.float64([1]), "b": floats(1, 2)}), expected)


def test_an_initializer_is_overridden():
    session = ours("g(float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }")
    assert session.run(None, {"x": floats(3)}) == [6]
    assert session.run(None, {"x": floats(3), "w": floats(5).astype(">f4")}) == [15]


def test_a_sparse_output_keeps_onnxruntimes_form():
    sparse = onnx.helper.make_sparse_tensor(
        onnx.numpy_helper.from_array(floats(7), "y"), onnx.numpy_helper.from_array(np.int64([1])), [1, 3]
    )
    graph = built([], {"x": "float[1]"}, {"y": "sparse_tensor(float[1,3])"}, sparse_initializer=[sparse])
    graph.graph.node.append(onnx.helper.make_node("Cast", ["x"], ["half"], to=onnx.TensorProto.BFLOAT16))
    graph.graph.output.append(declared("half", "bfloat16[1]"))
    theirs, session = both(graph)
    assert type(session.run(["y"], {"x": (1,)})[0]) is type(theirs.run(["y"], {"x": floats(1)})[0])


@pytest.mark.parametrize("name", sorted(path.name for path in EXPORTED_MODELS.glob("*_*")))
def test_exported_models(name):
    case = onnxbind.testdata_loader.load_case(EXPORTED_MODELS / name)
    data = case.data_sets[0]
    session = onnxbind.InferenceSession(EXPORTED_MODELS / name / "model.onnx")
    assert session.signature == case.signature
    results = session.run(None, data.inputs)
    assert onnxbind.values.compare(results, list(data.outputs.values()), rtol=1e-2, atol=1e-5) == []


def test_the_other_ways_to_run():
    session = ours(identity("float[n]"), onnxruntime.SessionOptions())
    binding = session.io_binding()
    binding.bind_cpu_input("x", floats(3))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu() == [3]
    assert session.run_with_ort_values(None, {"x": ORT_VALUE})[0].numpy().tolist() == [1, 2]


def test_run_async_calls_back():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2
    session = ours(identity("float[n]"), options)
    done = threading.Event()
    found = []
    x = floats(4)
    session.run_async(None, {"x": x}, lambda results, *_: (found.extend(results), done.set()), None)
    assert done.wait(30)
    assert found == [4]


def test_set_providers_follows_the_path_with_the_signature_and_the_checks(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(serialized(identity("float[n]")))
    session = onnxbind.InferenceSession(path)
    assert session.run(None, {"x": (1,)})[0].dtype == np.float32
    path.write_bytes(serialized(identity("int32[n]")))
    session.set_providers(["CPUExecutionProvider"])
    assert str(session.signature.inputs["x"]) == "int32[n]"
    assert session.run(None, {"x": floats(1)})[0].dtype == np.int32


def test_a_model_that_only_our_reader_refuses_still_runs():
    odd = model(identity("float[n]"))
    odd.metadata_props.add(key="onnxbind.constraints", value='{"format": 99}')
    session = ours(odd)
    with pytest.warns(SignatureWarning, match="not checked.*format 99"):
        assert session.run(None, {"x": floats(1)}) == [1]
    for _ in range(2):
        with pytest.raises(FormatError, match="format 99"):
            _ = session.signature


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_pipe_is_left_to_onnxruntime(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "pipe")
    load = onnxruntime.InferenceSession.__init__
    with open(tmp_path / "pipe", "r+b", buffering=0) as pipe:
        pipe.write(serialized(AFFINE))
        # Some versions would open it twice, and wait for ever.
        monkeypatch.setattr(
            onnxruntime.InferenceSession, "__init__", lambda self, *_, **__: load(self, pipe.read(9999))
        )
        session = onnxbind.InferenceSession(tmp_path / "pipe")
    assert session.run(None, {"x": [[1, 1, 1]]})[0].tolist() == [[2, 3, 4]]


def test_metadata_that_is_not_utf8_is_no_obstacle():
    odd = model(identity("float[n]"))
    odd.metadata_props.add(key="note", value="QQQQ")
    session = onnxbind.InferenceSession(odd.SerializeToString().replace(b"QQQQ", b"\xffQQQ"))
    assert session.run(None, {"x": floats(1)}) == [1]


def test_a_subclass_may_load_again_and_have_names_of_its_own():
    class Own(onnxbind.InferenceSession):
        def __init__(self, graph):
            self.signature = "mine"
            super().__init__(serialized(graph))

        def get_inputs(self):
            return ["x"]

        def get_providers(self):
            raise NotImplementedError

    negating = "g(float[n] x) => (bfloat16[n] y) { minus = Neg(x) y = Cast<to = 16>(minus) }"
    session = Own(negating)
    assert session.run(None, {"x": floats(1)}) == [-1]
    session.__init__(negating.replace("Neg", "Abs"))
    assert session.run(None, {"x": floats(1)}) == [1]
    assert session.signature == "mine"


def test_a_copy_shares_the_runtime():
    session = ours(AFFINE)
    assert copy.copy(session).get_inputs() is session.get_inputs()


def test_del_frees_the_session_at_once():
    session = ours("g(bfloat16[n] x) => (bfloat16[n] y) { y = Identity(x) }")
    session.run(None, {"x": [1]})
    watched = [weakref.ref(session), weakref.ref(session._converting)]
    gc.disable()
    try:
        del session
        assert [each() for each in watched] == [None, None]
    finally:
        gc.enable()


def test_it_can_take_the_place_of_onnxruntimes_class(monkeypatch):
    original = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxbind.InferenceSession)
    session = onnxruntime.InferenceSession(serialized(identity("float[n]")))
    assert isinstance(session, original)
    assert session.run(None, {"x": floats(1).astype(">f4")}) == [1]
    inner = onnxbind.sessions.engines_of(onnxbind.Session(model(AFFINE))).loaded()[1].session
    assert type(inner) is original
