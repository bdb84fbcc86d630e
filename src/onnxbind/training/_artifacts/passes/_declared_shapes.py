"""Dropping what a model declares about the sizes of its values, where it cannot be true."""

from collections import Counter

from onnx import GraphProto, ModelProto, ValueInfoProto, checker, shape_inference

from onnxbind.graphs import declarations, fresh_name, without_weights


def correct_declarations(model: ModelProto) -> None:
    """Change the outputs and `value_info` in place. The label is declared like an output, and so checked."""
    graph = model.graph
    fed = {value.name for value in graph.input}
    values = [value for value in [*graph.value_info, *graph.output] if value.name not in fed]
    _forget_stale_sizes(model, values)
    names = _dimension_names(graph)
    for value in values:
        dims = value.type.tensor_type.shape.dim
        counts = Counter(dim.dim_param for dim in dims)
        for dim in dims:
            # PyTorch's older exporter makes up one name for all the free axes of an output.
            if counts[dim.dim_param] > 1 and dim.dim_param not in names:
                dim.ClearField("dim_param")


def _dimension_names(graph: GraphProto) -> set[str]:
    return {dim.dim_param for value in graph.input for dim in value.type.tensor_type.shape.dim} - {""}


def _forget_stale_sizes(model: ModelProto, values: list[ValueInfoProto]) -> None:
    """If one fixed size contradicts the inputs, keep only those that follow from them. So for a rank.

    A batch size is often freed by editing the inputs alone. Such a model runs, but the runtime would
    take the old size for the result of a `Shape`.
    """
    bare = _without_declarations(model)
    try:
        inferred = declarations(shape_inference.infer_shapes(bare).graph)
    except (shape_inference.InferenceError, checker.ValidationError, RuntimeError, ValueError):
        return  # onnx is stricter than runtimes; a model that is broken is explained further on.
    free = _dimension_names(bare.graph)
    named = _dimension_names(model.graph)
    doubted = []
    for value in values:
        dims = value.type.tensor_type.shape.dim
        found = inferred.get(value.name, ValueInfoProto()).type.tensor_type
        sizes = [dim.dim_value or dim.dim_param for dim in found.shape.dim]
        if not found.HasField("shape"):
            sizes = [""] * len(dims)
        elif len(sizes) != len(dims):
            value.type.tensor_type.ClearField("shape")  # Such as `[]`, written for "not known".
            continue
        for dim, size in zip(dims, sizes, strict=True):
            if dim.dim_value > 0 and dim.dim_value != size:
                doubted.append((dim, size))
    if any(isinstance(size, int) or size in free for _, size in doubted):
        for dim, size in doubted:
            dim.ClearField("dim_value")
            if isinstance(size, str) and size in named:
                dim.dim_param = size


def _without_declarations(model: ModelProto) -> ModelProto:
    """The nodes and inputs, with a name for each free size of an input and without the weights' elements."""
    bare = without_weights(model)
    del bare.graph.value_info[:]
    del bare.graph.output[:]
    taken = _dimension_names(model.graph)
    for value in bare.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value <= 0 and not dim.dim_param:
                dim.dim_param = fresh_name("free", taken)
    return bare
