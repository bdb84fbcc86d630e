"""The contract of `gradient`: its signature, its refusals, and what its graphs leave out."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxbind import FormatError, Signature, UnsupportedError, ValidationError
from onnxbind.autodiff import append_gradients, gradient, infer_types, rule
from onnxbind.autodiff._graph import _registry
from tests.autodiff.checking import check, gradients, operators, parse, random_feeds, run
from tests.paths import DATA, ORT_TRAINING

TORCH = sorted((DATA / "torch-gradients").glob("*.onnx"))


def linear():
    model = parse("float[batch,2] x", "h = MatMul(x, w); y = Add(h, b)", 13, result="float[batch,3] y")
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.zeros(3, np.float32)}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def test_signature_and_values():
    model = linear()
    before = model.SerializeToString()
    derived = gradient(model, "y", ["b", "x", "w"])
    signature = Signature.from_model(derived)
    assert [(name, str(info)) for name, info in signature.inputs.items()] == [
        ("x", "float[batch,2]"),
        ("y_grad", "float[batch,3]"),
    ]
    assert [(name, str(info)) for name, info in signature.outputs.items()] == [
        ("b_grad", "float[3]"),
        ("x_grad", "float[batch,2]"),
        ("w_grad", "float[2,3]"),
    ]
    found = run(derived, [np.float32([[1, 2]]), np.float32([[1, 0, 2]])])
    assert [value.tolist() for value in found.values()] == [[1, 0, 2], [[4, 13]], [[1, 0, 2], [2, 0, 4]]]
    assert [entry.domain for entry in derived.opset_import] == [""]
    assert model.SerializeToString() == before


def test_an_empty_batch():
    found = run(
        gradient(linear(), "y", ["x", "w"]), [np.zeros((0, 2), np.float32), np.zeros((0, 3), np.float32)]
    )
    assert found["x_grad"].shape == (0, 2)
    assert found["w_grad"].tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("path", TORCH, ids=lambda path: path.stem)
def test_against_torch_autograd(path):
    arrays = dict(np.load(path.with_suffix(".npz")))
    wrt = [name.removesuffix("_grad") for name in arrays if name.endswith("_grad") and name != "y_grad"]
    derived = gradient(onnx.load(path), "y", wrt)
    onnx.checker.check_model(derived, full_check=True)
    for name, value in run(derived, [arrays["x"], arrays["y_grad"]]).items():
        np.testing.assert_allclose(
            value, arrays[name], atol=1e-4 * max(abs(arrays[name]).max(), 1), err_msg=name
        )


def test_both_of_torchs_exporters_are_among_the_fixtures():
    assert {path.stem.rsplit("_", 1)[1] for path in TORCH} >= {"torchscript", "dynamo"}


def test_an_unused_value_gets_zeros_and_is_reported():
    model = parse("float[2] x, float[3] other", "y = Neg(x)")
    assert gradients(model, {}, [1, 1], ["other", "x"]) == [[0, 0, 0], [-1, -1]]
    assert append_gradients(model, "y", ["x", "other"]).unreached == ["other"]


def test_two_values_with_the_same_gradient_get_an_output_each():
    assert gradients(parse("float[2] x, float[2] z", "y = Add(x, z)"), {}, [1, 2], ["x", "z"]) == [
        [1, 2],
        [1, 2],
    ]


def test_inner_values_may_have_the_names_of_gradients():
    model = parse("float[1] x", "x_grad = Mul(x, x); y_grad = Mul(x_grad, x); y = Mul(y_grad, x)")
    assert gradients(model, {"x": [2]}, [1]) == [[32]]


def test_an_overridable_initializer_is_not_built_in():
    model = parse("float[1] x, float[1] k", "p = Mul(k, k); y = Mul(x, p)")
    model.graph.initializer.append(numpy_helper.from_array(np.float32([1]), "k"))
    derived, one = gradient(model, "y", ["x"]), np.float32([1])
    assert run(derived, {"x": one, "y_grad": one})["x_grad"] == 1
    assert run(derived, {"x": one, "y_grad": one, "k": 3 * one})["x_grad"] == 9


def test_a_sparse_initializer_and_a_map_input_pass_through():
    model = parse("float[3] x, map(int64, float) unused", "y = Mul(x, k)")
    values, indices = numpy_helper.from_array(np.float32([5]), "k"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    feeds = {"x": np.ones(3, np.float32), "unused": {1: 1.0}, "y_grad": np.ones(3, np.float32)}
    assert run(gradient(model, "y", ["x"]), feeds)["x_grad"].tolist() == [0, 5, 0]


def test_a_gradient_can_be_differentiated_again():
    first = gradient(parse("float[1] x", "s = Mul(x, x); y = Mul(s, x)"), "y", ["x"])
    second, one = gradient(first, "x_grad", ["y_grad"]), np.float32([1])
    assert run(second, [2 * one, one, one])["y_grad_grad"] == 12


def test_local_functions_with_attributes_and_another_opset():
    functions = """
        <domain: "local", opset_import: ["" : 13, "local" : 1]>
        Outer <slope> (a) => (b) { c = local.Inner <alpha: float = @slope> (a)
                                     b = ReduceMean <axes = [1]> (c) }
        <domain: "local", opset_import: ["" : 13]>
        Inner <alpha> (a) => (b) { c = LeakyRelu <alpha: float = @alpha> (a) b = Mul(c, a) }"""
    body = "p = local.Outer <slope = 0.5> (x); q = local.Outer(x); y = Mul(p, q)"
    check(parse("float[2,3] x", body, 13, functions=functions))


def test_a_function_that_calls_itself_is_refused():
    functions = '<domain: "local", opset_import: ["local" : 1]> Again (a) => (b) { b = local.Again(a) }'
    with pytest.raises(FormatError, match="nesting of function calls"):
        gradient(parse("float[2] x", "y = local.Again(x)", functions=functions), "y", ["x"])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("[step] y = local.Mystery(x)", r"no gradient rule for local.Mystery \(node 'step'\) of opset 1"),
        ("y = Unique(x)", r"no gradient rule for Unique \(node with output 'y'\) of opset 18"),
        ('y = Resize(x, "", x)', "no gradient rule for input 'scales' of Resize"),
    ],
)
def test_a_missing_rule_is_an_error_and_never_a_zero(body, message):
    with pytest.raises(UnsupportedError, match=message):
        gradient(parse("float[1] x", body), "y", ["x"])


def test_an_operator_off_the_path_needs_no_rule():
    model = parse("float[2] x, float[2] z", "u = Unique(z); unused = Unique(x); y = Mul(x, u)")
    assert gradients(model, {"z": [4, 3]}, [1, 1]) == [[3, 4]]


def test_an_unknown_rank_is_named_where_a_rule_needs_it():
    with pytest.raises(UnsupportedError, match="MatMul .*the rank of 'x' is unknown"):
        gradient(parse("float[] x", "y = MatMul(x, x)"), "y", ["x"])


@pytest.mark.parametrize(
    ("of", "wrt", "message"),
    [
        ("z", ["x"], "z: expected the name of an output.*the outputs are 'y'"),
        ("y", ["k"], "k: expected the name of a value in the graph"),
        ("y", ["n"], r"n: expected a floating-point tensor, got int64\[2\]"),
        ("y", ["x", "x"], "each name once"),
        ("y", "x", "a list of one or more names"),
        ("y", [], "a list of one or more names"),
        ("y", ["v"], "v_grad: expected a free name"),
    ],
)
def test_bad_names(of, wrt, message):
    model = parse("float[2] x, int64[2] n, float[2] v, float[2] v_grad", "h = Neg(x); y = Add(h, v)")
    with pytest.raises(ValidationError, match=message):
        gradient(model, of, wrt)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, nothing)", "Add .* uses 'nothing', which nothing before it defines"),
        ("y = Add(x)", "Add .* cannot take 1 inputs"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ('y = Softmax <axis = "last"> (x)', "wrong type of attribute 'axis'"),
        ("y = Concat <axis = 5> (x, x)", "Concat .* does not fit its inputs"),
    ],
)
def test_a_malformed_node_is_named(body, message):
    with pytest.raises(FormatError, match=message):
        gradient(parse("float[2] x", body), "y", ["x"])


def test_frozen_layers_cost_no_backward_work():
    model = onnx.load(ORT_TRAINING / "cnn" / "model.onnx")
    found = operators(gradient(model, "logits", ["fc.weight"]))
    assert found == [*operators(model)[:-1], "Gemm"]


def test_symbolic_sizes_spare_an_encoder_all_run_time_unbroadcasting():
    model = onnx.load(DATA / "torch-gradients" / "decoder_torchscript.onnx")
    weights = [tensor.name for tensor in model.graph.initializer if len(tensor.dims) == 2]
    assert "Compress" not in operators(gradient(model, "y", weights))


def test_sizes_without_a_shared_name_may_broadcast():
    model = parse("float[n] x, float[m] z", "y = Add(x, z)")
    assert gradients(model, {"x": [0], "z": [0, 0, 0]}, [1, 2, 3], ["x", "z"]) == [[6], [1, 2, 3]]


def test_a_name_that_an_exporter_gave_to_two_lengths():
    body = """c = Concat <axis = 0> (x, z); m = Mul(c, c); mean = ReduceMean(m, [0])
        a = Shape(x); b = Shape(z); more = Sub(b, a); k = Cast <to = 1> (more); y = Mul(mean, k)"""
    found = gradients(parse("float[n] x, float[n] z", body), {"x": [1], "z": [2, 3, 4]}, [1], ["x", "z"])
    assert found == [[1], [2, 3, 4]]


def test_inputs_that_share_a_name_need_no_run_time_unbroadcasting():
    model = parse("float[n,3] x, float[n,1] z", "s = Add(x, z); y = Mul(z, s)")
    assert "Compress" not in operators(gradient(model, "y", ["x", "z"]))


def test_a_path_and_an_inner_value(tmp_path):
    model = parse(
        "float[2] x", "h = Mul(x, x); k = Constant <value_float = 3.0> (); p = Mul(h, h); y = Mul(p, k)"
    )
    onnx.save(model, tmp_path / "model.onnx")
    derived = gradient(tmp_path / "model.onnx", "y", ["h", "x", "k"])
    found = run(derived, [np.float32([1, 2]), np.float32([1, 1])])
    assert [value.tolist() for value in found.values()] == [[6, 24], [12, 96], 17]


def test_a_path_brings_its_external_data(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    derived = gradient(str(tmp_path / "model.onnx"), "y", ["x"])
    assert run(derived, [np.float32([[1, 2]]), np.float32([[1, 0, 2]])])["x_grad"].tolist() == [[4, 13]]


@pytest.mark.parametrize("name", ["-1", "?", "None"])
def test_sizes_with_an_anonymous_name_are_not_tied(name):
    model = parse("float[n] x, float[n] z", "y = Add(x, z)")
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = name
    assert gradients(model, {"x": [0], "z": [0, 0, 0]}, [1, 2, 3]) == [[6]]


def test_nodes_out_of_order_at_any_depth():
    body = """y = Mul(h, k)
        h = If (c) <then_branch = a () => (float[] p) { p = Mul(t, k) t = Mul(x, x) },
                    else_branch = b () => (float[] q) { q = Neg(x) }>
        k = Constant <value_float = 3.0> ()"""
    assert gradients(parse("float[1] x, bool c", body), {"x": [2], "c": True}, [1]) == [[36]]


def test_a_cycle_is_refused():
    with pytest.raises(FormatError, match="nothing before it defines"):
        gradient(parse("float[1] x", "y = Add(x, h); h = Neg(y)"), "y", ["x"])


def test_an_output_untruly_declared_a_scalar():
    model = parse("float[n,2] x", "y = Neg(x)", result="float y")
    assert gradients(model, {"x": [[1, 2]]}, [[3, 4]]) == [[[-3, -4]]]
    assert str(Signature.from_model(append_gradients(model, "y", ["x"]).model).outputs["y"]) == "float[n,2]"
    assert len(infer_types(model)["y"].tensor_type.shape.dim) == 2


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[3,1,2,1] x", "none = Constant <value = int64[0] {}> (); y = Squeeze(x, none)"),
        ("float[2,3,2] x", "y = MeanVarianceNormalization(x)"),
        ("float[5] x, float[1] s, float[1] b, float[1] m", "y = BatchNormalization(x, s, b, m, [2.0])"),
    ],
)
def test_what_onnxruntime_allows_beyond_the_standard(inputs, body):
    model = parse(inputs, body)
    feeds = random_feeds(model)
    cotangent = np.random.default_rng(0).standard_normal(run(model, feeds)["y"].shape)
    [found] = gradients(model, feeds, cotangent)
    step = np.random.default_rng(3).standard_normal(feeds["x"].shape).astype(np.float32) * 1e-2
    up, down = (run(model, feeds | {"x": feeds["x"] + change})["y"] for change in (step, -step))
    assert (found * step).sum() == pytest.approx(((up - down) * cotangent).sum() / 2, rel=1e-2)


def test_a_rule_from_outside_the_package(monkeypatch):
    for registry in ("RULES", "OUTPUT_TYPES"):  # Forgotten again after the test.
        monkeypatch.setitem(getattr(_registry, registry), ("com.microsoft", "Inverse"), None)

    @rule("Inverse", domain="com.microsoft", output_like=0)
    def inverse(op, node, dy):
        flipped = node.result.swap()
        return -(flipped @ dy @ flipped)

    model = parse("float[2,3,3] x", "i = com.microsoft.Inverse(x); y = MatMul(i, i)")
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    check(model, {"x": np.eye(3) * 3 + np.random.default_rng(0).random((2, 3, 3))})


def test_rule_without_parentheses_is_refused():
    with pytest.raises(TypeError, match="names of operators"):
        rule(print)
