"""Along which axes each operator works on every slice alone. A batch may lie in any of those.

A rule labels the axes of a node's inputs and outputs, as the equation of an Einsum does. An axis whose label
is on every output passes through the node. One that the node reads across, or changes, has no label.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx import NodeProto

from onnxbind.editing._batch._trace import Shape
from onnxbind.graphs import attribute, operand

Labels: TypeAlias = Sequence[Hashable]

_FIRST_SOFTMAX_OF_ONE_AXIS = 13


def _operators(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


BROADCASTING = _operators(
    "Add Sub Mul Div Pow Mod Max Min Sum Mean PRelu Where Equal Less LessOrEqual Greater GreaterOrEqual",
    "And Or Xor BitShift BitwiseAnd BitwiseOr BitwiseXor StringConcat",
)
# Their other operands are settings.
ON_EACH_ELEMENT = _operators(
    "Identity Cast CastLike Expand Abs Neg Sign Not BitwiseNot Ceil Floor Round Clip Sqrt Exp Log Reciprocal",
    "Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh IsNaN IsInf Relu LeakyRelu Elu Selu",
    "Celu Gelu Mish Swish HardSwish Sigmoid HardSigmoid Softplus Softsign Shrink ThresholdedRelu Dropout",
    "RandomNormalLike RandomUniformLike Bernoulli RegexFullMatch LabelEncoder CategoryMapper Binarizer",
    "QuickGelu QLinearSigmoid QLinearLeakyRelu",
)
_ROWS_FIRST = _operators(
    "Conv ConvTranspose ConvInteger QLinearConv FusedConv AveragePool LpPool GlobalAveragePool GlobalMaxPool",
    "GlobalLpPool QLinearAveragePool QLinearGlobalAveragePool InstanceNormalization GroupNormalization LRN",
    "DepthToSpace SpaceToDepth Col2Im STFT Multinomial Resize Upsample AffineGrid",
)
_ON_A_TABLE = _operators(
    "Scaler Normalizer Imputer LinearClassifier LinearRegressor SVMClassifier SVMRegressor ZipMap",
    "TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor TfIdfVectorizer",
)
_REDUCING = _operators(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp",
    "ReduceSumSquare",
)


class Labelling(NamedTuple):
    """An input that is left out has no labels. The last labels of `outputs` hold for any further ones.

    An operator that `defines_the_batch`, as a convolution does, has just that one label.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    defines_the_batch: bool = False


class Site(NamedTuple):
    """A node, with the `shapes` and `values` that a trace has of its graph."""

    node: NodeProto
    shapes: Mapping[str, Shape]
    values: Mapping[str, Any]
    opset: int

    def rank(self, position: int = 0) -> int:
        return len(self.shapes.get(operand(self.node, position), ()))

    def output_rank(self) -> int:
        return len(self.shapes.get(next(filter(None, self.node.output)), ()))

    def setting(self, name: str, position: int) -> list[int] | None:
        """Whole numbers that are an attribute in older opsets, and an operand in newer ones."""
        given = operand(self.node, position)
        numbers = self.values[given] if given else attribute(self.node, name)
        return None if numbers is None else np.ravel(numbers).tolist()

    def axis(self, default: int) -> int:
        axis: int = attribute(self.node, "axis", default)
        return axis


def labelling(site: Site) -> Labelling:
    """An operator with no rule passes no axis through."""
    rule = _RULES.get(site.node.op_type)
    return rule(site) if rule else _NONE


_NONE = Labelling([], [()])


def _all_but(rank: int, axes: Iterable[int]) -> list[int | None]:
    used = {axis % rank for axis in axes} if rank else set()
    return [None if axis in used else axis for axis in range(rank)]


def _along(site: Site, axes: Iterable[int], operands: int = 1) -> Labelling:
    """The node keeps the rank, and works across `axes` of its first operands."""
    labels = _all_but(site.rank(), axes)
    return Labelling([labels] * operands, [labels])


def _removing(site: Site, axes: Iterable[int]) -> Labelling:
    labels = _all_but(site.rank(), axes)
    if site.output_rank() == site.rank():
        return Labelling([labels], [labels])
    return Labelling([labels], [[label for label in labels if label is not None]])


def _inserting(site: Site, axes: Iterable[int]) -> Labelling:
    labels = _all_but(site.output_rank(), axes)
    return Labelling([[label for label in labels if label is not None]], [labels])


def _from_the_right(rank: int) -> Labels:
    return range(-rank, 0)


def _broadcast(site: Site, positions: Iterable[int] | None = None) -> Labelling:
    every = range(len(site.node.input))
    chosen = set(positions or every)
    inputs = [_from_the_right(site.rank(position)) if position in chosen else () for position in every]
    return Labelling(inputs, [_from_the_right(site.output_rank())])


def _rows_first(operands: int) -> Callable[[Site], Labelling]:
    return lambda _: Labelling([[0]] * operands, [[0]], defines_the_batch=True)


def _of_one_output(site: Site) -> Labelling:
    """A pool's indices count through the batch, and a normalisation with more outputs is training."""
    return _NONE if any(site.node.output[1:]) else Labelling([[0]], [[0]])


def _on_a_table(site: Site) -> Labelling:
    """A vector is one row of a table, and not a column."""
    return Labelling([[0]], [[0]]) if site.rank() > 1 else _NONE


def _pick_features(site: Site) -> Labelling:
    """From a vector, such as that of the classes, it gives one row with an element for each index."""
    return Labelling([[0]], [[0]]) if site.rank() > 1 else Labelling([(), [0]], [[None, 0]])


def _product(site: Site, second: int = 1) -> Labelling:
    left = [*_from_the_right(site.rank() - 2), "m", None][-site.rank() :]
    right = [*_from_the_right(site.rank(second) - 2), None, "n"] if site.rank(second) > 1 else [None]
    stack = _from_the_right(max(site.rank(), site.rank(second)) - 2)
    result = [*stack, *(label for label in "mn" if label in (*left, *right))]
    return Labelling([left, *[()] * (second - 1), right], [result])


def _gemm(site: Site) -> Labelling:
    left = [None, "m"] if attribute(site.node, "transA") else ["m", None]
    right = ["n", None] if attribute(site.node, "transB") else [None, "n"]
    return Labelling([left, right, "mn"[2 - site.rank(2) :]], ["mn"])


def _einsum(site: Site) -> Labelling:
    terms, has_result, result = attribute(site.node, "equation").decode().replace(" ", "").partition("->")
    if not has_result:
        return _NONE
    inputs = [_spelled_out(term, site.rank(position)) for position, term in enumerate(terms.split(","))]
    if any(len(set(labels)) < len(labels) for labels in inputs):  # A diagonal.
        return _NONE
    return Labelling(inputs, [_spelled_out(result, site.output_rank())])


def _spelled_out(term: str, rank: int) -> Labels:
    first, _, last = term.partition("...")
    return [*first, *_from_the_right(rank - len(first) - len(last)), *last]


def _reduce(site: Site) -> Labelling:
    return _removing(site, site.setting("axes", 1) or range(site.rank()))


def _softmax(site: Site) -> Labelling:
    if site.opset >= _FIRST_SOFTMAX_OF_ONE_AXIS:
        return _along(site, [site.axis(-1)])
    return _from_an_axis_on(site, 1)


def _from_an_axis_on(site: Site, default: int = -1) -> Labelling:
    return _along(site, range(site.axis(default) % site.rank(), site.rank()))


def _slice(site: Site) -> Labelling:
    return _along(site, site.setting("axes", 3) or range(len(site.setting("starts", 1) or ())))


def _pad(site: Site) -> Labelling:
    pads = np.reshape(site.setting("pads", 1) or [], (2, -1))
    axes = np.array(site.setting("axes", 3) or range(site.rank()))
    return _along(site, axes[pads.any(axis=0)].tolist())


def _tile(site: Site) -> Labelling:
    return _along(site, [axis for axis, count in enumerate(site.setting("", 1) or ()) if count != 1])


def _transpose(site: Site) -> Labelling:
    axes = range(site.rank())
    return Labelling([axes], [attribute(site.node, "perm", axes[::-1])])


def _gather(site: Site) -> Labelling:
    axis = site.axis(0) % site.rank()
    data = _all_but(site.rank(), [axis])
    indices = _from_the_right(site.rank(1))
    return Labelling([data, indices], [[*data[:axis], *indices, *data[axis + 1 :]]])


def _quantise(site: Site) -> Labelling:
    """A scale of more than one number runs along an axis."""
    if site.rank(1) > 1:
        return _NONE
    return _along(site, [site.axis(1)] if np.prod(site.shapes[site.node.input[1]]) > 1 else [])


def _recurrent(site: Site) -> Labelling:
    if attribute(site.node, "layout"):
        return _NONE
    state = [None, 0]
    return Labelling([state, (), (), (), [0], state, state], [[None, None, 0], state], defines_the_batch=True)


def _reverse_sequence(site: Site) -> Labelling:
    labels = [None, 0] if attribute(site.node, "batch_axis", 1) else [0]
    return Labelling([labels, [0]], [labels])


def _attention(site: Site) -> Labelling:
    """The mask is broadcast from the right, so only one of four axes has the batch."""
    if site.node.domain:
        return _NONE
    mask = [0] if site.rank(3) == 4 else ()
    return Labelling([[0], [0], [0], mask, [0], [0], [0]], [[0]])


def _rotary(site: Site) -> Labelling:
    if site.node.domain:
        return _NONE
    return Labelling([[0], (), (), [0]] if operand(site.node, 3) else [[0], [0], [0]], [[0]])


def _concat_sequence(site: Site) -> Labelling:
    if attribute(site.node, "new_axis"):
        return _inserting(site, [site.axis(0)])
    return _along(site, [site.axis(0)])


_RULES: dict[str, Callable[[Site], Labelling]] = {
    **dict.fromkeys((*BROADCASTING, "SequenceConstruct"), _broadcast),
    **dict.fromkeys(ON_EACH_ELEMENT, lambda site: _broadcast(site, [0])),
    **dict.fromkeys(("SequenceAt", "SequenceErase"), lambda site: _along(site, [])),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), lambda site: _broadcast(site, [0, 3])),
    **dict.fromkeys(_ROWS_FIRST, _rows_first(1)),
    **dict.fromkeys(("MaxPool", "BatchNormalization"), _of_one_output),
    **dict.fromkeys(_ON_A_TABLE, _on_a_table),
    **dict.fromkeys(_REDUCING, _reduce),
    **dict.fromkeys(("BiasGelu", "FastGelu", "MatMulNBits"), lambda site: _along(site, [-1])),
    **dict.fromkeys(("TopK", "LpNormalization"), lambda site: _along(site, [site.axis(-1)])),
    **dict.fromkeys(("ArgMax", "ArgMin", "SplitToSequence"), lambda site: _removing(site, [site.axis(0)])),
    **dict.fromkeys(("OneHot", "OneHotEncoder"), lambda site: _inserting(site, [site.axis(-1)])),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(
        ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _from_an_axis_on
    ),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantise),
    **dict.fromkeys(("MatMul", "MatMulInteger"), _product),
    **dict.fromkeys(("Gemm", "FusedGemm"), _gemm),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _recurrent),
    "ArrayFeatureExtractor": _pick_features,
    "Attention": _attention,
    "Concat": lambda site: _along(site, [site.axis(0)], len(site.node.input)),
    "ConcatFromSequence": _concat_sequence,
    "CumSum": lambda site: _along(site, site.setting("", 1) or ()),
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherElements": lambda site: _along(site, [site.axis(0)], 2),
    "GridSample": _rows_first(2),
    "Pad": _pad,
    "QLinearMatMul": lambda site: _product(site, 3),
    "ReverseSequence": _reverse_sequence,
    "RotaryEmbedding": _rotary,
    "ScatterElements": lambda site: _along(site, [site.axis(0)], 3),
    "SequenceInsert": lambda site: _broadcast(site, [0, 1]),
    "Slice": _slice,
    "Split": lambda site: _along(site, [site.axis(0)]),
    "Squeeze": lambda site: _removing(site, site.setting("axes", 1) or ()),
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": lambda site: _along(site, [-2, -1]),
    "Unsqueeze": lambda site: _inserting(site, site.setting("axes", 1) or ()),
}
