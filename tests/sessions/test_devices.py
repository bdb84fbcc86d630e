import ml_dtypes
import numpy as np
import pytest

from onnxbind import Session, UnsupportedError, ValidationError
from onnxbind.editing import edit
from onnxbind.typeinfo import parse
from onnxbind.values import from_ort, to_ort
from tests.sessions.models import (
    AFFINE,
    assert_same,
    floats,
    model,
    on_both,
    passing_through,
    session,
    strings,
)

onnxruntime = pytest.importorskip("onnxruntime")

STEP = """g(float[n] x, float[n] state) => (float total, float[n] next) {
    next = Add(state, x)
    total = ReduceSum<keepdims = 0>(next)
}"""


@pytest.mark.parametrize("providers", [None, "cpu", ["CPUExecutionProvider"], [("CPU", {})]])
def test_the_session_says_where_it_runs(providers):
    affine = session(AFFINE, providers=providers)
    assert (affine.backend, affine.providers) == ("onnxruntime", ("CPUExecutionProvider",))
    assert affine.devices == {"x": "cpu", "y": "cpu"}


@on_both
@pytest.mark.parametrize("providers", [["NonesuchExecutionProvider", "cpu"], ["cpu", "Nonesuch"]])
def test_a_provider_that_is_not_available_is_an_error(backend, providers):
    with pytest.raises(UnsupportedError, match="(?i)nonesuch"):
        session(AFFINE, backend, providers=providers)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start_is_an_error(monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this onnxruntime has CUDA")
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    with pytest.raises(UnsupportedError, match="could not start CUDAExecutionProvider"):
        session(AFFINE, providers=["cuda"])


def test_the_callers_options_are_used_and_left_as_they_were():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    options.add_session_config_entry("session.disable_prepacking", "1")
    affine = Session(model(AFFINE), options=options, threads=1)
    used = affine._engines.loaded()[1].session.get_session_options()
    assert (used.intra_op_num_threads, used.get_session_config_entry("session.disable_prepacking")) == (
        1,
        "1",
    )
    assert (options.intra_op_num_threads, options.log_severity_level) == (3, -1)


def test_an_output_stays_in_the_runtime_and_feeds_the_next_call():
    stepper = session(STEP)
    step, state = stepper.plan(on_device=["next"]), floats(0, 0)
    for expected in (3, 6, 9):
        total, state = step(floats(1, 2), state)
        assert isinstance(state, onnxruntime.OrtValue)
        assert_same(total, np.array(expected, np.float32))
    assert_same(from_ort(state), floats(3, 6))
    buffer = np.zeros(2, np.float32)
    assert_same(stepper.run([[1, 1], state], out={"next": buffer})["next"], floats(4, 7))
    assert_same(buffer, floats(4, 7))


def test_a_tensor_of_the_runtime_is_checked_and_never_converted():
    with pytest.raises(ValidationError, match="axis 1 must have size 3"):
        session(AFFINE).run([to_ort(floats([1, 2]))])
    with pytest.raises(ValidationError, match="never converted"):
        session(AFFINE).run([to_ort(np.ones((1, 3)))])


def test_an_input_that_is_passed_through_is_not_aliased():
    through, x = session(passing_through(x="float[2]")), floats(1, 2)
    kept, read = through.run([x], on_device=["x"])["x"], through.run([to_ort(x)])["x"]
    x[:] = 0
    assert_same([from_ort(kept), read], [floats(1, 2), floats(1, 2)])


def test_other_backends_cannot_keep_outputs():
    with pytest.raises(UnsupportedError, match="cannot leave outputs on the device"):
        session(STEP, "reference").run([[1], [1]], on_device=["next"])


class Producer:
    """Offers an array through DLPack alone, and may claim another device for it."""

    def __init__(self, array, device=1):
        self._array, self._device = array, device

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device, 0


@pytest.fixture
def fed(monkeypatch):
    """The values that reach onnxruntime's `run`."""
    seen, run = [], onnxruntime.InferenceSession.run
    monkeypatch.setattr("onnxbind.sessions._backends.onnxruntime._engine.inner_session", lambda session: None)
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "run",
        lambda self, names, feeds, options: (seen.extend(feeds.values()), run(self, names, feeds, options))[
            1
        ],
    )
    return seen


def test_arrays_and_dlpack_producers_reach_the_runtime_without_a_copy(fed):
    x = floats([1, 1, 1])
    for value in (x, Producer(x)):
        assert_same(session(AFFINE).run([value])["y"], floats([2, 3, 4]))
    assert [np.shares_memory(array, x) for array in fed] == [True, True]


def test_a_producer_on_another_device_is_handed_over_and_not_read(fed):
    assert_same(session(AFFINE).run([Producer(floats([1, 1, 1]), device=2)])["y"], floats([2, 3, 4]))
    assert fed == []


class Unfinished(Producer):
    """A tensor whose items are -1 until the work on its side stream is waited for, as torch's would be."""

    def __init__(self, device, awaited_by):
        super().__init__(floats([-1, -1, -1]), device)
        self._awaited_by = awaited_by

    def finish(self):
        self._array[:] = 1

    def __dlpack__(self, *, stream=-1):
        if stream == self._awaited_by:
            self.finish()
        return self._array.__dlpack__()


def with_range(is_checked):
    return session(edit(model(AFFINE), ranges={"x": (0, 5)}) if is_checked else AFFINE)


@pytest.mark.parametrize("is_checked", [False, True])
@pytest.mark.parametrize(("device", "default_stream"), [(2, 1), (10, 0), (13, 1), (14, None)])
def test_a_producer_is_told_the_stream_that_reads_it(device, default_stream, is_checked):
    assert_same(with_range(is_checked).run([Unfinished(device, default_stream)])["y"], floats([2, 3, 4]))


def test_the_device_is_waited_for_before_a_range_is_checked(monkeypatch):
    of_another_thread = Unfinished(2, awaited_by="no stream")
    monkeypatch.setattr(onnxruntime.IOBinding, "synchronize_inputs", lambda _: of_another_thread.finish())
    assert_same(with_range(True).run([of_another_thread])["y"], floats([2, 3, 4]))


def test_the_device_is_waited_for_before_binding_may_copy(monkeypatch):
    x, bind = floats([-1, -1, -1]), onnxruntime.IOBinding.bind_ortvalue_input

    def copying(binding, name, value):
        binding.copy = to_ort(from_ort(value).copy())
        bind(binding, name, binding.copy)

    monkeypatch.setattr(onnxruntime.IOBinding, "bind_ortvalue_input", copying)
    monkeypatch.setattr(onnxruntime.IOBinding, "synchronize_inputs", lambda _: x.fill(1))
    assert_same(session(AFFINE).run([to_ort(x)])["y"], floats([2, 3, 4]))


@pytest.mark.parametrize(
    "settings",
    [
        {"providers": [("cuda", {"enable_cuda_graph": True})]},
        {"providers": ["cpu", ("CUDAExecutionProvider", {"enable_cuda_graph": "1"})]},
        {"providers": [("tensorrt", {"trt_cuda_graph_enable": "True"})]},
        {"providers": [("rocm", {"enable_hip_graph": 1})]},
        {"providers": [("webgpu", {"enableGraphCapture": "1"})]},
        {"options": {"ep.dml.enable_graph_capture": True}},
        {"options": {"ep.cudaexecutionprovider.enable_cuda_graph": "1"}},
    ],
    ids=str,
)
def test_graph_capture_is_refused(settings):
    with pytest.raises(UnsupportedError, match="(?i)graph.* is on: .*same addresses"):
        session(AFFINE, **settings)


@pytest.mark.parametrize("off", [False, 0, "0", "False"])
def test_graph_capture_may_be_turned_off(off):
    assert session(AFFINE, providers=[("cpu", {"enable_cuda_graph": off})]).backend == "onnxruntime"


@pytest.mark.parametrize("key", ["ep.cudaexecutionprovider.enable_cuda_graph", "ep.dml.enable_graph_capture"])
def test_graph_capture_is_found_in_a_session_options(key):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(key, "1")
    with pytest.raises(UnsupportedError, match=f"{key} is on"):
        session(AFFINE, options=options)


def test_graph_capture_that_a_provider_reports_is_refused(monkeypatch):
    reported = {"CUDAExecutionProvider": {"enable_cuda_graph": "1"}}
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_provider_options", lambda _: reported)
    with pytest.raises(UnsupportedError, match="enable_cuda_graph is on"):
        session(AFFINE)


def test_graph_capture_by_the_environment_is_refused_only_with_tensorrt(monkeypatch):
    monkeypatch.setenv("ORT_TENSORRT_CUDA_GRAPH_ENABLE", "1")
    assert session(AFFINE).providers == ("CPUExecutionProvider",)
    started = ["TensorrtExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_providers", lambda _: started)
    with pytest.raises(UnsupportedError, match="ORT_TENSORRT_CUDA_GRAPH_ENABLE is on"):
        session(AFFINE)


def test_torch_tensors_go_in_without_a_copy_also_in_bfloat16(fed):
    torch = pytest.importorskip("torch")
    x, half = torch.ones(1, 3), torch.tensor([1.5, -2], dtype=torch.bfloat16)
    assert_same(session(AFFINE).run([x])["y"], floats([2, 3, 4]))
    assert_same(
        session("g(bfloat16[2] x) => (float[2] y) { y = Cast<to = 1>(x) }").run([half])["y"], floats(1.5, -2)
    )
    assert (fed[0].ctypes.data, fed[1].data_ptr()) == (x.data_ptr(), half.data_ptr())
    assert from_ort(fed[1]).dtype == ml_dtypes.bfloat16


def test_a_part_is_not_saved_over_the_optimized_model(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    Session(model(AFFINE), options=options).subgraph(outputs=["scaled"])
    assert list(Session(options.optimized_model_filepath).signature.outputs) == ["y"]


@on_both
def test_any_ort_value_can_be_fed(backend):
    types = {"absent": "optional(float)", "items": "seq(float[1])", "text": "string[1]", "x": "float[1]"}
    values = {"absent": None, "items": [floats(1)], "text": strings("a"), "x": floats(2)}
    feeds = {name: to_ort(value, parse(types[name])) for name, value in values.items()}
    outputs = session(passing_through(**types), backend).run(feeds)
    assert_same(list(outputs.values()), list(values.values()))


def test_an_arrow_array_that_dlpack_cannot_export_is_still_fed():
    pyarrow = pytest.importorskip("pyarrow")
    assert_same(session(passing_through(x="string[1]")).run([pyarrow.array(["a"])])["x"], strings("a"))
