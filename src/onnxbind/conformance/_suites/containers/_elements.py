"""Every element type as a tensor, in a sequence and in an optional.

A binding that misreads and miswrites alike still passes a round trip, so each type also goes one way only
(`constant`, `widen`) and is rearranged on the way (`transpose`, `construct`, `at`).
"""

from collections.abc import Iterator

import numpy as np

from onnxbind.conformance._suites.containers._build import (
    Array,
    Example,
    build,
    constant,
    first_opset,
    hard_values,
    node,
    unchanged,
)
from onnxbind.testdata_loader import Case
from onnxbind.typeinfo import ElementType, OptionalInfo, SequenceInfo, TensorInfo


def element_cases() -> Iterator[Case]:
    for element in ElementType:
        vector = TensorInfo(element, [None])
        # The opset that brought the type, whose IR version a model without nodes needs too.
        opset = first_opset("Identity", vector) or first_opset("Cast", vector)
        if opset is not None:
            values = hard_values(element)
            yield from _tensors(element, values, opset)
            yield from _sequences(element, values, opset)
            yield from _optionals(element, values, opset)


def _tensors(element: ElementType, values: Array, opset: int) -> Iterator[Case]:
    name, vector = f"tensor_{element}", TensorInfo(element, ["n"])
    yield unchanged(name, vector, [values, values[:2]], opset=opset)
    yield unchanged(f"{name}_rank0", TensorInfo(element, []), [values[0, ...], values[1, ...]], opset=opset)
    empties = [values[:0].reshape(shape) for shape in ((0, 3), (2, 0))]
    yield unchanged(f"{name}_empty", TensorInfo(element, ["rows", "columns"]), empties, opset=opset)
    if needed := first_opset("Constant", vector):
        outputs = {"y": TensorInfo(element, values.shape)}
        yield build(f"{name}_constant", [constant("y", values)], {}, outputs, [([], [values])], opset=needed)
    if needed := first_opset("Transpose", vector):
        matrix = values[:15].reshape(3, 5)
        yield build(
            f"{name}_transpose",
            [node("Transpose", "x", "y", perm=[1, 0])],
            {"x": TensorInfo(element, [3, 5])},
            {"y": TensorInfo(element, [5, 3])},
            [([matrix], [matrix.T.copy()])],
            opset=needed,
        )
    if not element.is_native and (needed := first_opset("Cast", vector)):
        with np.errstate(invalid="ignore"):
            wide = values.astype(np.float32)
        # A processor may flush what is subnormal as a float.
        normal = np.isfinite(wide) & ((wide == 0) | (np.abs(wide) >= np.finfo(np.float32).smallest_normal))
        yield build(
            f"{name}_widen",
            [node("Cast", "x", "y", to=ElementType.FLOAT.code)],
            {"x": vector},
            {"y": TensorInfo(ElementType.FLOAT, ["n"])},
            [([values[normal]], [wide[normal]])],
            opset=needed,
        )


def _sequences(element: ElementType, values: Array, opset: int) -> Iterator[Case]:
    name, vector = f"sequence_{element}", TensorInfo(element, [None])
    sequence = SequenceInfo(vector)
    items = [values, values[:0], values[3:6]]
    yield unchanged(name, sequence, [items, items[2:]], opset=opset)
    yield unchanged(f"{name}_empty", sequence, [[]], opset=opset)
    scalars = [values[index, ...] for index in range(3)]
    yield unchanged(f"{name}_rank0", SequenceInfo(TensorInfo(element, [])), [scalars], opset=opset)
    if needed := first_opset("SequenceConstruct", sequence):
        nodes = [node("SequenceConstruct", "c a b", "y")]
        calls: list[Example] = [(items, [[items[2], items[0], items[1]]])]
        inputs = dict.fromkeys("abc", vector)
        yield build(f"{name}_construct", nodes, inputs, {"y": sequence}, calls, opset=needed)
    if needed := first_opset("SequenceAt", sequence):
        index = TensorInfo(ElementType.INT64, [])
        yield build(
            f"{name}_at",
            [node("SequenceAt", "x position", "y"), node("SequenceLength", "x", "length")],
            {"x": sequence, "position": index},
            {"y": vector, "length": index},
            [([items, np.array(at, np.int64)], [items[at], np.array(3, np.int64)]) for at in (0, 1, -1)],
            opset=needed,
        )


def _optionals(element: ElementType, values: Array, opset: int) -> Iterator[Case]:
    name, vector = f"optional_{element}", TensorInfo(element, [None])
    optional = OptionalInfo(vector)
    yield unchanged(name, optional, [values, values[:0]], opset=opset)
    yield unchanged(f"{name}_absent", optional, [None], opset=opset)
    # Absent, empty and holding an empty tensor are three values, and all are false in Python.
    sequences = [[values, values[:1]], None, [], [values[:0]]]
    yield unchanged(f"{name}_sequence", OptionalInfo(SequenceInfo(vector)), sequences, opset=opset)
    if needed := first_opset("Optional", optional):
        nodes = [node("Optional", "x", "some"), node("Optional", "", "none", type=vector.to_proto())]
        outputs = {"some": optional, "none": optional}
        yield build(f"{name}_wrap", nodes, {"x": vector}, outputs, [([values], [values, None])], opset=needed)
    if needed := first_opset("OptionalGetElement", optional):
        yield build(
            f"{name}_unwrap",
            [node("OptionalGetElement", "x", "y"), node("OptionalHasElement", "other", "present")],
            {"x": optional, "other": optional},
            {"y": vector, "present": TensorInfo(ElementType.BOOL, [])},
            [([values, None], [values, np.array(False)]), ([values, values[:0]], [values, np.array(True)])],
            opset=needed,
        )
