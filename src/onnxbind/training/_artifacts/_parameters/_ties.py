"""Joining the copies of a parameter that an exporter stored twice, as it does a tied embedding and head."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from onnxbind.graphs import remove_named, used_names
from onnxbind.training._artifacts._parameters._merged import Stored
from onnxbind.training._artifacts._parameters._torch_names import is_invented
from onnxbind.training._artifacts._weights import Weights, release

_BLOCK = 1 << 20


@attrs.frozen
class Tie:
    """The initializer `copy` has the elements of `source`."""

    source: str
    copy: str
    transposed: bool
    guessed: bool


def find_ties(tensors: Collection[TensorProto], stored: dict[str, Stored], weights: Weights) -> Iterator[Tie]:
    alike: dict[Hashable, list[TensorProto]] = defaultdict(list)
    for tensor in tensors:
        array = weights.array(tensor)
        # A transposed matrix has the same diagonal.
        mark = array[:8, :8].diagonal() if array.ndim == 2 else array.flat[:8]
        alike[tensor.data_type, *sorted(tensor.dims), mark.tobytes()].append(tensor)
        release(array)
    for group in alike.values():
        group.sort(key=lambda tensor: (not _is_table(stored[tensor.name]), is_invented(tensor.name)))
        sources: list[TensorProto] = []
        for tensor in group:
            # The latest few, so that a model of equal tensors takes no quadratic time.
            ties = (_tie(source, tensor, stored, weights) for source in sources[-16:])
            if tie := next(filter(None, ties), None):
                yield tie
            else:
                sources.append(tensor)


def join(model: ModelProto, ties: Collection[Tie]) -> None:
    """Compute each copy from its source, just before its first use."""
    graph = model.graph
    remove_named(graph.initializer, [tie.copy for tie in ties])
    remove_named(graph.input, [tie.copy for tie in ties])
    for tie in ties:
        if tie.transposed:
            node = helper.make_node("Transpose", [tie.source], [tie.copy], perm=[1, 0])
        else:
            node = helper.make_node("Identity", [tie.source], [tie.copy])
        first_use = next((at for at, user in enumerate(graph.node) if tie.copy in used_names(user)), 0)
        graph.node.insert(first_use, node)


def _is_table(stored: Stored) -> bool:
    return any(use.node.op_type in ("Gather", "EmbedLayerNormalization") for use in stored.uses)


def _tie(source: TensorProto, copy: TensorProto, stored: dict[str, Stored], weights: Weights) -> Tie | None:
    first, second = stored[source.name], stored[copy.name]
    names = [{origin.name for origin in each.origins} - {None} for each in (first, second)]
    is_same_name = bool(names[0] & names[1])
    if not is_same_name and (
        first.note or second.note or (first.origins[0].stated and second.origins[0].stated)
    ):
        return None  # Two parameters, of which one was a copy of the other, as in nn.TransformerEncoder.
    a, b = weights.array(source), weights.array(copy)
    if not is_same_name and (a.ndim != 2 or not _looks_learned(a)):
        return None
    is_head = _is_table(first) and not _is_table(second)
    may_be_plain_copy = is_same_name or _is_table(first) or (is_invented(copy.name) and not all(names))
    guessed = not (is_same_name or is_head)
    if may_be_plain_copy and _are_equal(a, b):
        return Tie(source.name, copy.name, False, guessed)
    if a.ndim == 2 and _are_equal(a, b.T) and not _are_equal(a, b):
        return Tie(source.name, copy.name, True, guessed)
    return None


def _looks_learned(array: NDArray[Any]) -> bool:
    """Zeros, ones and identity matrices are equal because they start so, which is no tie."""
    sample = array[-64:, -64:].astype(np.float64)
    return len(np.unique(sample)) > 3


def _are_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if a.shape != b.shape:
        return False
    a, b = np.atleast_1d(a, b)
    rows = max(1, _BLOCK // max(1, a[:1].size))
    for start in range(0, len(a), rows):
        equal = np.array_equal(a[start : start + rows], b[start : start + rows])
        release(a)
        release(b)
        if not equal:
            return False
    return True
