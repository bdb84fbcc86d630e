"""The functions that list a struct's members, with their types and constraints, for the helpers."""

from onnxbind.bindings._checks import CategoryCheck, Check, RangeCheck, SizeCheck
from onnxbind.bindings._code import Code, between, call, flat
from onnxbind.bindings._cpp._spelling import STYLE, braces, item, literal
from onnxbind.bindings._description import BoundField
from onnxbind.bindings._helpers import Helpers
from onnxbind.bindings._names import Identifiers
from onnxbind.typeinfo import ElementType, MapInfo, SequenceInfo, TensorInfo, fixed_size, levels
from onnxbind.values import innermost


class Visitors:
    """`rules` are the constants that the functions refer to."""

    def __init__(self, members: Identifiers, helpers: Helpers) -> None:
        self._members = members
        self._helpers = helpers
        self._rule_names: dict[str, str] = {}
        self.rules: list[Code] = []

    def each_field(self, parameter: str, fields: list[BoundField]) -> str:
        """`parameter` is the struct's type."""
        if not fields:
            return f"template <class Visit>\nvoid each_field({parameter}&, Visit) {{}}\n"
        visits = [between("", self._visit(field), ";") for field in fields]
        head = f"template <class Visit>\nvoid each_field({parameter}& values, Visit visit) {{\n"
        return f"{head}{STYLE.block(visits, 2)}}}\n"

    def _visit(self, field: BoundField) -> Code:
        tensor = innermost(field.info)
        assert tensor is not None
        # As in a session, an item's declared shape is not enforced: exporters get it wrong.
        is_item = any(isinstance(level, SequenceInfo | MapInfo) for level in levels(field.info))
        tensor = TensorInfo(tensor.element_type, None if is_item else tensor.shape)
        sizes = [fixed_size(dim) for dim in tensor.shape or ()]
        shape = braces("-1" if size is None else str(size) for size in sizes)
        declared = braces([literal(field.name), literal(str(tensor)), shape])
        rules = [self._rule_name(check, tensor.element_type) for check in field.checks]
        for level in levels(field.info):
            if rules and isinstance(level, MapInfo):
                self._helpers.use("map_rules")
                self._use_shown(level.key_type)
        return call("visit", declared, f"values.{self._members[field]}", *rules)

    def _rule_name(self, check: Check, element: ElementType) -> str:
        kind, arguments = self._rule(check, element)
        self._helpers.use(kind.partition("<")[0])
        values = braces([literal(check.expected), *arguments])
        text = kind + flat(values)
        if text not in self._rule_names:
            self._rule_names[text] = f"kRule{len(self.rules) + 1}"
            self.rules.append(between(f"inline const {kind} {self._rule_names[text]}", values, ";"))
        return self._rule_names[text]

    def _rule(self, check: Check, element: ElementType) -> tuple[str, list[Code]]:
        if isinstance(check, SizeCheck):
            return "Sized", [str(number) for number in check[1:]]
        self._use_shown(element)
        compared = _compared_as(element)
        if isinstance(check, RangeCheck):
            return f"Within<{compared}>", [item(check.low), item(check.high)]
        assert isinstance(check, CategoryCheck)
        known = braces(item(float(each) if element.is_floating else each) for each in check.categories)
        if check.column is not None:
            return f"InColumn<{compared}>", [str(check.column), known]
        return "OneOfTexts" if element is ElementType.STRING else f"OneOf<{compared}>", [known]

    def _use_shown(self, element: ElementType) -> None:
        if element is ElementType.STRING:
            self._helpers.use("shown_string")
        else:
            self._helpers.use("shown_float" if element.is_floating else "shown")
        if element in (ElementType.FLOAT16, ElementType.BFLOAT16):
            self._helpers.use(f"plain_{element}")


def _compared_as(element: ElementType) -> str:
    if element is ElementType.STRING:
        return "std::string_view"
    if element.is_floating:
        return "double"
    return "std::uint64_t" if element is ElementType.UINT64 else "std::int64_t"
