"""Sequences and optionals, which are seen through to the tensors that they were made from."""

import numpy as np

from onnxbind.autodiff._graph import INT64, Builder, Gradients, Node, Size, Value, expansion, repeat, rule


def _members(sequence: Value) -> list[Value] | None:
    """The tensors in a sequence, if their number is known before running."""
    if node := sequence.made_by("SequenceConstruct", "SequenceEmpty"):
        return node.operands
    if node := sequence.made_by("SplitToSequence"):
        count = _piece_count(node)
        if not isinstance(count, int):
            return None
        return [_piece(node, node[0].op.ints([at])) for at in range(count)]
    node = sequence.made_by("SequenceInsert", "SequenceErase")
    if node is None or (members := _members(node[0])) is None:
        return None
    inserts = node.op_type == "SequenceInsert"
    position = node.get(2 if inserts else 1)
    if position is not None and not position.integers:
        return None
    at = position.integers[0] if position and position.integers else len(members) - (not inserts)
    at += len(members) if at < 0 else 0
    return [*members[:at], node[1], *members[at:]] if inserts else [*members[:at], *members[at + 1 :]]


def _piece_count(split: Node) -> Size:
    size, lengths = split[0].size(split.attr("axis")), split.get(1)
    if lengths is None:
        return size
    if lengths.rank:
        return lengths.size(0)
    length: Size = lengths.integers[0] if lengths.integers else lengths.cast(INT64).unsqueeze(0)
    return (size + length - 1) // length


def _piece(split: Node, at: Value) -> Value:
    """Piece number `at`, an int64[1], of a SplitToSequence."""
    x, axis, lengths = split[0], split.attr("axis"), split.get(1)
    op = x.op
    if lengths is None:
        return op.Gather(x, at if split.attr("keepdims") else at.squeeze(0), axis=axis)
    lengths = lengths.cast(INT64)
    if lengths.rank:
        end = op.Gather(op.CumSum(lengths, np.int64(0)), at)
        return x.slice(axis, end - op.Gather(lengths, at), end)
    if at.number is None or at.number < 0:
        at = op.Mod(at, op.ints([_piece_count(split)]))
    start = at * lengths
    return x.slice(axis, start, start + lengths)


@expansion("SequenceAt")
def sequence_at(op: Builder, node: Node) -> Value | None:
    sequence, position = node.operands
    if split := sequence.made_by("SplitToSequence"):
        return _piece(split, position.cast(INT64).reshape([1]))
    members = _members(sequence)
    if members is None or not position.integers or not -len(members) <= position.integers[0] < len(members):
        return None
    return members[position.integers[0]]


@rule("ConcatFromSequence")
def concat_of_unknown_count(op: Builder, node: Node, dy: Value) -> Gradients:
    """The gradient is a sequence too. Only a Loop that collected the tensors can take it further."""
    sequence, axis = node[0], node.attr("axis")
    if node.attr("new_axis"):
        return op.SplitToSequence(dy, axis=axis, keepdims=0)

    def measure(at: Value, lengths: Value) -> list[Value]:
        return [op.Concat(lengths, op.Gather(op.Shape(op.SequenceAt(sequence, at)), [axis]), axis=0)]

    [lengths] = repeat(op, op.SequenceLength(sequence).unsqueeze(0), measure, [op.ints([])])
    return op.SplitToSequence(dy, lengths, axis=axis)


@expansion("ConcatFromSequence")
def concat_from_sequence(op: Builder, node: Node) -> Value | None:
    members, axis = _members(node[0]), node.attr("axis")
    if not members:
        return None
    if node.attr("new_axis"):
        members = [value.unsqueeze(axis) for value in members]
    return op.Concat(*members, axis=axis)


@expansion("OptionalGetElement")
def optional_get_element(op: Builder, node: Node) -> Value | None:
    wrapped = node[0].made_by("Optional")
    if wrapped:
        return wrapped.get(0)
    return node[0] if node[0].dtype else None
