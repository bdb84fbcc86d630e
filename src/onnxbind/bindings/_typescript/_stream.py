"""The class that carries a model's state from call to call."""

from string import Template

from onnxbind.bindings._code import Brackets, Code, between, call
from onnxbind.bindings._description import StatePair, StreamDescription
from onnxbind.bindings._helpers import Helpers
from onnxbind.bindings._typescript._spelling import STYLE, key, literal, member, record
from onnxbind.bindings._typescript._types import Tables, interface
from onnxbind.sessions import FirstSize
from onnxbind.typeinfo import MapInfo, SequenceInfo, TensorInfo

METHOD = """
  /** A new series of calls, which carries the model's state. */
  stream(): Stream {
    return new Stream(this);
  }
"""

_CLASS = Template("""
${inputs}
${outputs}
/** What a stream carries from one step to the next, by input name. */
export type State = Pick<Inputs, keyof typeof STATE>;

/** Steps run in the order in which they were asked for. */
export class Stream {
  private readonly model: Model;
  // A waiting step keeps its own series, so a later reset cannot overtake it.
  private series: { state: Partial<State> } = { state: {} };
  private turn: Promise<unknown> = Promise.resolve();

  constructor(model: Model) {
    this.model = model;
  }

  /** It is empty before the first step, which makes whatever it lacks. */
  get state(): Partial<State> {
    return this.series.state;
  }

  set state(state: Partial<State>) {
    this.series = { state: { ...state } };
  }

  reset(): void {
    this.state = {};
  }

  /** Runs one step. If it fails, the state stays as it was. */
  async run(
    inputs: StepInputs,
    options: Ort.InferenceSession.RunOptions = {},
  ): Promise<StepOutputs> {
    const given = { ...checked(inputs, STEP_INPUTS) };
    const series = this.series;
    const step = this.turn.then(async () => {
      const held = completed(series.state, given);
${feeds}      const outputs = await this.model.run(feeds as Inputs, options);
      series.state = ${following}{ ...outputs });
${results}    });
    this.turn = step.catch(() => undefined);
    return step;
  }
}
""")


def stream_class(stream: StreamDescription, helpers: Helpers, tables: Tables) -> str:
    """The class and its types. It adds its constants to `tables`."""
    types: dict[str, Code] = {field.name: member("INPUTS", field.name) for field in stream.inputs}
    tables.define("STEP_INPUTS", record(types))
    pairs: dict[str, Code] = {
        state.input.name: Brackets("[", [literal(state.output.name), _layout(state, helpers, tables)], "]")
        for state in stream.states
    }
    comment = "For each state, the output that is its next value, and its layout."
    tables.define("STATE", record(pairs), comment, after=" as const")
    if stream.switch is None:
        feeds: Code = "const feeds: object = { ...held, ...given };"
        following = f"{helpers.use('following')}(series.state, held, "
    else:
        switch = f"{key(stream.switch.name)}: {helpers.use('cacheSwitch')}(series.state)"
        feeds = between("const feeds: object = ", record({}, "...held", "...given", switch), ";")
        following = "followingCache(held, "
    results = record({field.name: member("outputs", field.name) for field in stream.outputs})
    return _CLASS.substitute(
        inputs=interface("StepInputs", "What a step of a stream takes.", stream.inputs),
        outputs=interface("StepOutputs", "What a step of a stream returns.", stream.outputs),
        feeds=STYLE.laid_out(feeds, 6),
        following=following,
        results=STYLE.laid_out(between("return ", results, ";"), 6),
    )


def _layout(state: StatePair, helpers: Helpers, tables: Tables) -> str:
    ties: list[Code] = []
    for tie in () if state.tensor is None else state.tensor.ties:
        names = [literal(tie.dim)] if tie.dim else []
        ties.append(
            call(helpers.use("tie"), str(tie.held_axis), literal(tie.feed), str(tie.feed_axis), *names)
        )
    layout = record({"first": _first(state, helpers, tables), "ties": Brackets("[", ties, "]")})
    return tables.shared("LAYOUT", layout, ": Layout")


def _first(state: StatePair, helpers: Helpers, tables: Tables) -> Code:
    info = state.input.info
    if isinstance(info, SequenceInfo):
        return "() => []"
    if isinstance(info, MapInfo):
        return "() => new Map()"
    if state.tensor is None:
        return "() => undefined"
    if isinstance(state.tensor.first, str):
        return call(helpers.use("untold"), literal(state.tensor.first))
    assert isinstance(info, TensorInfo)
    sizes = [_size(size, helpers) for size in state.tensor.first]
    return call(helpers.use("zeros"), tables.element(info.element_type), *sizes)


def _size(size: FirstSize, helpers: Helpers) -> Code:
    places = [call(helpers.use("fed"), literal(name), str(axis)) for name, axis in size.places]
    if not places:
        return str(size.factor)
    if len(places) == 1 and size.factor == 1:
        return places[0]
    return call(helpers.use("scaled"), str(size.factor), *places)
