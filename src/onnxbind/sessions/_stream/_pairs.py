"""Finding which outputs of a model are the next values of its inputs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

from onnxbind._util import and_more
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import InputRoles, takes_overrides
from onnxbind.sessions._names import unknown_names
from onnxbind.typeinfo import (
    NameHint,
    Signature,
    TensorInfo,
    TypeInfo,
    fixed_size,
    sounds_like_state,
    state_stem,
    without_optional,
)

_MOST_LISTED = 8
_MOST_COUNTED = 1000


def checked_pairs(pairs: object, signature: Signature) -> dict[str, str]:
    if not isinstance(pairs, Mapping) or not pairs:
        raise ValidationError(Problem("state", "a mapping of outputs to inputs", repr(pairs)))
    inputs = signature.inputs | signature.overridable
    problems = unknown_names(pairs, signature.outputs, "outputs", "state maps outputs to inputs")
    problems += unknown_names(pairs.values(), inputs, "inputs", "state maps outputs to inputs")
    if len(set(pairs.values())) < len(pairs):
        problems.append(Problem("state", "each input once", "one twice"))
    if problems:
        raise ValidationError(problems)
    for output, name in pairs.items():
        made = signature.outputs[output]
        if not _can_feed(made, inputs[name]):
            raise ValidationError(Problem(output, f"an output that fits {name}: {inputs[name]}", str(made)))
    return dict(pairs)


def known_pairs(signature: Signature, roles: Callable[[], InputRoles]) -> dict[str, str]:
    """The pairs of the inputs, then those of the inputs that have a default, such as a learnt `h0`."""
    pairs = _paired(signature, roles, data_inputs=1)
    if not signature.overridable or not takes_overrides(signature):
        return pairs
    outputs = {name: info for name, info in signature.outputs.items() if name not in pairs}
    return pairs | _paired(Signature(signature.overridable, outputs), roles, data_inputs=0)


def _paired(signature: Signature, roles: Callable[[], InputRoles], *, data_inputs: int) -> dict[str, str]:
    """The pairs that the names show, and those that the operators show for the other inputs.

    A name comes first here, as a model may change an operator's result before it returns it as its state.
    At least `data_inputs` of the inputs are no state.
    """
    pairs = _by_names(signature)
    unpaired = [name for name in signature.inputs if name not in pairs.values()]
    if len(unpaired) > data_inputs and _may_be_fed(signature, unpaired):
        pairs = _by_operators(signature, roles(), unpaired) | pairs
    return pairs


def _may_be_fed(signature: Signature, names: Iterable[str]) -> bool:
    """Whether an output may have the element type of one of the inputs. If not, the graph is not read."""
    taken = {getattr(signature.inputs[name], "element_type", None) for name in names}
    made = {getattr(info, "element_type", None) for info in signature.outputs.values()}
    return None in taken | made or not taken.isdisjoint(made)


def find_pairs(signature: Signature, roles: Callable[[], InputRoles]) -> dict[str, str]:
    """`known_pairs`, or an error that lists the candidates."""
    pairs = known_pairs(signature, roles)
    if pairs:
        return pairs
    candidates = list(islice(_candidates(signature), _MOST_COUNTED))
    note = "no output fits an input"
    if candidates:
        shown = ", ".join(candidates[:_MOST_LISTED]) + and_more(len(candidates) - _MOST_LISTED)
        note = f"give state={{output: input}}; these fit: {shown}"
    raise ValidationError(Problem("state", "pairs", "none that is known by its name or its operator", note))


def _by_names(signature: Signature) -> dict[str, str]:
    pairs = {}
    inputs_by_stem = _by_stem(signature.inputs)
    for stem, outputs in _by_stem(signature.outputs).items():
        inputs = inputs_by_stem[stem]
        if len(outputs) > 1 or len(inputs) > 1:  # `past` and `present`, beside `input` and `output`.
            outputs = list(filter(sounds_like_state, outputs))
            inputs = list(filter(sounds_like_state, inputs))
        if len(outputs) != 1 or len(inputs) != 1 or outputs == inputs:
            continue
        is_state = sounds_like_state(outputs[0]) or sounds_like_state(inputs[0])
        if is_state and _can_feed(signature.outputs[outputs[0]], signature.inputs[inputs[0]]):
            pairs[outputs[0]] = inputs[0]
    return pairs


def _by_stem(names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    groups = defaultdict(list)
    for name in names:
        if not NameHint.ACTIVATIONS.fits(name):
            groups[state_stem(name)].append(name)
    return groups


def _by_operators(signature: Signature, roles: InputRoles, names: Iterable[str]) -> dict[str, str]:
    """An output for each of `names` that an operator takes as state; no pair at all if one is in doubt."""
    pairs = {}
    for name in names:
        following = roles.next_values(name)
        if following is None:
            continue
        outputs = following & signature.outputs.keys()
        fitting = [each for each in outputs if _can_feed(signature.outputs[each], signature.inputs[name])]
        if len(fitting) != 1 or fitting[0] in pairs:
            return {}
        pairs[fitting[0]] = name
    return pairs


def _candidates(signature: Signature) -> Iterator[str]:
    for output, made in signature.outputs.items():
        for name, taken in signature.inputs.items():
            if _can_feed(made, taken):
                yield f"{output!r}: {name!r}"


def _can_feed(output: TypeInfo | None, declared: TypeInfo | None) -> bool:
    made = without_optional(output)
    taken = without_optional(declared)
    if made is None or taken is None:
        return True
    if not isinstance(made, TensorInfo) or not isinstance(taken, TensorInfo):
        return type(made) is type(taken)
    if made.element_type is not taken.element_type:
        return False
    if made.shape is None or taken.shape is None:
        return True
    if len(made.shape) != len(taken.shape):
        return False
    sizes = zip(map(fixed_size, made.shape), map(fixed_size, taken.shape), strict=True)
    return all(given is None or wanted is None or given == wanted for given, wanted in sizes)
