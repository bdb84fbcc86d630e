"""`onnxbind check MODEL`, and the audit of what real exporters write."""

import json

import onnx
import pytest

from onnxbind.auditing import audit
from tests.auditing.models import NEEDS_A_RATE, findings
from tests.paths import EXPORTED_MODELS
from tests.real_models import minilm
from tests.sessions.models import AFFINE, model
from tests.training.tuning.exports import path_of

FOREST = EXPORTED_MODELS / "sklearn_untrue_output_shape" / "model.onnx"


@pytest.fixture
def check(cli, tmp_path):
    def run(graph, *options):
        onnx.save(model(graph), tmp_path / "m.onnx")
        return cli("check", tmp_path / "m.onnx", *options)

    return run


def test_an_untrue_signature_exits_with_1(cli, real_workers):
    result = cli("check", FOREST)
    assert result.exit_code == 1
    assert '  output  variable: float["X[0]",3]\n' in result.stdout
    assert "output: variable: expected float[?,1], got float[" in result.stdout
    assert "the signature is untrue" in result.stdout


def test_a_true_signature_exits_with_0(check):
    result = check(AFFINE)
    assert result.exit_code == 0
    assert result.stdout.endswith("ok: the signature held in every call\n")


def test_a_note_is_no_problem(check):
    result = check("""g(float[past] old, float[new] fresh, float[total] mask) => (float[?] y) {
        all = Concat<axis=0>(old, fresh) y = Mul(all, mask) }""")
    assert result.exit_code == 0
    assert "note: total must be new + past" in result.stdout


def test_what_could_not_be_told_is_printed(check):
    result = check(
        "g(float[n] x, int64[2] a) => (float[] y) <int64 k = {9}> { s = Add(a, k) y = Reshape(x, s) }"
    )
    assert result.exit_code == 1
    assert "could not tell: " in result.stdout
    assert "--inputs" in result.stdout.splitlines()[-1]
    assert "ok:" not in result.stdout


def test_the_json_has_the_problems_and_the_observed_signature(check):
    result = check("g(float[n] x) => (float[5] y) <int64[1] s = {5}> { [view] y = Reshape(x, s) }", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert (report["format"], report["ok"]) == (1, False)
    (problem,) = report["problems"]
    assert (problem["kind"], problem["path"], problem["node"]) == ("pinned", "n", "view")
    assert report["observed"]["inputs"][0]["type"] == "float[5]"


@pytest.mark.parametrize(
    "option",
    [("--dim", "batch=2"), ("--backend", "nonesuch"), ("--ignore", "nonesuch"), ("--inputs", "missing.json")],
)
def test_a_bad_option_exits_with_2(check, option):
    assert check(AFFINE, *option).exit_code == 2


def test_what_is_ignored_is_counted(check):
    graph = "g(float[2] x, float[2] idle) => (float[2] y) { y = Neg(x) }"
    result = check(graph, "--ignore", "pinned,unused:idle", "--ignore", "undecided")
    assert result.exit_code == 0
    assert result.stdout.endswith("ok: nothing else was found (1 ignored)\n")


def test_the_audit_starts_from_the_call_in_a_file(check, tmp_path):
    (tmp_path / "call.json").write_text('{"x": [1, 2], "rate": [16000]}')
    assert check(NEEDS_A_RATE).exit_code == 1
    assert check(NEEDS_A_RATE, "--inputs", tmp_path / "call.json").exit_code == 0


def test_a_model_that_fails_is_not_said_to_be_mendable(check, tmp_path):
    (tmp_path / "call.json").write_text('{"x": [1, 2], "rate": [5]}')
    result = check(NEEDS_A_RATE, "--inputs", tmp_path / "call.json")
    assert result.exit_code == 1
    assert "onnxbind edit" not in result.stdout


def test_inputs_as_an_argument_are_checked_and_not_run(check, tmp_path):
    call = tmp_path / "call.json"
    call.write_text('{"x": [1, 2], "rate": [5]}')
    assert check(NEEDS_A_RATE, call).exit_code == 0
    assert check(NEEDS_A_RATE, call, "--inputs", call).exit_code == 2
    assert check(NEEDS_A_RATE, call, "--ignore", "unused").exit_code == 2


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("sklearn_column_transformer", {"untied"}),
        ("torchscript_kv_reused_symbol", {"overtied", "output"}),
        ("torch_dynamo_kv_cache", set()),
        ("sklearn_zipmap_string_labels", set()),
        ("torchscript_optional_to_list", set()),
    ],
)
def test_exported_models(name, kinds):
    result = audit(EXPORTED_MODELS / name / "model.onnx")
    assert {problem.kind for problem in result.problems} == kinds
    assert result.working_calls


def test_the_columns_of_a_pipeline_are_one_problem():
    (problem,) = audit(EXPORTED_MODELS / "sklearn_column_transformer" / "model.onnx").problems
    assert len(problem.others) == 3


def test_a_published_decoder_has_its_head_size_pinned_and_its_positions_bounded():
    result = audit(path_of("llama_genai_fp32"))
    assert [(problem.kind, problem.path, problem.actual) for problem in result.problems] == [
        ("pinned", "kv_cache_dim", "only 16"),
        ("bounded", "sequence_length", "at most 64"),
        ("bounded", "past_sequence_length", "at most 63"),
    ]
    assert result.undecided == []


@pytest.mark.parametrize("name", ["bert_ts_qdq", "gpt2_ts", "llama_kv_ts", "qwen3_ts_fp16", "yolo_dynamo"])
def test_a_true_export_passes(name):
    assert audit(path_of(name)).ok


@pytest.mark.slow
def test_minilm_is_true(real_workers):
    assert findings(audit(minilm())) == []
