"""The parts that cases of the `containers` suite are made of: models at the lowest opset, and hard values."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from onnx import NodeProto, defs, helper, numpy_helper

from onnxbind.testdata_loader import Case
from onnxbind.typeinfo import ElementType, OptionalInfo, SequenceInfo, TensorInfo, TypeInfo, float_facts
from onnxbind.values import integer_range

Array: TypeAlias = np.ndarray[Any, Any]
Example: TypeAlias = tuple[list[Any], list[Any]]

# The first in which OptionalHasElement takes an input that is left out. Later ones are used only at need.
BASE_OPSET = 18
ML_DOMAIN = "ai.onnx.ml"

# Written as escapes so that no editor normalises them: the 6th and 7th look alike and must stay distinct.
WORDS = (
    "plain",
    "",
    "\u65e5\u672c\u8a9e",
    "\U0001f600\U0001f1ef\U0001f1f5",
    "\u05e9\u05dc\u05d5\u05dd",
    "caf\u00e9",
    "cafe\u0301",
    " spaces ",
    "line\r\nbreak\ttab",
    "\"quotes\" 'and' back\\slash",
    "\ufeffmark",
    "None",
    "007",
)


def build(
    name: str,
    nodes: Sequence[NodeProto],
    inputs: Mapping[str, TypeInfo],
    outputs: Mapping[str, TypeInfo],
    calls: Iterable[Example],
    *,
    opset: int = BASE_OPSET,
) -> Case:
    """The case `test_containers_<name>`. Each call is a list of inputs and a list of outputs."""
    name = f"test_containers_{name}"
    takes, gives = (
        [helper.make_value_info(value, info.to_proto()) for value, info in side.items()]
        for side in (inputs, outputs)
    )
    imports = [helper.make_opsetid("", opset)]
    if any(node.domain == ML_DOMAIN for node in nodes):
        imports.append(helper.make_opsetid(ML_DOMAIN, 1))
    model = helper.make_model(
        helper.make_graph(nodes, name, takes, gives),
        opset_imports=imports,
        ir_version=helper.find_min_ir_version_for(imports),
        producer_name="onnxbind",
    )
    return Case.in_memory(name, model, calls, rtol=0.0, atol=0.0)


def unchanged(name: str, info: TypeInfo, values: Iterable[Any], *, opset: int = BASE_OPSET) -> Case:
    """A case that gives back its input: through Identity if that takes the type, else with no node at all."""
    calls = [([value], [value]) for value in values]
    if (needed := first_opset("Identity", info)) is None:
        return build(name, [], {"x": info}, {"x": info}, calls, opset=opset)
    return build(name, [node("Identity", "x", "y")], {"x": info}, {"y": info}, calls, opset=needed)


def node(operator: str, inputs: str, outputs: str, **attributes: Any) -> NodeProto:
    """A node whose input and output names are parted by spaces."""
    return helper.make_node(operator, inputs.split(), outputs.split(), **attributes)


def constant(output: str, value: Array) -> NodeProto:
    return node("Constant", "", output, value=numpy_helper.from_array(value))


def first_opset(operator: str, info: TypeInfo) -> int | None:
    """The lowest opset, from `BASE_OPSET` on, in which `operator` takes or gives a value of this type."""
    return _first_opsets(operator).get(_schema_text(info))


@cache
def _first_opsets(operator: str) -> dict[str, int]:
    first: dict[str, int] = {}
    for opset in range(BASE_OPSET, defs.onnx_opset_version() + 1):
        if defs.has(operator, opset):
            for constraint in defs.get_schema(operator, opset).type_constraints:
                for text in constraint.allowed_type_strs:
                    first.setdefault(text, opset)
    return first


def _schema_text(info: TypeInfo) -> str:
    if isinstance(info, TensorInfo):
        return f"tensor({info.element_type})"
    if isinstance(info, SequenceInfo | OptionalInfo):
        return f"{'seq' if isinstance(info, SequenceInfo) else 'optional'}({_schema_text(info.element)})"
    return str(info)


def strings(items: Iterable[str]) -> Array:
    return np.array(list(items), dtype=object)


def hard_values(element: ElementType) -> Array:
    """An odd number of values, at least 15: every one of a type of up to 8 bits, else the extremes."""
    values = _distinct_values(element)
    # An odd count leaves the last byte of a packed type part empty.
    return np.resize(values, max(len(values) | 1, 15))


def _distinct_values(element: ElementType) -> Array:
    if element.bits is None:
        return strings(WORDS)
    if element is ElementType.BOOL:
        return np.array([True, False, False, True, True, True, False])
    if element.is_integer:
        low, high = integer_range(element)
        if element.bits <= 8:
            return np.arange(low, high + 1).astype(element.dtype)
        # Just past what the types hold that a careless binding goes through: floats and narrower integers.
        edges = [sign * (2**bits + 1) for bits in (7, 8, 15, 16, 24, 31, 32, 53, 63) for sign in (1, -1)]
        numbers = [high, low, 1, high - 1, low + 1, -1, 0, *edges]
        return np.array([number for number in numbers if low <= number <= high], element.dtype)
    if element.is_complex:
        parts = _distinct_values(ElementType.FLOAT if element.bits == 64 else ElementType.DOUBLE)
        parts = parts[np.isfinite(parts)]
        return np.stack([parts, parts[::-1]], axis=1).view(element.dtype).ravel()
    if element.bits <= 8:
        return np.arange(2**element.bits, dtype=np.uint8)[::-1].copy().view(element.dtype)
    info = float_facts(element)
    largest, tiny, least = float(info.max), float(info.smallest_normal), float(info.smallest_subnormal)
    ordinary = [1 / 3, -1.5, 0.0, -0.0, 1 + float(info.eps)]
    extreme = [largest, -largest, tiny, least, np.inf, -np.inf, np.nan]
    return np.array(ordinary + extreme).astype(element.dtype)
