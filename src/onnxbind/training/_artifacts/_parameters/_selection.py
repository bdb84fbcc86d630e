"""Turning the caller's names and globs into initializers, and moving those between a graph and its inputs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from onnx import ModelProto, helper

from onnxbind._util import listed, suggestion
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import defined_names, remove_named
from onnxbind.training._artifacts._parameters._catalog import ParameterInfo
from onnxbind.training._artifacts._view import FLOATING
from onnxbind.training._artifacts._weights import Weights
from onnxbind.training._checkpoint import Array


def select(
    model: ModelProto,
    parameters: Mapping[str, ParameterInfo],
    requires_grad: Collection[str],
    frozen: Collection[str],
) -> tuple[list[str], list[str]]:
    """The initializers that each list stands for. Where a glob makes the lists overlap, `frozen` wins."""
    finder = _Finder(model, parameters)
    trained = [name for pattern in requires_grad for name in finder.find("requires_grad", pattern)]
    kept = [name for pattern in frozen for name in finder.find("frozen", pattern)]
    problems = finder.problems
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    for name in dict.fromkeys(trained):
        if name in requires_grad and name in frozen:
            problems.append(Problem(name, "a place in requires_grad or in frozen", "both"))
        elif types[name] not in FLOATING:
            note = "it cannot be trained"
            if parameters[name].role == "quantised":
                note += "; adapt a quantised layer with lora=LoRA(...)"
            problems.append(
                Problem(name, "a floating type of 16 bits or more", parameters[name].element_type, note)
            )
    if problems:
        raise ValidationError(problems)
    chosen = dict.fromkeys(name for name in trained if name in requires_grad or name not in kept)
    return list(chosen), [name for name in dict.fromkeys(kept) if name not in chosen]


class _Finder:
    def __init__(self, model: ModelProto, parameters: Mapping[str, ParameterInfo]) -> None:
        self.problems: list[Problem] = []
        self._model, self._parameters = model, parameters
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for info in parameters.values():
            for name in (info.name, *info.aliases):
                self._by_name[name].append(info.name)

    def find(self, argument: str, pattern: str) -> list[str]:
        if pattern in self._parameters:
            return [pattern]
        found = self._by_name.get(pattern) or [
            name for alias, names in self._by_name.items() if fnmatchcase(alias, pattern) for name in names
        ]
        if not found:
            self.problems.append(self._no_match(argument, pattern))
        # A glob passes over buffers and settings, unless it matches nothing else.
        for roles in (("weight",), ("quantised",), ("buffer", "statistic")):
            if chosen := [name for name in found if self._parameters[name].role in roles]:
                return chosen
        return found

    def _no_match(self, argument: str, pattern: str) -> Problem:
        if any(mark in pattern for mark in "*?["):
            weights = [(*i.aliases, i.name)[0] for i in self._parameters.values() if i.trained]
            note = f"the weights are {listed(weights)}"
            return Problem(argument, "a pattern that matches a weight", repr(pattern), note)
        if pattern in defined_names(self._model.graph):
            note = "it is a value with no initializer"
        else:
            note = suggestion(pattern, self._by_name)
        return Problem(argument, "the name of an initializer", repr(pattern), note)


def lift_initializers(model: ModelProto, names: Collection[str], weights: Weights) -> dict[str, Array]:
    """Make inputs of the initializers `names`, in their order and after all others. Gives their values."""
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    remove_named(graph.input, stored)
    remove_named(graph.value_info, stored)
    arrays = {}
    for tensor in graph.initializer:
        if tensor.name in names:
            arrays[tensor.name] = weights.array(tensor).copy()
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    remove_named(graph.initializer, names)
    return arrays
