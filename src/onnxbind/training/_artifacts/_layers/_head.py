"""A new last layer, for another number of classes."""

import math

import attrs
import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import Moving, NodeBuilder, extract, rename_values, state_constraints
from onnxbind.training._artifacts._layers._finding import (
    ENDINGS,
    LinearLayer,
    find_layers,
    float_type,
    head_of,
    window_of,
)
from onnxbind.training._artifacts._losses import masked_mean
from onnxbind.training._artifacts._parameters import Catalog
from onnxbind.training._artifacts._view import GraphView
from onnxbind.typeinfo import Signature


def add_head(view: GraphView, catalog: Catalog, classes: int) -> tuple[ModelProto, list[str]]:
    """A model whose first output scores `classes`, and the names of the new weight and bias.

    The head takes the place of the layer that gave the first output. A backbone's features are averaged
    over positions, and the head's `logits` come before its other outputs.
    """
    graph = view.model.graph
    first, *others = graph.output
    old = head_of(view, list(find_layers(view, catalog)), first.name)
    head = _Head(view, classes)
    if old is None:
        outputs = [head.on_backbone(first), first, *others]
    else:
        outputs = [head.in_place_of(old, first), *others]
    graph.node.extend(head.op.take())
    model = extract(view.model, outputs, list(view.inputs.values()))
    if old is not None:
        rename_values(model.graph, {outputs[0].name: first.name})
        _forget_labels(model, first.name)
    return model, head.names


def _forget_labels(model: ModelProto, output: str) -> None:
    """They named the classes of the old head."""
    stated = Signature.from_model(model).constraints
    labels = {name: classes for name, classes in stated.labels.items() if name != output}
    state_constraints(model, attrs.evolve(stated, labels=labels))


class _Head:
    def __init__(self, view: GraphView, classes: int) -> None:
        self._view = view
        self._classes = classes
        self.op = NodeBuilder(view.model, "head")
        self.names = [self.op.fresh("head.weight"), self.op.fresh("head.bias")]

    def on_backbone(self, output: ValueInfoProto) -> ValueInfoProto:
        op = self.op
        view = self._view
        declared = [dim.dim_value or None for dim in output.type.tensor_type.shape.dim]
        shape = view.shape(output.name) or declared
        axis = 1 if len(shape) > 3 else -1
        width = shape[axis] if len(shape) > 1 else None
        if width is None and len(declared) == len(shape) > 1:
            width = declared[axis]
        if not width:
            expected = "a batch of features whose number is fixed"
            problem = Problem(f"output {output.name!r}", expected, str(shape), "new_head needs that")
            raise ValidationError(problem)
        features = op("Cast", output.name, to=TensorProto.FLOAT)
        if len(shape) == 3:
            features = masked_mean(op, features, view.roles.padding_mask())
        elif len(shape) > 3:
            features = op("Flatten", op("GlobalAveragePool", features))
        logits = op("Gemm", features, *self._parameters([width]), transB=1, out=op.fresh("logits"))
        result = helper.make_tensor_value_info(logits, TensorProto.FLOAT, [None, self._classes])
        if declared:
            result.type.tensor_type.shape.dim[0].CopyFrom(output.type.tensor_type.shape.dim[0])
        return result

    def in_place_of(self, old: LinearLayer, output: ValueInfoProto) -> ValueInfoProto:
        op = self.op
        view = self._view
        rank = len(output.type.tensor_type.shape.dim) or len(view.shape(output.name) or ())
        features = op("Cast", old.source, to=TensorProto.FLOAT)
        weight, bias = self._parameters(list(old.shape[1:]))
        if old.is_convolution:
            scores = op("Conv", features, weight, bias, **window_of(old.node))
        else:
            scores = op("Add", op("MatMul", features, op("Transpose", weight)), bias)
        found = len(view.shape(old.source) or ())
        if rank == 2 and found != 2:
            scores = op("Flatten", scores)
        elif rank > found == 2:  # The rows were flattened for a Gemm, and get their shape back.
            reshape = view.made_by(view.before(old.source, *Moving.KEEP_SHAPE), "Reshape", "Flatten")
            if reshape is None:
                raise ValidationError(Problem("new_head", "a last layer over the last axis", old.module))
            shape = op("Concat", op("Shape", reshape.input[0], end=-1), op.constant([self._classes]), axis=0)
            scores = op("Reshape", scores, shape)
        axis = 1 if old.is_convolution else -1
        ending = view.made_by(view.before(output.name, *Moving.KEEP_SHAPE), *ENDINGS)
        if ending is not None and ending.op_type == "Sigmoid":
            scores = op("Sigmoid", scores)
        elif ending is not None:
            scores = op(ending.op_type, scores, axis=axis)
        code = float_type(view, output.name)
        if code != TensorProto.FLOAT:
            scores = op("Cast", scores, to=code)
        result = ValueInfoProto(name=scores, type=output.type)
        if result.type.tensor_type.shape.dim:
            result.type.tensor_type.shape.dim[axis].dim_value = self._classes
        return result

    def _parameters(self, inputs: list[int]) -> list[str]:
        """They start as PyTorch's do."""
        random = np.random.default_rng(0)
        bound = 1 / math.sqrt(math.prod(inputs))
        for name, shape in zip(self.names, ([self._classes, *inputs], [self._classes]), strict=True):
            values = random.uniform(-bound, bound, shape).astype(np.float32)
            self._view.model.graph.initializer.append(self._view.weights.tensor(name, values))
        return self.names
