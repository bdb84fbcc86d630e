"""The categories and keys that a graph's encoders know, for each column of its inputs."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import attrs

from onnxbind._protos import GraphProto, NodeProto
from onnxbind.typeinfo._elements import BY_CODE
from onnxbind.typeinfo._forward import ForwardTracer, Rule, Unreadable
from onnxbind.typeinfo._nodes import field
from onnxbind.typeinfo._strands import MISSING, Flow, InputPlace, Strand

ENCODERS = ("OneHotEncoder", "LabelEncoder", "CategoryMapper", "DictVectorizer")

_DEFAULTS = {"strings": "_Unused", "int64s": -1, "floats": -0.0}


@attrs.define
class Categories:
    """The values that a graph names for one column.

    Attributes:
        known: Those values, in the graph's order.
        encoded: Whether an encoder reads the column. Otherwise they are only compared with, or replaced.
        accepted: If an encoder fails on unknown values, those on which none fails.
        refused: The values that an encoder turns into one on which the graph fails.
        proven: Whether the graph is sure to fail on any other text or whole number.
        fractions: Whether the input holds floats, which may be rounded to an accepted value.
        open: Whether the column is also read in a way that tells unknown values apart.
    """

    known: dict[Any, None] = attrs.field(factory=dict)
    encoded: bool = False
    accepted: set[Any] | None = None
    refused: set[Any] = attrs.field(factory=set)
    proven: bool = True
    fractions: bool = False
    open: bool = False

    @property
    def is_closed(self) -> bool:
        """Whether the known values are all that is worth giving."""
        return self.accepted is not None or (self.encoded and not self.open)

    @property
    def is_enforced(self) -> bool:
        return self.accepted is not None and self.proven

    @property
    def is_strict(self) -> bool:
        return self.is_enforced and not self.fractions

    @property
    def values(self) -> list[Any]:
        usable = (value for value in self.known if self.accepted is None or value in self.accepted)
        return [value for value in usable if value is not MISSING and value not in self.refused]


class EncoderTracer(ForwardTracer):
    """After `trace`, it has the `categories` of each place and the `keys` of each map."""

    def __init__(self, graph: GraphProto) -> None:
        super().__init__(graph)
        self.categories: defaultdict[InputPlace, Categories] = defaultdict(Categories)
        self.keys: dict[str, dict[Any, None]] = {}

    def rules(self) -> dict[str, Rule]:
        return super().rules() | {
            "CategoryMapper": self._map_categories,
            "DictVectorizer": self._vectorize_map,
            "Equal": self._equal,
            "Imputer": self._impute,
            "IsNaN": lambda node: self._tested(self.flow(node), MISSING),
            "LabelEncoder": self._encode_labels,
            "Not": self._negate,
            "OneHotEncoder": self.one_hot,
            "Where": self._where,
        }

    def ended(self, strand: Strand, node: NodeProto | None) -> None:
        if strand.table is None:
            self.categories[strand.place].open = True

    def input_values(self, strand: Strand, values: Iterable[Any]) -> list[Any]:
        """The input's values for which a strand without a table has these values."""
        found = [MISSING if value != value else value for value in values]
        self.spend(len(found))
        expected = str if self.is_text(strand.place) else (int, float)
        if not all(isinstance(value, expected) for value in found):
            raise Unreadable
        if strand.is_computed:
            return [value if value is MISSING else round(float(strand.back(value)), 6) for value in found]
        return found

    def note(self, strand: Strand, values: Iterable[Any], *, encoded: bool = False) -> list[Any]:
        """Note values that a node names, and give them as the input has them."""
        found = self.input_values(strand, values)
        categories = self.categories[strand.place]
        categories.known.update(dict.fromkeys(found))
        categories.encoded |= encoded
        return found

    def _looked_up(self, strand: Strand, table: dict[Any, Any], default: Any, *, encoded: bool) -> Strand:
        if strand.table is not None:
            self.spend(len(strand.table))
            joined = {key: table.get(value, default) for key, value in strand.table.items()}
            return strand._replace(table=joined, default=table.get(strand.default, default))
        keys = self.note(strand, table, encoded=encoded)
        return strand._replace(table=dict(zip(keys, table.values(), strict=True)), default=default)

    def _encoded(self, node: NodeProto, keys: list[Any], values: list[Any], default: Any) -> list[Flow]:
        table = dict(zip(keys, values, strict=True))
        if not table or len(table) != len(keys):
            raise Unreadable
        flow = self.flow(node)
        return [self.changed(flow, lambda strand: self._looked_up(strand, table, default, encoded=True))]

    def _listed(self, node: NodeProto, name: str) -> list[Any]:
        """The texts or numbers of an attribute that is a list or a tensor."""
        found = field(node, name)
        if found.HasField("t"):
            return list(self.array_of(found.t).ravel().tolist())
        return [text.decode() for text in found.strings] or list(found.ints) or list(found.floats)

    def _default(self, node: NodeProto, kind: str) -> Any:
        given = field(node, f"default_{kind[:-1]}")
        if not given.name:
            return _DEFAULTS[kind]
        return {"strings": given.s.decode(), "int64s": given.i, "floats": given.f}[kind]

    def _encode_labels(self, node: NodeProto) -> list[Flow]:
        if field(node, "classes_strings").name:  # The operator's first version.
            texts = self._listed(node, "classes_strings")
            return self._either_way(node, texts, list(range(len(texts))))
        named = {each.name.partition("_")[0]: each.name for each in node.attribute}
        values = self._listed(node, named["values"])
        kind = {str: "strings", int: "int64s", float: "floats"}[type(values[0])]
        default = self._listed(node, "default_tensor") or [self._default(node, kind)]
        return self._encoded(node, self._listed(node, named["keys"]), values, default[0])

    def _map_categories(self, node: NodeProto) -> list[Flow]:
        return self._either_way(node, self._listed(node, "cats_strings"), self._listed(node, "cats_int64s"))

    def _either_way(self, node: NodeProto, texts: list[str], codes: list[int]) -> list[Flow]:
        """An encoder that gives codes for texts, and texts for codes."""
        strand = self.flow(node).strands[0]
        if strand is None:
            raise Unreadable
        takes_text = self.is_text(strand.place) if strand.table is None else isinstance(strand.default, str)
        if takes_text:
            return self._encoded(node, texts, codes, self._default(node, "int64s"))
        return self._encoded(node, codes, texts, self._default(node, "strings"))

    def hot_values(self, node: NodeProto) -> list[Any]:
        return self._listed(node, "cats_int64s") or self._listed(node, "cats_strings")

    def one_hot(self, node: NodeProto) -> list[Flow]:
        flow = self.flow(node)
        values = self.hot_values(node)
        is_strict = bool(field(node, "zeros").name) and field(node, "zeros").i == 0
        self.spend(len(flow.strands))
        for strand in flow.strands:
            if strand is not None and strand.table is None:
                self.note(strand, values, encoded=True)
            if strand is not None and is_strict:
                self._require(strand, values)
        return [Flow(shape=None if flow.shape is None else (*flow.shape, len(values)))]

    def _require(self, strand: Strand, values: list[Any]) -> None:
        """Note that the graph fails unless the strand has one of these values."""
        categories = self.categories[strand.place]
        if strand.table is None:
            accepted = set(self.input_values(strand, values))
        else:
            self.spend(len(strand.table) + len(values))
            allowed = set(values)
            accepted = {key for key, value in strand.table.items() if _as_category(value) in allowed}
            if _as_category(strand.default) in allowed:
                refused = strand.table.keys() - accepted
                categories.refused |= refused
                categories.proven &= not refused or _is_sure(strand, refused)
                return
        accepted |= strand.spared
        # An imputer or encoder of the whole input has named some of a column's values.
        categories.known.update(dict.fromkeys(sorted(accepted.difference(categories.known), key=str)))
        categories.accepted = accepted if categories.accepted is None else accepted & categories.accepted
        categories.proven &= _is_sure(strand, accepted)
        categories.fractions = BY_CODE[self.element_type(strand.place)].is_floating

    def _vectorize_map(self, node: NodeProto) -> list[Flow]:
        name = self.before(node.input[0], "Identity")
        keys = self._listed(node, "string_vocabulary") or self._listed(node, "int64_vocabulary")
        if not self.inputs[name].type.HasField("map_type"):
            raise Unreadable
        self.keys.setdefault(name, {}).update(dict.fromkeys(keys))
        return [Flow(shape=(1, None)).with_columns([Strand(InputPlace(name, key)) for key in keys])]

    def _spare(self, strand: Strand, values: list[Any]) -> Strand:
        """The strand after these values of the input were replaced."""
        self.spend(len(strand.spared) + len(values))
        return strand._replace(spared=strand.spared.union(values))

    def _impute(self, node: NodeProto) -> list[Flow]:
        replaced: float = field(node, "replaced_value_float").f
        if field(node, "imputed_value_int64s").name:
            replaced = field(node, "replaced_value_int64").i

        def impute(strand: Strand) -> Strand | None:
            return self._spare(strand, self.note(strand, [replaced])) if strand.table is None else None

        return [self.changed(self.flow(node), impute)]

    def _tested(self, flow: Flow, value: Any) -> list[Flow]:
        table = {value: True}
        return [self.changed(flow, lambda strand: self._looked_up(strand, table, False, encoded=False))]

    def _equal(self, node: NodeProto) -> list[Flow]:
        tested = int(self.is_constant(node.input[0]))
        return self._tested(self.flow(node, tested), self.constant(node.input[1 - tested]).item())

    def _negate(self, node: NodeProto) -> list[Flow]:
        def negate(strand: Strand) -> Strand:
            if strand.table is None:
                raise Unreadable
            return self._looked_up(strand, {False: True}, False, encoded=False)

        return [self.changed(self.flow(node), negate)]

    def _where(self, node: NodeProto) -> list[Flow]:
        """An imputer made of a test and a Where: it replaces the few values that the test names."""
        tests = self.flow(node)
        first = tests.strands[0]
        if first is None or first.table is None:
            raise Unreadable
        kept = 1 if first.default else 2
        flow = self.flow(node, kept)
        if (flow.shape, flow.spans) != (tests.shape, tests.spans):
            raise Unreadable
        self.spend(len(flow.strands))
        strands = []
        for test, strand in zip(tests.strands, flow.strands, strict=True):
            if test is None or test.table is None or test.default != first.default:
                raise Unreadable
            if strand is None or strand.table is not None or strand.place != test.place:
                raise Unreadable
            replaced = [key for key, result in test.table.items() if result != test.default]
            spared = self._spare(strand, [*replaced, *test.spared])
            complete = strand.complete and test.complete
            strands.append(spared._replace(exact=min(strand.exact, test.exact), complete=complete))
        self.end(node.input[3 - kept], node)
        return [flow._replace(strands=tuple(strands))]


def _is_sure(strand: Strand, values: set[Any]) -> bool:
    """Whether each element of the place arrives, and no other whole number arrives as one of `values`."""
    largest = max((abs(value) for value in values - {MISSING} if not isinstance(value, str)), default=0)
    return strand.complete and largest < strand.exact


def _as_category(value: Any) -> Any:
    """OneHotEncoder cuts off a float's fraction."""
    return int(value) if isinstance(value, float) else value
