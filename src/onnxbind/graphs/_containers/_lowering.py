"""Lowering a boundary: which way each container goes, and the change of the model once all have one.

A sequence or an optional stays as it is inside the graph, between new nodes that build it and take it apart.
A map cannot be built, so its readers and its ZipMap are replaced. A container that goes straight through is
never built. No node of the model is copied, since a Constant may hold weights.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import attrs
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from onnxbind._util import printable
from onnxbind.errors import UnsupportedError
from onnxbind.graphs._containers._builder import BoundaryBuilder, Obstacle, described, splice
from onnxbind.graphs._containers._constraints import carried_constraints
from onnxbind.graphs._containers._maps import (
    is_ml_op,
    readers_of,
    rewrite_reader,
    zipmap_keys,
    zipmap_matrix,
)
from onnxbind.graphs._containers._preparing import needed_opset, prepare
from onnxbind.graphs._containers._sequences import built, taken_apart
from onnxbind.graphs._cut import inferred_outputs
from onnxbind.graphs._edit import (
    graphs_of,
    remove_metadata,
    remove_named,
    replace_all,
    state_constraints,
)
from onnxbind.graphs._index import GraphIndex
from onnxbind.graphs._walk import fresh_name
from onnxbind.typeinfo import MapInfo, Signature, TensorInfo, TypeInfo, is_op, levels
from onnxbind.values import (
    RECORD_KEY,
    LoweredBoundary,
    TensorForm,
    boxes_scalars,
    dimension_names,
    is_container,
    tensor_types,
)


def lower_containers(model: ModelProto) -> None:
    """Give each sequence, map and optional among the inputs and outputs the form of plain tensors, in place.

    The metadata records the signature that the model had. Raises `UnsupportedError` for a container that
    cannot be lowered; the model then still has its boundary and its meaning.
    """
    original = _typed_signature(model)
    inputs = _containers(original.inputs | original.overridable)
    outputs = _containers(original.outputs)
    if not inputs and not outputs:
        return
    containers = [("input", *entry) for entry in inputs] + [("output", *entry) for entry in outputs]
    side, name, info = max(containers, key=lambda entry: needed_opset(model, entry[2]))
    with _naming(side, name, info):
        prepare(model, needed_opset(model, info))
    lowering = _Lowering(model, original)
    for name, info in inputs:
        with _naming("input", name, info):
            lowering.lower_input(name, info)
    for name, info in outputs:
        with _naming("output", name, info):
            lowering.lower_output(name, info)
    lowering.apply()


def _containers(types: Mapping[str, TypeInfo | None]) -> list[tuple[str, TypeInfo]]:
    return [(name, info) for name, info in types.items() if info is not None and is_container(info)]


@contextmanager
def _naming(side: str, name: str, info: TypeInfo) -> Iterator[None]:
    try:
        yield
    except Obstacle as obstacle:
        message = f"the {side} {name!r} of type {info} cannot become plain tensors: {obstacle}"
        raise UnsupportedError(printable(message)) from None


def _typed_signature(model: ModelProto) -> Signature:
    """An output that is declared without a type may be a container too."""
    signature = Signature.from_model(model)
    if None not in signature.outputs.values():
        return signature
    found = {name: info for name, info in inferred_outputs(model).items() if is_container(info)}
    outputs = {name: info or found.get(name) for name, info in signature.outputs.items()}
    return attrs.evolve(signature, outputs=outputs)


class _Lowering:
    """Collects the changes, and leaves the model as it is until `apply`."""

    def __init__(self, model: ModelProto, original: Signature) -> None:
        self._model = model
        self._index = GraphIndex(model.graph)
        self._op = BoundaryBuilder(model)
        self._record = LoweredBoundary(original, {}, {})
        sections = (original.inputs, original.overridable, original.outputs)
        self._dims = {name for section in sections for name in dimension_names(section.values())}
        self._types: dict[str, TensorInfo] = {}
        self._first: list[NodeProto] = []
        self._last: list[NodeProto] = []
        self._replaced: list[tuple[GraphProto, NodeProto, list[NodeProto]]] = []

    def lower_input(self, name: str, info: TypeInfo) -> None:
        if name in self._record.original.overridable:
            raise Obstacle("it has an initializer")
        form = self._new_form(name, info)
        self._record.inputs[name] = form
        count = fresh_name(re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII) + "_count", self._dims)
        self._types |= {form.tensors[role]: each for role, each in form.types(count).items()}
        if "keys" in form.tensors:
            self._replace_readers(name, form)
            return
        aliases = self._index.after(name, "Identity")
        copies = [node for alias in aliases for node in self._index.readers(alias)]
        outputs = [self._record.original.outputs.get(alias, info) for alias in aliases]
        is_read = not all(is_op(node, "Identity") for node in copies)
        if is_read or not all(_travel_alike(info, other) for other in outputs):
            built(self._op, info, form.tensors)
            self._op.nodes[-1].output[0] = name
            self._first += self._op.take()
        else:
            self._replaced += [(self._model.graph, node, []) for node in copies]

    def _replace_readers(self, name: str, form: TensorForm) -> None:
        is_read = False
        for graph, node in readers_of(self._model.graph, name):
            if is_op(node, "Identity"):
                self._replaced.append((graph, node, []))
                continue
            if not isinstance(form.info, MapInfo):
                raise Obstacle(f"{described(node)} reads it")
            rewrite_reader(self._op, graph, node, form.info, form.tensors["keys"], form.tensors["values"])
            self._replaced.append((graph, node, self._op.take()))
            is_read = True
        inner = levels(form.info)[-2]
        assert isinstance(inner, MapInfo)
        assert isinstance(inner.value, TensorInfo)
        if inner.value.shape and not boxes_scalars(inner) and not is_read:
            raise Obstacle("a map's values must be scalars")

    def lower_output(self, name: str, info: TypeInfo) -> None:
        source = self._index.before(name, "Identity")
        given = self._record.inputs.get(source)
        producer = self._index.producer(source)
        if given is not None and not _travel_alike(given.info, info):
            given = None
        if given is not None and source == name:
            self._record.outputs[name] = TensorForm(info, given.tensors)
            return
        if producer is not None and is_ml_op(producer, "ZipMap"):
            self._replace_zipmap(name, info, producer)
            return
        form = self._new_form(name, info)
        if given is not None:
            results = given.tensors
            types = {role: self._types[tensor] for role, tensor in given.tensors.items()}
        elif "keys" in form.tensors:
            maker = "an input of another type" if producer is None else described(producer)
            raise Obstacle(f"{maker} gives it, and only a ZipMap can do without a map")
        else:
            results = taken_apart(self._op, info, name)
            types = {role: _without_names(each) for role, each in form.types().items()}
        for role, tensor in form.tensors.items():
            self._op("Identity", results[role], out=tensor)
            self._types[tensor] = types[role]
        self._last += self._op.take()
        self._record.outputs[name] = form

    def _replace_zipmap(self, name: str, info: TypeInfo, zipmap: NodeProto) -> None:
        self._replaced.append((self._model.graph, zipmap, []))
        for graph, node in readers_of(self._model.graph, zipmap.output[0]):
            if not is_op(node, "Identity"):
                raise Obstacle(f"{described(node)} reads it too")
            self._replaced.append((graph, node, []))
        keys = zipmap_keys(zipmap)
        roles = tensor_types(info)
        if "counts" not in roles or roles["keys"].element_type.dtype != keys.dtype:
            raise Obstacle(f"{described(zipmap)} gives another type")
        form = TensorForm(info, {"matrix": name}, keys)
        zipmap_matrix(self._op, self._model, zipmap, name)
        self._types[name] = form.types()["matrix"]
        self._last += self._op.take()
        self._record.outputs[name] = form

    def _new_form(self, name: str, info: TypeInfo) -> TensorForm:
        roles = tensor_types(info)
        if not roles:
            nodes = [*filter(None, [self._index.producer(name)]), *self._index.readers(name)]
            where = f", at {described(nodes[0])}" if nodes else ""
            raise Obstacle(f"this nesting has no such form{where}")
        return TensorForm(info, {role: self._op.fresh(f"{name}.{role}") for role in roles})

    def apply(self) -> None:
        model = self._model
        graph = model.graph
        # What was declared about a container may be untrue, and a runtime would fold our Shape nodes by it.
        stale = {*self._record.inputs, *self._record.outputs}
        stale.update(name for _, node, _ in self._replaced for name in node.output)
        for scope in graphs_of(graph):
            splice(scope, [(node, nodes) for owner, node, nodes in self._replaced if owner is scope])
            remove_named(scope.value_info, stale)
        for node in reversed(self._first):
            graph.node.insert(0, node)
        graph.node.extend(self._last)
        replace_all(graph.input, self._declarations(graph.input, self._record.inputs))
        replace_all(graph.output, self._declarations(graph.output, self._record.outputs))
        state_constraints(model, carried_constraints(self._record, Signature.from_model(model)))
        remove_metadata(model, RECORD_KEY)
        model.metadata_props.add(key=RECORD_KEY, value=self._record.to_text())

    def _declarations(
        self, values: Iterable[ValueInfoProto], forms: Mapping[str, TensorForm]
    ) -> Iterator[ValueInfoProto]:
        for value in values:
            if value.name not in forms:
                yield value
                continue
            for tensor in forms[value.name].tensors.values():
                yield helper.make_value_info(tensor, self._types[tensor].to_proto(), value.doc_string)


def _travel_alike(given: TypeInfo, returned: TypeInfo | None) -> bool:
    """Whether an input's tensors also stand for an output. Only one of two optionals may have a rank."""
    return tensor_types(given).keys() == tensor_types(returned).keys()


def _without_names(info: TensorInfo) -> TensorInfo:
    """An absent optional has no size to give for a named dimension."""
    return TensorInfo(info.element_type, [dim if isinstance(dim, int) else None for dim in info.shape or ()])
