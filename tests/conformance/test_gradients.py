"""`onnxbind test --session training`: its outcomes, that it can fail, and how many operators pass it."""

import json

import numpy as np
import onnx
import pytest
from onnx import defs

from onnxbind import OnnxBindError, UnsupportedError
from onnxbind.autodiff import rule
from onnxbind.autodiff._graph._registry import RULES
from onnxbind.autodiff._rules._activations import gelu_gradient
from onnxbind.conformance import Outcome, Selection
from onnxbind.conformance._gradients._check import GRADIENTS_AGREE, WRONG_GRADIENT, run_training_case
from onnxbind.testdata_loader import Case, DataSet, save_case
from onnxbind.values import NamedValues
from tests.autodiff.checking import parse, random_feeds, run


def make_case(inputs, body, given=None, *, result="float[?] y", expected=None):
    model = parse(inputs, body, 20, result=result)
    feeds = random_feeds(model, given)
    outputs = run(model, feeds) if expected is None else NamedValues(y=np.float32(expected))
    return Case.in_memory("case", model, [DataSet(NamedValues(feeds), outputs, name="set")])


def judge(case, backend="onnxruntime"):
    return run_training_case(case, backend=backend, providers=None, threads=1, rtol=case.rtol, atol=case.atol)


@pytest.fixture
def break_rule(monkeypatch):
    def replace(op_type, formula):
        monkeypatch.setitem(RULES, ("", op_type), RULES["", op_type])  # Restored after the test.
        rule(op_type)(formula)

    return replace


@pytest.mark.parametrize(
    ("body", "op_type", "formula"),
    [
        ("y = Sin(x)", "Sin", lambda op, node, dy: dy * op.Cos(node[0]) * 1.002),
        ("y = Sin(x)", "Sin", lambda op, node, dy: ()),
        ("y = Sin(x)", "Sin", lambda op, node, dy: op.Cos(node[0])),
        ("y = Sin(x)", "Sin", lambda op, node, dy: dy * np.nan),
        ("y = Neg(x)", "Neg", lambda op, node, dy: -dy.slice(0, 1).pad([0], [1], [0])),
        ("y = Relu(x)", "Relu", lambda op, node, dy: dy),
        ("y = Atan(x)", "Atan", lambda op, node, dy: dy / (node[0] * node[0] + 1.1)),
        ('y = Gelu <approximate = "tanh"> (x)', "Gelu", lambda op, node, dy: gelu_gradient(dy, node[0])),
    ],
    ids=[
        "slightly off",
        "zero",
        "no cotangent",
        "nan",
        "one element",
        "past a kink",
        "float32 only",
        "other form",
    ],
)
def test_a_wrong_rule_is_caught(break_rule, body, op_type, formula):
    case = make_case("float[60] x", body)
    assert judge(case) == (Outcome.PASSED, "")
    break_rule(op_type, formula)
    outcome, detail = judge(case)
    assert outcome is Outcome.WRONG
    assert detail.startswith("set: the gradient of 'x', at the case's inputs")


def test_a_rule_that_is_right_only_at_the_cases_inputs_is_caught(break_rule):
    break_rule("Exp", lambda op, node, dy: dy)
    outcome, detail = judge(make_case("float[4] x", "y = Exp(x)", {"x": np.zeros(4)}))
    assert outcome is Outcome.WRONG
    assert "near the case's inputs" in detail


@pytest.mark.parametrize(
    "body", ["y = Relu(x)", "y = Abs(x)", "y = ReduceMax(x)", "y = Sign(x)", "y = Sqrt(x)"]
)
def test_kinks_ties_and_jumps_do_not_fail_a_right_rule(body):
    assert judge(make_case("float[6] x", body, {"x": [0, 0, 0, 1, 1, 0.5]})) == (Outcome.PASSED, "")


def test_wrong_outputs_are_wrong_whatever_the_gradients():
    outcome, detail = judge(make_case("float[2] x", "y = Neg(x)", expected=[7, 7]))
    assert outcome is Outcome.WRONG
    assert "output 'y'" in detail
    assert GRADIENTS_AGREE in detail


def test_a_gradient_that_is_only_rounding_noise_is_not_wrong():
    body = "h = Mul(x, [1000000000000.0]); e = Expand(h, [1000]); y = Softmax(e)"
    outcome, detail = judge(make_case("float[1] x", body))
    assert outcome is Outcome.SKIPPED
    assert "ill-conditioned" in detail


def test_a_random_model_is_not_passed():
    body = "r = RandomUniformLike <low = 1.0, high = 1.9> (x); p = Mul(x, r); y = Sub(p, x)"
    outcome, _ = judge(make_case("float[50] x", body))
    assert outcome in (Outcome.WRONG, Outcome.SKIPPED)


def test_a_failure_in_our_graph_is_an_error_and_not_unsupported(break_rule):
    break_rule("Neg", lambda op, node, dy: op.Cosh(dy))  # onnxruntime has no Cosh for doubles.
    with pytest.raises(OnnxBindError, match="runs the model, but not its training graph") as caught:
        judge(make_case("double[2] x", "y = Neg(x)", result="double[2] y"))
    assert not isinstance(caught.value, UnsupportedError)


def test_the_command(cli, tmp_path):
    cases = {
        "passed": make_case("float[3] x", "y = Tanh(x)"),
        "skipped": make_case("float[3] x", "y = Shape(x)", result="int64[1] y"),
        "unsupported": make_case("float[3] x", "y = local.Mystery(x)", expected=[0, 0, 0]),
    }
    for name, case in cases.items():
        save_case(tmp_path / "cases" / name, case.model, case.data_sets)
    result = cli(
        "test", tmp_path / "cases", "--session", "training", "-j", 1, "--json", tmp_path / "report.json"
    )
    assert result.exit_code == 0
    found = {case["name"]: case for case in json.loads((tmp_path / "report.json").read_text())["cases"]}
    assert {name: case["outcome"] for name, case in found.items()} == {name: name for name in cases}
    assert "no gradient rule for local.Mystery" in found["unsupported"]["detail"]


def test_the_preview_training_operators_pass_on_onnxruntime():
    patterns = ["test_adagrad*", "test_adam*", "*momentum*", "test_gradient_of_*"]
    cases = list(Selection(suites=["node", "simple"], patterns=patterns).cases())
    assert len(cases) >= 9
    for case in cases:
        # onnx 1.19 computed the expected values of this case with an epsilon that its node does not have.
        is_untrue = case.name == "test_adam_multiple" and "epsilon" not in str(case.model.graph.node[0])
        outcome, detail = judge(case)
        assert outcome is Outcome.PASSED or (is_untrue and GRADIENTS_AGREE in detail), case.name


def passes(cases):
    """Whether one of the smallest cases passes; on the reference only if onnxruntime lacks the operator."""
    for backend in ("onnxruntime", "reference"):
        for case in cases:
            try:
                outcome, detail = judge(case, backend)
            except UnsupportedError:
                continue
            assert WRONG_GRADIENT not in detail, f"{case.name}: {detail}"
            if outcome is Outcome.PASSED:
                return True
    return False


def test_every_differentiable_operator_with_a_case_passes():
    differentiable = defs.OpSchema.DifferentiationCategory.Differentiable
    names = {
        schema.name
        for schema in defs.get_all_schemas()
        if any(formal.differentiation_category == differentiable for formal in schema.inputs)
    } | {"LayerNormalization", "RMSNormalization", "Attention", "RotaryEmbedding"}
    cases = {}
    for case in Selection(suites="node").cases():
        nodes, inputs = case.model.graph.node, case.model.graph.input
        if (
            len(nodes) == 1
            and nodes[0].op_type in names
            and inputs[0].type.tensor_type.elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)
        ):
            size = sum(np.size(value) for value in case.data_sets[0].inputs.values())
            cases.setdefault(nodes[0].op_type, []).append((size, case.name, case))
    assert len(cases) >= 100
    assert [name for name, own in cases.items() if not passes([case for *_, case in sorted(own)])] == []
