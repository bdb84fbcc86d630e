"""The runner can fail: each fault of a backend or a case gets no pass, and the right outcome."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from onnxbind.conformance import Outcome, Settings
from onnxbind.conformance._judge import judge
from onnxbind.testdata_loader import Case, save_case
from tests.conformance.tiny_cases import BACKENDS, X, judged, model, save_negation
from tests.paths import EXPORTED_MODELS

FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
SEQUENCE = helper.make_sequence_type_proto(FLOATS)
OPTIONAL = helper.make_optional_type_proto(FLOATS)
MAPS = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, FLOATS))
SCORES = [{"cat": 0.25, "dog": 0.75}, {"cat": 0.5, "dog": 0.5}]


def save_identity(folder, type_proto, value, expected=..., **tolerances):
    x, y = (helper.make_value_info(name, type_proto) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", [x], [y])
    identity = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    save_case(folder, identity, [([value], [value if expected is ... else expected])], **tolerances)
    return folder


@pytest.fixture
def negation(tmp_path):
    return save_negation(tmp_path / "test_neg")


@pytest.mark.parametrize(
    ("backend", "outcome", "words"),
    [
        ("Honest", "passed", ""),
        ("Incompatible", "unsupported", ""),
        ("Skips", "unsupported", "not today"),
        ("Raises", "error", "the kernel failed"),
        ("Panics", "error", "index out of bounds"),
        ("ReturnsNone", "wrong", ""),
        ("ReturnsNoOutputs", "wrong", ""),
        ("ReturnsTooMany", "wrong", ""),
        ("ReturnsNones", "wrong", "expected "),
        ("ReturnsEmptyLists", "wrong", "expected "),
        ("Widens", "wrong", "expected float[2,3], got double[2,3]"),
        ("Flattens", "wrong", "expected float[2,3], got float[6]"),
        ("AddsAnAxis", "wrong", "got float[1,2,3]"),
        ("ReturnsNan", "wrong", "6 of 6 elements differ"),
    ],
)
def test_a_fault_in_a_tensor_backend(negation, backend, outcome, words):
    found, detail = judged(negation, backend=f"{BACKENDS}:{backend}")
    assert found == outcome
    assert words in detail
    assert bool(detail) == (outcome != "passed")


@pytest.mark.parametrize(
    ("type_proto", "value", "backend", "words"),
    [
        (SEQUENCE, [X, -X], "DropsAnItem", "its length is 1, not 2"),
        (SEQUENCE, [X, -X], "EmptiesTheSequence", "its length is 0, not 2"),
        (SEQUENCE, [], "LosesTheValue", "expected "),
        (OPTIONAL, X, "LosesTheValue", "absent"),
        (OPTIONAL, None, "InventsAValue", "absent"),
        (MAPS, SCORES, "DropsAKey", "missing keys: 'cat'"),
        (MAPS, SCORES, "ChangesAMapValue", "output 'y'[1]['cat']: "),
    ],
)
def test_a_fault_in_a_container(tmp_path, type_proto, value, backend, words):
    case = save_identity(tmp_path / "case", type_proto, value)
    assert judged(case, backend=f"{BACKENDS}:Echo") == (Outcome.PASSED, "")
    outcome, detail = judged(case, backend=f"{BACKENDS}:{backend}")
    assert outcome is Outcome.WRONG
    assert words in detail


def test_a_failure_names_the_data_set_output_types_count_and_worst_element(tmp_path):
    spoiled = -X
    spoiled[0, 0] += 0.5
    spoiled[1, 2] += 2
    two = model("g (float[2,3] x) => (float[2,3] same, float[2,3] y) { same = Identity(x) y = Neg(x) }")
    save_case(tmp_path / "case", two, [([X], [X, -X]), ([X], [X, spoiled])])
    assert judged(tmp_path / "case", backend="reference") == (
        Outcome.WRONG,
        "test_data_set_1: output 'y': expected float[2,3], got float[2,3]: "
        "2 of 6 elements differ; the worst, at [1, 2], is -6.0 and should be -4.0",
    )


@pytest.mark.parametrize(
    ("actual", "expected", "outcome"),
    [
        (np.float32(100.09), np.float32(100), "passed"),
        (np.float32(100.11), np.float32(100), "wrong"),
        (np.float32(2e-7), np.float32(0), "wrong"),
        (np.float32("nan"), np.float32("nan"), "passed"),
        (np.float32(1), np.float32("nan"), "wrong"),
        (np.float32(3e38), np.float32("inf"), "wrong"),
        (np.float32("-inf"), np.float32("inf"), "wrong"),
        (np.int64(100_050), np.int64(100_000), "wrong"),
        (ml_dtypes.bfloat16(1 + 2**-7), ml_dtypes.bfloat16(1), "passed"),
        (ml_dtypes.bfloat16(1 + 2**-5), ml_dtypes.bfloat16(1), "wrong"),
    ],
)
def test_the_default_tolerance(tmp_path, actual, expected, outcome):
    type_proto = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(actual.dtype), [])
    case = save_identity(tmp_path / "case", type_proto, np.asarray(actual), np.asarray(expected))
    assert judged(case, backend=f"{BACKENDS}:Echo")[0] == outcome


def test_a_stated_tolerance_is_not_loosened_for_bfloat16(tmp_path):
    type_proto = helper.make_tensor_type_proto(TensorProto.BFLOAT16, [1])
    near, one = np.array([[1 + 2**-7], [1]], ml_dtypes.bfloat16)
    by_case = save_identity(tmp_path / "a", type_proto, near, one, rtol=1e-4)
    by_flag = save_identity(tmp_path / "b", type_proto, near, one)
    assert judged(by_case, backend=f"{BACKENDS}:Echo")[0] is Outcome.WRONG
    assert judged(by_flag, backend=f"{BACKENDS}:Echo", rtol=1e-3)[0] is Outcome.WRONG


def test_a_flag_comes_before_the_tolerance_of_the_case(tmp_path):
    case = save_negation(tmp_path / "case", rtol=0.02)
    assert judged(case, backend=f"{BACKENDS}:Drifts")[0] is Outcome.PASSED
    assert judged(case, backend=f"{BACKENDS}:Drifts", rtol=0.0)[0] is Outcome.WRONG
    assert judged(case, backend=f"{BACKENDS}:Drifts", rtol=0.0, atol=0.1)[0] is Outcome.PASSED


def test_post_processing_clamps_the_actual_values(tmp_path):
    case = save_negation(tmp_path / "case", expected=np.clip(-X, 0, 255))
    assert judged(case, backend="reference")[0] is Outcome.WRONG
    (case / "config.txt").write_text("post_processing: true\n")
    assert judged(case, backend="reference")[0] is Outcome.PASSED


@pytest.mark.parametrize("backend", ["Honest", "Incompatible"])
@pytest.mark.parametrize("file", ["model.onnx", "test_data_set_0/input_0.pb", "test_data_set_0/output_0.pb"])
def test_a_truncated_file_makes_the_case_invalid_on_every_backend(negation, file, backend):
    (negation / file).write_bytes((negation / file).read_bytes()[:-5])
    outcome, detail = judged(negation, backend=f"{BACKENDS}:{backend}")
    assert outcome is Outcome.INVALID
    assert str(negation / file) in detail


def test_a_case_with_nothing_expected_is_no_pass(negation):
    (negation / "test_data_set_0/output_0.pb").unlink()
    assert judged(negation, backend="reference")[0] is Outcome.INVALID
    (negation / "test_data_set_0/input_0.pb").unlink()
    outcome, detail = judged(negation, backend="reference")
    assert outcome is Outcome.INVALID
    assert "--against" in detail


def test_an_extra_file_is_reported_though_the_case_passes(negation):
    data = negation / "test_data_set_0"
    extra = TensorProto.FromString((data / "output_0.pb").read_bytes())
    extra.name = "gone"
    (data / "output_1.pb").write_bytes(extra.SerializeToString())
    outcome, detail = judged(negation, backend="reference")
    assert outcome is Outcome.PASSED
    assert "output_1.pb" in detail


def test_repeats_find_a_fault_of_later_runs(negation):
    assert judged(negation, backend=f"{BACKENDS}:Tires", repeat=2)[0] is Outcome.PASSED
    outcome, detail = judged(negation, backend=f"{BACKENDS}:Tires", repeat=3)
    assert outcome is Outcome.WRONG
    assert detail.startswith("test_data_set_0, run 3: ")


def test_concurrent_runs_find_a_race(negation):
    assert judged(negation, backend=f"{BACKENDS}:SharesABuffer")[0] is Outcome.PASSED
    assert judged(negation, backend=f"{BACKENDS}:SharesABuffer", concurrent=3)[0] is Outcome.WRONG
    assert judged(negation, backend="reference", concurrent=3, repeat=2)[0] is Outcome.PASSED


def test_against_compares_two_backends_on_sampled_inputs(tmp_path):
    bare = tmp_path / "model.onnx"
    bare.write_bytes(
        model("g (float[n,3] a, float[n,3] b) => (float[n,3] y) { y = Sub(a, b) }").SerializeToString()
    )
    assert judged(bare, backend=f"{BACKENDS}:Honest", against="reference") == (Outcome.PASSED, "")
    outcome, detail = judged(
        bare, backend=f"{BACKENDS}:Drifts", against="reference", dims={"n": 7}, samples=2
    )
    assert outcome is Outcome.WRONG
    assert [line[:6] for line in detail.splitlines()] == ["seed 0", "seed 1"]
    assert "21 of 21 elements differ" in detail


def test_against_is_no_pass_when_the_other_backend_has_no_answer(negation):
    outcome, detail = judged(negation, backend="reference", against=f"{BACKENDS}:Raises")
    assert outcome is Outcome.SKIPPED
    assert "the kernel failed" in detail


def test_against_takes_a_refusal_of_the_model_for_one_runtimes_opinion(tmp_path):
    save_case(tmp_path, model("g (float[2,3] x) => (float[2,3] y) { y = Neg(nonesuch) }"), [([X], [X])])
    outcome, detail = judged(tmp_path, backend="reference", against="onnxruntime")
    assert outcome is Outcome.SKIPPED
    assert "onnxruntime gives nothing to compare with" in detail


def test_against_blames_the_case_for_its_missing_data(tmp_path):
    subject = model("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    subject.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(subject, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    (tmp_path / "data").unlink()
    outcome, detail = judged(tmp_path / "m.onnx", against="reference")
    assert outcome is Outcome.INVALID
    assert "external data" in detail


def test_against_is_no_pass_for_a_model_with_no_output(tmp_path):
    (tmp_path / "m.onnx").write_bytes(model("g (float[2] x) => () { y = Neg(x) }").SerializeToString())
    outcome, detail = judged(tmp_path / "m.onnx", backend="reference", against="reference")
    assert outcome is Outcome.INVALID
    assert "no output" in detail


def test_against_leaves_word_of_the_backend_at_work_in_case_of_a_crash(negation, capsys):
    judged(negation, against="reference")
    lines = capsys.readouterr().err.splitlines()
    assert lines == ["running reference for the expected values", "running the backend under test"]


def test_against_runs_a_case_that_has_no_file():
    subject = model("g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }")
    case = Case.in_memory("bare", subject, [])
    for backend, expected in (("Honest", Outcome.PASSED), ("Drifts", Outcome.WRONG)):
        outcome, *_ = judge(lambda: case, Settings(backend=f"{BACKENDS}:{backend}", against="reference"))
        assert outcome is expected


def test_the_settings_of_onnxruntime_reach_its_session(negation, monkeypatch):
    ort = pytest.importorskip("onnxruntime")
    seen = []

    class Spy(ort.InferenceSession):
        def __init__(self, model, options, providers, **more):
            seen.append(
                (options.graph_optimization_level, options.execution_mode, options.intra_op_num_threads)
            )
            super().__init__(model, options, providers, **more)

    monkeypatch.setattr(ort, "InferenceSession", Spy)
    settings = {"optimization": "basic", "parallel_executor": True, "threads": 2, "providers": ["cpu"]}
    assert judged(negation, backend="onnxruntime", **settings) == (Outcome.PASSED, "")
    assert seen == [(ort.GraphOptimizationLevel.ORT_ENABLE_BASIC, ort.ExecutionMode.ORT_PARALLEL, 2)]


def test_all_nine_exported_models_pass_on_onnxruntime():
    pytest.importorskip("onnxruntime")
    folders = [folder for folder in EXPORTED_MODELS.iterdir() if folder.is_dir()]
    assert [judged(folder, backend="onnxruntime") for folder in folders] == [(Outcome.PASSED, "")] * 9
