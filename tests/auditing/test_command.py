"""`onnxbind check MODEL`."""

import json

import onnx
import pytest

from tests.paths import EXPORTED_MODELS
from tests.real_models import minilm
from tests.sessions.models import model
from tests.training.tuning.exports import path_of


@pytest.fixture
def audit(cli, tmp_path):
    def run(source, *options):
        if isinstance(source, str):
            onnx.save(model(source), tmp_path / "m.onnx")
        result = cli("check", tmp_path / "m.onnx" if isinstance(source, str) else source, "--json", *options)
        report = json.loads(result.stdout)
        assert result.exit_code == (not report["ok"]) == bool(report["problems"])
        report["found"] = [(each["kind"], each["path"], each["node"]) for each in report["problems"]]
        sides = report["observed"]["inputs"] + report["observed"]["outputs"]
        return report | {"types": {each["name"]: each["type"] for each in sides}}

    return run


def test_sizes_that_a_trace_pinned_are_found_with_their_node(audit):
    report = audit(
        """g(float[batch,seq,6] x, float[batch] unread) => (float[batch,?] y) <int64[3] shape = {5, 37, 6}> {
            h = Reshape(x, shape) s = Add(h, x) y = Flatten(s) }"""
    )
    assert report["found"] == [("pinned", "batch", "h"), ("pinned", "seq", "h"), ("unused", "unread", None)]
    assert report["types"]["x"] == "float[5,37,6]"


def test_names_that_must_be_equal_are_found_though_one_broadcasts(audit):
    report = audit("g(float[a,3] x, float[b,3] w) => (float[?,3] y) { y = Add(x, w) }")
    assert report["found"] == [("untied", "a", "y")]
    assert report["types"]["x"] == report["types"]["w"] == report["types"]["y"]


def test_an_output_that_is_right_at_one_size_only(audit):
    report = audit("g(float[n,3] x) => (float[n,3] y) { y = Concat<axis=0>(x, x) }")
    assert (report["found"], report["types"]["y"]) == ([("output", "y", None)], 'float["2*n",3]')


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("sklearn_column_transformer", {"untied"}),
        ("sklearn_untrue_output_shape", {"output"}),
        ("torchscript_kv_reused_symbol", {"overtied", "output"}),
        ("torch_dynamo_kv_cache", set()),
        ("sklearn_zipmap_string_labels", set()),
        ("torchscript_optional_to_list", set()),
    ],
)
def test_exported_models(audit, name, kinds):
    assert {kind for kind, _, _ in audit(EXPORTED_MODELS / name / "model.onnx")["found"]} == kinds


def test_a_published_decoder_has_only_its_head_size_pinned(audit):
    report = audit(path_of("llama_genai_fp32"))
    assert [(kind, path) for kind, path, _ in report["found"]] == [("pinned", "kv_cache_dim")]


@pytest.mark.parametrize(
    "text",
    [
        "g(float[n] x, int64[2] a) => (float[?,?] y) <int64 k = {3}> { s = Add(a, k) y = Reshape(x, s) }",
        "g(int64[n] i) => (float[n] y) <float[2] t = {1, 2}, int64 k = {9}> {j=Add(i, k) y=Gather(t, j)}",
    ],
)
def test_values_that_make_no_sense_are_no_alarm(audit, text):
    report = audit(text)
    assert (report["ok"], bool(report["undecided"])) == (True, True)


def test_a_size_that_must_be_even_is_a_note(audit):
    report = audit("g(float[n] x) => (float[?,2] y) <int64[2] shape = {-1, 2}> { y = Reshape(x, shape) }")
    assert (report["ok"], "n takes some sizes" in report["notes"][0]) == (True, True)


@pytest.mark.slow
def test_minilm_is_true(audit):
    report = audit(minilm())
    assert (report["ok"], report["undecided"]) == (True, [])
