"""An edit from start to end: apply it, run the result, and declare what that shows."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import ModelProto

from onnxbind.editing._changes import Changes, ModelEditor
from onnxbind.editing._verify import EditedModel, verify_edit
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import (
    ModelSource,
    checked_source,
    data_folder,
    has_type,
    load_model,
    naming_file,
    read_external_data,
)
from onnxbind.testdata_loader import read_feeds
from onnxbind.typeinfo import Signature, TypeInfo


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
        outputs: The outputs or inner values to return. What they do not need is removed.
        no_zipmap: Give a classifier's probabilities as a matrix, with its classes as labels.
        ranges, columns, labels, multiples: Constraints to state, as in `Constraints`.
        categories: The only values that an input takes. Its type decides whether they are texts or numbers.
        inputs: A call of the edited model, or a file that holds one, for where made-up values fail.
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
    )
    model = checked_source(model)
    result = edited_model(model, changes, inputs=inputs, encoding=encoding, verify=verify)
    read_external_data(result, data_folder(model) if isinstance(model, str | os.PathLike) else None)
    return result


def edited_model(
    source: ModelSource, changes: Changes, *, inputs: Any, encoding: str | None, verify: bool
) -> ModelProto:
    """The edited model, whose external data stays in the files beside `source`."""
    folder = data_folder(source) if isinstance(source, str | os.PathLike) else None
    editor = ModelEditor(load_model(source, external_data=folder is None), changes)
    model = editor.model
    if verify and changes.touch_the_graph():
        if isinstance(inputs, str | os.PathLike):
            inputs = read_feeds(inputs, Signature.from_model(model), encoding=encoding, dims="ignore")
        old_names = {new: old for old, new in changes.rename.items()}
        with naming_file(source):
            observed = verify_edit(EditedModel(folder, editor.original, model, old_names), inputs)
        for value in model.graph.output:
            editor.declare_output(value, observed[value.name])
    untyped = [value.name for value in model.graph.output if not has_type(value)]
    if untyped:
        note = "nothing tells it, so give it with the types"
        raise ValidationError(Problem(name, "a type", "none", note) for name in untyped)
    return model
