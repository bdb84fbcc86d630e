"""What the axes of a model's state are for: which one counts time, and which one holds the rows of a batch.

The axis that counts time has three forms. A cache grows, so it starts empty. A convolution's window has one
size from the start, as an empty one would lose the first frames. Anything else has no known first size.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

from onnxbind._protos import GraphProto, NodeProto
from onnxbind.graphs._axes import BROADCASTING, AxisIndex, Step, ValueAxis, Walk
from onnxbind.graphs._roles import (
    RECURRENT,
    InputRoles,
    is_attention,
    recurrent_batch_axis,
    sounds_like_batch,
    state_places,
)
from onnxbind.graphs._walk import computed_from
from onnxbind.typeinfo import (
    Dim,
    Moving,
    NameHint,
    TypeInfo,
    attribute,
    fixed_size,
    is_anonymous,
    is_op,
    operand,
    parse_expression,
)

Place: TypeAlias = tuple[str, int]  # An input, and one of its axes.
_LONG = 100_000  # A length that no declared window reaches.


class Length(NamedTuple):
    """The axis along which a state counts time.

    Attributes:
        first_size: Its size at the start, if the graph shows that.
        keeps_all: Whether it grows without a limit.
    """

    axis: int
    first_size: int | None
    keeps_all: bool = False


class StateAxes:
    """Answers about the inputs of a model, from its `outline`. Each is worked out once."""

    def __init__(self, graph: GraphProto, inputs: Mapping[str, TypeInfo | None]) -> None:
        self.index = AxisIndex(graph)
        self.roles = InputRoles(self.index, inputs)
        self._meeting: dict[Place, set[ValueAxis]] = {}
        self._lengths: dict[tuple[str, str], Length | None] = {}

    def length(self, name: str, output: str, next_dims: Sequence[Dim]) -> Length | None:
        """The free axis that counts time in the state `name`, whose next value is `output`."""
        if (name, output) not in self._lengths:
            self._lengths[name, output] = next(self._possible_lengths(name, output, next_dims), None)
        return self._lengths[name, output]

    def _possible_lengths(self, name: str, output: str, next_dims: Sequence[Dim]) -> Iterator[Length]:
        dims = self.roles.shape(name)
        free = [axis for axis, dim in enumerate(dims) if fixed_size(dim) is None]
        walks = {axis: self.index.follow([self._start((name, axis))], self._unmixed) for axis in free}
        timed = [axis for axis in free if any(map(_is_time, walks[axis].steps))]
        lengths = (self._as_length((name, axis), walks[axis], output) for axis in timed)
        yield from (length for length in lengths if length.first_size is not None)
        for axis, later in enumerate(next_dims):
            if axis in free and _is_longer(later, dims[axis]):
                yield Length(axis, 0, keeps_all=True)
        named = self.roles.growing_axis(name)
        if named is not None and self._gains_elements(name, output):  # The name only picks the axis.
            yield Length(named.value, 0, keeps_all=True)
        yield from (Length(axis, None) for axis in timed)
        if named is not None:
            yield Length(named.value, None)

    def _gains_elements(self, name: str, output: str) -> bool:
        """Whether `output` is all of `name` and more, in whatever shape."""
        moved = self.index.after(name, *Moving.KEEP_ELEMENTS)
        readers = [node for value in moved for node in self.index.readers(value)]
        joined = [node.output[0] for node in readers if is_op(node, "Concat")]
        return any(output in self.index.after(value, *Moving.KEEP_ELEMENTS, "Concat") for value in joined)

    def batch(self, names: Iterable[str]) -> Place | None:
        """The input and the axis that give a call's batch size."""
        places = [(name, axis) for name in names for axis in range(len(self.roles.shape(name)))]
        for place in places:
            if self._is_rows(place):
                return place
        for place in places:
            if NameHint.BATCH.fits(str(self._dim(place))):
                return place
        places = [place for place in places if self._start(place) not in self._time_axes]
        for place in places:
            if sounds_like_batch(self._dim(place)):
                return place
        widths = [(name, axis) for name, axis in places if 0 < axis == len(self.roles.shape(name)) - 1]
        for place in places:
            if place not in widths and not any(self.are_tied(width, place) for width in widths):
                return place
        return None

    def is_sure_batch(self, place: Place) -> bool:
        """Whether more than a letter speaks for a call's batch axis. The `n` of `[rows, n]` is a length."""
        return place[1] == 0 or self._is_rows(place) or NameHint.BATCH.fits(str(self._dim(place)))

    def has_rival(self, batch: Place, name: str, axes: Sequence[int]) -> bool:
        """Whether a feed's second axis could be the rows of the state `name` as well as its first.

        Without names, `[time, batch, width]` looks like `[batch, time, width]`.
        """
        feed, axis = batch
        dims = self.roles.shape(feed)
        if axis != 0 or len(dims) < 3 or self._is_rows(batch) or sounds_like_batch(dims[0]):
            return False
        if (
            fixed_size(dims[1]) not in (None, fixed_size(dims[0]))
            or self._start((feed, 1)) in self._time_axes
        ):
            return NameHint.TIME.fits(str(dims[0]))
        return not NameHint.TIME.fits(str(dims[1])) and any(
            self.are_tied((name, at), (feed, 1)) for at in axes
        )

    def rows(self, name: str, axes: Sequence[int], batch: Place | None) -> int | None:
        """Which of `axes` holds the rows of the input `name`. `batch` is the axis of the feeds that does."""
        for axis in axes:
            if self._is_rows((name, axis)):
                return axis
        tied = [axis for axis in axes if batch is not None and self.are_tied((name, axis), batch)]
        if tied:
            return tied[0]
        return next((axis for axis in axes if NameHint.BATCH.fits(str(self._dim((name, axis))))), None)

    def are_tied(self, first: Place, second: Place) -> bool:
        """Whether two axes of inputs have one name, or become one axis of some value.

        It takes a walk for each `second`.
        """
        dim = self._dim(first)
        if isinstance(dim, str) and not is_anonymous(dim) and dim == self._dim(second):
            return True
        if 1 in (dim, self._dim(second)):  # It is broadcast over whatever it meets.
            return False
        if second not in self._meeting:
            reached = self.index.follow([self._start(second)], self._same_size).axes
            self._meeting[second] = {*reached, *self._sources(reached)}
        return self._start(first) in self._meeting[second]

    def _dim(self, place: Place) -> Dim:
        name, axis = place
        return self.roles.shape(name)[axis]

    @cached_property
    def _whole(self) -> Walk:
        """One walk from all axes of all inputs, as one from each would cross a deep graph many times."""
        places = [(name, axis) for name in self.roles.inputs for axis in range(len(self.roles.shape(name)))]
        return self.index.follow(map(self._start, places), self._same_size)

    def _sources(self, ends: Iterable[ValueAxis]) -> set[ValueAxis]:
        return {step.axis for step in self._whole.leading_to(ends)}

    def _reaching(self, test: Callable[[Step], bool]) -> set[ValueAxis]:
        """The axes that come, in the end, to a step that passes `test`."""
        ends = {step.axis for step in filter(test, self._whole.steps)}
        return ends | self._sources(ends)

    @cached_property
    def _row_axes(self) -> set[ValueAxis]:
        return self._reaching(_is_rows)

    @cached_property
    def _time_axes(self) -> set[ValueAxis]:
        return self._reaching(_is_time)

    def _start(self, place: Place) -> ValueAxis:
        name, axis = place
        return ValueAxis(name, axis, len(self.roles.shape(name)))

    def _onward(self, step: Step) -> list[ValueAxis]:
        """As the index has it, and through the operators that have state."""
        node = step.node
        places = state_places(node)
        if _is_rows(step):  # No value has this name. The rows of the node's operands meet in it.
            return [ValueAxis(f"rows of {node.output}", 0, 1)]
        if is_op(node, *RECURRENT):
            return []
        if step.operand in places and places[step.operand] < len(node.output):
            return [step.axis._replace(value=node.output[places[step.operand]])]
        return self.index.onward(step)

    def _same_size(self, step: Step) -> list[ValueAxis]:
        """As `_onward`, but not past a join or a cut. A Pad is taken to leave rows alone."""
        is_resized = _joins(step) or (self._cuts(step) and step.node.op_type != "Pad")
        return [] if is_resized else self._onward(step)

    def _unmixed(self, step: Step) -> list[ValueAxis]:
        """As `_onward`, but only while the values are still the state's own."""
        node = step.node
        is_mixed = is_op(node, *BROADCASTING) and len(self._data.intersection(node.input)) > 1
        if is_op(node, "MatMul", "Gemm", "Conv") or (is_mixed and node.op_type != "Where"):
            return []
        return self._onward(step)

    def _is_rows(self, place: Place) -> bool:
        return self._start(place) in self._row_axes

    def _as_length(self, place: Place, walk: Walk, output: str) -> Length:
        axis = place[1]
        for node, _, _ in filter(_is_time, walk.steps):
            if attribute(node, "sliding_window_cache"):
                return Length(axis, attribute(node, "local_window_size"))
            if node.op_type == "CausalConvWithState":
                history = self._history(node, 0, attribute(node, "dilation", 1))
                return Length(axis, attribute(node, "state_length") or history)
        leading = walk.leading_to(each for each in walk.axes if each.value == output)
        joins = list(filter(_joins, leading))
        cuts = list(filter(self._cuts, leading))
        if joins and not cuts:
            return Length(axis, 0, keeps_all=True)
        tails = set(map(self._tail, cuts))
        tail = tails.pop() if len(tails) == 1 else None
        convolutions = self._convolutions(self._start(place))
        if convolutions:
            return Length(axis, tail or self._widest_history(convolutions))
        if tail and any(self._is_attended(step.node) for step in joins):
            # Attention would take zeros for tokens, so its window fills up from empty.
            return Length(axis, 0)
        return Length(axis, None)

    def _cuts(self, step: Step) -> bool:
        """Whether a node may give the axis another size, other than by a join."""
        node, _, axis = step
        if is_op(node, "Split"):
            return bool(attribute(node, "axis", 0) % axis.rank == axis.place)
        if is_op(node, "Slice"):
            bounds = self._bounds(step)
            return bounds is None or bounds.start != 0 or bounds.stop < _LONG or bounds.step != 1
        return is_op(node, "Pad")

    def _bounds(self, step: Step) -> range | None:
        """What a Slice takes of the axis; None if that is computed."""
        node, _, axis = step
        starts = self.index.numbers(node, 1, "starts")
        listed = self.index.numbers(node, 3, "axes")
        if listed is None or not (listed or starts):
            return None
        places = [each % axis.rank for each in listed] or list(range(len(starts or ())))
        if axis.place not in places:
            return range(_LONG)
        at = places.index(axis.place)
        ends = self.index.numbers(node, 2, "ends")
        strides = self.index.numbers(node, 4, "steps")
        if not starts or not ends or strides is None:
            return None
        return range(starts[at], ends[at], strides[at] if strides else 1)

    def _tail(self, cut: Step) -> int | None:
        """`k`, if the cut is `[-k:]`."""
        bounds = self._bounds(cut) if is_op(cut.node, "Slice") else None
        if bounds is None or bounds.step != 1 or not 0 < -bounds.start <= bounds.stop:
            return None
        return -bounds.start

    def _convolutions(self, start: ValueAxis) -> list[Step]:
        """The Conv nodes that slide along the whole of an axis, once something has been joined to it."""

        def uncut(step: Step) -> list[ValueAxis]:
            return [] if self._cuts(step) else self._unmixed(step)

        joins = filter(_joins, self.index.follow([start], uncut).steps)
        steps = self.index.follow([axis for join in joins for axis in uncut(join)], uncut).steps
        return [
            step for step in steps if is_op(step.node, "Conv") and step.operand == 0 and step.axis.place > 1
        ]

    def _widest_history(self, convolutions: Iterable[Step]) -> int | None:
        sizes = []
        for node, _, axis in convolutions:
            at = axis.place - 2
            ones = [1] * axis.rank
            is_padded = any(attribute(node, "pads", [])[at :: axis.rank - 2])
            is_padded = is_padded or attribute(node, "auto_pad", b"").startswith(b"SAME")
            size = self._history(node, at, attribute(node, "dilations", ones)[at])
            if size is None or is_padded or attribute(node, "strides", ones)[at] != 1:
                return None
            sizes.append(size)
        return max(sizes)

    def _history(self, convolution: NodeProto, at: int, dilation: int) -> int | None:
        """How many earlier frames a convolution reads along its spatial axis `at`."""
        kernel = self.index.shapes.get(operand(convolution, 1), [])[2:]
        size = kernel[at] if at < len(kernel) else None
        return (size - 1) * dilation if isinstance(size, int) else None

    def _is_attended(self, join: NodeProto) -> bool:
        """Whether attention reads the join: an operator of its own, or a product with other data."""
        moved = self.index.after(join.output[0], *Moving.KEEP_ELEMENTS, *Moving.REPEATS, "Mul")
        readers = [join, *(node for value in moved for node in self.index.readers(value))]
        products = [node for node in readers if is_op(node, "MatMul", "Einsum")]
        return any(map(is_attention, readers)) or any(self._data.issuperset(node.input) for node in products)

    @cached_property
    def _data(self) -> set[str]:
        return computed_from(self.index.graph, self.roles.inputs)


def _is_rows(step: Step) -> bool:
    """Whether an operator that has state takes the axis as its batch."""
    node, _, axis = step
    places = state_places(node)
    if not places or (step.operand != 0 and step.operand not in places):
        return False
    if is_op(node, *RECURRENT):
        return axis.place == recurrent_batch_axis(node)
    is_stacked = is_attention(node) and axis.rank == 5  # Keys and values, one after the other.
    return axis.place == int(is_stacked)


def _is_time(step: Step) -> bool:
    node, _, axis = step
    places = state_places(node)
    if is_op(node, "Concat"):
        return _joins(step)
    if is_op(node, *RECURRENT):
        return step.operand == 0 and axis.place == 1 - recurrent_batch_axis(node)
    if step.operand not in places:
        return False
    if node.op_type == "CausalConvWithState":
        return axis.place == (1 if attribute(node, "state_channels_last") else 2)
    if node.op_type == "TensorScatter":
        return bool(axis.place == attribute(node, "axis", -2) % axis.rank)
    return is_attention(node) and axis.place == axis.rank - 2


def _joins(step: Step) -> bool:
    """Whether the node makes the axis longer."""
    node, _, axis = step
    if is_op(node, "Concat"):
        return attribute(node, "axis", 0) % axis.rank == axis.place and len(node.input) > 1
    writes_in_place = attribute(node, "past_present_share_buffer")
    writes_in_place = writes_in_place or (node.op_type == "MultiHeadAttention" and operand(node, 8))
    return is_attention(node) and _is_time(step) and not writes_in_place


def _is_longer(later: Dim, dim: Dim) -> bool:
    """Whether `later` is declared as more than `dim`, however long that is."""
    expression = parse_expression(str(later))
    if expression is None:
        return False
    size = expression.evaluate(dict.fromkeys(expression.names, 1) | {str(dim): _LONG})
    return size is not None and size > _LONG
