"""The nodes that build a sequence or an optional from its tensors, and those that take one apart.

onnxruntime copies a sequence's list of items for each SequenceInsert, so a loop that builds a long one takes
quadratic time. A sequence is therefore taken apart in blocks, and built by SplitToSequence where that can do
it. No operator joins two sequences, so blocks are no help in building.
"""

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from onnxbind.graphs._containers._builder import BoundaryBuilder, Obstacle
from onnxbind.graphs._inline import find_schema
from onnxbind.typeinfo import ElementType, OptionalInfo, SequenceInfo, TensorInfo, TypeInfo, fixed_size

_FIRST_WITH_AXES_AS_INPUT = 18
_SPLITTABLE = ("float", "float16", "double", "int32", "int64", "bool", "string")  # In onnxruntime 1.32.

_CONSTANTS = """
    zero = Constant<value = int64[1] {0}>()
    one = Constant<value = int64[1] {1}>()
    minus_one = Constant<value = int64[1] {-1}>()
    scalar = Constant<value = int64[0] {}>()
"""

# `fitting` is `values`, or an error if `shapes` gives another number of elements.
_MEASURE = """measure (values, shapes) => (fitting, sizes) {
    $constants
    factors = Abs(shapes)
    sizes = $product_of_each_row
    total = ReduceSum(sizes)
    length = Shape(values)
    fits = Equal(total, length)
    invalid = Constant<value = int64[1] {-2}>()
    target = Where(fits, minus_one, invalid)
    [shapes_must_fit_values] fitting = Reshape(values, target)
}"""

# In opset 13, Reshape cannot make an empty tensor: it reads a size of 0 as "the same".
_INSERT_EACH = """insert_each (values, shapes, sizes) => (items) {
    $constants
    length = Shape(sizes)
    count = Reshape(length, scalar)
    none = SequenceEmpty<dtype = $code>()
    items, last = Loop(count, "", none, zero) <body = each (
        int64 index, bool going, seq($element[]) earlier, int64[1] start
    ) => (on, more, end) {
        on = Identity(going)
        row = Gather(shapes, index)
        is_axis = Greater(row, minus_one)
        shape = Compress<axis = 0>(row, is_axis)
        size = Gather(sizes, index)
        end = Add(start, size)
        is_empty = Equal(size, zero)
        item = If(is_empty) <
            then_branch = empty () => (nothing) {
                blank = Constant<value = $element {$blank}>()
                nothing = Expand(blank, shape)
            },
            else_branch = filled () => (shaped) {
                flat = Slice(values, start, end)
                shaped = Reshape(flat, shape)
            }
        >
        more = SequenceInsert(earlier, item)
    }>
}"""

# `can_split` says that there is an element, and that the items have a first axis and agree in all the others.
_CLASSIFY = """classify (values, shapes) => (can_split, are_scalars, lengths, joined_shape) {
    $constants
    end = Constant<value = int64[1] {9223372036854775807}>()
    first_column = Slice(shapes, zero, one, one)
    lengths = Reshape(first_column, minus_one)
    tails = Slice(shapes, one, end, one)
    first_tail = Slice(tails, zero, one)
    unlike = Sub(tails, first_tail)
    flat_unlike = Reshape(unlike, minus_one)
    is_scalar = Equal(lengths, minus_one)
    scalars = Cast<to = 7>(is_scalar)
    length = Shape(values)
    has_no_element = Equal(length, zero)
    no_element = Cast<to = 7>(has_no_element)
    objections = Concat<axis = 0>(flat_unlike, scalars, no_element)
    weights = Abs(objections)
    weight = ReduceSum(weights)
    can_split = Equal(weight, zero)
    scalar_count = ReduceSum(scalars)
    count = Shape(lengths)
    are_scalars = Equal(scalar_count, count)
    tail = Reshape(first_tail, minus_one)
    is_axis = Greater(tail, minus_one)
    sizes = Compress<axis = 0>(tail, is_axis)
    joined_shape = Concat<axis = 0>(minus_one, sizes)
}"""

# The first loop finds the highest rank. The lists of blocks start with an empty one, for an empty sequence.
_FLATTEN = """flatten (items) => (values, shapes) {
    $constants
    count = SequenceLength(items)
    width = Loop(count, "", one) <body = ranks (int64 index, bool going, int64[1] so_far) => (on, highest) {
        on = Identity(going)
        item = SequenceAt(items, index)
        shape = Shape(item)
        rank = Shape(shape)
        is_higher = Greater(rank, so_far)
        highest = Where(is_higher, rank, so_far)
    }>
    padding = ConstantOfShape<value = int64[1] {-1}>(width)
    block = Constant<value = int64 {128}>()
    almost_a_block = Constant<value = int64 {127}>()
    rounded_up = Add(count, almost_a_block)
    block_count = Div(rounded_up, block)
    no_values = Constant<value = $element[0] {}>()
    first_values = SequenceConstruct(no_values)
    first_rows = SequenceConstruct(scalar)
    all_values, all_rows = Loop(block_count, "", first_values, first_rows) <body = blocks (
        int64 number, bool outer_going, seq($element[]) values_so_far, seq(int64[]) rows_so_far
    ) => (outer_on, more_values, more_rows) {
        outer_on = Identity(outer_going)
        start = Mul(number, block)
        left = Sub(count, start)
        is_last = Less(left, block)
        length = Where(is_last, left, block)
        flats, rows = Loop(length, "", first_values) <body = each (
            int64 step, bool inner_going, seq($element[]) earlier
        ) => (inner_on, more, row) {
            inner_on = Identity(inner_going)
            position = Add(start, step)
            tensor = SequenceAt(items, position)
            flat = Reshape(tensor, minus_one)
            more = SequenceInsert(earlier, flat)
            sizes = Shape(tensor)
            padded = Concat<axis = 0>(sizes, padding)
            row = Slice(padded, zero, width)
        }>
        block_values = ConcatFromSequence<axis = 0>(flats)
        block_rows = Reshape(rows, minus_one)
        more_values = SequenceInsert(values_so_far, block_values)
        more_rows = SequenceInsert(rows_so_far, block_rows)
    }>
    values = ConcatFromSequence<axis = 0>(all_values)
    flat_shapes = ConcatFromSequence<axis = 0>(all_rows)
    matrix_shape = Concat<axis = 0>(minus_one, width)
    shapes = Reshape(flat_shapes, matrix_shape)
}"""


def built(op: BoundaryBuilder, info: TypeInfo, tensors: Mapping[str, str]) -> str:
    """The sequence or the optional that `tensors` stand for."""
    if not isinstance(info, OptionalInfo):
        return _sequence(op, info, tensors)
    if "item" in tensors:
        count = op("Gather", op("Shape", tensors["item"]), op.constant(0))
        is_present = op("Greater", count, op.constant(0))
        before = op.take()
        value = op("Squeeze", tensors["item"], op.constant([0]))
    else:
        is_present = tensors["present"]
        before = op.take()
        value = _sequence(op, info.element, tensors)
        if isinstance(info.element, TensorInfo):
            value = op("SequenceAt", value, op.constant(0))
    present = _branch(op, op("Optional", value))
    absent = _branch(op, op("Optional", type=info.element.to_proto()))
    op.nodes = before
    return op("If", is_present, then_branch=present, else_branch=absent)


def taken_apart(op: BoundaryBuilder, info: TypeInfo, name: str) -> dict[str, str]:
    """The tensors that stand for the sequence or the optional `name`, by role."""
    if not isinstance(info, OptionalInfo):
        values, shapes = op.expand(_FLATTEN, name, **_texts(op, info))
        return {"values": values, "shapes": shapes}
    item = _item_type(info.element)
    is_tensor = isinstance(info.element, TensorInfo)
    is_present = op("OptionalHasElement", name)
    before = op.take()
    value = op("OptionalGetElement", name)
    if is_tensor and item.shape is not None:
        present = _branch(op, op("Unsqueeze", value, op.constant([0])))
        nothing = np.empty([0, *(fixed_size(dim) or 0 for dim in item.shape)])
        absent = _branch(op, op.constant(nothing, item.element_type.dtype))
        op.nodes = before
        return {"item": op("If", is_present, then_branch=present, else_branch=absent)}
    present = _branch(op, op("SequenceConstruct", value) if is_tensor else value)
    absent = _branch(op, op("SequenceEmpty", dtype=item.element_type.code))
    op.nodes = before
    items = op("If", is_present, then_branch=present, else_branch=absent)
    flag = op("Reshape", is_present, op.constant([1]))
    return taken_apart(op, SequenceInfo(item), items) | {"present": flag}


def _sequence(op: BoundaryBuilder, info: TypeInfo, tensors: Mapping[str, str]) -> str:
    texts = _texts(op, info)
    shapes = tensors["shapes"]
    product = "ReduceProd<keepdims = 0>(factors, one)"
    if op.opset < _FIRST_WITH_AXES_AS_INPUT:
        product = "ReduceProd<keepdims = 0, axes = [1]>(factors)"
    values, sizes = op.expand(_MEASURE, tensors["values"], shapes, product_of_each_row=product, **texts)
    if texts["element"] not in _SPLITTABLE:
        return op.expand(_INSERT_EACH, values, shapes, sizes, **texts)[0]
    can_split, are_scalars, lengths, joined_shape = op.expand(_CLASSIFY, values, shapes, **texts)
    before = op.take()
    split = _branch(op, op("SplitToSequence", op("Reshape", values, joined_shape), lengths))
    scalars = _branch(op, op("SplitToSequence", values, keepdims=0))
    inserted = _branch(op, op.expand(_INSERT_EACH, values, shapes, sizes, **texts)[0])
    others = _branch(op, op("If", are_scalars, then_branch=scalars, else_branch=inserted))
    op.nodes = before
    return op("If", can_split, then_branch=split, else_branch=others)


def _branch(op: BoundaryBuilder, result: str) -> GraphProto:
    """The nodes that `op` has collected, as a branch of an If."""
    return helper.make_graph(op.take(), "branch", [], [ValueInfoProto(name=result)])


def _item_type(info: TypeInfo) -> TensorInfo:
    item = info.element if isinstance(info, SequenceInfo) else info
    assert isinstance(item, TensorInfo)
    return item


def _texts(op: BoundaryBuilder, info: TypeInfo) -> dict[str, object]:
    """The words that the functions above leave open."""
    element = _item_type(info).element_type
    schema = find_schema("SequenceInsert", "", op.opset)
    if schema is None or f"tensor({element})" not in schema.type_constraints[0].allowed_type_strs:
        raise Obstacle(f"SequenceInsert takes no {element} at opset {op.opset}")
    blank = "0, 0" if element.is_complex else "0"
    if element is ElementType.STRING:
        blank = '""'
    return {"constants": _CONSTANTS, "element": str(element), "code": element.code, "blank": blank}
