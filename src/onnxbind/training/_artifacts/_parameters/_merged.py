"""Separating the parameters that an exporter stored once because their values were equal."""

from collections.abc import Collection, Hashable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind.graphs import every_name, fresh_name, is_op, remove_named
from onnxbind.training._artifacts._parameters._roles import role_of
from onnxbind.training._artifacts._parameters._torch_names import TorchNames, TorchOrigin, Use, is_invented
from onnxbind.training._artifacts._view import FLOATING, GraphView


@attrs.define
class Stored:
    """An initializer, the uses that are one parameter with it, and what was done to make that so."""

    uses: list[Use]
    origins: list[TorchOrigin]
    note: str = ""
    guessed: bool = False


def is_uniform(array: NDArray[Any]) -> bool:
    if not array.size:
        return True
    return bool(np.all(array.flat[:64] == array.flat[0]) and np.all(array == array.flat[0]))


def separate(view: GraphView, names: TorchNames, pinned: Collection[str]) -> dict[str, Stored]:
    """Give each parameter an initializer of its own, but leave those in `pinned`. Describes them all."""
    graph = view.model.graph
    plans = {}
    for name in view.initializers:
        uses = names.uses.get(name, [])
        origins = [names.origin(use) for use in uses]
        plans[name] = [Stored(uses, origins)] if name in pinned else _groups(name, uses, origins, view, names)

    taken = every_name(graph)
    result: dict[str, Stored] = {}
    for name, (first, *others) in plans.items():
        result[name] = first
        for group in others:
            own = _own_name(name, group, view, result, taken)
            group.note = f"the file merged it with {name!r}, which was equal"
            result[own] = group
            graph.initializer.add().CopyFrom(view.initializers[name])
            graph.initializer[-1].name = own
    _rewire(view, result)
    return result


def _groups(
    name: str, uses: list[Use], origins: list[TorchOrigin], view: GraphView, names: TorchNames
) -> list[Stored]:
    tensor = view.initializers[name]
    whole = [Stored(uses, origins)]
    if len(uses) < 2 or tensor.data_type not in FLOATING:
        return whole
    if all(role_of(tensor, [u], o, view, names).kind != "weight" for u, o in zip(uses, origins, strict=True)):
        return whole
    uniform = is_uniform(view.weights.array(tensor))
    groups: dict[Hashable, Stored] = {}
    for use, origin in zip(uses, origins, strict=True):
        key, origin, guessed = _owner(use, origin, uniform, view, names)
        group = groups.setdefault(key, Stored([], [], guessed=guessed))
        group.uses.append(use)
        group.origins.append(origin)
    if len(groups) == 1:
        return whole
    if not names.is_exported and all(group.guessed for group in groups.values()):
        # A graph that was written by hand means what it says.
        return [
            Stored(uses, origins, "several layers share it, though its values are all alike", guessed=True)
        ]
    # The stored name stays with the parameter that it names.
    ordered = sorted(groups.values(), key=lambda group: _distance(name, group))
    ordered[0].guessed = False
    return ordered


def _distance(name: str, group: Stored) -> tuple[bool, bool]:
    return group.origins[0].name != name, all(use.operand != name for use in group.uses)


def _owner(
    use: Use, origin: TorchOrigin, uniform: bool, view: GraphView, names: TorchNames
) -> tuple[Hashable, TorchOrigin, bool]:
    """What tells this use's parameter from the others, its origin, and whether that is a guess."""
    if origin.is_parameter is not None:
        return origin.name, origin, False
    is_copy = use.operand != use.tensor
    is_optimised = any(entry.domain == "com.microsoft" for entry in view.model.opset_import)
    if names.is_from_torch and not is_optimised:
        # The TorchScript exporter puts an Identity in the place of each parameter that it merges.
        if origin.stated or is_copy:
            return _first_owner(use, origin, names), origin, not (origin.stated or uniform)
        return use.tensor, origin, False
    if not uniform:  # Equal by chance they are not, so the layers share it.
        return None, origin, False
    if is_copy and not is_invented(use.operand):
        return use.operand, origin, False
    if by_module := names.name_by_module(use):
        return by_module, TorchOrigin(by_module), False
    if is_copy:
        return use.operand, origin, False
    return _layer_of(use, view), TorchOrigin(None), True


def _first_owner(use: Use, origin: TorchOrigin, names: TorchNames) -> Hashable:
    """A module that is called twice may read the stored tensor once, and an Identity of it once."""
    for other in names.uses[use.tensor]:
        if other.operand == use.tensor and origin.name and names.origin(other).name == origin.name:
            return use.tensor
    return origin.name or use.operand


def _layer_of(use: Use, view: GraphView) -> Hashable:
    """Uses beside one and the same learned weight are one layer that is applied several times."""
    node = use.node
    neighbours = list(node.input)
    if is_op(node, "Add") and (product := view.producer(node.input[1 - use.position])):
        neighbours += product.input
    for neighbour in neighbours:
        source = view.before(neighbour, "Identity", "Transpose")
        if source in view.initializers and not is_uniform(view.weights.array(view.initializers[source])):
            return node.op_type, use.position, source
    return use


def _own_name(name: str, group: Stored, view: GraphView, given: Collection[str], taken: set[str]) -> str:
    """The name of the Identity that stood for it, or else PyTorch's."""
    operand = group.uses[0].operand
    others = {id(node) for node in view.readers(operand)} - {id(use.node) for use in group.uses}
    if operand != name and operand not in given and not others:
        return operand
    return fresh_name(group.origins[0].name or name, taken)


def _rewire(view: GraphView, stored: dict[str, Stored]) -> None:
    graph = view.model.graph
    new = [name for name in stored if name not in view.initializers]
    for name in new:
        for use in stored[name].uses:
            use.node.input[use.position] = name
    if new:
        remove_named(graph.value_info, new)
        for index in reversed(range(len(graph.node))):
            if is_op(graph.node[index], "Identity") and graph.node[index].output[0] in stored:
                del graph.node[index]
