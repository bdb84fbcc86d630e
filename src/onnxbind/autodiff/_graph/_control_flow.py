"""Adding If, Loop and Scan, whose subgraphs are typed from the values that they are given."""

from collections.abc import Callable, Mapping, Sequence

from onnx import TypeProto, helper

from onnxbind.autodiff._graph import _dims
from onnxbind.autodiff._graph._builder import Builder
from onnxbind.autodiff._graph._inference import innermost_tensor
from onnxbind.autodiff._graph._ir import BOOL, INT64, Node, Size, Type, Value

Build = Callable[..., Sequence[Value]]


def add_control_flow(
    op: Builder, node: Node, builds: Mapping[str, Build], declared: Mapping[str, Sequence[Type]]
) -> Sequence[Value | None]:
    """Add `node` with the subgraphs that `builds` make. `declared` has the types their inputs declare."""
    match node.domain, node.op_type:
        case "", "If":
            return _add_if(op, node, builds["then_branch"], builds["else_branch"])
        case "", "Scan":
            return _add_scan(op, node, builds["body"])
        case "", "Loop":
            return _add_loop(op, node, builds["body"], declared["body"])
        case _:
            node.bodies = {name: op.body(build, declared[name]) for name, build in builds.items()}
            return op.add(node)


def branch(op: Builder, condition: Value, then: Build, otherwise: Build, outputs: int) -> list[Value]:
    """The outputs of `then()` or of `otherwise()`."""
    return _present(_add_if(op, op.new_node("If", [condition], outputs), then, otherwise))


def scan(
    op: Builder, step: Build, states: Sequence[Value], inputs: Sequence[Value], stacked: int
) -> list[Value]:
    """The last states, then `stacked` more outputs, of `step(*states, *slices)` along the first axis."""
    node = op.new_node("Scan", [*states, *inputs], len(states) + stacked)
    node.attributes["num_scan_inputs"] = helper.make_attribute("num_scan_inputs", len(inputs))
    return _present(_add_scan(op, node, step))


def repeat(op: Builder, count: Size, step: Build, states: Sequence[Value], stacked: int = 0) -> list[Value]:
    """The last states, then `stacked` more outputs, of `step(iteration, *states)` run `count` times."""
    inputs = [op.ints([count]).squeeze(0), op.constant(True), *states]
    node = op.new_node("Loop", inputs, len(states) + stacked)
    return _present(_add_loop(op, node, lambda at, going, *values: [going, *step(at, *values)], ()))


def _present(values: Sequence[Value | None]) -> list[Value]:
    return [value for value in values if value is not None]


def _either(first: Type, second: Type) -> Type:
    """What is known of a value that has one of two types."""
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Type(first.dtype or second.dtype, None, _without_shapes(first, second))
    pairs = zip(first.shape, second.shape, strict=True)
    return Type(first.dtype, tuple(one if one == other else _dims.unknown() for one, other in pairs))


def _without_shapes(first: Type, second: Type) -> TypeProto | None:
    if first.container is None or second.container is None:
        return first.container or second.container
    container = TypeProto()
    container.CopyFrom(first.container)
    if first.container != second.container and (tensor := innermost_tensor(container)):
        tensor.ClearField("shape")
    return container


def _add_if(op: Builder, node: Node, then: Build, otherwise: Build) -> Sequence[Value | None]:
    if (condition := node[0].number) is not None:
        return then() if condition else otherwise()
    node.bodies = {"then_branch": op.body(then), "else_branch": op.body(otherwise)}
    pairs = zip(*(body.outputs for body in node.bodies.values()), strict=True)
    return op.add(node, [_either(one.type, other.type) for one, other in pairs])


def _with_axis(kind: Type, axis: int, length: _dims.Dim) -> Type:
    if kind.shape is None:
        return kind
    axis %= len(kind.shape) + 1
    return Type(kind.dtype, (*kind.shape[:axis], length, *kind.shape[axis:]))


def _add_scan(op: Builder, node: Node, build: Build) -> Sequence[Value | None]:
    count = node.attr("num_scan_inputs")
    states, inputs = node.operands[:-count], node.operands[-count:]
    slices, length = [], _dims.unknown()
    for value, axis in zip(inputs, node.attr("scan_input_axes") or [0] * count, strict=True):
        shape = None if value.shape is None else list(value.shape)
        length = shape.pop(axis) if shape else length  # type: ignore[assignment]
        slices.append(Type(value.dtype, None if shape is None else tuple(shape)))
    state_types = [value.type for value in states]
    body = node.bodies["body"] = op.body(build, [*state_types, *slices], active=True)
    stacked = body.outputs[len(states) :]
    axes = node.attr("scan_output_axes") or [0] * len(stacked)
    types = [_with_axis(value.type, axis, length) for value, axis in zip(stacked, axes, strict=True)]
    return op.add(node, [*state_types, *types])


def _add_loop(op: Builder, node: Node, build: Build, declared: Sequence[Type]) -> Sequence[Value | None]:
    counters = [Type(INT64, ()), Type(BOOL, ())]
    for index, stated in enumerate(declared[:2]):
        if stated.shape:
            counters[index] = stated
    states = [value.type for value in node.inputs[2:] if value is not None]
    for index, stated in enumerate(declared[2 : 2 + len(states)]):
        if stated.container is not None and states[index].container is None:
            states[index] = stated  # An optional, given its content.
    loosened: set[tuple[int, int]] = set()
    # A carried value may change its shape. Forget each size that one more iteration does not keep.
    while True:
        body = op.body(build, [*counters, *states], active=True)
        changed = False
        for index, (before, output) in enumerate(zip(states, body.outputs[1:], strict=False)):
            after = output.type
            if before.shape is not None and after.shape is not None and len(before.shape) == len(after.shape):
                pairs = enumerate(zip(before.shape, after.shape, strict=True))
                differing = {(index, axis) for axis, (old, new) in pairs if old != new}
                if differing <= loosened:
                    continue
                loosened |= differing
            merged = _either(before, after)
            changed |= merged != before
            states[index] = merged
        if not changed:
            break
    node.bodies["body"] = body
    for index, kind in enumerate(states):
        if kind.shape:
            dims = [_dims.unknown() if (index, at) in loosened else dim for at, dim in enumerate(kind.shape)]
            states[index] = Type(kind.dtype, tuple(dims))
    length = _dims.unknown()
    stacked = [_with_axis(value.type, 0, length) for value in body.outputs[1 + len(states) :]]
    return op.add(node, [*states, *stacked])


def record_scan(op: Builder, node: Node) -> list[Value]:
    """Make a Scan also output the states that each of its steps began with, stacked."""
    body, count = node.bodies["body"], len(node.inputs) - node.attr("num_scan_inputs")
    build = body.build
    body.build = lambda *inputs: [*build(*inputs), *inputs[:count]]
    body.outputs += body.inputs[:count]
    for name in ("scan_output_axes", "scan_output_directions"):
        if name in node.attributes:
            node.attributes[name] = helper.make_attribute(name, [*node.attr(name), *[0] * count])
    types = [_with_axis(value.type, 0, _dims.unknown()) for value in body.inputs[:count]]
    return _insert_outputs(op, node, len(node.outputs), types)


def record_loop(op: Builder, node: Node) -> dict[int, Value]:
    """Make a Loop also output each tensor that its body takes, at every step, by the input's position.

    One whose shape stays is a matrix with a flat row for each step. Any other is a sequence, which runtimes
    copy at each insertion.
    """
    body = node.bodies["body"]
    build, count = body.build, len(body.inputs)
    tensors = [at for at, value in enumerate(body.inputs) if value.dtype]
    steady = [at for at in tensors if at < 2 or _keeps_shape(node, at)]
    varying = [at for at in tensors if at not in steady]

    def recording(*inputs: Value) -> list[Value]:
        outputs = build(*inputs[:count])
        pasts = zip(varying, inputs[count:], strict=True)
        saved = [op.SequenceInsert(past, inputs[at]) for at, past in pasts]
        rows = [inputs[at].reshape([-1]) for at in steady]
        return [*outputs[: count - 1], *saved, *outputs[count - 1 :], *rows]

    empty = [op.SequenceEmpty(dtype=body.inputs[at].dtype) for at in varying]
    op.scope.nodes.sort(key=lambda other: other.op_type != "SequenceEmpty")  # They must precede the loop.
    node.bodies["body"] = op.body(recording, [value.type for value in [*body.inputs, *empty]], active=True)
    node.inputs += [None] * (count - len(node.inputs)) + empty
    sequences = _insert_outputs(op, node, count - 2, [value.type for value in empty])
    types = [Type(body.inputs[at].dtype, (_dims.unknown(), _dims.unknown())) for at in steady]
    matrices = _insert_outputs(op, node, len(node.outputs), types)
    return dict(zip([*varying, *steady], [*sequences, *matrices], strict=True))


def _keeps_shape(loop: Node, at: int) -> bool:
    first, last = loop[at], loop.outputs[at - 2]
    return last is not None and first.shape is not None and first.shape == last.shape


def _insert_outputs(op: Builder, node: Node, at: int, types: Sequence[Type]) -> list[Value]:
    values = [op.input(f"{node.result.name}/history", kind) for kind in types]
    for value in values:
        value.producer = node
    node.outputs[at:at], node.output_names[at:at] = values, [value.name for value in values]
    return values
