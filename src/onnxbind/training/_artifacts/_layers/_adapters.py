"""Adding LoRA adapters to a forward model."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from onnxbind._util import listed
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import NodeBuilder, attribute, replace_all
from onnxbind.training._artifacts._layers._finding import (
    LinearLayer,
    find_layers,
    float_type,
    head_of,
    window_of,
)
from onnxbind.training._artifacts._parameters import Catalog
from onnxbind.training._artifacts._view import GraphView
from onnxbind.training._convention import Adapters
from onnxbind.training._lora import LoRA


class Adapted(NamedTuple):
    """`merges` tells an export which adapters it can add to their layers' weights, and how."""

    adapters: Adapters
    merges: list[dict[str, Any]]


class _Part(NamedTuple):
    """A module of PyTorch's: the outputs of a layer from `start` to `stop`."""

    module: str
    start: int
    stop: int


def add_adapters(view: GraphView, catalog: Catalog, lora: LoRA) -> Adapted:
    chosen = _choose(view, catalog, lora.targets)
    view.freeze()
    writer = _AdapterWriter(view, lora)
    by_value: dict[str, LinearLayer] = {layer.result: layer for layer in chosen}
    for node in view.model.graph.node:
        layer = by_value.get(node.output[0]) if node.output else None
        if layer is None:
            writer.op.nodes.append(node)
        elif layer.is_fused:
            writer.adapt_weight(node, layer, chosen[layer][0])
        else:
            writer.add_branch(node, layer, chosen[layer])
    replace_all(view.model.graph.node, writer.op.take())
    return Adapted(Adapters(lora.rank, lora.alpha, lora.dropout, writer.modules), writer.merges)


def _choose(
    view: GraphView, catalog: Catalog, targets: Sequence[str] | None
) -> dict[LinearLayer, list[_Part]]:
    layers = [layer for layer in find_layers(view, catalog) if attribute(layer.node, "group", 1) == 1]
    parts = {layer: list(_parts(view, layer)) for layer in layers}
    if targets is None:
        head = head_of(view, layers, view.model.graph.output[0].name)
        inner = [layer for layer in layers if layer is not head]
        linear = [layer for layer in inner if not layer.is_convolution]
        chosen = {layer: parts[layer] for layer in linear or inner}
        if not chosen:
            raise ValidationError(Problem("lora", "a model with a linear layer before its head", "none"))
        return chosen
    found: defaultdict[LinearLayer, set[_Part]] = defaultdict(set)
    problems = []
    for target in targets:
        matched = [(layer, part) for layer in layers for part in _matching(target, layer, parts[layer])]
        for layer, part in matched:
            found[layer].add(part)
        if not matched:
            note = f"the layers are {listed(_kinds(part.module for each in parts.values() for part in each))}"
            problems.append(Problem("targets", "a pattern that matches a layer", repr(target), note))
    if problems:
        raise ValidationError(problems)
    return {layer: sorted(found[layer], key=lambda part: part.start) for layer in layers if layer in found}


def _kinds(modules: Iterator[str]) -> list[str]:
    """One glob for the modules that differ only in their numbers."""
    globs = (".".join("*" if word.isdigit() else word for word in module.split(".")) for module in modules)
    return list(dict.fromkeys(globs))


def _matching(target: str, layer: LinearLayer, parts: Sequence[_Part]) -> Sequence[_Part]:
    def matches(*names: str) -> bool:
        return any(f".{name}".endswith(f".{target}") or fnmatchcase(name, target) for name in names)

    if found := [part for part in parts if matches(part.module, f"{part.module}.weight")]:
        return found
    # "*v_proj*" is also a part of the name of a packed qkv_proj, but was answered above.
    return parts if matches(layer.module, f"{layer.module}.weight", layer.stored, layer.node.name) else ()


def _parts(view: GraphView, layer: LinearLayer) -> Iterator[_Part]:
    """Queries, keys and values that were packed into one weight get an adapter each, as they have in peft."""
    followers = view.readers(layer.result)
    if [node.op_type for node in followers] == ["Add"]:
        followers = view.readers(followers[0].output[0])
    attention = next((node for node in followers if node.op_type == "GroupQueryAttention"), None)
    if attention is None or attention.input[1] or not layer.module.endswith("qkv_proj"):
        yield _Part(layer.module, 0, layer.shape[0])
        return
    shared = attribute(attention, "kv_num_heads")
    counts = [attribute(attention, "num_heads"), shared, shared]
    size = layer.shape[0] // sum(counts)
    start = 0
    for letter, count in zip("qkv", counts, strict=True):
        yield _Part(f"{layer.module.removesuffix('qkv_proj')}{letter}_proj", start, start + count * size)
        start += count * size


class _AdapterWriter:
    def __init__(self, view: GraphView, lora: LoRA) -> None:
        self.op = NodeBuilder(view.model, "lora")
        self.modules: dict[str, list[str]] = {}
        self.merges: list[dict[str, Any]] = []
        self._view = view
        self._lora = lora
        self._random = np.random.default_rng(lora.seed)
        self._scale = lora.alpha / lora.rank
        self._shared: dict[tuple[str, _Part], list[str]] = {}

    def add_branch(self, last: NodeProto, layer: LinearLayer, parts: Sequence[_Part]) -> None:
        """`last` is the node that gives the layer's result."""
        op = self.op
        plain = last.output[0] = op.fresh(f"{layer.result}_base")
        op.nodes.append(last)
        code = float_type(self._view, layer.source)
        source = layer.source if code == TensorProto.FLOAT else op("Cast", layer.source, to=TensorProto.FLOAT)
        change = self._side_by_side(layer, parts, [self._change(layer, part, source) for part in parts])
        if code != TensorProto.FLOAT:
            change = op("Cast", change, to=code)
        op("Add", plain, change, out=layer.result)
        if attribute(layer.node, "alpha", 1) == 1:
            self._note_merge(layer, parts, layer.result, plain)

    def _side_by_side(self, layer: LinearLayer, parts: Sequence[_Part], changes: Sequence[str]) -> str:
        """The changes of `parts` along the last axis, with zeros for the outputs that have no adapter."""
        op = self.op
        leading = [0] * (len(self._view.shape(layer.result) or range(3)) - 1)
        padded = []
        reached = 0
        for part, change in zip(parts, changes, strict=True):
            before = part.start - reached
            after = layer.shape[0] - part.stop if part is parts[-1] else 0
            if before or after:
                change = op("Pad", change, op.constant([*leading, before, *leading, after]))
            padded.append(change)
            reached = part.stop
        return padded[0] if len(padded) == 1 else op("Concat", *padded, axis=-1)

    def adapt_weight(self, node: NodeProto, layer: LinearLayer, part: _Part) -> None:
        """Nothing can be added to the product inside a fused node, so its weight is changed."""
        if self._lora.dropout:
            note = f"{layer.module} is fused"
            raise ValidationError(Problem("dropout", "0", str(self._lora.dropout), note))
        op = self.op
        weight = node.input[1]
        down, up = (op("Flatten", name, axis=1) for name in self._pair(layer, part))
        change = op("Reshape", op("Gemm", up, down, alpha=self._scale), op.constant(layer.shape))
        if not layer.is_by_output:
            change = op("Transpose", change)
        node.input[1] = op("Add", weight, op("Cast", change, to=float_type(self._view, weight)))
        op.nodes.append(node)
        self._note_merge(layer, [part], node.input[1], weight)

    def _change(self, layer: LinearLayer, part: _Part, source: str) -> str:
        op = self.op
        down, up = self._pair(layer, part)
        if self._lora.dropout:
            source = op("Dropout", source, op.constant(self._lora.dropout, np.float32))
        scale = op.constant(self._scale, np.float32)
        if layer.is_convolution:
            return op("Conv", op("Mul", op("Conv", source, down, **window_of(layer.node)), scale), up)
        thin = op("Mul", op("MatMul", source, op("Transpose", down, perm=[1, 0])), scale)
        return op("MatMul", thin, op("Transpose", up, perm=[1, 0]))

    def _pair(self, layer: LinearLayer, part: _Part) -> list[str]:
        """A and B, laid out and started as in peft. A layer that is applied twice has one pair."""
        if (layer.stored, part) not in self._shared:
            rank = self._lora.rank
            bound = 1 / math.sqrt(math.prod(layer.shape[1:]))
            down = self._random.uniform(-bound, bound, (rank, *layer.shape[1:])).astype(np.float32)
            up = np.zeros((part.stop - part.start, rank, *[1] * (len(layer.shape) - 2)), np.float32)
            module = part.module if part.module not in self.modules else self.op.fresh(layer.result)
            names = [self.op.fresh(f"{module}.lora_{letter}.weight") for letter in "AB"]
            self._view.model.graph.initializer.extend(map(self._view.weights.tensor, names, (down, up)))
            self.modules[module] = self._shared[layer.stored, part] = names
        return self._shared[layer.stored, part]

    def _note_merge(self, layer: LinearLayer, parts: Sequence[_Part], total: str, plain: str) -> None:
        """Only into a weight that no other layer reads, and whose type keeps the sum's digits."""
        view = self._view
        name = plain if layer.is_fused else layer.node.input[1]
        is_by_output = layer.is_by_output
        turn = view.made_by(name, "Transpose")
        if turn is not None and view.uses[name] == 1 and not layer.is_convolution:
            name = turn.input[0]
            is_by_output = not is_by_output
        is_own = name == layer.stored and view.uses[name] == 1
        if is_own and view.initializers[name].data_type in (TensorProto.FLOAT, TensorProto.DOUBLE):
            pairs = [[*self._pair(layer, part), part.start] for part in parts]
            self.merges.append(
                {"total": total, "plain": plain, "weight": name, "by_output": is_by_output, "pairs": pairs}
            )
