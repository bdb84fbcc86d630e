"""The class that carries a model's state from call to call."""

import re
from string import Template

from onnxbind.bindings._code import Code, between, call, flat
from onnxbind.bindings._cpp._spelling import STYLE, braces, literal
from onnxbind.bindings._cpp._types import cpp_type, held_type, struct
from onnxbind.bindings._description import StatePair, StreamDescription
from onnxbind.bindings._helpers import Helpers
from onnxbind.bindings._names import Identifiers
from onnxbind.sessions import FirstSize, StateRecipe
from onnxbind.typeinfo import OptionalInfo, SequenceInfo, without_optional

METHOD = """
  /** A new series of calls, which carries the model's state. It shares the session. */
  Stream stream() const;
"""

_STRUCTS = Template("""
${inputs}
${outputs}
/** A tensor that copies a view, so that a state depends on no data of the caller's. */
template <class T>
struct OwnedTensor : Tensor<T> {
  OwnedTensor() = default;
  OwnedTensor(const Tensor<T>& tensor) : Tensor<T>(tensor) {
    if (this->owner) return;
    Tensor<T>::operator=({std::vector<T>(tensor.data.begin(), tensor.data.end()), tensor.dims});
  }
  template <class Items = std::vector<T>>
  OwnedTensor(Items&& items, std::vector<std::int64_t> sizes)
      : OwnedTensor(Tensor<T>(std::forward<Items>(items), std::move(sizes))) {}
};

/** What a stream carries from one step to the next. */
struct State {
${held}};

class Stream;
""")

_CLASS = Template("""
/** Calls that carry state from each to the next. Use one from one thread at a time. */
class Stream {
 public:
  /** It is unset before the first step, which makes whatever it lacks. A copy shares its data. */
  State state;

  explicit Stream(Model model) : model_(std::move(model)) {}

  void reset() { state = {}; }

  /** Runs one step. If it throws, the state stays as it was. */
  StepOutputs run(const StepInputs& step,
                  const Ort::RunOptions& options = Ort::RunOptions(nullptr)) {
    using namespace detail;
    require_fit(step);
${statements}  }

 private:
  Model model_;
};

inline Stream Model::stream() const { return Stream(*this); }
""")


def structs(stream: StreamDescription, members: Identifiers) -> str:
    held = [f"  {_held_as(state)} {members[state.input]}{{}};\n" for state in stream.states]
    return _STRUCTS.substitute(
        inputs=struct("StepInputs", "What a step of a stream takes.", stream.inputs, members),
        outputs=struct("StepOutputs", "What a step of a stream returns.", stream.outputs, members),
        held="".join(held),
    )


def _held_as(state: StatePair) -> str:
    return re.sub(r"\bTensor<", "OwnedTensor<", cpp_type(held_type(state.input)))


def stream_class(stream: StreamDescription, members: Identifiers, helpers: Helpers) -> str:
    step = {field.name: f"step.{members[field]}" for field in stream.inputs}
    layouts: dict[str, str] = {}
    statements: list[Code] = []
    feeding: list[Code] = [f"inputs.{members[field]} = {step[field.name]};" for field in stream.inputs]
    for state in stream.states:
        member = members[state.input]
        if state.tensor is None:
            feeding.append(_assignment(state, f"inputs.{member}", f"state.{member}"))
            continue
        layout = _layout(state.tensor, step)
        if flat(layout) not in layouts:
            layouts[flat(layout)] = f"layout_{len(layouts) + 1}"
            statements.append(between(f"const Layout {layouts[flat(layout)]}", layout, ";"))
        # Until it is set, the model takes its default.
        condition, access = (f"if (state.{member}) ", "*") if state.input.has_default else ("", "")
        value = call(
            helpers.use("held"), literal(state.input.name), f"{access}state.{member}", layouts[flat(layout)]
        )
        feeding.append(between(f"{condition}inputs.{member} = ", value, ";"))
    statements += ["Inputs inputs;", *feeding]
    if stream.switch is not None:
        statements += _switch(stream, members)
    statements += ["Outputs outputs = model_.run(inputs, options);", "State next;"]
    for state in stream.states:
        statements.append(_following(state, members, helpers, has_switch=stream.switch is not None))
    results = braces(f"std::move(outputs.{members[field]})" for field in stream.outputs)
    statements += ["state = std::move(next);", between("return ", results, ";")]
    return _CLASS.substitute(statements=STYLE.block(statements, 4))


def _layout(tensor: StateRecipe, step: dict[str, str]) -> Code:
    ties = [
        braces(
            [
                str(tie.held_axis),
                call("size_of", step[tie.feed], str(tie.feed_axis)),
                literal(tie.dim or tie.feed),
                "true" if tie.dim else "false",
            ]
        )
        for tie in tensor.ties
    ]
    if isinstance(tensor.first, str):
        return braces(["{}", braces(ties), literal(tensor.first)])._replace(fills=False)
    first = braces(_size(size, step) for size in tensor.first)
    return braces([first, braces(ties), "{}"])._replace(fills=False)


def _size(size: FirstSize, step: dict[str, str]) -> Code:
    places = [call("size_of", step[name], str(axis)) for name, axis in size.places]
    if not places:
        return str(size.factor)
    largest = places[0] if len(places) == 1 else call("std::max", braces(places))
    return largest if size.factor == 1 else between(f"{size.factor} * ", largest)


def _switch(stream: StreamDescription, members: Identifiers) -> list[Code]:
    assert stream.switch is not None
    tensors = [members[state.input] for state in stream.states if _is_made(state)]
    return [
        "bool has_cache = true;",
        *(f"has_cache &= !state.{name}.data.empty();" for name in tensors),
        f"inputs.{members[stream.switch]} = {{std::vector<bool>{{has_cache}}, {{1}}}};",
    ]


def _following(state: StatePair, members: Identifiers, helpers: Helpers, *, has_switch: bool) -> Code:
    member = members[state.input]
    result = f"outputs.{members[state.output]}"
    if isinstance(state.output.info, OptionalInfo) and not isinstance(state.input.info, OptionalInfo):
        result += ".value()"
    if not _is_made(state):
        return _assignment(state, f"next.{member}", result)
    if has_switch:
        value = call(helpers.use("following_cache"), f"inputs.{member}", result)
    else:
        name = literal(state.input.name)
        value = call(helpers.use("following"), name, f"state.{member}", f"inputs.{member}", result)
    return between(f"next.{member} = ", value, ";")


def _is_made(state: StatePair) -> bool:
    """Whether the stream makes the first value. Any other state starts empty, absent or as its default."""
    return state.tensor is not None and not state.input.has_default


def _assignment(state: StatePair, target: str, value: str) -> Code:
    """A vector of one kind of tensor is not converted to one of the other by itself."""
    if not isinstance(without_optional(state.input.info), SequenceInfo):
        return f"{target} = {value};"
    if not state.input.may_be_absent:
        return f"{target}.assign({value}.begin(), {value}.end());"
    filling = f"{target}.emplace(items->begin(), items->end());"
    return f"if (const auto items = std::optional({value})) {{\n      {filling}\n    }}"
