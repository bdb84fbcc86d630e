"""The TypeScript type of each ONNX type, and the code that checks a value of it."""

from collections import Counter
from collections.abc import Mapping

from onnxbind.bindings._checks import CategoryCheck, Check, RangeCheck, SizeCheck
from onnxbind.bindings._code import Code, between, call, flat
from onnxbind.bindings._description import BoundField, Description
from onnxbind.bindings._helpers import Helpers
from onnxbind.bindings._typescript._spelling import STYLE, array, key, literal, number, record
from onnxbind.typeinfo import (
    ElementType,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    TensorInfo,
    TypeInfo,
    dim_text,
    fixed_size,
    levels,
)
from onnxbind.values import is_container, tensor_types

_ARRAYS = {
    ElementType.FLOAT: "Float32Array",
    ElementType.DOUBLE: "Float64Array",
    ElementType.FLOAT16: "Float16Data",
    ElementType.INT8: "Int8Array",
    ElementType.INT16: "Int16Array",
    ElementType.INT32: "Int32Array",
    ElementType.INT64: "BigInt64Array",
    ElementType.UINT8: "Uint8Array",
    ElementType.UINT16: "Uint16Array",
    ElementType.UINT32: "Uint32Array",
    ElementType.UINT64: "BigUint64Array",
    ElementType.BOOL: "Uint8Array",
    ElementType.STRING: "string[]",
}
_BIG = (ElementType.INT64, ElementType.UINT64)
_FEWEST_SHARING = 3  # A type that so many values have gets a name, if it is long.
_LONG = 30


def require_carried(field: BoundField, description: Description) -> None:
    """Refuse a field that onnxruntime-web or onnxruntime-node cannot take or give."""
    if "\0" in field.name or (field.name == "__proto__" and field.side == "output"):
        raise field.refusal(
            "onnxruntime's JavaScript packages lose that name; change it with `edit --rename`"
        )
    if field.info is None:
        raise field.refusal("TypeScript needs its type; declare it with `edit --type`")
    *outer, inner = levels(field.info)
    if not isinstance(inner, TensorInfo):
        raise field.refusal("onnxruntime's JavaScript packages carry only dense tensors")
    if inner.element_type not in _ARRAYS:
        raise field.refusal(
            f"onnxruntime-node has no {inner.element_type} tensors, which TypeScript would need"
        )
    if is_container(field.info) and not tensor_types(field.info):
        raise field.refusal("TypeScript needs its tensors-only form, and this nesting has none")
    is_in_map = bool(outer) and isinstance(outer[-1], MapInfo)
    is_odd = inner.element_type in (ElementType.BOOL, ElementType.FLOAT16)
    if is_in_map and (is_odd or description.has_map_of_tensors(field)):
        raise field.refusal("a map in TypeScript holds single numbers or texts")


def interface(name: str, comment: str, fields: list[BoundField]) -> str:
    if not fields:
        return f"{STYLE.comment(comment)}export type {name} = Record<string, never>;\n"
    members = []
    for field in fields:
        mark = "?" if field.side == "input" and field.may_be_absent else ""
        spelt = field.name if field.name == "__proto__" else key(field.name)
        members.append(STYLE.comment(field.summary, 2))
        members.append(f"  {spelt}{mark}: {_annotation(field.info, is_input=field.side == 'input')};\n")
    return f"{STYLE.comment(comment)}export interface {name} {{\n{''.join(members)}}}\n"


def _annotation(info: TypeInfo | None, *, is_input: bool) -> str:
    match info:
        case OptionalInfo(element):
            return f"{_annotation(element, is_input=is_input)} | undefined"
        case SequenceInfo(element):
            return f"{'readonly ' if is_input else ''}{_annotation(element, is_input=is_input)}[]"
        case MapInfo(key_type, TensorInfo(element_type)):
            return f"{'Readonly' if is_input else ''}Map<{_plain(key_type)}, {_plain(element_type)}>"
    assert isinstance(info, TensorInfo)
    is_list = is_input and info.element_type is ElementType.STRING
    return f"Tensor<{'readonly ' if is_list else ''}{_ARRAYS[info.element_type]}>"


def _plain(element: ElementType) -> str:
    if element is ElementType.STRING:
        return "string"
    return "bigint" if element in _BIG else "number"


class Tables:
    """The constants at the end of a module, which hold its types as values."""

    def __init__(self, helpers: Helpers) -> None:
        self._helpers = helpers
        self._statements: list[str] = []
        self._names: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def text(self) -> str:
        return "\n".join(self._statements)

    def define(self, name: str, code: Code, comment: str = "", after: str = "") -> str:
        statement = STYLE.laid_out(between(f"const {name} = ", code, f"{after};"))
        self._statements.append((STYLE.comment(comment) if comment else "") + statement)
        return name

    def shared(self, stem: str, code: Code, annotation: str = "") -> str:
        """The name of a constant that holds `code`. Equal code gets one name."""
        text = flat(code)
        if text not in self._names:
            self._counts[stem] += 1
            self._names[text] = f"{stem}_{self._counts[stem]}"
            self.define(self._names[text] + annotation, code)
        return self._names[text]

    def of_types(self, name: str, comment: str, types: Mapping[str, Code]) -> str:
        counts = Counter(map(flat, types.values()))
        entries = {}
        for each, code in types.items():
            is_common = counts[flat(code)] >= _FEWEST_SHARING and len(flat(code)) >= _LONG
            entries[each] = self.shared("TYPE", code) if is_common else code
        return self.define(name, record(entries), comment)

    def element(self, element: ElementType, *, is_checked: bool = False) -> str:
        has_check = is_checked and element in (ElementType.BOOL, ElementType.STRING)
        return self._helpers.use(f"{element.name}_INPUT" if has_check else element.name)

    def tensor(self, info: TypeInfo | None, *, is_checked: bool = False) -> Code:
        assert isinstance(info, TensorInfo)
        element = self.element(info.element_type, is_checked=is_checked)
        if info.shape is None:
            return call("tensorType", element, literal(str(info)))
        return call(self._helpers.use("tensor"), element, *map(_dim, info.shape))

    def checked(self, field: BoundField) -> Code:
        """The type that checks an input, with its constraints."""
        return self._checked(field.info, field.checks, is_item=False)

    def _checked(self, info: TypeInfo | None, checks: list[Check], *, is_item: bool) -> Code:
        use = self._helpers.use
        match info:
            case OptionalInfo(element):
                return call(use("optional"), self._checked(element, checks, is_item=is_item))
            case SequenceInfo(element):
                return call(use("sequence"), literal(str(info)), self._checked(element, checks, is_item=True))
            case MapInfo(key_type, value):
                keys = self.element(key_type, is_checked=True)
                return call(use("map"), literal(str(info)), keys, self._checked(value, checks, is_item=True))
        assert isinstance(info, TensorInfo)
        if is_item:  # As in a session, its declared shape is not enforced: exporters get it wrong.
            code: Code = call(
                "tensorType", self.element(info.element_type, is_checked=True), literal(str(info))
            )
        else:
            code = self.tensor(info, is_checked=True)
        if not checks:
            return code
        return call(use("constrained"), code, *(self._check(each, info.element_type) for each in checks))

    def _check(self, check: Check, element: ElementType) -> Code:
        use = self._helpers.use
        is_big = element in _BIG
        expected = literal(check.expected)
        match check:
            case SizeCheck(_, axis, low, high, step):
                return call(use("sized"), expected, *map(str, (axis, low, high, step)))
            case RangeCheck(_, least, most):
                ends = [number(end, is_big=is_big) for end in (least, most)]
                code = call(use("within"), expected, *ends, self._shown(element))
            case CategoryCheck(_, categories, column):
                known = self.shared("CATEGORIES", array(categories, is_big=is_big)) if categories else "[]"
                if column is None:
                    code = call(use("oneOf"), expected, known, self._shown(element))
                else:
                    code = call(use("inColumn"), expected, str(column), known, self._shown(element))
        return call(use("asNumbers"), code) if element is ElementType.FLOAT16 else code

    def _shown(self, element: ElementType) -> str:
        if element in (ElementType.DOUBLE, ElementType.FLOAT16):
            return self._helpers.use("shownDouble")
        if element.is_floating:
            return self._helpers.use("shownFloat")
        return self._helpers.use("shown") if element is ElementType.STRING else "String"


def _dim(dim: int | str | None) -> str:
    """A fixed size, or any other as its type spells it."""
    if fixed_size(dim) is not None:
        return str(dim)
    return literal(dim_text(dim))
