"""Making calls that the trusted side takes.

Each call follows a recipe for its sizes and the style of its values. A call that the trusted side refuses is
made again with safer sizes or plainer values, so that no side is blamed for it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from onnx import ModelProto

from onnxbind.comparing._boundary import Boundary
from onnxbind.comparing._made_up._layout import CallSize, Layout
from onnxbind.comparing._made_up._response import responds
from onnxbind.comparing._made_up._values import Style, ValueMaker
from onnxbind.comparing._measure import pair_up
from onnxbind.graphs import stored_tensors
from onnxbind.typeinfo import Signature
from onnxbind.values import sample
from onnxbind.workers import Reply, Sizes, Trial, Trials, Values

# A step is one token after a cache, and a continued call has several.
_Form: TypeAlias = Literal["few rows", "many rows", "long", "step", "continued"]

_RECIPES: tuple[tuple[_Form, Style], ...] = (
    ("few rows", Style()),
    ("many rows", Style(8, "end")),
    ("many rows", Style(has_strangers=True)),
    ("step", Style(100)),
    ("long", Style(0.05)),
    ("few rows", Style(1, "gaps")),
    ("continued", Style(1e4, "gaps")),
    ("many rows", Style(3, has_strangers=True, is_round=True)),
)

_USUAL_ROWS = 64
_FEW_FACTS = 8  # The usual rows visit each of so many categories or intervals several times.
_ROWS_NEAR_EXAMPLES = 256
_MOST_ROWS = 4096
_MOST_CALLS = 1024
_FEW_WEIGHTS = 1 << 22
_ROWS_OF_A_COPY = 17
_ROWS_OF_A_LARGE_COPY = 3
_FIRST_RECIPES = 5  # They have padding, loud values and a long call.
_SHORT = 7
_LONGEST = 160
_MOST_POSITIONS = 1024  # Of an image or a volume. Attention over them takes the square of that.
_FOR_WIDE_KERNELS = (512, 4096, 16000)  # Lengths of sound.
_MOST_ELEMENTS = 1 << 21  # In the inputs and outputs of one call.
_MOST_PRODUCTS = 1 << 32  # Of weights with rows or tokens, in one call.


class _ValidCall(NamedTuple):
    values: Values
    sizes: Sizes
    outputs: Values


class CallMaker:
    """`run` tries a call on the side that says whether it is valid. `dims` fixes some sizes.

    `breaks_names` says that the calls give one dimension's name several sizes, as the model needs.
    After `calls`, `responds` says whether any output followed the inputs.
    """

    def __init__(
        self,
        boundary: Boundary,
        models: Mapping[str, ModelProto],
        run: Callable[[Values], Reply],
        dims: Sizes,
        seed: int,
        most_rows: int = _MOST_ROWS,
    ) -> None:
        self.any_call = sample(boundary.signature, seed=seed, dims=dims)  # It refuses an unknown name.
        self.responds = False
        self._trusted = models["b"]
        self._run = run
        self._dims = dims
        self._rng = np.random.default_rng(seed)
        self._layout = Layout(boundary.signature, self._trusted.graph, boundary.names("b"), dims)
        self.breaks_names = bool(self._layout.space.apart)
        self._values = ValueMaker(boundary, models, self._layout, self._rng)
        self._rows_wanted = _ROWS_NEAR_EXAMPLES if self._values.examples else _USUAL_ROWS
        if self._values.known.rows_wanted > _FEW_FACTS:
            self._rows_wanted = _MOST_ROWS
        self._rows_wanted = min(self._rows_wanted, most_rows)
        self._room = 0.0  # The rows times tokens that a call may have.
        self._sure_sizes: Sizes = {}

    def calls(self, count: int | None) -> Sequence[Values]:
        """That many calls, or as many as the graphs need. Empty if the trusted side takes none."""
        first = self._made(*_RECIPES[0])
        if first is None:
            return []
        self._sure_sizes = first.sizes
        self._room = self._room_after(first)
        later = (self._made(*_RECIPES[place % len(_RECIPES)]) for place in range(1, count or self._count()))
        made = [first, *filter(None, later)]
        self.responds = not first.values or responds([each.outputs for each in made]) or self._probe(first)
        return [each.values for each in made]

    def _count(self) -> int:
        """A model that takes one row at a time gets its rows as calls."""
        if self._layout.rows - self._dims.keys():
            return len(_RECIPES)
        return max(len(_RECIPES), min(self._rows_of(_SHORT), _MOST_CALLS))

    def _rows_of(self, length: int) -> int:
        return min(self._rows_wanted, int(self._room / length ** len(self._layout.lengths)))

    def _room_after(self, first: _ValidCall) -> float:
        rows = max((first.sizes[name] for name in self._layout.rows), default=1)
        units = rows * math.prod(first.sizes[name] or 1 for name in self._layout.lengths)
        values = [*first.values.values(), *first.outputs.values()]
        elements = pair_up(values, values).finite.size
        weights = sum(math.prod(tensor.dims) for tensor in stored_tensors(self._trusted))
        return min(units * _MOST_ELEMENTS / max(elements, 1), _MOST_PRODUCTS / max(weights, 1))

    def _size(self, form: _Form) -> CallSize:
        rows = min(int(self._rng.integers(2, 5)), self._rows_wanted)
        length = int(self._rng.integers(3, _SHORT, endpoint=True))
        axes = len(self._layout.lengths)
        match form:
            case "many rows":
                return CallSize(max(rows, self._rows_of(length)), length)
            case "long":
                side = int(min(self._room, _MOST_POSITIONS) ** (1 / max(axes, 1)))
                return CallSize(1, max(length, min(_LONGEST, side)))
            case "step" if self._layout.has_cache:
                return CallSize(rows, 1, past=length)
            case "continued" if self._layout.has_cache:
                return CallSize(1, length, past=rows)
        return CallSize(rows, length)

    def _made(self, form: _Form, style: Style) -> _ValidCall | None:
        refused = []
        for sizes in self._choices_of_sizes(self._size(form)):
            if sizes in refused:
                continue
            refused.append(sizes)
            for values in self._values.choices(sizes, style):
                trial = Trial(sizes, self._run(values))
                if trial.reply.timed_out:  # Each further try might take as long.
                    return None
                if trial.works:
                    return _ValidCall(values, sizes, trial.reply.outputs)
                if trial.blames_sizes:
                    break
        return None

    def _choices_of_sizes(self, size: CallSize) -> Iterator[Sizes]:
        """From those that show most to those that surely work."""
        layout = self._layout
        while size.length > _SHORT:
            if layout.has_cache:
                yield layout.sizes(size, self._sure_sizes, self._dims)
            else:
                yield layout.sizes(size, dict.fromkeys(layout.free, size.length), self._dims)
            size = size._replace(length=size.length // 2)  # A table of positions may end sooner.
        unlike = {name: size.length + place % 3 for place, name in enumerate(layout.free)}
        yield layout.sizes(size, unlike, self._dims)
        yield layout.sizes(size, dict.fromkeys(layout.free, size.length), self._dims)
        yield layout.sizes(size, self._sure_sizes or self._searched_sizes, self._dims)
        yield self._sure_sizes or self._searched_sizes
        for length in _FOR_WIDE_KERNELS if len(layout.free) == 1 else ():
            yield layout.sizes(size, dict.fromkeys(layout.free, length), self._dims)

    @cached_property
    def _searched_sizes(self) -> Sizes:
        """Some that work, where the signature does not tell which go together."""
        return Trials(self._layout.space, self._run).first_working(self._trusted.graph, self._dims).sizes

    def _probe(self, first: _ValidCall) -> bool:
        """Whether other values at the sizes of the first call give other outputs."""
        replies = map(self._run, self._values.choices(first.sizes, Style(8)))
        return responds([first.outputs, *(reply.outputs for reply in replies if not reply.failure)])


def made_up_calls(
    model: ModelProto, signature: Signature, run: Callable[[Values], Reply]
) -> Sequence[Values]:
    """Calls that fit `signature` and that `run` takes, to hold a model to a copy with the same weights.

    No weight can be wrong there, so one call of each kind and a few rows are enough.
    """
    weights = sum(math.prod(tensor.dims) for tensor in stored_tensors(model))
    is_large = weights > _FEW_WEIGHTS
    rows = _ROWS_OF_A_LARGE_COPY if is_large else _ROWS_OF_A_COPY
    maker = CallMaker(Boundary(signature, signature), dict.fromkeys("ab", model), run, {}, 0, rows)
    return maker.calls(_FIRST_RECIPES if is_large else len(_RECIPES))
