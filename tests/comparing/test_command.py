"""`onnxbind compare`: what it prints, its exit status, and sides that crash or hang."""

import json

import onnx
import pytest

from tests.comparing.backends import named
from tests.comparing.models import compared
from tests.conformance.tiny_cases import judged
from tests.sessions.models import AFFINE, model

CHAIN = "g(float[n] x) => (float[n] y) { size = Abs(x) negative = Neg(size) y = Add(negative, x) }"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model(AFFINE.replace("{1, 2, 3}", "{1, 2, 5}")), "a.onnx")
    onnx.save(model(AFFINE), "b.onnx")
    onnx.save(model(CHAIN), "chain.onnx")
    (tmp_path / "x.json").write_text("[[1, 1, 2]]")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "verdict", "status"),
    [
        (["b.onnx", "--optimization", "disable"], "same", 0),
        (["a.onnx", "b.onnx", "--atol", "4"], "rounding", 0),
        (["a.onnx", "b.onnx", "--atol", "3.9"], "different", 1),
        (["a.onnx", "b.onnx", "--rtol", "0.6"], "rounding", 0),
    ],
)
def test_the_exit_status_follows_the_verdict(cli, folder, arguments, verdict, status):
    result = cli("compare", *arguments, "--inputs", "x.json")
    assert result.exit_code == status
    assert result.stdout.endswith(f"Verdict: {verdict}\n")
    assert ("--locate finds" in result.stdout) == (verdict == "different")


def test_the_figures_the_layers_and_the_cause_are_printed(cli, folder):
    result = cli("compare", "a.onnx", "b.onnx", "--inputs", "x.json", "--save", "case")
    assert "largest error   4 absolute, 0.571 relative" in result.stdout
    assert "same top class  100.0% of rows" in result.stdout
    assert "passes with     --rtol 0.51 --atol 0.51" in result.stdout
    assert "Error by layer" in result.stdout
    assert "Cause: Mul node 'scaled' of A" in result.stdout
    assert "Saved a test case in case" in result.stdout
    assert "recording 2 values on A" in result.stderr


def test_made_up_inputs_are_said_to_be_so(cli, folder):
    assert "The inputs were made up, in 8 calls." in cli("compare", "b.onnx").stdout
    assert "in 1 call." in cli("compare", "b.onnx", "--samples", "1").stdout
    assert "made up" not in cli("compare", "b.onnx", "--inputs", "x.json").stdout


def test_undecided_exits_with_1_and_asks_for_real_inputs(cli, folder):
    onnx.save(model("g(float[n] x) => (float[n] y) { y = Sub(x, x) }"), "zero.onnx")
    result = cli("compare", "zero.onnx")
    assert result.exit_code == 1
    assert result.stdout.endswith(
        "Could not tell: no output answered to the made-up inputs\n"
        "Note: made-up inputs do not settle this, so give a real call with --inputs\n"
        "Verdict: undecided\n"
    )


def test_what_the_boundary_loses_is_printed(cli, folder):
    onnx.save(model(AFFINE.replace("[n,3]", "[1,3]")), "fixed.onnx")
    result = cli("compare", "fixed.onnx", "b.onnx")
    assert result.exit_code == 1
    assert "From B to A: input 'x' axis 0 was 'n', and is now 1" in result.stdout
    assert "--locate" not in result.stdout


def test_json_has_a_cause_only_with_locate(cli, folder):
    arguments = ["compare", "a.onnx", "b.onnx", "--json", "--dim", "n=5", "--samples", "2"]
    report = json.loads(cli(*arguments).stdout)
    assert report["outputs"][0]["elements"] == 30
    assert report["cause"] is None

    report = json.loads(cli(*arguments, "--locate").stdout)
    assert (report["cause"]["node"], report["cause"]["op_type"]) == ("scaled", "Mul")
    assert [layer["value"] for layer in report["layers"]] == ["scaled", "y"]


@pytest.mark.parametrize(
    "arguments", [["missing.onnx"], ["a.onnx", "--rtol", "-1"], ["a.onnx", "--dim", "batch=2"]]
)
def test_an_unusable_call_exits_with_2(cli, folder, arguments):
    assert cli("compare", *arguments).exit_code == 2


def test_a_saved_case_fails_on_the_faulty_backend_alone(cli, folder, real_workers):
    faulty = named("FusesAbsAndNeg")
    result = cli("compare", "chain.onnx", "--backend", faulty, "--save", "case")
    assert result.exit_code == 1
    assert "It shows in 2 nodes: 'size', 'negative'" in result.stdout
    assert judged(folder / "case", backend=faulty)[0] == "wrong"
    assert judged(folder / "case")[0] == "passed"


def test_a_crash_is_a_finding(real_workers):
    result = compared(CHAIN, backend=named("CrashesAtNeg"), samples=1)
    assert result.verdict == "different"
    assert "SIGABRT" in result.failure


def test_a_hang_is_a_finding(real_workers):
    result = compared(CHAIN, backend=named("HangsAtNeg"), samples=1, timeout=2)
    assert result.verdict == "different"
    assert result.failure == "A fails: no answer within 2 s"


@pytest.mark.slow
def test_a_crash_is_located(real_workers):
    cause = compared(CHAIN, backend=named("CrashesAtNeg"), locate=True).cause
    assert (cause.kind, cause.value) == ("fails", "negative")
