"""A binding's stream, beside a session's."""

import re
import subprocess

import numpy as np
import onnx
import pytest

from onnxbind import Session, Signature, ValidationError, testing
from onnxbind.bindings import generate, write_binding
from tests.bindings.programs import (
    RESET,
    Assign,
    Failed,
    Job,
    in_each_language,
    node_folder,
    outcome,
    through,
    tsc,
)
from tests.paths import ARCHITECTURES, EXPORTED_MODELS
from tests.sessions.models import model


def counted(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape) / 4


def feeding(*shapes):
    return [{"x": counted(*shape)} for shape in shapes]


def tokens(path, rows):
    """A prompt of three tokens, then two single ones."""
    steps = []
    for start, end in [(0, 3), (3, 4), (4, 5)]:
        positions = np.tile(np.arange(start, end), (rows, 1))
        feeds = {
            "input_ids": positions + np.arange(rows)[:, None],
            "attention_mask": np.ones((rows, end), np.int64),
            "position_ids": positions,
        }
        steps.append({name: value for name, value in feeds.items() if name in Session(path).signature.inputs})
    return steps


def decoder(path, rows=2):
    return path, [*tokens(path, rows), RESET, *tokens(path, 1)]


def graph(inputs, outputs, nodes):
    return model(f"g({inputs}) => ({outputs}) {{ {nodes} }}")


def summing(x, state, returned=None):
    nodes = "new_state = Add(state, x) y = Identity(new_state)"
    return graph(f"{x} x, {state} state", f"{returned or state} new_state, float[] y", nodes)


def showing(x, state, more=""):
    return graph(
        f"{x} x, {state} state {more}",
        f"{state} new_state, {state} y",
        "new_state = Identity(state) y = Identity(state)",
    )


RECURRENT = """g(float[?,?,1] x, float[1,?,?] memory) => (float[?,?,?,?] y, float[1,?,?] later)
    <float[1,2,1] w = {1, 2}, float[1,2,2] r = {1, 0, 0, 1}> {
    y, later = RNN<hidden_size = 2>(x, w, r, "", "", memory)
}"""
WINDOW = """g(float[1,1,?] x, float[1,1,?] past) => (float[1,1,?] y, float[1,1,?] present)
    <float[1,1,3] w = {1, 2, 3}, int64[1] start = {-2}, int64[1] end = {999999}, int64[1] axis = {2}> {
    all = Concat<axis = 2>(past, x)
    y = Conv(all, w)
    present = Slice(all, start, end, axis)
}"""
# As optimum's merged decoders: the encoder's cache is made in the first call, and is empty after it.
MERGED = """g(float[1,n] x, float[1,encoded] past_encoder, bool[1] use_cache_branch)
    => (float[1,?] y, float[1,?] present_encoder) {
    y, present_encoder = If(use_cache_branch) <
        then_branch = later() => (a, b) { a = Add(past_encoder, x) b = Constant<value = float[1,0] {}>() },
        else_branch = first() => (c, d) { c = Neg(x) d = Identity(x) }
    >
}"""
JOINING = "inner = Sin(x) present = Concat<axis = 0>(past, inner) y = Identity(present)"
STREAMS = {
    "dynamo": decoder(EXPORTED_MODELS / "torch_dynamo_kv_cache" / "model.onnx"),
    "reused symbol": decoder(EXPORTED_MODELS / "torchscript_kv_reused_symbol" / "model.onnx"),
    "llama": decoder(ARCHITECTURES / "llama_kv_ts" / "model.onnx"),
    "genai": decoder(ARCHITECTURES / "llama_genai_fp32" / "model.onnx", rows=1),
    "by operator": (model(RECURRENT), feeding((4, 3, 1), (1, 3, 1), (1, 2, 1), (2, 3, 1))),
    "window": (model(WINDOW), feeding((1, 1, 4), (1, 1, 1), (1, 1, 2))),
    "switch": (model(MERGED), [*feeding((1, 2), (1, 2), (1, 2)), RESET, *feeding((1, 3), (1, 1))]),
    "named rows": (summing("float[b,2]", "float[b,2]"), feeding((1, 2), (3, 2), (1, 3), (1, 2))),
    "unnamed rows": (
        summing("float[?,2]", "float[?,2]"),
        [*feeding((3, 2), (1, 2)), RESET, *feeding((1, 2))],
    ),
    "assigned": (
        summing("float[b,2]", "float[b,2]"),
        [*feeding((1, 2)), Assign({"state": counted(2, 2)}), *feeding((1, 2), (2, 2), (2, 2))],
    ),
    "untold": (
        summing("float[1]", "float[2,width]"),
        [*feeding((1,)), Assign({"state": counted(2, 3)}), *feeding((1,), (1,))],
    ),
    "grows unseen": (
        graph(
            "float[?,2] x, float[?,2] state",
            "float[?,2] new_state",
            "two = Constant<value = int64[2] {2, 1}>() new_state = Tile(state, two)",
        ),
        feeding((3, 2)),
    ),
    "multiple": (showing("float[rows]", 'float[2,"2*rows"]'), feeding((3,))),
    "any rank": (showing("float[]", "float[?,4]"), feeding((3, 5))),
    "texts and truths": (
        graph(
            "float[?] x, string[2] state, bool[1] past",
            "string[2] new_state, bool[1] present, string[2] y, bool[1] z",
            "new_state = Identity(state) present = Not(past) y = Identity(state) z = Identity(past)",
        ),
        feeding((1,), (1,)),
    ),
    "largest": (
        graph(
            "float[?,2] x, float[?,2] other, float[?,2] state",
            "float[?,2] new_state, float[?,2] y",
            "part = Add(state, x) new_state = Add(part, other) y = Identity(state)",
        ),
        [{"x": counted(3, 2), "other": counted(1, 2)}] * 2,
    ),
    "measured": (
        graph("float[1,?] x, float[?,?] past", "float[?,?] present, float[?,?] y", JOINING),
        feeding((1, 5), (1, 5)),
    ),
    "sequence": (
        graph(
            "float[?] x, seq(float[?]) state",
            "seq(float[?]) new_state, float[?] y",
            "new_state = SequenceInsert(state, x) y = ConcatFromSequence<axis = 0>(new_state)",
        ),
        feeding((1,), (2,), (1,)),
    ),
    "optional": (
        graph(
            "float[1] x, optional(float[1]) state",
            "bool y, float[1] new_state",
            "y = OptionalHasElement(state) new_state = Neg(x)",
        ),
        [*feeding((1,), (1,)), RESET, *feeding((1,))],
    ),
    "only state": (
        graph("float[2] state", "float[2] y, float[2] new_state", "y = Cos(state) new_state = Identity(y)"),
        [{}, {}],
    ),
    "optional sequence": (
        graph(
            "float[1] x, optional(seq(float[1])) state",
            "bool y, seq(float[1]) new_state",
            "y = OptionalHasElement(state) new_state = SequenceConstruct(x)",
        ),
        feeding((1,), (1,)),
    ),
    "from an optional": (
        graph(
            "float[1] x, float[1] state",
            "float[1] y, optional(float[1]) new_state",
            "y = Add(x, state) new_state = Optional(y)",
        ),
        feeding((1,), (1,)),
    ),
}


LEARNT = """g(float[b,2] x, float[b,2] h0, float[b,2] c0) => (float[b,2] y, float[b,2] hn, float[b,2] cn)
    <float[1,2] h0 = {100, 200}> {
    hn = Add(h0, x)
    cn = Sub(c0, x)
    y = Mul(hn, cn)
}"""


def in_a_session(stream, step):
    try:
        if step == RESET:
            return stream.reset()
        if isinstance(step, Assign):
            stream.state = step.state
            return None
        return stream.run(step)
    except ValidationError as error:
        return Failed("run", str(error))


def gist(message):
    """A binding has no `reorder`, spells `stream.state` its own way, and does not name a steady axis."""
    return message.partition("; reset")[0].partition("; assign")[0].replace(" (free) that the", " that the")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::onnxbind.SignatureWarning")
@in_each_language
def test_a_stream_gives_what_a_sessions_stream_gives(language, tmp_path):
    streams = dict(STREAMS)
    if language == "cpp":
        streams["learnt"] = model(LEARNT), [*feeding((1, 2), (1, 2), (3, 2)), RESET, *feeding((1, 2))]
    sessions = {name: Session(source, threads=1) for name, (source, _) in streams.items()}
    jobs = {
        name: Job(source, steps, stream=sessions[name].stream().pairs)
        for name, (source, steps) in streams.items()
    }
    results = through(language, jobs, tmp_path)
    refusals = 0
    for name, job in jobs.items():
        stream = sessions[name].stream()
        for step, result in zip(job.steps, results[name], strict=True):
            expected = in_a_session(stream, step)
            if isinstance(expected, Failed):
                refusals += 1
                assert gist(result.message) == gist(expected.message), name
            elif expected is not None:
                assert outcome(result, expected, sessions[name].signature, 1e-4, 1e-5) == "passed", name
    assert refusals == (9 if language == "cpp" else 8)


@in_each_language
@pytest.mark.parametrize("size", ["rows//16", "rows+2", "rows*other", "Max(rows,100)"])
def test_a_size_that_is_no_multiple_is_asked_for_and_not_guessed(language, size):
    source = generate(showing("float[rows,other]", f'float[2,"{size}"]'), language=language)
    assert "the size of axis 1 is no multiple of one that a call has" in source


@pytest.mark.parametrize("language", ["python", "typescript", "cpp"])
@pytest.mark.parametrize(
    "source",
    [
        graph("float[1] x, float[1] w", "float[1] y", "y = Add(x, w)"),
        graph(
            "float[1] x, seq(int64[1]) state", "seq(float[1]) new_state", "new_state = SequenceConstruct(x)"
        ),
    ],
    ids=["no pairs", "other items"],
)
def test_a_model_without_state_has_no_stream(language, source):
    assert "Stream" not in generate(source, language=language)


@pytest.mark.parametrize("pydantic", [False, True])
@pytest.mark.parametrize("name", ["dynamo", "by operator", "switch"])
def test_a_python_binding_has_a_stream_too(name, pydantic):
    source, steps = STREAMS[name]
    bound = {"__name__": "bound"}
    exec(generate(source, pydantic=pydantic), bound)
    stream = bound["Model"](source, dims="ignore").stream()
    oracle = Session(source, dims="ignore").stream()
    for step in [steps[0], steps[1], RESET, steps[0]]:
        expected = in_a_session(oracle, step)
        if step == RESET:
            stream.reset()
            continue
        outputs = stream(**step)
        for output, value in expected.items():
            testing.assert_close(getattr(outputs, output), value)


@in_each_language
@pytest.mark.parametrize(("declared", "is_set"), [("bool[1]", True), ("bool", False), ("int64[1]", False)])
def test_a_switch_of_another_type_is_left_to_the_caller(language, declared, is_set):
    source = generate(showing("float[1]", "float[1]", f", {declared} use_cache_branch"), language=language)
    step_inputs = source.partition("StepInputs {")[2].partition("StepOutputs")[0]
    assert ("use_cache_branch" not in step_inputs) is is_set


def test_typescript_has_no_stream_that_would_drop_a_state_with_a_default():
    assert "Stream" not in generate(model(LEARNT), language="typescript")


@in_each_language
def test_a_signature_alone_does_not_guess_the_rows(language):
    unnamed = generate(Signature.from_model(summing("float[?,2]", "float[?,2]")), language=language)
    assert "only the model's nodes tell the size of axis 0" in unnamed
    assert not re.search(r'tie\(0|"x", false', unnamed)
    named = summing("float[b,2]", "float[b,2]")
    assert "only the model's nodes" not in generate(Signature.from_model(named), language=language)
    assert re.search(r'"b"(\)\]|, true)', generate(Signature.from_model(named), language=language))


SHARING = """
import * as ort from "onnxruntime-node";
import { Model } from "./sum.js";
const model = await Model.load(ort, "sum.onnx");
const tensor = (number) => ({ data: Float32Array.of(number), dims: [1] });
const [first, second] = [model.stream(), model.stream()];
await first.run({ x: tensor(1) });
second.state = first.state;
second.state.state = tensor(50);
for (const stream of [first, second]) console.log((await stream.run({ x: tensor(1) })).y.data[0]);
"""


@pytest.mark.slow
def test_two_typescript_streams_do_not_share_an_assigned_state(tmp_path):
    onnx.save(summing("float[1]", "float[1]"), node_folder(tmp_path) / "sum.onnx")
    write_binding(tmp_path / "sum.onnx", tmp_path / "sum.ts")
    assert tsc(tmp_path) == ""
    (tmp_path / "script.mjs").write_text(SHARING)
    assert subprocess.check_output(["node", "script.mjs"], cwd=tmp_path).split() == [b"2", b"51"]
