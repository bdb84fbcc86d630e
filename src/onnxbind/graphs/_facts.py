"""What a graph knows about the values of its inputs, beyond the categories that a signature lists.

A number is followed through arithmetic with constants and through rising functions. So whatever a later node
holds, such as a tree's threshold after a Scaler, is noted in the input's own units.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind._protos import GraphProto, NodeProto
from onnxbind.graphs._forests import FIRST_CATEGORICAL, LEAF, Forest, read_forest
from onnxbind.typeinfo import (
    MISSING,
    Curve,
    EncoderTracer,
    Flow,
    InputPlace,
    Rule,
    Strand,
    Unreadable,
    field,
    operand,
)

Change: TypeAlias = Callable[[Strand, float], Strand | None]

ROUNDING = 1e-5  # A share of a number's size that float32 arithmetic on the way to a node does not reach.

_FLATTEST = 2e-4  # A smaller spread beside its centre is a mask's large factor, and no standardisation.
_MOST_CURVES = 4
_WEIGHING = {
    *("Conv", "Gemm", "MatMul", "Normalizer", "Binarizer"),
    *("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor"),
}

# Where the functions are defined, and whether the ends belong to that.
_DOMAINS = {
    "Acos": (-1.0, 1.0, True),
    "Acosh": (1.0, math.inf, True),
    "Asin": (-1.0, 1.0, True),
    "Atanh": (-1.0, 1.0, False),
    "Log": (0.0, math.inf, False),
    "Sqrt": (0.0, math.inf, True),
}
_RISING: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {  # Each with its inverse.
    "Exp": (np.exp, np.log),
    "Log": (np.log, np.exp),
    "Sigmoid": (lambda score: 1 / (1 + np.exp(-score)), lambda share: np.log(np.divide(share, 1 - share))),
    "Sqrt": (np.sqrt, lambda root: root * np.abs(root)),
    "Tanh": (np.tanh, np.arctanh),
}
_BENDS = {
    **dict.fromkeys(("Abs", "Celu", "Elu", "LeakyRelu", "PRelu", "Selu", "Sign"), (0.0,)),
    "HardSwish": (-3.0, 3.0),
}


@attrs.define
class Numbers:
    """What a graph does with the numbers of one column.

    Attributes:
        landmarks: The values at which its behaviour changes.
        offset: If arithmetic lies before a landmark, the size of what it adds. Rounding blurs the landmark.
        low: With `high`, the domain in which its functions are defined.
        spread: With `centre`, the values that it was made for.
        may_count: Whether they reach a node that may need indices or sizes, if they are integers.
        takes_missing: Whether a tree says where NaN goes.
        spreads_missing: Whether a NaN reaches a node that does not expect it.
    """

    landmarks: list[float] = attrs.field(factory=list)
    offset: float | None = None
    low: float = -math.inf
    high: float = math.inf
    centre: float = 0.0
    spread: float | None = None
    may_count: bool = False
    takes_missing: bool = False
    spreads_missing: bool = False


@attrs.define
class Words:
    """The words and n-grams that a graph counts in one column. Without a separator, an element is a word."""

    grams: dict[tuple[Any, ...], None] = attrs.field(factory=dict)
    separator: str | None = None
    folds_case: bool = False


class InputFacts(EncoderTracer):
    """The `categories`, `keys`, `numbers`, `words` and `forests` that a graph has for its inputs."""

    def __init__(self, graph: GraphProto) -> None:
        super().__init__(graph)
        self.numbers: defaultdict[InputPlace, Numbers] = defaultdict(Numbers)
        self.words: defaultdict[InputPlace, Words] = defaultdict(Words)
        self.forests: list[Forest] = []
        self._exposed = self._exposed_values()
        self.trace()

    def rules(self) -> dict[str, Rule]:
        families: dict[tuple[str, ...], Rule] = {
            ("Add", "Sub", "Mul", "Div"): self._arithmetic,
            ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"): self._compare,
            ("Clip", "Max", "Min", "Relu"): self._clip,
            (*_DOMAINS, *_RISING): self._function,
            (*_BENDS, "Binarizer", "HardSigmoid", "Shrink", "ThresholdedRelu"): self._bend,
            ("LinearClassifier", "LinearRegressor"): self._linear,
            ("SVMClassifier", "SVMRegressor"): self._support_vectors,
            ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"): self._trees,
            ("StringSplit", "Tokenizer"): self._tokenize,
        }
        return {
            **super().rules(),
            **{op_type: rule for op_types, rule in families.items() for op_type in op_types},
            "MatMul": self._project,
            "Neg": lambda node: [self.changed(self.flow(node), lambda strand: _times(strand, -1.0))],
            "Normalizer": lambda node: self._unfollowed(node, self.flow(node).shape),
            "Pow": self._power,
            "QuantizeLinear": self._quantize,
            "Scaler": self._scale,
            "StringNormalizer": self._normalize_text,
            "TfIdfVectorizer": self._count_words,
        }

    def takes_missing(self, place: InputPlace) -> bool:
        """Whether NaN means "missing" in this column."""
        numbers = self.numbers.get(place, Numbers())
        categories = self.categories.get(place)
        if numbers.spreads_missing or categories is None:
            return False
        if categories.accepted is not None and MISSING not in categories.accepted:
            return False
        return numbers.takes_missing or MISSING in categories.known

    def ended(self, strand: Strand, node: NodeProto | None) -> None:
        super().ended(strand, node)
        if strand.table is not None:
            return
        numbers = self.numbers[strand.place]
        numbers.may_count |= node is not None and node.op_type not in _WEIGHING
        numbers.spreads_missing |= MISSING not in strand.spared
        if node is not None and strand.is_computed and strand.curve is None:
            self._note_usual(strand, 0.0, 1.0, flattest=_FLATTEST)  # Most models want standardised numbers.

    def _exposed_values(self) -> set[str]:
        """The values whose NaN can reach an output: no Where or Imputer is there to drop it."""
        exposed = {value.name for value in self.graph.output}
        for node in reversed(self.order):
            imputes = node.op_type == "Imputer" and math.isnan(field(node, "replaced_value_float").f)
            if not imputes and node.op_type not in ("Where", "IsNaN") and exposed.intersection(node.output):
                exposed.update(node.input)
        return exposed

    def _unfollowed(self, node: NodeProto, shape: tuple[int | None, ...] | None) -> list[Flow]:
        """End the node's strands, but keep the shape, which gives later columns their positions."""
        for name in node.input:
            self.end(name, node)
        return [Flow(shape=shape)]

    def _paired(self, flow: Flow, constant: Any, change: Change) -> Flow:
        """Apply `change` to each column of numbers, with the number that `constant` has for that column."""
        array = np.asarray(constant)
        if array.size != 1 and array.size != array.shape[-1]:
            raise Unreadable
        self.spend(array.size)
        numbers = array.astype(np.float64).ravel().tolist()
        if flow.shape is not None:
            flow = flow._replace(shape=(1,) * (array.ndim - len(flow.shape)) + flow.shape)
        if min(numbers) == max(numbers) and flow.width != 1:
            numbers = numbers[:1]
        if len(numbers) == 1:
            numbers *= len(flow.strands)
        else:
            flow = self.picked(flow, [0] * len(numbers) if flow.width == 1 else range(len(numbers)))
        self.spend(len(numbers))
        strands = (
            None if strand is None or strand.table is not None else change(strand, number)
            for strand, number in zip(flow.strands, numbers, strict=True)
        )
        return flow._replace(strands=tuple(strands))

    def _with_constant(self, node: NodeProto) -> tuple[int, Flow, NDArray[Any]]:
        """For a node of two inputs: the index of the one that is followed, its flow, and the other."""
        followed = int(self.is_constant(node.input[0]))
        flow = self.flow(node, followed)
        if flow == Flow() or len(node.input) != 2:
            raise Unreadable
        return followed, flow, self.constant(node.input[1 - followed])

    def _mark(self, strand: Strand, values: Any) -> Strand:
        """Note landmarks, which are given in the strand's units."""
        numbers = self.numbers[strand.place]
        numbers.landmarks += np.ravel(strand.back(np.asarray(values, np.float64))).tolist()
        if strand.is_computed:
            numbers.offset = max(numbers.offset or 0.0, _offset(strand))
        self.categories[strand.place].open = True
        return strand

    def _note_usual(self, strand: Strand, centre: float, spread: float, flattest: float = 0.0) -> Strand:
        middle = float(strand.back(centre))
        width = abs(float(strand.back(centre + spread)) - middle)
        numbers = self.numbers[strand.place]
        if numbers.spread is None and flattest * abs(middle) < width < math.inf:
            numbers.centre = middle
            numbers.spread = width
        return strand

    def _note_examples(self, flow: Flow, examples: NDArray[Any]) -> None:
        """Note the centre and spread of stored rows that the input's rows are measured against."""
        self.spend(examples.size // 16)
        rows = examples.reshape(-1, examples.shape[-1]).astype(np.float64)
        strands = self.picked(flow, range(rows.shape[1])).strands
        for strand, centre, spread in zip(strands, rows.mean(0), rows.std(0), strict=True):
            if strand is not None and strand.table is None:
                self._note_usual(strand, centre, spread)

    def _arithmetic(self, node: NodeProto) -> list[Flow]:
        followed, flow, constant = self._with_constant(node)
        if node.op_type == "Sub" and constant.ndim > 1 and constant.size > constant.shape[-1] > 1:
            self._note_examples(flow, constant)  # Class means, or neighbours.
        changes: dict[tuple[str, int], Change] = {
            ("Add", followed): _plus,
            ("Mul", followed): _times,
            ("Sub", 0): lambda strand, number: _plus(strand, -number),
            ("Sub", 1): lambda strand, number: _plus(_times(strand, -1.0) or strand, number),
            ("Div", 0): lambda strand, number: _times(strand, 1 / number),
        }
        return [self._paired(flow, constant, changes[node.op_type, followed])]

    def _scale(self, node: NodeProto) -> list[Flow]:
        flow = self._paired(self.flow(node), np.negative(field(node, "offset").floats or [0.0]), _plus)
        flow = self._paired(flow, field(node, "scale").floats or [1.0], _times)
        return [self.changed(flow, lambda strand: self._note_usual(strand, 0, 1))]

    def _compare(self, node: NodeProto) -> list[Flow]:
        _, flow, constant = self._with_constant(node)
        if constant.size > 1 and constant.size != constant.shape[-1]:
            self.spend(constant.size * len(flow.strands))
            self._paired(flow, 0, lambda strand, _: self._mark(strand, constant))
            return []
        return [Flow(shape=self._paired(flow, constant, self._mark).shape)]

    def _clip(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        limits: dict[str, Any] = {}
        if node.op_type == "Relu":
            limits["min"] = 0.0
        elif node.op_type == "Clip":
            for index, side in ((1, "min"), (2, "max")):
                if operand(node, index):
                    limits[side] = self.constant(node.input[index])
                elif field(node, side).name:
                    limits[side] = field(node, side).f
        else:
            _, flow, constant = self._with_constant(node)
            limits["min" if node.op_type == "Max" else "max"] = constant
        for side, limit in limits.items():
            flow = self._paired(flow, limit, functools.partial(self._cut_off, is_floor=side == "min"))
        return [flow]

    def _cut_off(self, strand: Strand, limit: float, *, is_floor: bool) -> Strand:
        self._mark(strand, limit)
        low, high = strand.passed
        if is_floor == strand.rises:
            low = max(low, strand.back(limit))
        else:
            high = min(high, strand.back(limit))
        return strand._replace(passed=(low, high), exact=0)

    def _bend(self, node: NodeProto) -> list[Flow]:
        def setting(name: str, default: float) -> float:
            return field(node, name).f if field(node, name).name else default

        bends: tuple[float, ...]
        match node.op_type:
            case "Binarizer":
                bends = (setting("threshold", 0),)
            case "ThresholdedRelu":
                bends = (setting("alpha", 1),)
            case "Shrink":
                bends = (-setting("lambd", 0.5), setting("lambd", 0.5))
            case "HardSigmoid":
                bends = tuple((end - setting("beta", 0.5)) / setting("alpha", 0.2) for end in (0, 1))
            case _:
                bends = _BENDS[node.op_type]
        self._paired(self.flow(node), 0, lambda strand, _: self._mark(strand, bends))
        return self._unfollowed(node, self.flow(node).shape)

    def _quantize(self, node: NodeProto) -> list[Flow]:
        step = float(self.constant(node.input[1]).item())
        zero = self.constant(node.input[2]) if operand(node, 2) else np.zeros((), np.uint8)
        held = np.iinfo(zero.dtype)
        limits = [(end - zero.item()) * step for end in (held.min, held.max)]
        self._paired(self.flow(node), 0, lambda strand, _: self._mark(strand, limits))
        return self._unfollowed(node, self.flow(node).shape)

    def _confine(self, strand: Strand, node: NodeProto, low: float, high: float, is_closed: bool) -> None:
        """Note a function's domain. If the graph is ready for values outside it, its ends are landmarks."""
        for end, is_floor in ((low, strand.rises), (high, not strand.rises)):
            bound = float(strand.back(end))
            if not math.isfinite(end) or not math.isfinite(bound):
                continue
            inwards = 1 if is_floor else -1
            clearance = inwards * (strand.passed[0 if is_floor else 1] - bound)
            if clearance > 0 or (clearance == 0 and is_closed):
                continue
            if not strand.complete or node.output[0] not in self._exposed:
                self._mark(strand, end)
                continue
            if strand.is_computed or not is_closed:
                bound += inwards * max(ROUNDING * (abs(bound) + _offset(strand)), 1e-20)
            numbers = self.numbers[strand.place]
            if is_floor:
                numbers.low = max(numbers.low, bound)
            else:
                numbers.high = min(numbers.high, bound)

    def _function(self, node: NodeProto) -> list[Flow]:
        def apply(strand: Strand, _: float) -> Strand | None:
            if node.op_type in _DOMAINS:
                self._confine(strand, node, *_DOMAINS[node.op_type])
            if node.op_type not in _RISING or _curves(strand) == _MOST_CURVES:
                self.ended(strand, node)
                return None
            return strand._replace(gain=1.0, bias=0.0, curve=Curve(*_RISING[node.op_type], strand), exact=0)

        return [self._paired(self.flow(node), 0, apply)]

    def _power(self, node: NodeProto) -> list[Flow]:
        def confine(strand: Strand, exponent: float) -> None:
            if not exponent.is_integer():
                self._confine(strand, node, 0.0, math.inf, exponent > 0)

        flow = self._paired(self.flow(node), self.constant(node.input[1]), confine)
        return self._unfollowed(node, flow.shape)

    def _project(self, node: NodeProto) -> list[Flow]:
        shape = self.flow(node).shape
        _, width = self.initializers[node.input[1]].dims
        return self._unfollowed(node, shape and (*shape[:-1], width))

    def _linear(self, node: NodeProto) -> list[Flow]:
        """A coefficient tells how much of its feature it takes to move a score by 1, or by its intercept."""
        intercepts = np.abs(field(node, "intercepts").floats or field(node, "rho").floats or [0.0])
        coefficients = np.reshape(field(node, "coefficients").floats, (len(intercepts), -1))
        weights = (np.abs(coefficients) / np.maximum(intercepts, 1)[:, None]).max(axis=0)
        strands = self.picked(self.flow(node), range(len(weights))).strands
        for strand, weight in zip(strands, weights.tolist(), strict=True):
            if strand is not None and strand.table is None and not strand.is_computed and weight:
                self._note_usual(strand, 0.0, 1 / weight)
        return self._unfollowed(node, None)

    def _support_vectors(self, node: NodeProto) -> list[Flow]:
        count = sum(field(node, "vectors_per_class").ints) or field(node, "n_supports").i
        if not count:
            return self._linear(node)
        self._note_examples(self.flow(node), np.reshape(field(node, "support_vectors").floats, (count, -1)))
        return self._unfollowed(node, None)

    def _trees(self, node: NodeProto) -> list[Flow]:
        forest = read_forest(node, self.flow(node))
        splits = np.flatnonzero(forest.modes < LEAF)
        splits = splits[np.argsort(forest.features[splits], kind="stable")]
        features, starts = np.unique(forest.features[splits], return_index=True)
        for feature, nodes in zip(features.tolist(), np.split(splits, starts)[1:], strict=True):
            strand = forest.flow.at(feature)
            if strand is not None and strand.table is None:
                self._note_splits(strand, forest, nodes)
        self.forests.append(forest)
        return []

    def _note_splits(self, strand: Strand, forest: Forest, nodes: NDArray[np.int64]) -> None:
        is_ordering = forest.modes[nodes] < FIRST_CATEGORICAL
        if is_ordering.any():
            self._mark(strand, np.unique(forest.thresholds[nodes[is_ordering]]))
        named = {value for node in nodes[~is_ordering].tolist() for value in forest.values_of(node)}
        if named:  # The categories that no split names go one way together, and one of them stands for all.
            other = min(set(range(len(named) + 1)) - named)
            self.note(strand, [*sorted(named), other], encoded=True)
        self.numbers[strand.place].takes_missing |= forest.takes_missing

    def one_hot(self, node: NodeProto) -> list[Flow]:
        """Follow the categories of a single column further, so that a tree's test of them can be met."""
        (result,) = super().one_hot(node)
        flow = self.flow(node)
        strand = flow.strands[0]
        if strand is None or strand.table is not None or flow.spans or len(flow.strands) > 1:
            return [result]
        values = self.input_values(strand, self.hot_values(node))
        return [result.with_columns([strand._replace(table={value: 1}, default=0) for value in values])]

    def _normalize_text(self, node: NodeProto) -> list[Flow]:
        def normalize(strand: Strand) -> Strand:
            words = self.words[strand.place]
            words.folds_case |= field(node, "case_change_action").s in (b"LOWER", b"UPPER")
            self.note(strand, [word.decode() for word in field(node, "stopwords").strings])
            return strand

        return [self.changed(self.flow(node), normalize)]

    def _tokenize(self, node: NodeProto) -> list[Flow]:
        given = [text.decode() for text in (*field(node, "separators").strings, field(node, "delimiter").s)]
        literal = [text.removeprefix("\\") for text in given if len(text.removeprefix("\\")) == 1]
        separator = next((text for text in literal if not text.isalpha()), " ")
        if field(node, "tokenexp").s == b"." or list(field(node, "separators").strings) == [b""]:
            separator = ""
        flow = self.changed(self.flow(node), lambda strand: strand._replace(separator=separator))
        if len(flow.strands) > 1:
            raise Unreadable
        return [Flow(flow.strands)]

    def _count_words(self, node: NodeProto) -> list[Flow]:
        pool: list[Any] = [word.decode() for word in field(node, "pool_strings").strings]
        pool += field(node, "pool_int64s").ints
        starts = sorted(max(start, 0) for start in field(node, "ngram_counts").ints)
        grams: list[tuple[Any, ...]] = []
        for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
            grams += [tuple(pool[at : at + length]) for at in range(start, min(end, len(pool)), length)]

        def count(strand: Strand) -> None:
            if strand.table is None:
                self.input_values(strand, pool)  # It refuses words of another type.
                self.words[strand.place].grams.update(dict.fromkeys(grams))
                self.words[strand.place].separator = strand.separator

        self.changed(self.flow(node), count)
        return [Flow(shape=(None, max(field(node, "ngram_indexes").ints) + 1))]


def _plus(strand: Strand, number: float) -> Strand | None:
    bias = strand.bias + number
    return strand._replace(bias=bias, exact=0) if math.isfinite(bias) else None


def _times(strand: Strand, number: float) -> Strand | None:
    gain = strand.gain * number
    if not gain or not math.isfinite(gain):
        return None
    return strand._replace(gain=gain, bias=strand.bias * number, exact=0)


def _curves(strand: Strand) -> int:
    return 0 if strand.curve is None else 1 + _curves(strand.curve.argument)


def _offset(strand: Strand) -> float:
    """The size of what the first arithmetic adds to the input, in the input's units."""
    return abs(strand.bias / strand.gain) if strand.curve is None else _offset(strand.curve.argument)
