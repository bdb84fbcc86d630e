import onnx
import pytest

from onnxbind import ValidationError
from onnxbind.graphs._extract import prune

MODEL = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["": 21, "local": 1], producer_name: "maker">
g(bool flag, float x, float other) => (float y, float z) <float w = {1}, float spare = {2}> {
    captured = local.outer(x)
    z = local.unused(other, spare)
    y = If(flag) <
        then_branch = yes() => (float a) { a = Add(captured, w) },
        else_branch = no() => (float b) { b = Neg(x) }
    >
}
<domain: "local", opset_import: ["": 21]> inner(a) => (b) { b = Neg(a) }
<domain: "local", opset_import: ["local": 1]> outer(a) => (b) { b = local.inner(a) }
<domain: "local", opset_import: ["": 21]> unused(a, b) => (c) { c = Add(a, b) }
""")


def test_only_what_the_outputs_need_is_kept():
    before = MODEL.SerializeToString()
    pruned = prune(MODEL, ["y"])
    onnx.checker.check_model(pruned, full_check=True)
    assert [node.op_type for node in pruned.graph.node] == ["outer", "If"]
    assert [value.name for value in pruned.graph.input] == ["flag", "x"]
    assert [tensor.name for tensor in pruned.graph.initializer] == ["w"]
    assert [function.name for function in pruned.functions] == ["inner", "outer"]
    assert pruned.producer_name == "maker"
    assert MODEL.SerializeToString() == before


def test_any_value_can_be_an_output_but_an_unknown_name_cannot():
    assert [value.name for value in prune(MODEL, ["z", "captured"]).graph.output] == ["z", "captured"]
    with pytest.raises(ValidationError, match="nonesuch"):
        prune(MODEL, ["nonesuch"])
