"""`onnxbind check MODEL`, and the audit of what real exporters write."""

import json

import onnx
import pytest

from onnxbind.auditing import audit
from tests.auditing.models import findings, problems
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
    assert "could not tell: " in result.stdout
    assert "ok:" not in result.stdout


def test_the_json_has_the_problems_and_the_observed_signature(check):
    result = check("g(float[n] x) => (float[5] y) <int64[1] s = {5}> { [view] y = Reshape(x, s) }", "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert (report["format"], report["ok"]) == (1, False)
    (problem,) = report["problems"]
    assert (problem["kind"], problem["path"], problem["node"]) == ("pinned", "n", "view")
    assert report["observed"]["inputs"][0]["type"] == "float[5]"


@pytest.mark.parametrize("option", [("--dim", "batch=2"), ("--backend", "nonesuch")])
def test_a_bad_option_exits_with_2(check, option):
    assert check(AFFINE, *option).exit_code == 2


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


def test_a_published_decoder_has_only_its_head_size_pinned():
    assert problems(audit(path_of("llama_genai_fp32"))) == [("pinned", "kv_cache_dim")]


@pytest.mark.slow
def test_minilm_is_true(real_workers):
    assert findings(audit(minilm())) == []
