"""Made-up calls at chosen sizes, and the search for a first one that works.

A signature need not say which sizes go together, as that a mask is as long as the past and the new tokens.
So the search starts from usual sizes, and goes on from the call that got furthest through the graph. The
runtime's error and the constants of the graph suggest the next sizes to try.
"""

import heapq
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import combinations, count
from typing import Any, NamedTuple

from onnx import GraphProto, TensorProto, numpy_helper

from onnxbind.errors import FormatError
from onnxbind.graphs import GraphIndex, is_op, may_be_batch, node_phrase
from onnxbind.typeinfo import NameHint
from onnxbind.workers._resizing import resized
from onnxbind.workers._session import Reply, Values
from onnxbind.workers._sizes import Sizes, Space, dims_of, size_of

_USUAL_SIZES = (2, 1, 3, 8, 32, 64, 256)
_LONG_SIGNAL = 2048  # The first kernel of an audio model spans hundreds of samples.
_MOST_SEARCHED = 400
_MOST_ELEMENTS = 1 << 24
_LARGEST_SIZE = 1 << 16
_MOST_HINTS = 8
_MOST_SEEDS = 6
_HIGHEST_RANK = 8
_ABOUT_SIZES = re.compile("shape|dim|broadcast|size|length|rank|axis|split|bounds|channels", re.IGNORECASE)
_NUMBER = re.compile(r"(?<![\w.])\d{1,5}(?!\w)")


class Trial(NamedTuple):
    """A call at some `sizes`, and what came of it. It is not made if it is too large or not allowed."""

    sizes: Sizes
    reply: Reply
    was_made: bool = True

    @property
    def works(self) -> bool:
        return not self.reply.failure

    @property
    def blames_sizes(self) -> bool:
        """Whether the runtime says that it failed for a size, or took too long for these."""
        return self.reply.timed_out or _ABOUT_SIZES.search(self.reply.runtime_message) is not None

    @property
    def told_sizes(self) -> list[int]:
        """The numbers in the runtime's error, the last first."""
        return [int(digits) for digits in reversed(_NUMBER.findall(self.reply.runtime_message))]

    def describe_failure(self, graph: GraphProto) -> str:
        sizes = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        where = f"with {sizes}, " if sizes else ""
        if self.reply.node is None:
            return f"{where}the call fails: {self.reply.failure}"
        node = graph.node[self.reply.node]
        return f"{where}{node_phrase(node)} fails: {self.reply.failure}"


class Trials:
    """Makes each call once. `good_feeds` are those of the first call that worked.

    The values are made up, unless there is a `real` call to cut and repeat. `held` are in every call.
    """

    def __init__(
        self,
        space: Space,
        run: Callable[[Values], Reply],
        good_feeds: Values | None = None,
        *,
        real: Values | None = None,
        held: Values | None = None,
    ) -> None:
        self.space = space
        self.good_feeds = good_feeds or {}
        self.real = real
        self.held = held or {}
        self._run = run
        self._made: dict[tuple[int, ...], Trial] = {}

    def at(self, sizes: Sizes) -> Trial:
        key = tuple(sizes[name] for name in self.space.variables)
        if key not in self._made:
            self._made[key] = self._try(dict(sizes))
        return self._made[key]

    def made(self) -> list[Trial]:
        return [trial for trial in self._made.values() if trial.was_made]

    def working(self) -> list[Trial]:
        return [trial for trial in self._made.values() if trial.works]

    def feeds(self, sizes: Sizes) -> Iterator[dict[str, Any]]:
        """The values to try at these sizes, in turn: a failure may be the fault of made-up ones."""
        if self.real is not None:
            yield {**resized(self.real, self.space, sizes), **self.held}
            return
        for seed in range(1 if self.good_feeds else _MOST_SEEDS):
            yield {**self.space.feeds(sizes, seed), **self.held}
        if self.good_feeds:
            yield {**resized(self.good_feeds, self.space, sizes), **self.held}

    def _try(self, sizes: Sizes) -> Trial:
        if not self.space.allows(sizes):
            return _unmade(sizes, "the stated constraints forbid the sizes")
        shapes = map(dims_of, self.space.inputs.values())
        if sum(math.prod(size_of(dim, sizes) or 1 for dim in shape) for shape in shapes) > _MOST_ELEMENTS:
            return _unmade(sizes, "the call would be too large")
        try:
            return self._try_values(sizes)
        except FormatError as error:
            return _unmade(sizes, str(error))

    def _try_values(self, sizes: Sizes) -> Trial:
        for feeds in self.feeds(sizes):
            trial = Trial(sizes, self._run(feeds))
            if trial.works:
                self.good_feeds = self.good_feeds or feeds
            if trial.works or trial.blames_sizes:
                break
        return trial

    def first_working(self, graph: GraphProto, given: Sizes) -> Trial:
        """A call with the `given` sizes that works, or else the one that got furthest."""
        given = {name: size for name, size in given.items() if name in self.space.variables}
        hints = _stored_sizes(graph)
        order = count()
        waiting: list[tuple[int, int, Trial]] = []
        seen = set()
        best: Trial | None = None
        candidates: Iterable[Sizes] = self._starts(hints)
        while True:
            for sizes in candidates:
                trial = self.at(self.space.nearest({**sizes, **given}))
                if trial.works:
                    return trial
                progress = -1 if trial.reply.node is None else trial.reply.node
                is_further = best is not None and progress > (best.reply.node or 0)
                if best is None or is_further:
                    best = trial
                if (progress, trial.reply.failure) not in seen:
                    seen.add((progress, trial.reply.failure))
                    heapq.heappush(waiting, (-progress, next(order), trial))
                if len(self._made) > _MOST_SEARCHED:
                    return best
                # Once the usual sizes have had their turn, go on from any call that gets further.
                if is_further and next(order) > 2 * len(_USUAL_SIZES):
                    break
            assert best is not None
            if not waiting:
                return best
            _, _, furthest = heapq.heappop(waiting)
            candidates = _neighbours(furthest, hints)

    def _starts(self, hints: list[int]) -> Iterator[Sizes]:
        if self.real is not None:
            yield from _shortened(self.space.sizes_in(self.real))
        for size in (*_USUAL_SIZES, *hints[:2]):
            sizes = dict.fromkeys(self.space.variables, size)
            if size > 8:
                sizes |= {name: 2 for name in sizes if may_be_batch(name, self.space.inputs.values())}
            yield sizes
            yield sizes | {name: 0 for name in sizes if NameHint.PAST_LENGTH.fits(name)}
        lengths = [name for name in sizes if not may_be_batch(name, self.space.inputs.values())]
        if len(lengths) == 1:
            yield dict.fromkeys(sizes, 2) | {lengths[0]: _LONG_SIGNAL}


def _unmade(sizes: Sizes, reason: str) -> Trial:
    return Trial(sizes, Reply(failure=reason), was_made=False)


def _shortened(sizes: Sizes) -> Iterator[Sizes]:
    """The sizes of a real call, cut ever less: a short call is quick, and leaves room to grow."""
    for most in (32, 256, 2048):
        yield {name: min(size, most) for name, size in sizes.items()}
    yield sizes


def _neighbours(trial: Trial, hints: list[int]) -> Iterator[Sizes]:
    """The trial's sizes with one of them changed, or with all that are equal changed alike."""
    sizes = trial.sizes
    sums = [first + second for first, second in combinations(list(sizes.values())[:8], 2)]
    groups = [[name] for name in sizes]
    groups += [[name for name in sizes if sizes[name] == size] for size in dict.fromkeys(sizes.values())]
    for size in dict.fromkeys([*trial.told_sizes, *sums, 1, *hints, 0]):
        if size <= _LARGEST_SIZE:
            for names in groups:
                yield {**sizes, **dict.fromkeys(names, size)}


def _stored_sizes(graph: GraphProto) -> list[int]:
    """The commonest numbers in the shapes that a tracing exporter has written into the graph."""
    index = GraphIndex(graph)
    found: Counter[int] = Counter()
    for node in index.nodes:
        if not is_op(node, "Reshape", "Expand", "Concat"):
            continue
        for tensor in map(index.stored, node.input[1:]):
            if tensor is not None and _is_shape(tensor):
                found.update(size for size in numpy_helper.to_array(tensor).tolist() if size > 1)
    return [size for size, _ in found.most_common(_MOST_HINTS)]


def _is_shape(tensor: TensorProto) -> bool:
    if tensor.data_type != TensorProto.INT64 or tensor.external_data:
        return False
    return len(tensor.dims) == 1 and tensor.dims[0] <= _HIGHEST_RANK
