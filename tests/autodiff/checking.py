"""Models from text, and their gradients checked by finite differences on onnxruntime."""

import re

import numpy as np
import onnx
from onnx import helper

from onnxbind import OnnxBindError, Session
from onnxbind.autodiff import gradient
from onnxbind.conformance._gradients._differences import Differences
from onnxbind.conformance._gradients._models import (
    BackendUnderTest,
    Oracle,
    coarsest_epsilon,
    flattened,
    trainable_names,
    widened,
)
from onnxbind.graphs import model_nodes

ONNXRUNTIME = BackendUnderTest("onnxruntime", threads=1)


def parse(inputs, body, opset=18, *, result="float[] y", functions=""):
    """In `body`, `[1, 2]` stands for an int64 constant and `[1.0]` for a float one, where an input goes."""
    constants = []

    def constant(match):
        kind = "float" if "." in match[1] else "int64"
        constants.append(
            f"c{len(constants)} = Constant <value = {kind}[{match[1].count(',') + 1}] {{{match[1]}}}> ()"
        )
        return f"c{len(constants) - 1}"

    body = re.sub(r"(?:(?<=\()|(?<=, ))\[([-\d., ]+)\]", constant, body)
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    lines = "\n".join([*constants, *body.split(";")])
    return onnx.parser.parse_model(f"{header} model ({inputs}) => ({result}) {{ {lines} }} {functions}")


def run(model, feeds):
    with Session(model, backend="onnxruntime", threads=1, dims="ignore") as session:
        return session.run(feeds)


def operators(model):
    return [node.op_type for node in model_nodes(model)]


def random_feeds(model, given=None):
    random, feeds = np.random.default_rng(1), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        drawn = (given or {}).get(value.name)
        drawn = (
            random.standard_normal([dim.dim_value for dim in tensor.shape.dim]) if drawn is None else drawn
        )
        feeds[value.name] = np.asarray(drawn).astype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return feeds


def redeclared(model, names, declaration):
    """The model with the sizes of the inputs `names` as they are, or each unknown, or without even a rank."""
    result = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in (value.type.tensor_type for value in result.graph.input if value.name in names):
        if declaration == "no rank":
            tensor.ClearField("shape")
        elif declaration == "dynamic":
            for dim in tensor.shape.dim:
                dim.Clear()
    return result


def widest_oracle(model, feeds):
    try:
        oracle = Oracle(ONNXRUNTIME.open(widened(model, onnx.TensorProto.DOUBLE)), feeds, ["y"])
        oracle({})
    except OnnxBindError:
        return Oracle(ONNXRUNTIME.open(widened(model, onnx.TensorProto.FLOAT)), feeds, ["y"])
    return oracle


def check(model, given=None, *, wrt=None, declarations=("static", "dynamic"), fixed=("w",)):
    """Check the gradients of `y` under each declaration of the inputs, but for the `fixed` ones."""
    feeds, random = random_feeds(model, given), np.random.default_rng(2)
    wrt = wrt or trainable_names(model.graph.input)
    with ONNXRUNTIME.open(model) as session:
        y = session.run(feeds)["y"]
    cotangent = np.asarray(random.standard_normal(y.shape)).astype(y.dtype)
    oracle = widest_oracle(model, feeds)
    point = {name: feeds[name] for name in wrt}
    precision = max(1e-4, 8 * coarsest_epsilon(model))
    differences = Differences(oracle, oracle.dtype, point, oracle(point), flattened([cotangent]), precision)
    first = None
    for declaration in declarations:
        declared = redeclared(model, feeds.keys() - set(fixed), declaration)
        declared.graph.output[0].type.CopyFrom(
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(y.dtype), [None] * y.ndim)
        )
        derived = gradient(declared, "y", wrt)
        if declaration != "no rank":
            onnx.checker.check_model(derived, full_check=True)
        with ONNXRUNTIME.open(derived) as session:
            found = session.run({**feeds, "y_grad": cotangent})
        for name, value in zip(wrt, found.values(), strict=True):
            assert (value.dtype, value.shape) == (feeds[name].dtype, feeds[name].shape), (declaration, name)
            if first is None:
                assert differences.judge(name, value, random) == (True, ""), name
            else:
                expected = first[f"{name}_grad"].astype(float)
                np.testing.assert_allclose(
                    value.astype(float), expected, precision, precision, err_msg=declaration
                )
        first = first or found
    return first


def gradients(model, feeds, cotangent, wrt=("x",)):
    """The gradients of `y`, as lists."""
    feeds = random_feeds(model, feeds)
    found = run(
        gradient(model, "y", list(wrt)), {**feeds, "y_grad": np.asarray(cotangent, feeds[wrt[0]].dtype)}
    )
    return [value.tolist() for value in found.values()]
