"""Backends that are onnxruntime but for one fault. `named` gives the name by which a worker finds one."""

import os
import time
import unittest
from types import SimpleNamespace

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper


def named(attribute):
    return f"{__name__}:{attribute}"


def _backend(damage=lambda model: None, spoil=lambda outputs, inputs: outputs):
    """`damage` changes the model before it is loaded, and `spoil` the outputs of each call."""

    def prepare(model, device):
        damage(model)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        names = [value.name for value in session.get_inputs()]

        def run(inputs):
            return spoil(session.run(None, dict(zip(names, inputs, strict=True))), inputs)

        return SimpleNamespace(run=run)

    return SimpleNamespace(prepare=prepare)


def _nodes(graph, op_type, after=None):
    """With `after`, those that a runtime could fuse with such a node: the value between them is inner."""
    found = [node for node in graph.node if node.op_type == op_type]
    for node in graph.node:
        for attribute in node.attribute:
            found += _nodes(attribute.g, op_type, after) if attribute.HasField("g") else []
    if after is None:
        return found
    inner = {node.output[0] for node in graph.node if node.op_type == after}
    inner -= {value.name for value in graph.output}
    return [node for node in found if not inner.isdisjoint(node.input)]


def _follow(graph, node, op_type, operand):
    """Pass the node's result through one more operator."""
    result = node.output[0]
    node.output[0] = f"{result}/right"
    constant = numpy_helper.from_array(operand)
    graph.node.append(helper.make_node("Constant", [], [f"{result}/operand"], value=constant))
    graph.node.append(helper.make_node("CastLike", [f"{result}/operand", node.output[0]], [f"{result}/cast"]))
    graph.node.append(helper.make_node(op_type, [node.output[0], f"{result}/cast"], [result]))


def _scaling(op_type, factor, after=None):
    def damage(model):
        for node in _nodes(model.graph, op_type, after):
            _follow(model.graph, node, "Mul", np.float32(factor))

    return damage


def _adding(op_type, offsets):
    def damage(model):
        for node in _nodes(model.graph, op_type):
            _follow(model.graph, node, "Add", np.float32(offsets))

    return damage


def _replacing(op_type, other):
    def damage(model):
        for node in _nodes(model.graph, op_type):
            node.op_type = other

    return damage


def _meeting(op_type, act, after=None):
    def damage(model):
        if _nodes(model.graph, op_type, after):
            act()

    return damage


def _all_of(*damages):
    def damage(model):
        for each in damages:
            each(model)

    return damage


def _raising(error):
    def act():
        raise error

    return act


def _steps(*first):
    """Offsets for a quantised vector of 200 elements."""
    return [*first, *[0] * (200 - len(first))]


class Panic(BaseException):
    pass


def _refuse_inner_values(model):
    if len(model.graph.output) > 1:
        raise RuntimeError("one output only")


def _misread_metadata(model):
    if model.metadata_props:
        _scaling("Neg", 2)(model)


def _spoil_neg_beside_abs(model):
    if _nodes(model.graph, "Abs"):
        _scaling("Neg", 1.05)(model)


def _spoil_neg_of_abs(model):
    """A fusion that goes on though the value between the nodes is an output."""
    sizes = {node.output[0] for node in _nodes(model.graph, "Abs")}
    for node in _nodes(model.graph, "Neg"):
        if node.input[0] in sizes:
            _follow(model.graph, node, "Mul", np.float32(1.05))


def _reshape_neg_beside_abs(model):
    if _nodes(model.graph, "Abs"):
        _scaling("Neg", [[1]])(model)


def _panic_without_neg(model):
    if not _nodes(model.graph, "Neg"):
        raise Panic("index out of bounds")


def _wrap_indices(model):
    """A Gather along the second axis takes an index past the end."""
    for node in _nodes(model.graph, "Gather"):
        if node.attribute:
            model.graph.node.append(helper.make_node("Shape", node.input[:1], ["width"], start=1))
            model.graph.node.append(helper.make_node("Mod", [node.input[1], "width"], ["wrapped"]))
            node.input[1] = "wrapped"


def _ignore_unknowns(model):
    for node in _nodes(model.graph, "OneHotEncoder"):
        node.attribute.pop()


def _refuse_noise(model):
    if _nodes(model.graph, "Tile"):
        raise RuntimeError("no Tile here")


def _overflow_quietly(outputs, inputs):
    return [np.nan_to_num(output) for output in outputs]


def _fail_at_metadata(model):
    if model.metadata_props:
        raise RuntimeError("no luck")


def _decline_without_neg(model):
    if not _nodes(model.graph, "Neg"):
        raise unittest.SkipTest("nothing to do")


def _fail_on_large(outputs, inputs):
    if inputs[0].max() > 0.5:
        raise RuntimeError("too large")
    return outputs


def _hold_to_names(outputs, inputs):
    if inputs[0].shape[1] != inputs[3].shape[2]:
        raise RuntimeError("clashing sizes for seq")
    return outputs


def _double_on_large(outputs, inputs):
    return [output * 2 for output in outputs] if inputs[0].max() > 0.5 else outputs


def _add_noise(outputs, inputs):
    return [output + np.float32(np.random.default_rng().uniform(1, 1e3, output.shape)) for output in outputs]


def _reverse_maps(outputs, inputs):
    return [[dict(reversed(row.items())) for row in outputs[0]]]


def _swap_map_values(inputs):
    (entries,) = inputs
    return [dict(zip(entries, reversed(entries.values()), strict=True))]


_fail = _raising(RuntimeError("no luck"))
_fused_neg = _scaling("Neg", 1.05, after="Abs")

Honest = _backend()
WrongNeg = _backend(_scaling("Neg", 1.05))
NegIsAbs = _backend(_replacing("Neg", "Abs"))
NanFromNeg = _backend(_scaling("Neg", np.nan))
# The default tolerance is 1.2e-4 of an element that no sum has made.
BarelyWrongNeg = _backend(_scaling("Neg", 1 + 3e-4))
BarelyWrongNegAndWrongAbs = _backend(_all_of(_scaling("Neg", 1 + 3e-4), _scaling("Abs", 1.05)))
WrongNegAndWorseAbs = _backend(_all_of(_scaling("Neg", 1.05), _scaling("Abs", 9)))
RoundsNegUp = _backend(_scaling("Neg", 1 + 2e-6))
WrongSequenceAt = _backend(_scaling("SequenceAt", 1.05))
WrongReshape = _backend(_scaling("Reshape", 1.05))
WrongArgMax = _backend(_adding("ArgMax", 1))
RoundsSigmoid = _backend(_adding("Sigmoid", [-2e-7, 0, 0, -2e-7]))
TiltsSigmoid = _backend(_adding("Sigmoid", [-2e-3, 0, 0, -2e-3]))
WrongSoftmax = _backend(_scaling("Softmax", 1.05))
WrongAttention = _backend(_scaling("Attention", 1.05))
WrongGroupQueryAttention = _backend(_scaling("GroupQueryAttention", 1.05))
WrongConv = _backend(_scaling("Conv", 1.05))
FusesDivAndErf = _backend(_scaling("Erf", 1.05, after="Div"))
FusesAbsAndNeg = _backend(_fused_neg)
WrongNegBesideAbs = _backend(_spoil_neg_beside_abs)
FusesAbsAndNegAlways = _backend(_spoil_neg_of_abs)
ReshapesNegBesideAbs = _backend(_reshape_neg_beside_abs)
FusesAbsAndAdd = _backend(_scaling("Add", 1.05, after="Abs"))

FlipsOneStep = _backend(_adding("QuantizeLinear", _steps(1)))
FlipsFourSteps = _backend(_adding("QuantizeLinear", _steps(1, 1, 1, 1)))
FlipsFiveSteps = _backend(_adding("QuantizeLinear", _steps(1, 1, 1, 1, 1)))
SkipsAStep = _backend(_adding("QuantizeLinear", _steps(2)))
FlipsAndFuses = _backend(_all_of(_fused_neg, _adding("QuantizeLinear", _steps(1))))
RoundsAndFuses = _backend(_all_of(_scaling("Add", 1.05, after="Abs"), _scaling("Neg", 1 + 2e-6)))

RaisesAtNeg = _backend(_meeting("Neg", _fail))
RaisesAtAbsAndNeg = _backend(_meeting("Neg", _fail, after="Abs"))
PanicsAtNeg = _backend(_meeting("Neg", _raising(Panic("index out of bounds"))))
DeclinesNeg = _backend(_meeting("Neg", _raising(unittest.SkipTest("no kernel for Neg"))))
RaisesAtNegAndDeclinesTheRest = _backend(_all_of(_decline_without_neg, _meeting("Neg", _fail)))
RaisesAtNegAndPanicsAtTheRest = _backend(_all_of(_panic_without_neg, _meeting("Neg", _fail)))
WrapsIndices = _backend(_wrap_indices)
IgnoresUnknowns = _backend(_ignore_unknowns)
LacksTile = _backend(_refuse_noise)
OverflowsQuietly = _backend(spoil=_overflow_quietly)
DeclinesAllButNeg = _backend(_decline_without_neg)
CrashesAtNeg = _backend(_meeting("Neg", os.abort))
HangsAtNeg = _backend(_meeting("Neg", lambda: time.sleep(600)))
GivesOneOutput = _backend(_refuse_inner_values)
MisreadsMetadata = _backend(_misread_metadata)
RaisesAtMetadata = _backend(_fail_at_metadata)
RaisesOnLarge = _backend(spoil=_fail_on_large)
HoldsToNames = _backend(spoil=_hold_to_names)
DoublesLarge = _backend(spoil=_double_on_large)
Noisy = _backend(spoil=_add_noise)
Widens = _backend(spoil=lambda outputs, inputs: [output.astype(np.float64) for output in outputs])
ReversesMaps = _backend(spoil=_reverse_maps)
SwapsMapValues = SimpleNamespace(prepare=lambda model, device: SimpleNamespace(run=_swap_map_values))
