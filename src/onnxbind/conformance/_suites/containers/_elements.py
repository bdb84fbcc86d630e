"""Every element type as a tensor, in a sequence and in an optional; then hard values, and mixtures of kinds.

A binding that misreads and miswrites alike still passes a round trip, so each type also goes one way only
(`constant`, `widen`) and is rearranged on the way (`transpose`, `construct`, `at`).
"""

from collections.abc import Iterator

import numpy as np

from onnxbind.conformance._suites.containers._build import (
    ML_DOMAIN,
    WORDS,
    Array,
    Example,
    build,
    constant,
    first_opset,
    hard_values,
    node,
    strings,
    unchanged,
)
from onnxbind.testdata_loader import Case
from onnxbind.typeinfo import ElementType, OptionalInfo, SequenceInfo, TensorInfo, parse
from onnxbind.values import SparseTensor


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


def mixed_cases() -> Iterator[Case]:
    yield from _strings()
    yield from _integers()
    yield from _structures()
    yield from _mixtures()


def _strings() -> Iterator[Case]:
    text, words = parse("string[n]"), strings(WORDS)
    yield unchanged("string_with_nul", text, [strings(["a\0b", "c\0", "\0", "c"])])
    yield unchanged("string_long", text, [strings(["\u00e9\U0001f600x" * 10_000, "y"])])
    if opset := first_opset("StringConcat", text):
        joined = strings(left + right for left, right in zip(WORDS, WORDS[::-1], strict=True))
        yield build(
            "string_non_ascii_concat",
            [node("StringConcat", "left right", "y")],
            {"left": text, "right": text},
            {"y": text},
            [([words, words[::-1].copy()], [joined])],
            opset=opset,
        )
    if opset := first_opset("Equal", text):
        yield build(
            "string_non_ascii_equal",
            [constant("words", words), node("Equal", "x words", "y")],
            {"x": TensorInfo(ElementType.STRING, words.shape)},
            {"y": TensorInfo(ElementType.BOOL, words.shape)},
            [([words], [np.ones(len(words), bool)]), ([np.roll(words, 1)], [np.zeros(len(words), bool)])],
            opset=opset,
        )


def _integers() -> Iterator[Case]:
    for element in (ElementType.INT32, ElementType.UINT32, ElementType.INT64, ElementType.UINT64):
        vector, values = TensorInfo(element, ["n"]), hard_values(element)
        below_top = values[values < np.iinfo(element.dtype).max]
        yield build(
            f"extreme_{element}_add_one",
            [constant("one", np.ones((), element.dtype)), node("Add", "x one", "y")],
            {"x": vector},
            {"y": vector},
            [([below_top], [np.array([number + 1 for number in below_top.tolist()], element.dtype)])],
        )
        yield build(
            f"extreme_{element}_to_string",
            [node("Cast", "x", "y", to=ElementType.STRING.code)],
            {"x": vector},
            {"y": parse("string[n]")},
            [([values], [strings(map(str, values.tolist()))])],
        )


def _structures() -> Iterator[Case]:
    floats, vector = hard_values(ElementType.FLOAT), parse("float[?]")
    sequence = parse("seq(float[?])")
    nodes = [node("SequenceEmpty", "", "y", dtype=ElementType.FLOAT.code)]
    yield build("sequence_made_empty", nodes, {}, {"y": sequence}, [([], [[]])])
    yield build(
        "sequence_insert_into_empty",
        [node("SequenceInsert", "x item", "y")],
        {"x": sequence, "item": vector},
        {"y": sequence},
        [([[], floats], [[floats]]), ([[floats], floats[:2]], [[floats, floats[:2]]])],
    )
    ranks = [floats[0, ...], floats, floats[:6].reshape(1, 2, 3)]
    yield unchanged("sequence_of_mixed_ranks", parse("seq(float[])"), [ranks])
    many = [np.full(index % 3, index, np.float32) for index in range(300)]
    yield unchanged("sequence_long", sequence, [many])
    nested = [[floats, floats[:1]], [], [floats]]
    yield unchanged("sequence_of_sequences", parse("seq(seq(float[?]))"), [nested])
    yield unchanged("sequence_of_optionals", parse("seq(optional(float[?]))"), [[floats, None, floats[:0]]])
    deep = floats[:12].reshape(1, 2, 1, 3, 1, 1, 2, 1)
    yield unchanged("tensor_rank8", TensorInfo(ElementType.FLOAT, deep.shape), [deep])
    sparse = SparseTensor(floats[:2], np.array([1, 10], np.int64), (3, 4))
    yield unchanged("sparse_tensor_float", parse("sparse_tensor(float[3,4])"), [sparse])


def _mixtures() -> Iterator[Case]:
    words, floats = strings(WORDS), hard_values(ElementType.FLOAT)
    scalars = [np.array(index, np.int64) for index in range(12)]
    yield build(  # Sorted as text, input_10.pb comes before input_2.pb.
        "twelve_inputs",
        [node("Identity", f"x{11 - index}", f"y{index}") for index in range(12)],
        {f"x{index}": parse("int64") for index in range(12)},
        {f"y{index}": parse("int64") for index in range(12)},
        [(scalars, scalars[::-1])],
    )
    name = "\u5165\u529b/0:0"
    vector = parse("float[n]")
    nodes = [node("Identity", name, "class")]
    calls = [([floats], [floats])]
    yield build("names_that_are_no_identifiers", nodes, {name: vector}, {"class": vector}, calls)
    # onnxruntime's binding has one route for types that numpy lacks, and another for strings and containers.
    for element in (ElementType.BFLOAT16, ElementType.FLOAT8E4M3FN, ElementType.INT4):
        exotic, values = TensorInfo(element, ["n"]), hard_values(element)
        if (opset := first_opset("Identity", exotic)) is None:
            continue
        types = [exotic, parse("string[m]"), parse("seq(float[?])"), parse("optional(float[?])")]
        given = [[values, words, [floats, floats[:1]], floats], [values[:1], words[:0], [], None]]
        yield build(
            f"mixed_{element}_with_containers",
            [node("Identity", f"x{index}", f"y{index}") for index in range(len(types))],
            {f"x{index}": info for index, info in enumerate(types)},
            {f"y{index}": info for index, info in enumerate(types)},
            [(call, call) for call in given],
            opset=opset,
        )
        zip_map = node("ZipMap", "scores", "maps", domain=ML_DOMAIN, classlabels_strings=["b", "a"])
        yield build(
            f"mixed_{element}_with_maps",
            [node("Identity", "x", "y"), zip_map],
            {"x": exotic, "scores": parse("float[1,2]")},
            {"y": exotic, "maps": parse("seq(map(string, float))")},
            [([values, np.array([[0.25, 0.75]], np.float32)], [values, [{"b": 0.25, "a": 0.75}]])],
            opset=opset,
        )
