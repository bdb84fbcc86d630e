"""Telling weights from the other things that a model stores: buffers, settings and quantised data.

ONNX has one kind of stored tensor, so a role is inferred, from the best evidence that there is: the operator
that reads the tensor, then the exporter's notes, then its name, then its values, and last its place in the
graph. A role that rests on the place alone is marked as guessed, and the caller is told.
"""

import re
from collections.abc import Sequence

import attrs
import numpy as np
from onnx import NodeProto, TensorProto

from onnxbind.graphs import Moving, release
from onnxbind.training._artifacts._parameters._torch_names import TorchOrigin, Use, is_invented
from onnxbind.training._artifacts._view import FLOATING, GraphView
from onnxbind.training._flat import Array

_REST = range(1, 16)

# Floating operands that configure an operator: it has no gradient for them, or none that is wanted.
_SETTINGS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("Clip", "Dropout", "Pad", "Pow", "Resize", "Upsample"), _REST),
    **dict.fromkeys(("Range", "Shape", "Size", "OneHot", "NonMaxSuppression"), range(5)),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"), range(2)),
    "CastLike": [1],
    "NegativeLogLikelihoodLoss": [2],
    "SoftmaxCrossEntropyLoss": [2],
    "STFT": [2],
}
_QUANTISATION: dict[str, Sequence[int]] = {
    **dict.fromkeys(("DequantizeLinear", "QuantizeLinear", "GatherBlockQuantized"), _REST),
    "DynamicQuantizeLSTM": range(8, 12),
    "DynamicQuantizeMatMul": [2],
    "MatMulBnb4": [2],
    "MatMulIntegerToFloat": [2, 3],
    "MatMulNBits": [2, 3],
    "QAttention": [3, 4],
    "QEmbedLayerNormalization": range(8, 18),
}
_ROTARY: dict[str, Sequence[int]] = {"GroupQueryAttention": [7, 8], "RotaryEmbedding": range(1, 4)}
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Where", "Max", "Min")
_MOVING = (*Moving.KEEP_ELEMENTS, "Expand", "Slice")
_MAKE_ANGLES = (*_MOVING, "Mul", "MatMul", "Einsum", "Concat")
_LAYERS = (
    *("Attention", "Conv", "ConvTranspose", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul"),
    *("GRU", "LSTM", "RNN", "MatMulNBits", "PRelu", "Einsum"),
)
_PARAMETER_NAME = re.compile(
    r"weight|bias|gamma|beta|alpha|kernel|token|embed|layer_scale|lambda|logit_scale|(^|_)(w|b)\d*$", re.I
)
_BUFFER_NAME = re.compile(
    r"inv_freq|(cos|sin)_cache|freqs_c|(^|_)mask$|masked_bias|^anchor|^strides?$|(^|_)grid$|(^|_)(mean|std)$"
)
_TAKES_QUANTISED = re.compile("[Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z]")
_MASKED = -1e4  # BERT's; later models use the lowest float or -inf.
_SAMPLE = 1 << 16  # Only so many elements of a tensor are read.


@attrs.frozen
class Role:
    """`kind` is "weight", "buffer", "statistic", "setting", "quantised" or "constant"."""

    kind: str
    reason: str
    guessed: bool = False


_LISTED = Role("weight", "the exporter lists it as a parameter")


def role_of(tensor: TensorProto, uses: Sequence[Use], origin: TorchOrigin, view: GraphView) -> Role:
    if not uses:
        return Role("constant", "no node uses it")
    if tensor.data_type not in FLOATING:
        return _role_of_integers(uses, view)
    by_use = [_role_by_operator(use, view) for use in uses]
    if by_use[0] and all(by_use):
        return by_use[0]
    if origin.is_parameter is False and origin.name is None:
        return Role("constant", "the exporter computed it from no parameter")
    if origin.is_parameter is False:
        return Role("buffer", "the exporter lists it as a buffer")
    if not tensor.dims:
        return _role_of_scalar(origin)
    if re.search(r"/Constant(_\d+)?_output_0", tensor.name):
        return Role("constant", "it was a constant in the model's code")
    last_name = (origin.name or tensor.name).rpartition(".")[2]
    if not origin.is_parameter and _BUFFER_NAME.search(last_name):
        return Role("buffer", f"{last_name!r} is the usual name of a buffer")

    array = view.weights.array(tensor)
    sample = array.flat[:_SAMPLE].astype(np.float64)
    role = _role_by_values(np.squeeze(array), sample, uses, view)
    release(array)
    if role is not None:
        return role
    if origin.is_parameter:
        return _LISTED
    is_named_as_weight = not is_invented(tensor.name) and bool(_PARAMETER_NAME.search(last_name))
    is_handwritten = not view.model.producer_name
    return _role_by_place(sample, uses, view, is_certain=is_named_as_weight or is_handwritten)


def _role_of_integers(uses: Sequence[Use], view: GraphView) -> Role:
    for use in uses:
        op_type = use.node.op_type
        followers = [node.op_type for node in view.readers(use.node.output[0])]
        if _TAKES_QUANTISED.search(op_type) or (op_type == "Gather" and "DequantizeLinear" in followers):
            return Role("quantised", f"it is quantised data of {op_type}")
    return Role("constant", "it is not floating")


def _role_by_operator(use: Use, view: GraphView) -> Role | None:
    op_type = use.node.op_type
    if op_type == "BatchNormalization" and use.position > 2:
        return Role("statistic", "it is a running statistic of BatchNormalization")
    if use.position in _SETTINGS.get(op_type, ()):
        return Role("setting", f"it is a setting of {op_type}")
    if use.position in _ROTARY.get(op_type, ()):
        return Role("buffer", f"it is a rotary cache of {op_type}")
    if op_type in ("GRU", "LSTM", "RNN") and use.position in (5, 6) and is_invented(use.operand):
        return Role("constant", f"it is the first state of {op_type}")
    if _is_quantisation_scale(use, view):
        return Role("setting", "it is a quantisation scale")
    return None


def _is_quantisation_scale(use: Use, view: GraphView) -> bool:
    op_type = use.node.op_type
    if op_type != "Mul":
        return use.position in _QUANTISATION.get(op_type, ()) or op_type.startswith(("QLinear", "QGemm"))
    if view.made_by(use.other_operand, "DynamicQuantizeLinear"):
        return True
    return view.made_by(view.before(use.other_operand, "Cast"), "MatMulInteger", "ConvInteger") is not None


def _role_of_scalar(origin: TorchOrigin) -> Role:
    if origin.is_parameter:
        return _LISTED
    if origin.stated and not _BUFFER_NAME.search(origin.name or ""):
        return Role("weight", "it is a scalar of the module, which may also be a buffer", guessed=True)
    return Role("constant", "it is a scalar")


def _operators_reading(uses: Sequence[Use], view: GraphView) -> set[str]:
    """The operators that compute with the tensor, once it is reshaped or cast."""
    nodes = [use.node for use in uses]
    for use in uses:
        if use.node.op_type in _MOVING:
            for moved in view.after(use.node.output[0], *_MOVING):
                nodes += view.readers(moved)
    return {node.op_type for node in nodes} - {*_MOVING, "Shape"}


def _role_by_values(table: Array, sample: Array, uses: Sequence[Use], view: GraphView) -> Role | None:
    """Tables that follow a formula, which no learned weight does. `table` has no axis of size 1."""
    if not sample.size:
        return Role("constant", "it is empty")
    readers = _operators_reading(uses, view)
    if readers <= {*_ELEMENTWISE, "Gather"} and _is_mask(table, sample, readers):
        return Role("buffer", "its values are those of a mask")
    if _falls_steeply(sample) and _reaches_a_sine(uses, view):
        return Role("buffer", "it holds rotary or sinusoidal frequencies")
    if readers.isdisjoint(_LAYERS) and _is_sinusoidal(table):
        return Role("buffer", "it is a table of sines and cosines")
    if sample.size > 2 and np.array_equal(sample, np.arange(sample.size)) and _follows_softmax(uses, view):
        return Role("buffer", "it numbers the bins of a Softmax, to take their mean")
    return None


def _is_mask(table: Array, sample: Array, readers: set[str]) -> bool:
    """Zeros and very low numbers, which are added; or a matrix of zeros and ones, which is no embedding."""
    masked = sample <= _MASKED
    if masked.any():
        return bool(np.all(masked | (sample == 0)))
    return set(np.unique(sample)) == {0, 1} and table.ndim > 1 and "Gather" not in readers


def _falls_steeply(sample: Array) -> bool:
    """Scaled rotary frequencies have no one ratio, so this asks for less than a geometric series."""
    return bool(sample[-1] > 0 and np.all(np.diff(sample) < 0) and sample[0] > 2 * sample[-1])


def _reaches_a_sine(uses: Sequence[Use], view: GraphView) -> bool:
    nodes = [use.node for use in uses]
    for _ in range(10):
        if any(node.op_type in ("Sin", "Cos") for node in nodes):
            return True
        passed_on = {node.output[0] for node in nodes if node.op_type in _MAKE_ANGLES}
        nodes = [node for name in passed_on for node in view.readers(name)]
    return False


def _is_sinusoidal(table: Array) -> bool:
    """Each column of a sinusoid has t[n - 1] + t[n + 1] = c * t[n], for a c of its own."""
    if table.ndim != 2 or len(table) < 6:
        return False
    rows = table[2:66].astype(np.float64)  # The first two may be zeroed for padding.
    if not 0.9 < np.abs(rows).max() <= 1 or np.ptp(rows, axis=0).max() < 0.5:
        return False
    middle = rows[1:-1]
    sides = rows[:-2] + rows[2:]
    factors = (middle * sides).sum(0) / np.maximum((middle * middle).sum(0), 1e-30)
    return bool(np.abs(sides - factors * middle).max() < 4e-3)


def _follows_softmax(uses: Sequence[Use], view: GraphView) -> bool:
    operands = [view.before(name, *_MOVING) for use in uses for name in use.node.input]
    return any(view.made_by(name, "Softmax") for name in operands)


def _role_by_place(sample: Array, uses: Sequence[Use], view: GraphView, is_certain: bool) -> Role:
    if all(_normalises_an_input(use.node, view) for use in uses):
        return Role("buffer", "it shifts or scales an input, as a mean or a deviation does", guessed=True)
    readers = _operators_reading(uses, view)
    is_in_a_layer = not readers <= {*_ELEMENTWISE, "Concat"} or all(_ends_a_layer(use, view) for use in uses)
    if is_certain or is_in_a_layer:
        return Role("weight", f"it is a weight of {', '.join(sorted(readers)) or 'the output'}")
    if np.all(sample * 2 == np.round(sample * 2)) and np.abs(sample).max() > 1:
        return Role("buffer", "its values are whole numbers or halves, as in a grid", guessed=True)
    return Role("weight", "it belongs to no layer, and may also be a buffer", guessed=True)


def _normalises_an_input(node: NodeProto, view: GraphView) -> bool:
    """Whether it is one of the two nodes of (input - mean) / deviation."""
    if node.op_type == "Sub":
        followers = view.readers(node.output[0])
        if len(followers) != 1:
            return False
        node = followers[0]
    shift = view.made_by(node.input[0], "Sub")
    if shift is None or node.op_type not in ("Div", "Mul"):
        return False
    if view.stored(shift.input[1]) is None or view.stored(node.input[1]) is None:
        return False
    return view.before(shift.input[0], *_MOVING, "Div") in view.inputs


def _ends_a_layer(use: Use, view: GraphView) -> bool:
    """Whether it is the bias or the scale of a linear layer or of a normalisation."""
    if use.node.op_type not in ("Add", "Mul"):
        return False
    source = view.producer(view.before(use.other_operand, *_MOVING))
    if source is None:
        return False
    return source.op_type in (*_LAYERS, "Mul", "Div") or source.op_type.endswith("Normalization")
