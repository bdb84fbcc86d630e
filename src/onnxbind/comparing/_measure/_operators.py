"""How each operator treats the last bits of its operands.

One that is named nowhere here is taken to sum them, as a convolution, a normalisation or an attention does.
"""

from onnx import NodeProto

from onnxbind.graphs import Moving, attribute

CASTS = frozenset({"Cast", "CastLike"})

# They move or choose elements, and round nothing.
EXACT = (
    frozenset(
        {
            *Moving.KEEP_ELEMENTS,
            *Moving.REPEATS,
            *Moving.SELECTS,
            "Concat",
            "Pad",
            "Trilu",
            "Compress",
            "Where",
        }
        | {
            "GatherElements",
            "GatherND",
            "DepthToSpace",
            "SpaceToDepth",
            "ReverseSequence",
            "Dropout",
            "Constant",
        }
        | {"Abs", "Neg", "Relu", "Clip", "Min", "Max", "ReduceMin", "ReduceMax", "MaxPool", "GlobalMaxPool"}
        | {"TopK", "If", "Loop", "Scan", "SequenceMap", "Optional", "OptionalGetElement", "SequenceConstruct"}
        | {"SequenceAt", "SequenceInsert", "SplitToSequence", "ConcatFromSequence", "ZipMap", "Imputer"}
        | {"ArrayFeatureExtractor", "FeatureVectorizer", "DictVectorizer", "ConstantOfShape"}
    )
    - CASTS
)

# Fast kernels for these are accurate relative to 1, and not to a result that is close to 0.
SATURATING = frozenset(
    {"Sigmoid", "Tanh", "Erf", "Softplus", "Elu", "Selu", "Celu", "HardSigmoid", "Sin", "Cos", "Log"}
    | {"Softmax", "LogSoftmax", "LSTM", "GRU", "RNN", "LinearClassifier", "SVMClassifier"}
)
# These multiply their operand by such a function of it.
GATED = frozenset({"Gelu", "FastGelu", "BiasGelu", "QuickGelu", "Mish", "Swish", "HardSwish"})

# Each result takes a few roundings at most.
SHORT = frozenset(
    {"Add", "Sub", "Mul", "Div", "Sum", "Pow", "Sqrt", "Reciprocal", "Exp", "LeakyRelu", "PRelu", "Scaler"}
    | {"Sigmoid", "Tanh", "Erf", "Softplus", "Sin", "Cos", "Tan", "Log", "Softmax", "LogSoftmax", *GATED}
)

# Their other operands are settings, such as an exponent or the scales of a resize.
ONE_OPERAND = frozenset({"Pow", "Resize", "Upsample", "RoiAlign", "MaxRoiPool", "Dropout"})

# Any runtime gives the nearest float to their exact result.
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Sqrt", "Scaler", "DequantizeLinear"})

# They choose among elements, and so are as sensitive to a tie as a jump is to its edge.
CHOOSING = frozenset({"TopK", "NonMaxSuppression"})

TREES = frozenset({"TreeEnsemble", "TreeEnsembleRegressor", "TreeEnsembleClassifier"})

_INT8_ACCURACY = 4
_JUMPING = frozenset(
    {"Round", "Floor", "Ceil", "Sign", "Mod", "Hardmax", "ThresholdedRelu", "Shrink", "Binarizer", *TREES}
    | {"ArgMax", "ArgMin", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Unique", "Range"}
    | {"OneHot", "OneHotEncoder", "LabelEncoder"}
)


def quantises(node: NodeProto) -> bool:
    """Whether the node takes its first operand in whole steps."""
    if node.op_type == "MatMulNBits":
        return bool(attribute(node, "accuracy_level") == _INT8_ACCURACY)
    return node.op_type.startswith(("QuantizeLinear", "DynamicQuantize"))


def jumps(node: NodeProto) -> bool:
    """Whether the last bit of an operand can change the result by a whole step."""
    return node.op_type in _JUMPING or quantises(node)


def is_stepped(node: NodeProto) -> bool:
    """Whether its results are a few exact values, whatever the last bits of its operands were."""
    return node.op_type in _JUMPING and node.op_type not in TREES
