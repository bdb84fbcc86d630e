"""What a failed call shows: a fault of its sizes, of the model whatever it is given, or perhaps neither."""

import re

from onnx import GraphProto

from onnxbind.graphs import dependencies, is_op, nested_nodes, node_title, sizing_operands, used_names
from onnxbind.values import dimension_names
from onnxbind.workers import Trial, Trials

_BAD_VALUE = re.compile(r"out of (data )?(bounds|range)|indices|sequence_lens|invalid value", re.IGNORECASE)
_NO_MEMORY = re.compile(r"alloc|memory|SIGKILL", re.IGNORECASE)
_TWO_SIZES = re.compile(r"(?<![\w:.])\d+\b.*(?<![\w:.])\d+\b")


def failing_node(trial: Trial, graph: GraphProto) -> str | None:
    return None if trial.reply.node is None else node_title(graph.node[trial.reply.node])


def ran_out(trial: Trial) -> bool:
    """Whether the call was too large to make, or for the time or the memory. That says nothing of a model."""
    return not trial.was_made or trial.reply.timed_out or _NO_MEMORY.search(trial.reply.failure) is not None


def may_be_the_values(trial: Trial, trials: Trials, graph: GraphProto) -> bool:
    """Whether the call may have failed because its values make no sense, and not for its sizes."""
    if trial.reply.node is None or not trial.blames_sizes:
        return True
    from_values = _given_inputs(graph)
    # An input that is the same in every call picks the same branch in every call.
    from_changing = from_values - _steady_inputs(trials)
    failing = graph.node[trial.reply.node]
    on_the_way, _ = dependencies(graph, failing.output)
    for node in nested_nodes(on_the_way):
        if is_op(node, "If") and node.input[0] in from_changing:
            return True
        if not from_values.isdisjoint(sizing_operands(node)):
            return True
        for reached in (from_values, from_changing):
            if not is_op(node, "Shape", "Size") and not reached.isdisjoint(used_names(node)):
                reached.update(filter(None, node.output))
    indices = [name for node in nested_nodes([failing]) for name in node.input[1:]]
    is_indexed_by_values = not from_values.isdisjoint(indices)
    return is_indexed_by_values and _BAD_VALUE.search(trial.reply.runtime_message) is not None


def fails_any_call(furthest: Trial, trials: Trials, graph: GraphProto) -> bool:
    """Whether neither other values nor other sizes would get past the node at which a call failed."""
    if furthest.reply.node is None:
        return False
    _, needed = dependencies(graph, graph.node[furthest.reply.node].output)
    if needed.isdisjoint(_given_inputs(graph)):
        return True
    if may_be_the_values(furthest, trials, graph):
        return False
    space = trials.space
    if any(getattr(space.inputs[name], "shape", None) is None for name in needed & space.inputs.keys()):
        return False  # The rank of a tensor, or the length of a sequence, is never varied.
    sizing = [name for name in space.variables if not needed.isdisjoint(space.inputs_with(name))]
    if not sizing:
        return True
    # The runtime names the sizes that clash. If they stay the same whatever ours are, they are not ours.
    alike = [trial for trial in trials.made() if trial.reply.node == furthest.reply.node]
    if any(len({trial.sizes[name] for trial in alike}) < 3 for name in sizing):
        return False
    messages = {trial.reply.failure for trial in alike}
    return len(messages) == 1 and _TWO_SIZES.search(furthest.reply.failure) is not None


def _given_inputs(graph: GraphProto) -> set[str]:
    return {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}


def _steady_inputs(trials: Trials) -> set[str]:
    types = trials.space.inputs
    unresized = {name for name in trials.real or () if not dimension_names([types.get(name)])}
    return unresized | set(trials.held)
