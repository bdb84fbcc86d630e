"""Telling weights from the other things that a model stores: buffers, settings and quantised data."""

import re
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from onnxbind.training._artifacts._parameters._torch_names import TorchNames, TorchOrigin, Use, is_invented
from onnxbind.training._artifacts._view import FLOATING, GraphView
from onnxbind.training._artifacts._weights import release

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
_RESHAPING = (
    "Cast",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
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
_MASKED = -1e4  # BERT's; later models use the lowest float or -inf.
_SAMPLE = 1 << 16


@attrs.frozen
class Role:
    """`kind` is "weight", "buffer", "statistic", "setting", "quantised" or "constant"."""

    kind: str
    reason: str
    guessed: bool = False


def role_of(
    tensor: TensorProto, uses: Sequence[Use], origin: TorchOrigin, view: GraphView, names: TorchNames
) -> Role:
    """The graph decides where it can, then the exporter's notes, then the name, then the values."""
    if not uses:
        return Role("constant", "no node uses it")
    if tensor.data_type not in FLOATING:
        return _role_of_integers(uses, view)
    if role := _role_by_operator(uses, view):
        return role
    if origin.is_parameter is False:
        if origin.name is None:
            return Role("constant", "the exporter computed it from no parameter")
        return Role("buffer", "the exporter lists it as a buffer")
    if not tensor.dims:
        return _role_of_scalar(origin, names)
    if re.search(r"/Constant(_\d+)?_output_0", tensor.name):
        return Role("constant", "it was a constant in the model's code")

    last_name = (origin.name or tensor.name).rpartition(".")[2]
    if origin.is_parameter is None and _BUFFER_NAME.search(last_name):
        return Role("buffer", f"{last_name!r} is the usual name of a buffer")
    array = view.weights.array(tensor)
    role = _role_by_values(array, uses, view)
    if role is None and origin.is_parameter:
        role = Role("weight", "the exporter lists it as a parameter")
    if role is None:
        is_named_as_weight = not is_invented(tensor.name) and bool(_PARAMETER_NAME.search(last_name))
        role = _role_by_place(array, uses, view, is_certain=is_named_as_weight or not names.is_exported)
    release(array)
    return role


def _role_of_integers(uses: Sequence[Use], view: GraphView) -> Role:
    for use in uses:
        if re.search("[Qq]uantize|Integer|NBits|Bnb4|^Q[A-Z]", use.node.op_type) or _is_dequantised(
            use, view
        ):
            return Role("quantised", f"it is quantised data of {use.node.op_type}")
    return Role("constant", "it is not floating")


def _is_dequantised(use: Use, view: GraphView) -> bool:
    followers = view.readers(use.node.output[0])
    return use.node.op_type == "Gather" and any(node.op_type == "DequantizeLinear" for node in followers)


def _role_by_operator(uses: Sequence[Use], view: GraphView) -> Role | None:
    """A tensor is a setting if all its uses say so."""
    roles = [_role_of_use(use, view) for use in uses]
    return roles[0] if all(roles) else None


def _role_of_use(use: Use, view: GraphView) -> Role | None:
    op_type = use.node.op_type
    if op_type == "BatchNormalization" and use.position > 2:
        return Role("statistic", "it is a running statistic of BatchNormalization")
    if use.position in _SETTINGS.get(op_type, ()):
        return Role("setting", f"it is a setting of {op_type}")
    if use.position in _ROTARY.get(op_type, ()):
        return Role("buffer", f"it is a rotary cache of {op_type}")
    if op_type in ("GRU", "LSTM", "RNN") and use.position in (5, 6) and is_invented(use.operand):
        return Role("constant", f"it is the first state of {op_type}")
    is_scale = use.position in _QUANTISATION.get(op_type, ()) or op_type.startswith(("QLinear", "QGemm"))
    if op_type == "Mul":
        other = use.node.input[1 - use.position]
        is_scale = bool(
            view.made_by(other, "DynamicQuantizeLinear")
            or view.made_by(view.before(other, "Cast"), "MatMulInteger", "ConvInteger")
        )
    return Role("setting", "it is a quantisation scale") if is_scale else None


def _role_of_scalar(origin: TorchOrigin, names: TorchNames) -> Role:
    if origin.is_parameter:
        return Role("weight", "the exporter lists it as a parameter")
    if names.is_from_torch and origin.stated and not _BUFFER_NAME.search(origin.name or ""):
        return Role("weight", "it is a scalar of the module, which may also be a buffer", guessed=True)
    return Role("constant", "it is a scalar")


def _readers(uses: Sequence[Use], view: GraphView) -> set[str]:
    """The operators that compute with the tensor, once it is reshaped or cast."""
    found, seen = set(), set()
    pending = [use.node for use in uses]
    while pending:
        node = pending.pop()
        if node.op_type not in _RESHAPING:
            found.add(node.op_type)
        elif node.output[0] not in seen:
            seen.add(node.output[0])
            pending += view.readers(node.output[0])
    return found - {"Shape"}


def _role_by_values(array: NDArray[Any], uses: Sequence[Use], view: GraphView) -> Role | None:
    """Tables that follow a formula, which no learned weight does."""
    sample = array.flat[:_SAMPLE].astype(np.float64)
    if not sample.size:
        return Role("constant", "it is empty")
    readers = _readers(uses, view)
    if readers <= {*_ELEMENTWISE, "Gather"} and _is_mask(array, sample, readers):
        return Role("buffer", "its values are those of a mask")
    if _is_geometric(sample) and _reaches_a_sine(uses, view):
        return Role("buffer", "it holds rotary or sinusoidal frequencies")
    if readers.isdisjoint(_LAYERS) and _is_sinusoidal(array):
        return Role("buffer", "it is a table of sines and cosines")
    if sample.size > 2 and np.array_equal(sample, np.arange(sample.size)) and _follows_softmax(uses, view):
        return Role("buffer", "it numbers the bins of a Softmax, to take their mean")
    return None


def _is_mask(array: NDArray[Any], sample: NDArray[Any], readers: set[str]) -> bool:
    masked = sample <= _MASKED
    if masked.any():
        return bool(np.all(masked | (sample == 0)))
    is_binary = set(np.unique(sample)) == {0, 1}
    return is_binary and np.squeeze(array).ndim > 1 and "Gather" not in readers


def _is_geometric(sample: NDArray[Any]) -> bool:
    """Positive and falling by orders of magnitude. Scaled rotary frequencies have no one ratio."""
    return bool(
        sample.size > 1 and sample[-1] > 0 and np.all(np.diff(sample) < 0) and sample[0] > 2 * sample[-1]
    )


def _reaches_a_sine(uses: Sequence[Use], view: GraphView) -> bool:
    nodes = [use.node for use in uses]
    for _ in range(10):
        if any(node.op_type in ("Sin", "Cos") for node in nodes):
            return True
        passing = {
            n.output[0] for n in nodes if n.op_type in (*_RESHAPING, "Mul", "MatMul", "Einsum", "Concat")
        }
        nodes = [node for name in passing for node in view.readers(name)]
    return False


def _is_sinusoidal(array: NDArray[Any]) -> bool:
    """Each column of a sinusoid has t[n - 1] + t[n + 1] = c * t[n], for a c of its own."""
    table = np.squeeze(array)
    if table.ndim != 2 or len(table) < 6:
        return False
    rows = table[2:66].astype(np.float64)  # The first two may be zeroed for padding.
    middle, sides = rows[1:-1], rows[:-2] + rows[2:]
    if not 0.9 < np.abs(rows).max() <= 1 or np.ptp(rows, axis=0).max() < 0.5:
        return False
    factors = (middle * sides).sum(0) / np.maximum((middle * middle).sum(0), 1e-30)
    return bool(np.abs(sides - factors * middle).max() < 4e-3)


def _follows_softmax(uses: Sequence[Use], view: GraphView) -> bool:
    operands = [view.before(name, *_RESHAPING) for use in uses for name in use.node.input]
    return any(view.made_by(name, "Softmax") for name in operands)


def _role_by_place(array: NDArray[Any], uses: Sequence[Use], view: GraphView, is_certain: bool) -> Role:
    readers = _readers(uses, view)
    if all(_normalises_an_input(use, view) for use in uses):
        return Role("buffer", "it shifts or scales an input, as a mean or a deviation does", guessed=True)
    if (
        is_certain
        or not readers <= {*_ELEMENTWISE, "Concat"}
        or all(_ends_a_layer(use, view) for use in uses)
    ):
        return Role("weight", f"it is a weight of {', '.join(sorted(readers)) or 'the output'}")
    sample = array.flat[:_SAMPLE].astype(np.float64)
    if np.all(sample * 2 == np.round(sample * 2)) and np.abs(sample).max() > 1:
        return Role("buffer", "its values are whole numbers or halves, as in a grid", guessed=True)
    return Role("weight", "it belongs to no layer, and may also be a buffer", guessed=True)


def _normalises_an_input(use: Use, view: GraphView) -> bool:
    """Whether it is the mean or the deviation in (input - mean) / deviation."""
    node = use.node
    shift: NodeProto | None
    if node.op_type == "Sub":
        followers = view.readers(node.output[0])
        shift, scaling = node, followers[0] if len(followers) == 1 else None
    else:
        shift, scaling = view.made_by(node.input[0], "Sub"), node
    if shift is None or scaling is None or scaling.op_type not in ("Div", "Mul"):
        return False
    are_stored = view.stored(shift.input[1]) is not None and view.stored(scaling.input[1]) is not None
    return are_stored and view.before(shift.input[0], *_RESHAPING, "Div") in view.inputs


def _ends_a_layer(use: Use, view: GraphView) -> bool:
    """Whether it is the bias or the scale of a linear layer or of a normalisation."""
    if use.node.op_type not in ("Add", "Mul"):
        return False
    source = view.producer(view.before(use.node.input[1 - use.position], *_RESHAPING))
    if source is None:
        return False
    return source.op_type in (*_LAYERS, "Mul", "Div") or source.op_type.endswith("Normalization")
