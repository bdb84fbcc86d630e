"""The calls that were tried, and the search for a first one that works."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import combinations, count
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, numpy_helper

from onnxbind.errors import FormatError
from onnxbind.graphs import attribute, is_op, may_be_batch
from onnxbind.typeinfo import NameHint, TensorInfo
from onnxbind.workers._session import Reply
from onnxbind.workers._sizes import Sizes, Space

_USUAL_SIZES = (2, 1, 3, 8, 32, 64)
_MOST_SEARCHED = 400
_MOST_ELEMENTS = 1 << 24
_LARGEST_SIZE = 1 << 16
_MOST_HINTS = 8
_MOST_SEEDS = 6
_ABOUT_SIZES = re.compile(
    r"shape|dim|broadcast|size|length|rank|axis|split|bounds|channels|no answer", re.IGNORECASE
)


def is_about_sizes(failure: str) -> bool:
    return _ABOUT_SIZES.search(failure) is not None


def _repeated(good: Any, like: Any) -> Any:
    """The elements of `good`, repeated or cut along each axis to the shape of `like`."""
    if not isinstance(like, np.ndarray) or not good.size:
        return like if isinstance(like, np.ndarray) else good
    for axis, size in enumerate(like.shape):
        good = good.take(np.arange(size), axis, mode="wrap")
    return good


class Trial(NamedTuple):
    sizes: Sizes
    reply: Reply

    @property
    def works(self) -> bool:
        return not self.reply.failure


class Trials:
    """Makes each call once."""

    def __init__(self, space: Space, run: Callable[[Mapping[str, Any]], Reply]) -> None:
        self.space, self._run = space, run
        self._made: dict[tuple[int, ...], Trial] = {}
        self.good_feeds: Mapping[str, Any] = {}  # Of the first call that worked.

    def at(self, sizes: Sizes) -> Trial:
        key = tuple(sizes[name] for name in self.space.variables)
        if key not in self._made:
            self._made[key] = Trial(dict(sizes), self._reply(sizes))
        return self._made[key]

    def working(self) -> list[Trial]:
        return [trial for trial in self._made.values() if trial.works]

    def _reply(self, sizes: Sizes) -> Reply:
        if not self.space.allows(sizes):
            return Reply(failure="the sizes are outside the stated ranges")
        if self._free_elements(sizes) > _MOST_ELEMENTS:
            return Reply(failure="the call would be too large")
        try:
            return self._best_reply(sizes)
        except FormatError as error:
            return Reply(failure=str(error))

    def _best_reply(self, sizes: Sizes) -> Reply:
        """A failure may be the values' fault. Then those that have worked are tried, or else new ones."""
        for seed in range(_MOST_SEEDS):
            feeds = self.space.feeds(sizes, seed)
            if seed and self.good_feeds:
                feeds = {name: _repeated(self.good_feeds[name], value) for name, value in feeds.items()}
            reply = self._run(feeds)
            if not reply.failure:
                self.good_feeds = self.good_feeds or feeds
            if not reply.failure or is_about_sizes(reply.failure) or (seed and self.good_feeds):
                break
        return reply

    def _free_elements(self, sizes: Sizes) -> int:
        shapes = (info.shape or () for info in self.space.inputs.values() if isinstance(info, TensorInfo))
        return sum(math.prod(sizes.get(str(dim), 1) for dim in shape) for shape in shapes)

    def first_working(self, graph: GraphProto, given: Sizes) -> Trial:
        """A call that works, or else the one that got furthest. Error messages suggest the next sizes."""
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
                best = trial if best is None or is_further else best
                if (progress, trial.reply.failure) not in seen:
                    seen.add((progress, trial.reply.failure))
                    heapq.heappush(waiting, (-progress, next(order), trial))
                if len(self._made) > _MOST_SEARCHED or (is_further and next(order) > 2 * len(_USUAL_SIZES)):
                    break
            assert best is not None
            if not waiting or len(self._made) > _MOST_SEARCHED:
                return best
            candidates = self._neighbours(heapq.heappop(waiting)[2], hints)

    def _starts(self, hints: list[int]) -> Iterator[Sizes]:
        for size in (*_USUAL_SIZES, *hints[:2]):
            sizes = dict.fromkeys(self.space.variables, size)
            if size > 8:
                sizes |= {name: 2 for name in sizes if may_be_batch(name, self.space.inputs.values())}
            yield sizes
            yield sizes | {name: 0 for name in sizes if NameHint.PAST_LENGTH.fits(name)}

    def _neighbours(self, trial: Trial, hints: list[int]) -> Iterator[Sizes]:
        sizes = trial.sizes
        told = [int(digits) for digits in re.findall(r"(?<![\w.])\d{1,5}(?![\w])", trial.reply.failure)]
        sums = [first + second for first, second in combinations(list(sizes.values())[:8], 2)]
        alike = [[name for name in sizes if sizes[name] == size] for size in dict.fromkeys(sizes.values())]
        for size in dict.fromkeys([*reversed(told), *sums, 1, *hints, 0]):
            if size <= _LARGEST_SIZE:
                for names in (*([name] for name in sizes), *alike):
                    yield {**sizes, **dict.fromkeys(names, size)}


def _stored_sizes(graph: GraphProto) -> list[int]:
    """The commonest numbers in the shapes that a tracing exporter has written into the graph."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: attribute(node, "value") for node in graph.node if is_op(node, "Constant")}
    found: Counter[int] = Counter()
    for node in graph.node:
        for name in node.input[1:] if is_op(node, "Reshape", "Expand", "Concat") else ():
            tensor = tensors.get(name)
            is_shape = tensor is not None and tensor.data_type == TensorProto.INT64 and len(tensor.dims) == 1
            if tensor is not None and is_shape and tensor.dims[0] <= 8 and not tensor.external_data:
                found.update(size for size in np.ravel(numpy_helper.to_array(tensor)).tolist() if size > 1)
    return [size for size, _ in found.most_common(_MOST_HINTS)]
