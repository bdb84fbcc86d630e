"""From recipes and schemas to cases."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import ModelProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from onnxbind.conformance._suites.variants import _families  # noqa: F401  (registers them)
from onnxbind.conformance._suites.variants._core import (
    RECIPES,
    Draw,
    LeftOpen,
    Recipe,
    element_types,
    is_float,
    is_integer,
    kinds_for,
)
from onnxbind.testdata_loader import Case
from onnxbind.typeinfo import (
    ElementType,
    OptionalInfo,
    SequenceInfo,
    TensorInfo,
    TypeInfo,
    from_proto,
    without_optional,
)
from onnxbind.values import integer_range

_OLDEST_OPSET = 7
_OLDEST_IR = 4  # From it on, an initializer need not be an input.
_MOST_ATTEMPTS = 12
# How many cases a version has for each element type, before its recipe's weight.
_CASES = {"float": 14, "int64": 5, "double": 3, "int32": 3, "float16": 3, "string": 2, "bool": 2}


def operators() -> list[str]:
    """Those that have a recipe, and that the installed onnx knows."""
    return sorted(name for name in RECIPES if _versions(name))


def _versions(op_type: str) -> list[defs.OpSchema]:
    schemas = {}
    for opset in range(_OLDEST_OPSET, defs.onnx_opset_version() + 1):
        with contextlib.suppress(defs.SchemaError):
            schema = defs.get_schema(op_type, opset)
            schemas[schema.since_version] = schema
    return [schema for schema in schemas.values() if not schema.deprecated]


def variant_cases(op_type: str) -> Iterator[Case]:
    """A case depends only on its operator, version, type and number, so others can come and go."""
    recipe = RECIPES[op_type]
    for schema in _versions(op_type):
        types = _varied_types(schema, recipe)
        for element_type in types:
            kinds = kinds_for(element_type, recipe.kinds)
            is_main = element_type is types[0] and ElementType.FLOAT not in types
            count = _CASES["float"] if is_main else _CASES.get(str(element_type), 1)
            count = max(count * (recipe.weight if count > 1 else 1), len(kinds))
            for number in range(count):
                # Each kind comes once, and then every other case is plain.
                place = number if number < len(kinds) else number // 2 % len(kinds) * (number % 2)
                if case := _case(recipe, schema, element_type, kinds[place], number):
                    yield case


def _varied_types(schema: defs.OpSchema, recipe: Recipe) -> list[ElementType]:
    parameters = [each.type_param_str for each in schema.type_constraints]
    formals = (*schema.inputs, *schema.outputs)
    first = next((each.type_str for each in formals if each.type_str in parameters), None)
    parameter = recipe.varied if recipe.varied in parameters else first
    return [ElementType.STRING] if parameter is None else element_types(schema, parameter)


def _case(
    recipe: Recipe, schema: defs.OpSchema, element_type: ElementType, kind: str, number: int
) -> Case | None:
    stem = f"test_variants_{schema.name.lower()}_v{schema.since_version}_{element_type}"
    for attempt in range(_MOST_ATTEMPTS):
        draw = Draw(schema, element_type, kind, f"{stem} {number} {attempt}")
        with (
            contextlib.suppress(LeftOpen),
            warnings.catch_warnings(action="ignore"),
            np.errstate(all="ignore"),
        ):
            results = recipe.draw(draw)
            model, feeds = _model(draw, len(results) if isinstance(results, tuple) else 1)
            outputs = _declare_outputs(model, results if isinstance(results, tuple) else (results,))
            name = "_".join([stem, kind, *draw.words, str(number)])
            return Case.in_memory(name, model, [(feeds, outputs)], rtol=draw.rtol, atol=draw.atol)
    return None


def _type_of(value: Any, draw: Draw) -> TypeInfo:
    """A recipe gives an optional as a tuple of at most one item."""
    if isinstance(value, tuple):
        return OptionalInfo(_type_of(value[0], draw) if value else TensorInfo(draw.element_type, (2,)))
    if isinstance(value, list):
        return SequenceInfo(TensorInfo(draw.element_type))
    return TensorInfo(ElementType.from_dtype(value.dtype), value.shape)


def _model(draw: Draw, output_count: int) -> tuple[ModelProto, dict[str, Any]]:
    values = {f"x{index}": draw.inputs[index] for index in sorted(draw.inputs)}
    tensors = [name for name in list(values)[1:] if isinstance(values[name], np.ndarray)]
    constants = tensors if tensors and draw.flag("const", 0.4) else []
    feeds = {name: value for name, value in values.items() if name not in constants}
    outputs = [f"y{index}" for index in range(output_count)]
    node = helper.make_node(draw.op_type, draw.input_names(), outputs)
    for name, value in sorted(draw.attributes.items()):
        kind: Any = draw.schema.attributes[name].type.value  # type: ignore[attr-defined]
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    graph = helper.make_graph(
        [node],
        draw.op_type,
        [helper.make_value_info(name, _type_of(value, draw).to_proto()) for name, value in feeds.items()],
        [helper.make_value_info(name, TypeProto()) for name in outputs],
        [numpy_helper.from_array(values[name], name) for name in constants],
    )
    opsets = [helper.make_opsetid("", max(draw.version, _OLDEST_OPSET))]
    ir_version = max(helper.find_min_ir_version_for(opsets), _OLDEST_IR)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="onnxbind")
    return model, {name: next(iter(v), None) if isinstance(v, tuple) else v for name, v in feeds.items()}


def _declare_outputs(model: ModelProto, results: tuple[Any, ...]) -> dict[str, Any]:
    """The results in their own types. ONNX's inference must accept the node, and agree on their shapes."""
    try:
        inferred = shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph.output
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        raise LeftOpen from error
    outputs = {}
    for declared, found, result in zip(model.graph.output, inferred, results, strict=True):
        info = from_proto(found.type) if found.type.WhichOneof("value") else None
        present = without_optional(info)
        if isinstance(present, SequenceInfo) and isinstance(present.element, TensorInfo):
            item_type = present.element.element_type.dtype
            result = None if result is None else [_narrowed(each, item_type) for each in result]
        elif result is not None:
            dtype = present.element_type.dtype if isinstance(present, TensorInfo) else None
            result = _narrowed(result, dtype)
            _require_shape(getattr(present, "shape", None), result.shape)
            if not isinstance(info, OptionalInfo):
                info = TensorInfo(ElementType.from_dtype(result.dtype), result.shape)
        assert info is not None
        declared.type.CopyFrom(info.to_proto())
        outputs[declared.name] = result
    return outputs


def _require_shape(inferred: Any, shape: tuple[int, ...]) -> None:
    if inferred is None:
        return
    sizes = zip(inferred, shape, strict=False)
    if len(inferred) != len(shape) or any(isinstance(dim, int) and dim != size for dim, size in sizes):
        raise LeftOpen


def _narrowed(result: Any, dtype: np.dtype[Any] | None) -> Any:
    """An exact result, rounded once. One that overflows is left open."""
    array = np.asarray(result, object if dtype is not None and dtype.hasobject else None)
    if dtype is None or array.dtype == dtype:
        return array.copy()
    if is_integer(dtype):
        least, most = integer_range(ElementType.from_dtype(dtype))
        if not all(least <= item <= most for item in array.ravel().tolist()):
            raise LeftOpen
        return np.array([int(item) for item in array.ravel().tolist()], dtype).reshape(array.shape)
    narrow = (array.astype(np.float64) if array.dtype.hasobject else array).astype(dtype)
    if is_float(dtype) and (np.isfinite(array.astype(float)) != np.isfinite(narrow.astype(float))).any():
        raise LeftOpen
    return narrow
