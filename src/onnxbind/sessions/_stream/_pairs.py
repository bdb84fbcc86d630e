"""Finding which outputs of a model are the next values of its inputs."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from onnx import GraphProto, NodeProto

from onnxbind._util import and_more
from onnxbind.errors import Problem, ValidationError
from onnxbind.graphs import consumers, operand
from onnxbind.sessions._names import unknown_names
from onnxbind.typeinfo import Signature, TensorInfo, TypeInfo, fixed_size, without_optional

# Words that tell before from after, and words that tell state from data.
_SIDES = frozenset(
    [
        "past",
        "present",
        "new",
        "next",
        "prev",
        "previous",
        "old",
        "in",
        "out",
        "input",
        "inputs",
        "output",
        "outputs",
        "init",
        "initial",
        "final",
        "last",
        "updated",
        "n",
    ]
)
_STATE = frozenset(
    [
        "past",
        "present",
        "state",
        "states",
        "h",
        "c",
        "hidden",
        "cell",
        "cache",
        "caches",
        "cached",
        "mem",
        "mems",
        "memory",
        "kv",
        "lstm",
        "gru",
        "rnn",
        "new",
        "next",
        "prev",
        "previous",
        "updated",
    ]
)
_RESPELT = (
    (r"past_key_values?|present_key_values?", "past"),
    (r"(?<![a-z])([hc])_?(?:0|n|x|t)(?![a-z0-9])", r"\1"),  # PyTorch's h0 and hn.
    (r"(?<![a-z])staten(?![a-z])", "state"),
    (r":0$", ""),  # TensorFlow's port.
)
_ACTIVATIONS = re.compile(r"last_hidden_state|hidden_states")  # transformers' names for what is no state.
# For each operator that has state: the place of each state input, and that of its next value.
_STATE_PLACES = {
    "LSTM": ((5, 1), (6, 2)),
    "GRU": ((5, 1),),
    "RNN": ((5, 1),),
    "GroupQueryAttention": ((3, 1), (4, 2)),
    "MultiHeadAttention": ((6, 1), (7, 2)),
}
RESHAPING = ("Identity", "Cast", "Squeeze", "Unsqueeze", "Reshape", "Transpose", "Slice", "Split", "Gather")
_MOST_LISTED = 8


def checked_pairs(pairs: object, signature: Signature) -> dict[str, str]:
    if not isinstance(pairs, Mapping) or not pairs:
        raise ValidationError(Problem("state", "a mapping of outputs to inputs", repr(pairs)))
    inputs = signature.inputs | signature.overridable
    problems = unknown_names(pairs, signature.outputs, "outputs", "state maps outputs to inputs")
    problems += unknown_names(pairs.values(), inputs, "inputs", "state maps outputs to inputs")
    if len(set(pairs.values())) < len(pairs):
        problems.append(Problem("state", "each input once", "one twice"))
    for output, name in pairs.items():
        if not problems and not _can_feed(signature.outputs[output], inputs[name]):
            problems.append(
                Problem(output, f"an output that fits {name}: {inputs[name]}", str(signature.outputs[output]))
            )
    if problems:
        raise ValidationError(problems)
    return dict(pairs)


def find_pairs(signature: Signature, graph: Callable[[], GraphProto]) -> dict[str, str]:
    """By the exporters' names, and by the operators that hold state."""
    pairs = _by_names(signature)
    if len(signature.inputs) > len(pairs) + 1:  # Beside the data, there are inputs that may be state.
        named = set(pairs.values())
        pairs = {
            output: name for output, name in _by_operators(signature, graph()).items() if name not in named
        } | pairs
    if pairs:
        return pairs
    candidates = list(islice(_candidates(signature), 1000))
    shown = ", ".join(f"{output!r}: {name!r}" for output, name in candidates[:_MOST_LISTED])
    note = f"give state={{output: input}}; these fit: {shown}{and_more(len(candidates) - _MOST_LISTED)}"
    actual = "none that is known by its name or its operator"
    raise ValidationError(
        Problem("state", "pairs", actual, note if candidates else "no output fits an input")
    )


def _words(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    for pattern, spelling in _RESPELT:
        name = re.sub(pattern, spelling, name)
    return re.findall(r"[a-z]+|[0-9]+", name)


def _by_names(signature: Signature) -> dict[str, str]:
    groups: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, names in enumerate((signature.outputs, signature.inputs)):
        for name in names:
            if not _ACTIVATIONS.search(name):
                groups[tuple(sorted(word for word in _words(name) if word not in _SIDES))][side].append(name)
    pairs = {}
    for outputs, inputs in groups.values():
        if len(outputs) > 1 or len(inputs) > 1:  # `past` and `present`, beside `input` and `output`.
            outputs, inputs = (list(filter(_sounds_like_state, names)) for names in (outputs, inputs))
        if len(outputs) != 1 or len(inputs) != 1 or not any(map(_sounds_like_state, outputs + inputs)):
            continue
        if outputs != inputs and _can_feed(signature.outputs[outputs[0]], signature.inputs[inputs[0]]):
            pairs[outputs[0]] = inputs[0]
    return pairs


def _sounds_like_state(name: str) -> bool:
    return not _STATE.isdisjoint(_words(name))


def _by_operators(signature: Signature, graph: GraphProto) -> dict[str, str]:
    readers = consumers(graph)
    found: dict[str, list[str]] = defaultdict(list)
    for name in signature.inputs:
        reached = derived_values(name, readers, RESHAPING)
        for node in (node for value in reached for node in readers.get(value, ())):
            for given, made in _STATE_PLACES.get(node.op_type, ()):
                if operand(node, given) in reached and made < len(node.output):
                    after = derived_values(node.output[made], readers, (*RESHAPING, "Concat"))
                    found[name] += [value for value in after if value in signature.outputs]
    pairs = {}
    for name, outputs in found.items():
        fitting = {each for each in outputs if _can_feed(signature.outputs[each], signature.inputs[name])}
        if len(fitting) == 1:
            pairs[fitting.pop()] = name
    return pairs if len(pairs) == len(found) else {}


def derived_values(
    name: str, readers: Mapping[str, list[NodeProto]], op_types: tuple[str, ...]
) -> dict[str, None]:
    """`name`, and the values made of it by only these operators."""
    reached, pending = {name: None}, [name]
    while pending:
        value = pending.pop()
        for node in readers.get(value, ()):
            if node.op_type in op_types and (node.op_type == "Concat" or node.input[0] == value):
                pending += [each for each in node.output if each not in reached]
                reached.update(dict.fromkeys(node.output))
    return reached


def _candidates(signature: Signature) -> Iterator[tuple[str, str]]:
    for output, made in signature.outputs.items():
        for name, taken in signature.inputs.items():
            if _can_feed(made, taken):
                yield output, name


def _can_feed(output: TypeInfo | None, declared: TypeInfo | None) -> bool:
    made, taken = without_optional(output), without_optional(declared)
    if made is None or taken is None:
        return True
    if not (isinstance(made, TensorInfo) and isinstance(taken, TensorInfo)):
        return type(made) is type(taken)
    if made.element_type is not taken.element_type:
        return False
    if made.shape is None or taken.shape is None:
        return True
    sizes = [(fixed_size(a), fixed_size(b)) for a, b in zip(made.shape, taken.shape, strict=False)]
    return len(made.shape) == len(taken.shape) and all(None in pair or pair[0] == pair[1] for pair in sizes)
