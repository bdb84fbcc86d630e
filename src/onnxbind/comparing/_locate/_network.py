"""A model's main graph as numbered nodes, from which any set of them can be cut."""

from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from onnxbind.comparing._measure import put_in_order
from onnxbind.comparing._sides import Side
from onnxbind.errors import OnnxBindError
from onnxbind.graphs import (
    FIRST_IR_WITH_OVERRIDES,
    GraphIndex,
    dependencies,
    every_name,
    fresh_name,
    initializer_names,
    is_op,
    load_model,
    nested_nodes,
    replace_all,
    subgraphs,
    typed_values,
    without_graph,
)
from onnxbind.typeinfo import ElementType
from onnxbind.values import SparseTensor, infer, to_proto
from onnxbind.workers import Values


class Piece(NamedTuple):
    """Some nodes as a model of their own, with the call that feeds them."""

    nodes: list[int]
    model: ModelProto
    feeds: dict[str, Any]

    @property
    def outputs(self) -> list[str]:
        return [value.name for value in self.model.graph.output]


class NotRecorded(OnnxBindError):
    """A side that ran the model does not run it with its inner values as outputs."""


class Network(GraphIndex):
    """The nodes and values that the outputs depend on.

    `steps` numbers those that compute something. `static` has the values that the inputs' contents do not
    change: weights, sizes and what is made of them. `tensors` has the computed values that can be cut at.
    """

    def __init__(self, path: Path, fed: Collection[str]) -> None:
        self.model = load_model(path, external_data=True)
        put_in_order(self.model)
        graph = self.model.graph
        self.outputs = list(dict.fromkeys(value.name for value in graph.output))
        nodes, needed = dependencies(graph, self.outputs)
        replace_all(graph.node, nodes)
        super().__init__(graph)
        self.places = {name: place for name, place in self.places.items() if name in needed}
        self.steps = [index for index, node in enumerate(self.nodes) if not is_op(node, "Constant")]
        self.weights = initializer_names(graph) - set(fed)
        self.static = set(self.weights)
        for index, node in enumerate(self.nodes):
            if is_op(node, "Shape", "Size") or self.static.issuperset(self.reads[index]):
                self.static.update(self.results(index))
        self._declared = typed_values(graph)
        self._listed_inputs = {value.name for value in graph.input}
        self.tensors = {name for name in self.places if self._may_be_tensor(name)}

    def _may_be_tensor(self, name: str) -> bool:
        return name not in self._declared or self._declared[name].type.HasField("tensor_type")

    def node_of(self, name: str) -> NodeProto:
        return self.nodes[self.places[name]]

    def sources(self, name: str) -> list[str]:
        """What the node that computes `name` reads."""
        return self.reads[self.places[name]]

    def results(self, index: int) -> list[str]:
        return [name for name in self.nodes[index].output if name in self.places]

    def ancestors(self, index: int, *, stop_at: Collection[str] = ()) -> list[int]:
        """The node and the steps that it depends on, nearest first."""
        found = {index: None}
        waiting = deque(found)
        while waiting:
            for name in self.reads[waiting.popleft()]:
                source = self.places.get(name)
                if source is not None and source not in found and name not in stop_at:
                    found[source] = None
                    waiting.append(source)
        return [each for each in found if each == index or not is_op(self.nodes[each], "Constant")]

    def cut(
        self,
        chosen: Iterable[int],
        values: Mapping[str, Any],
        *,
        severed: Collection[str] = (),
        exposed: Collection[str] = (),
    ) -> Piece:
        """The `chosen` nodes, fed from `values`, with the nodes that make what `values` lacks.

        Its outputs are the values that the rest of the model reads, so a runtime can fuse whatever it fused
        in the whole. `exposed` values are outputs too. A `severed` value is an output, and its readers get
        the one in `values` in its place, so that no error passes through it.
        """
        indices = self._completed(chosen, values)
        made = dict.fromkeys(name for index in sorted(indices) for name in self.results(index))
        read = dict.fromkeys(name for index in sorted(indices) for name in self.reads[index])
        taken = every_name(self.model.graph)
        renamed = {name: fresh_name(f"{name}_given", taken) for name in made if name in severed}

        model = without_graph(self.model)
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_OVERRIDES)
        del model.metadata_props[:]  # Constraints there speak of the whole model's inputs.
        model.functions.extend(self.model.functions)
        graph = model.graph
        graph.name = self.model.graph.name or "part"
        graph.node.extend(self.nodes[index] for index in sorted(indices))
        _rename_reads(graph.node, renamed)
        stored = self.weights.intersection(read)
        graph.initializer.extend(each for each in self.model.graph.initializer if each.name in stored)
        sparse = self.model.graph.sparse_initializer
        graph.sparse_initializer.extend(each for each in sparse if each.values.name in stored)

        feeds = {}
        for name in read:
            if name in stored or (name in made and name not in renamed):
                continue
            given = renamed.get(name, name)
            if name in self.static:  # Some runtimes take sizes and axes only as constants.
                graph.initializer.append(to_proto(values[name], infer(values[name]), name=given))
            else:
                feeds[given] = values.get(name)
                graph.input.append(self._input(name, given, feeds[given]))
        for name in made:
            is_read_outside = name in self.tensors and not indices.issuperset(
                self.reader_places.get(name, ())
            )
            if is_read_outside or name in self.outputs or name in severed or name in exposed:
                graph.output.append(self._output(name, values.get(name)))
        return Piece(sorted(indices), model, feeds)

    def record(self, side: Side, calls: Sequence[Values]) -> list[dict[str, Any]]:
        """For each call, its feeds and every tensor that `side` computes from them."""
        whole = self.cut(range(len(self.nodes)), calls[0], exposed=self.tensors)
        feeds = [{name: call.get(name) for name in whole.feeds} for call in calls]
        answer = side.answer(side.store(whole.model), feeds)
        if answer.failure:
            raise NotRecorded(f"{side.letter.upper()} cannot give the model's inner values: {answer.failure}")
        return [{**call, **outputs} for call, outputs in zip(calls, answer.outputs, strict=True)]

    def _completed(self, chosen: Iterable[int], values: Mapping[str, Any]) -> set[int]:
        indices = set(chosen)
        waiting = list(indices)
        while waiting:
            for name in self.reads[waiting.pop()]:
                source = self.places.get(name)
                is_at_hand = isinstance(values.get(name), np.ndarray)
                if source is not None and source not in indices and not is_at_hand:
                    indices.add(source)
                    waiting.append(source)
        return indices

    def _input(self, name: str, given: str, value: Any) -> ValueInfoProto:
        if name in self._listed_inputs and name in self._declared:
            return self._declared[name]
        return helper.make_value_info(given, infer(value).to_proto())

    def _output(self, name: str, value: Any) -> ValueInfoProto:
        if isinstance(value, np.ndarray):
            element_type = ElementType.from_dtype(value.dtype)
            return helper.make_tensor_value_info(name, element_type.code, [None] * value.ndim)
        if name not in self._declared:
            return ValueInfoProto(name=name)
        declared = self._declared[name]
        if declared.type.HasField("tensor_type") and not isinstance(value, SparseTensor):
            # Exporters leave stale shapes on inner values, and a runtime holds an output to its shape.
            return helper.make_tensor_value_info(name, declared.type.tensor_type.elem_type, None)
        return declared


def _rename_reads(nodes: Iterable[NodeProto], renamed: Mapping[str, str]) -> None:
    for node in nested_nodes(nodes):
        node.input[:] = [renamed.get(name, name) for name in node.input]
        for body in subgraphs(node):
            for value in body.output:
                value.name = renamed.get(value.name, value.name)
