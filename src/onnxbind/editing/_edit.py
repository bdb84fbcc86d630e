"""`edit`, as Python calls it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from onnxbind.editing._changes import Changes
from onnxbind.editing._steps import Edit
from onnxbind.graphs import ModelSource, checked_source
from onnxbind.typeinfo import TypeInfo


def edit(
    model: ModelSource,
    *,
    rename: Mapping[str, str] | None = None,
    types: Mapping[str, TypeInfo | str] | None = None,
    dims: Mapping[str, int | str | None] | None = None,
    outputs: Sequence[str] | None = None,
    no_zipmap: bool = False,
    ranges: Mapping[str, tuple[float | None, float | None]] | None = None,
    columns: Mapping[str, Iterable[str]] | None = None,
    labels: Mapping[str, Iterable[str | int]] | None = None,
    categories: Mapping[str, Iterable[str | int]] | None = None,
    multiples: Mapping[str, int] | None = None,
    mend: bool = False,
    tensors_only: bool = False,
    inputs: Any = None,
    encoding: str | None = None,
    verify: bool = True,
) -> ModelProto:
    """A new model with these changes, and all its weights inside. A bad edit is a `ValidationError`.

    Args:
        model: A path, bytes or a `ModelProto`, which is left as it is.
        rename: New names for inputs and outputs. The other arguments take the old name or the new.
        types: An element type such as `"float16"`, which adds a Cast; or a whole type, `"float[batch,3]"`.
        dims: A size or a name for a named dimension, or for one axis such as `"x[0]"`. None frees it.
            The graph is rewritten for a freed batch, so that each row gives what it gave alone.
        outputs: The outputs or inner values to return. What they do not need is removed.
        no_zipmap: Give a classifier's probabilities as a matrix, with its classes as labels.
        ranges, columns, labels, multiples: Constraints to state, as in `Constraints`.
        categories: The only values that an input takes. Its type decides whether they are texts or numbers.
        mend: Audit the model, and declare what the audit observed.
        tensors_only: Give each sequence, map and optional at the boundary the form of plain tensors.
        inputs: A call of the edited model, or a file that holds one, for where made-up values fail. It has
            its containers, also with `tensors_only`.
        encoding: The encoding of that file, if it is text that is not UTF-8, UTF-16 or UTF-32.
        verify: Run the result beside the original, and at new sizes of each freed dimension.
    """
    changes = Changes(
        rename=rename or {},
        types=types or {},
        dims=dims or {},
        outputs=outputs,
        no_zipmap=no_zipmap,
        ranges=ranges or {},
        columns=columns or {},
        labels=labels or {},
        categories=categories or {},
        multiples=multiples or {},
        mend=mend,
        tensors_only=tensors_only,
    )
    with Edit(checked_source(model), inputs=inputs, encoding=encoding, verify=verify) as job:
        result = job.run(changes)
        job.store.fill(result)
    return result
