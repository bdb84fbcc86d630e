"""The graphs of a session, brought into one form whichever version or package wrote them."""

import copy
from collections.abc import Collection, Mapping, Sequence

import attrs
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxbind._util import StrPath
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.graphs import GraphIndex, ModelSource, NodeBuilder, Weights, attribute, operand, write_model
from onnxbind.training._artifacts import inference_model, open_base, open_eval_model, open_training_model
from onnxbind.training._artifacts.passes import find_tables
from onnxbind.training._checkpoint import Checkpoint, TrainingState
from onnxbind.training._convention import CLASS_LOSSES, GraphRoles, read_stamp
from onnxbind.training._flat import Array, Specs, is_narrow, working_dtype
from onnxbind.typeinfo import ElementType, TensorInfo


@attrs.frozen
class StepGraphs:
    """A session's models, which nobody changes.

    Attributes:
        training: Its gradient outputs are at least float32.
        roles: What the inputs and outputs of `training` are.
        specs: Each parameter's type and shape.
        tables: For each parameter whose gradient can be had as rows: the names of the indices and the rows.
        evaluation: The eval model as it was given.
        weights: The data of the two models' stubs, which are their base.
    """

    training: ModelProto
    roles: GraphRoles
    specs: Specs
    tables: Mapping[str, tuple[str, str]]
    evaluation: ModelProto | None
    weights: Weights

    def need_evaluation(self, call: str) -> ModelProto:
        if self.evaluation is None:
            raise UnsupportedError(f"{call} needs an eval model, and this session was opened without one")
        return self.evaluation

    def counting_evaluation(self, call: str) -> tuple[ModelProto, Mapping[str, str]]:
        """The eval model, and its outputs that count "labels" and "correct" ones, as far as can be told."""
        model = self.need_evaluation(call)
        counts = self.stated_eval_counts()
        if counts or _class_loss(model) is None:
            return model, counts
        model = copy.deepcopy(model)
        return model, _add_counts(model, with_correct=True)

    def stated_eval_counts(self) -> Mapping[str, str]:
        stamp = None if self.evaluation is None else read_stamp(self.evaluation, "eval")
        counts: Mapping[str, str] = (stamp or {}).get("counts", {})
        return counts

    def check_export(self, outputs: Sequence[str] | None) -> None:
        inference_model(self.need_evaluation("export_path"), outputs, {}, self.weights, None)

    def export(self, outputs: Sequence[str] | None, parameters: Mapping[str, Array], path: StrPath) -> None:
        evaluation, weights = self.need_evaluation("export_for_inference"), self.weights.extended()
        write_model(inference_model(evaluation, outputs, parameters, weights, self.roles.lora), weights, path)


def open_graphs(
    train_model: ModelSource, eval_model: ModelSource | None, checkpoint: Checkpoint, weights: Weights
) -> StepGraphs:
    model, roles, specs = open_training_model(train_model, checkpoint, weights)
    evaluation = None if eval_model is None else open_eval_model(eval_model, specs, model, weights)
    weights = open_base(train_model, model, evaluation, weights, roles.base)
    tables = find_tables(model, roles, specs)
    if not roles.counts and _class_loss(model) is not None:
        roles = attrs.evolve(roles, counts=_add_counts(model, with_correct=False))
    if any(is_narrow(specs[name][0]) for name in roles.gradients):
        roles = attrs.evolve(roles, gradients=_widen_gradients(model, roles, specs))
    return StepGraphs(model, roles, specs, tables, evaluation, weights)


def _class_loss(model: ModelProto) -> NodeProto | None:
    """The node that gives the model's loss, if that is a plain mean over class labels."""
    if not model.graph.output:
        return None
    node = GraphIndex(model.graph).made_by(model.graph.output[0].name, *CLASS_LOSSES)
    if node is None:
        return None
    is_plain_mean = attribute(node, "reduction", b"mean") == b"mean" and not operand(node, 2)
    return node if is_plain_mean and operand(node, 1) else None


def _add_counts(model: ModelProto, *, with_correct: bool) -> dict[str, str]:
    """Add the outputs that older artifacts lack."""
    loss, op = _class_loss(model), NodeBuilder(model, "count")
    assert loss is not None
    labels = op("Cast", loss.input[1], to=TensorProto.INT64)
    ignored = op.constant(attribute(loss, "ignore_index", -1))
    marks = {"labels": op("Not", op("Equal", labels, ignored))}
    if with_correct:
        best = op("ArgMax", op("Cast", loss.input[0], to=TensorProto.FLOAT), axis=1, keepdims=0)
        marks["correct"] = op("And", op("Equal", best, labels), marks["labels"])
    counts = {
        kind: op("ReduceSum", op("Cast", marked, to=TensorProto.INT64), keepdims=0)
        for kind, marked in marks.items()
    }
    model.graph.node.extend(op.take())
    model.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.INT64, []) for name in counts.values()
    )
    return counts


def _widen_gradients(model: ModelProto, roles: GraphRoles, specs: Specs) -> dict[str, str]:
    """Older artifacts give a gradient in its parameter's type, and the optimizer works in a wider one."""
    op = NodeBuilder(model, "gradient")
    outputs = {value.name: value for value in model.graph.output}
    gradients = {}
    for name, output in roles.gradients.items():
        dtype, shape = specs[name]
        code = helper.np_dtype_to_tensor_dtype(working_dtype(dtype))
        gradient = op("Cast", output, to=code)
        outputs[output].CopyFrom(helper.make_tensor_value_info(gradient, code, shape))
        gradients[name] = gradient
    model.graph.node.extend(op.take())
    return gradients


def check_parameters(state: TrainingState, specs: Specs, trainable: Collection[str]) -> None:
    """Raise `ValidationError` unless `state` holds the parameters that a training graph takes."""
    problems = []
    trained = set(state.trainable)
    for name, (dtype, shape) in specs.items():
        path, expected = f"checkpoint parameter {name!r}", TensorInfo(ElementType.from_dtype(dtype), shape)
        if name not in state.arrays:
            problems.append(Problem(path, str(expected), "nothing", "is this another model's checkpoint?"))
            continue
        array = state.arrays[name]
        if array.dtype != dtype or (array.shape != shape and name not in state.unshaped):
            actual = TensorInfo(ElementType.from_dtype(array.dtype), array.shape)
            problems.append(Problem(path, str(expected), str(actual)))
        elif (name in trained) != (name in trainable):
            wanted, found = "a trainable one", "a frozen one"
            if name in trained:
                wanted, found = found, wanted
            note = "the artifacts were generated with another requires_grad"
            problems.append(Problem(path, wanted, found, note))
    problems += [
        Problem(f"checkpoint parameter {name!r}", "a parameter of the training model", "an unknown name")
        for name in state.trainable
        if name not in specs
    ]
    if problems:
        raise ValidationError(problems)
