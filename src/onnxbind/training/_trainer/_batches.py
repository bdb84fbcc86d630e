"""The batches of an epoch, from arrays, a collection, a callback, or texts of unlike lengths."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice, pairwise
from typing import Any, TypeAlias

import attrs
import numpy as np

from onnxbind._util import public
from onnxbind.errors import Problem, ValidationError
from onnxbind.training._checkpoint import Array
from onnxbind.training._trainer._token_rows import TokenRows
from onnxbind.typeinfo import Signature, TensorInfo
from onnxbind.values import coerce

Feeds: TypeAlias = Mapping[str, Any]

_DEFAULT_SIZE = 32
_MOST_LISTED = 64  # Rows of a batch, in an error.


@public
@attrs.frozen
class BatchRequest:
    """What a `Trainer` asks of a batch callback: one pass over the data, in batches of `batch_size`.

    `epoch` counts from 0. `rng` depends only on the seed and the epoch: shuffle and augment with it, and a
    resumed run sees the same batches as an unbroken one.
    """

    epoch: int
    batch_size: int
    shuffle: bool
    rng: np.random.Generator


Batches: TypeAlias = (
    Feeds
    | TokenRows
    | Iterable[Feeds]
    | Callable[[BatchRequest], Iterable[Feeds]]
    | Callable[[], Iterable[Feeds]]
)


def _fixed_batch_size(signature: Signature) -> int | None:
    """The size of the first axis, if every input that has one fixes it alike."""
    sizes = {
        info.shape[0] for info in signature.inputs.values() if isinstance(info, TensorInfo) and info.shape
    }
    size = sizes.pop() if len(sizes) == 1 else None
    return size if isinstance(size, int) and size > 0 else None


class BatchSource:
    """Any accepted form of `Batches`, as one epoch after another. `role` names it in errors.

    With `joins_last_row`, a row of arrays that would be a batch by itself goes into the batch before it.
    """

    def __init__(
        self,
        role: str,
        batches: Batches,
        signature: Signature,
        *,
        size: int | None,
        shuffle: bool,
        seed: int,
        paired: bool = False,
        joins_last_row: bool = False,
    ) -> None:
        self._role, self._shuffle, self.seed = role, shuffle, seed
        fixed = _fixed_batch_size(signature)
        self.size = int(size or fixed or _DEFAULT_SIZE)
        self._known_count: int | None = None
        self._supply: Callable[[BatchRequest], Any]
        self._batches = batches
        self._table: _Table | None = None
        if isinstance(batches, TokenRows):
            try:
                self._known_count = _batch_count(len(batches.rows), self.size, fixed)
            except ValidationError as error:
                raise error.under(f"{role}: ") from None
            used = self._known_count * self.size
            self._supply = lambda request: batches.batches(
                self.size, _order(request, len(batches.rows))[:used]
            )
        elif isinstance(batches, Mapping):
            try:
                table = _Table(batches, signature, self.size, fixed, paired, joins_last_row)
            except ValidationError as error:
                raise error.under(f"{role}: ") from None
            self._table = table
            self._supply, self._known_count = table.batches, table.batch_count
        elif callable(batches):
            callback: Callable[..., Any] = batches
            self._supply = callback if _takes_request(callback) else lambda _: callback()
        elif isinstance(batches, Iterable) and not isinstance(batches, Iterator | str | bytes | np.ndarray):
            self._supply = lambda _: batches
            self._known_count = _length(batches)
        else:
            expected = "arrays by name, a collection of batches, or a function that gives batches"
            note = "an iterator lasts for only one epoch" if isinstance(batches, Iterator) else ""
            raise ValidationError(Problem(role, expected, type(batches).__name__, note))

    def count(self, *, by_reading: bool) -> int | None:
        """The batches in an epoch. A callback must run through one to tell, which `by_reading` allows."""
        if self._known_count is None and by_reading:
            self._known_count = sum(1 for _ in self.epoch(0))
        return self._known_count

    def example(self) -> Feeds | None:
        """A batch of the usual size, or the largest. None if asking for one would be noticed."""
        if isinstance(self._batches, TokenRows):
            return self._batches.largest(self.size)
        return next(self.epoch(0)) if isinstance(self._batches, Mapping | list | tuple) else None

    def locate(self, epoch: int, batch: int) -> str:
        """Where a batch is, for an error. Of arrays, it has the rows, which shuffling would hide."""
        place = f"batch {batch} of epoch {epoch}"
        if self._table is None:
            return place
        rows = self._table.rows_of(self._request(epoch), batch)
        if len(rows) > _MOST_LISTED:
            return f"{place} (rows {rows[:_MOST_LISTED]} and {len(rows) - _MOST_LISTED} more)"
        return f"{place} (rows {rows})"

    def _request(self, epoch: int) -> BatchRequest:
        rng = np.random.default_rng([self.seed % 2**64, epoch])
        return BatchRequest(epoch, self.size, self._shuffle, rng)

    def epoch(self, epoch: int) -> Iterator[Feeds]:
        batches = self._supply(self._request(epoch))
        if isinstance(batches, Mapping) or not isinstance(batches, Iterable):
            note = "yield each batch of the epoch"
            raise ValidationError(Problem(self._role, "an iterable of batches", type(batches).__name__, note))
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            raise ValidationError(Problem(self._role, "at least one batch", f"none in epoch {epoch}"))


def is_empty(batches: Batches | None) -> bool:
    """Whether there are no rows, as far as that shows without reading a batch."""
    if isinstance(batches, TokenRows):
        return len(batches.rows) == 0
    if isinstance(batches, Mapping) and batches:
        return {_length(column) for column in batches.values()} - {None} == {0}
    return batches is None or _length(batches) == 0


def _batch_count(rows: int, size: int, fixed: int | None) -> int:
    if fixed not in (None, size):
        raise ValidationError(Problem("batch size", str(fixed), str(size), "the model fixes it"))
    # A model with a fixed batch size cannot take the rows that are left over.
    count = rows // size if fixed else -(-rows // size)
    if not count:
        raise ValidationError(Problem("arrays", f"{fixed or 1} or more rows", str(rows)))
    return count


def _order(request: BatchRequest, count: int) -> Array:
    return request.rng.permutation(count) if request.shuffle else np.arange(count)


def _takes_request(callback: Callable[..., Any]) -> bool:
    try:
        inspect.signature(callback).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _length(batches: object) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over a stream has the method, but no length.
        return None


class _Table:
    """A whole data set: for each input an array with a row for each sample, or a scalar."""

    def __init__(
        self,
        data: Feeds,
        signature: Signature,
        size: int,
        fixed: int | None,
        paired: bool,
        joins_last_row: bool,
    ) -> None:
        self._paired = paired
        self._arrays = _columns(data, signature)
        lengths = {name: len(array) for name, array in self._arrays.items() if array.ndim}
        if len(set(lengths.values())) != 1:
            raise ValidationError(Problem("arrays", "the same number of rows in each", str(lengths)))
        self._rows = next(iter(lengths.values()))
        if paired and (self._rows % 2 or size % 2):
            actual = f"{self._rows} rows in batches of {size}"
            raise ValidationError(
                Problem("arrays", "even numbers of rows", actual, "rows 0 and 1 are a pair, and so on")
            )
        count = _batch_count(self._rows, size, fixed)
        self._ends = [size * (index + 1) for index in range(count)]
        if joins_last_row and not fixed and count > 1 and self._rows % size == 1:
            self._ends[-2:] = [self._rows]
        self.batch_count = len(self._ends)

    def batches(self, request: BatchRequest) -> Iterator[Feeds]:
        for rows in self._selections(request):
            yield {name: array[rows] if array.ndim else array for name, array in self._arrays.items()}

    def rows_of(self, request: BatchRequest, batch: int) -> list[int]:
        rows = next(islice(self._selections(request), batch, None))
        return sorted(np.arange(self._rows)[rows].tolist())

    def _selections(self, request: BatchRequest) -> Iterator[slice | Array]:
        order = request.rng.permutation(self._rows // (1 + self._paired)) if request.shuffle else None
        if self._paired and order is not None:
            order = np.stack([2 * order, 2 * order + 1], axis=1).reshape(-1)
        for start, end in pairwise([0, *self._ends]):
            span = slice(start, end)
            yield span if order is None else order[span]


def _columns(data: Feeds, signature: Signature) -> dict[str, Array]:
    """Each input's array, converted once so that no batch has to be."""
    names = f"the model takes {', '.join(map(repr, signature.inputs))}"
    problems = [
        Problem(repr(name), "an input's name", "an unknown name", names)
        for name in data
        if name not in signature.inputs and name not in signature.overridable
    ]
    arrays = {}
    optional = {name: info for name, info in signature.overridable.items() if name in data}
    for name, info in {**signature.inputs, **optional}.items():
        if not isinstance(info, TensorInfo):
            problems.append(Problem(repr(name), "a tensor input", str(info), "supply batches, not arrays"))
        elif name not in data:
            problems.append(Problem(repr(name), str(info), "nothing"))
        else:
            # Any number of rows, but of the right shape: testing data is first used after an epoch's work.
            whole = TensorInfo(info.element_type, info.shape and (None, *info.shape[1:]))
            try:
                arrays[name] = coerce(data[name], whole)
            except ValidationError as error:
                problems += error.under(repr(name)).problems
    if problems:
        raise ValidationError(problems)
    return arrays
