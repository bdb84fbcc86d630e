"""The calls that both sides get, how two boundaries line up, and sides that fail."""

import onnx
import onnxruntime
import pytest

from onnxbind import ExecutionError, FormatError, Signature, UnsupportedError, ValidationError
from onnxbind.conformance import compare_models
from onnxbind.editing import edit
from onnxbind.values import sample
from tests.comparing.backends import named
from tests.comparing.models import compared
from tests.in_process import InProcessPool
from tests.sessions.models import AFFINE, model

NEGATING = "g(float[n] x) => (float[n] y) { y = Neg(x) }"
DIFFERENCE = "g(float[n] a, float[n] b) => (float[n] y) { y = Sub(a, b) }"


def echo(declared, name="x"):
    """Gives its input as doubles."""
    return f"g({declared} {name}) => (double[] y) {{ y = Cast<to=11>({name}) }}"


def test_a_timeout_of_none_is_no_limit():
    assert compared(AFFINE, timeout=None).verdict == "same"


@pytest.mark.parametrize("against", ["Honest", "LacksTile"])
def test_every_worker_is_closed(against, monkeypatch):
    events = []
    monkeypatch.setattr(InProcessPool, "start", lambda _: events.append("start"))
    monkeypatch.setattr(InProcessPool, "close", lambda _: events.append("close"))
    compared(NEGATING, backend=named("WrongNeg"), against=named(against), inputs=[[1.0]])
    compared(DIFFERENCE, DIFFERENCE.replace("Sub", "Add"), against=named(against), inputs=[[1.0], [2.0]])
    assert events.count("start") == events.count("close") == (4 if against == "Honest" else 5)


def test_a_model_may_be_a_path_bytes_or_a_proto(tmp_path):
    path = tmp_path / "affine.onnx"
    onnx.save(model(AFFINE), path)
    runtime = f"onnxruntime {onnxruntime.__version__}"
    result = compare_models(str(path), path.read_bytes())
    assert result.verdict == "same"
    assert result.a == f"{path} on {runtime}"
    assert result.b == f"model B on {runtime}"


def test_each_side_has_its_own_backend_providers_and_optimisation():
    result = compared(AFFINE, providers="CPUExecutionProvider", optimization="basic", against="reference")
    assert result.a.endswith(
        f"onnxruntime {onnxruntime.__version__}, CPUExecutionProvider, optimization basic"
    )
    assert result.b == f"model B on reference {onnx.__version__}"

    result = compared(AFFINE, against_providers=["CPUExecutionProvider"], against_optimization="disable")
    assert result.a.endswith(onnxruntime.__version__)
    assert result.b.endswith("CPUExecutionProvider, optimization disable")


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"dims": {"batch": 2}}, ValidationError, "'batch'"),
        ({"dims": {"n": 2}, "inputs": {"x": [[1, 2, 3]]}}, ValidationError, "none, as the inputs are given"),
        ({"inputs": {}}, ValidationError, "x"),
        ({"inputs": {"x": [["a", "b", "c"]]}}, ValidationError, "float"),
        ({"samples": 0}, ValidationError, "samples"),
        ({"seed": -1}, ValidationError, "seed"),
        ({"timeout": 0}, ValidationError, "timeout"),
        ({"backend": "nonesuch"}, UnsupportedError, "nonesuch"),
        ({"against": "nonesuch"}, UnsupportedError, "nonesuch"),
        ({"optimization": "most"}, ValidationError, "most"),
        ({"providers": ["NonesuchProvider"]}, UnsupportedError, "Nonesuch"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, cause):
    with pytest.raises(error, match=cause):
        compared(AFFINE, **arguments)


def test_a_file_that_is_no_model_is_named(tmp_path):
    (tmp_path / "notes.onnx").write_text("not a model")
    with pytest.raises(FormatError, match="notes.onnx"):
        compare_models(model(AFFINE), tmp_path / "notes.onnx")


def test_the_seed_chooses_the_calls():
    def largest(seed):
        return compared(NEGATING, backend=named("WrongNeg"), seed=seed, samples=1).outputs[0].max_abs

    assert largest(1) == largest(1)
    assert largest(1) != largest(2)


def test_a_file_gives_the_call(tmp_path):
    (tmp_path / "call.json").write_text('{"x": [20, 40]}')
    (output,) = compared(NEGATING, backend=named("NegIsAbs"), inputs=tmp_path / "call.json").outputs
    assert (output.elements, output.max_abs) == (2, 80)


def test_a_table_is_read_in_the_given_encoding(tmp_path):
    (tmp_path / "call.csv").write_bytes("x\nМосква\n".encode("cp1251"))
    ours = "g(string[n] x) => (string[n] y) { y = Identity(x) }"
    theirs = "g(string[n] x) => (string[n] y) { y = StringConcat(x, x) }"
    (output,) = compared(ours, theirs, inputs=tmp_path / "call.csv", encoding="cp1251").outputs
    assert "'Москва'" in output.problem


def test_inputs_and_outputs_line_up_by_name_in_any_order():
    ours = "g(float[n] a, float[n] b) => (float[n] d, float[n] s) { d = Sub(a, b) s = Add(a, b) }"
    theirs = "g(float[n] b, float[n] a) => (float[n] s, float[n] d) { d = Sub(a, b) s = Add(a, b) }"
    result = compared(ours, theirs)
    assert result.verdict == "same"
    assert result.notes == ()


def test_the_other_names_line_up_by_position():
    result = compared(DIFFERENCE, "g(float[n] b, float[n] c) => (float[n] z) { z = Sub(c, b) }")
    assert result.verdict == "same"
    assert result.notes == (
        "A's input 'a' is taken for B's 'c', by its position",
        "A's output 'y' is taken for B's 'z', by its position",
    )


def test_an_output_of_a_alone_is_not_compared():
    result = compared("g(float[n] x) => (float[n] extra, float[n] y) { y = Neg(x) extra = Abs(x) }", NEGATING)
    assert [output.name for output in result.outputs] == ["y"]
    assert result.notes == ("only A has the output 'extra', which is not compared",)


def test_an_input_of_one_model_goes_to_that_model():
    with_more = "g(float[n] x, int64[2] more) => (float[n] y) { y = Neg(x) }"
    result = compared(NEGATING, with_more)
    assert result.outputs[0].verdict == "same"
    assert result.notes == ("only B has the input 'more'",)


def test_models_with_no_output_in_common_are_refused():
    two = "g(float[n] x) => (float[n] p, float[n] q) { p = Neg(x) q = Abs(x) }"
    with pytest.raises(ValidationError, match="an output that B also has"):
        compared(NEGATING, two)


def test_an_initializer_keeps_its_value_unless_the_call_overrides_it():
    graph = "g(float[1] x, float[1] w) => (float[1] y) <float[1] w = {{{}}}> {{ y = Mul(x, w) }}"
    ours = graph.format(2)
    theirs = graph.format(3)
    assert compared(ours, theirs, inputs={"x": [1.0]}).verdict == "different"
    assert compared(ours, theirs, inputs={"x": [1.0], "w": [5.0]}).verdict == "same"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("int32", "int64"),
        ("int64", "uint8"),
        ("float", "int64"),
        ("double", "int32"),
        ("int64", "float"),
        ("bool", "int64"),
    ],
)
def test_made_up_values_fit_both_element_types(ours, theirs):
    assert compared(echo(f"{ours}[9]"), echo(f"{theirs}[9]")).outputs[0].verdict == "same"


@pytest.mark.parametrize(("ours", "theirs"), [("float16", "float"), ("float", "float16")])
def test_the_wider_float_type_gets_all_its_digits(ours, theirs):
    result = compared(echo(f"{ours}[1]"), echo(f"{theirs}[1]"), inputs={"x": [1 + 2.0**-13]})
    assert result.verdict == "rounding"
    assert result.outputs[0].max_abs == 2.0**-13


def test_a_value_that_one_model_cannot_hold_is_refused():
    with pytest.raises(ValidationError, match="model B, input 'half'"):
        compared(echo("float[1]"), echo("float16[1]", "half"), inputs={"x": [1e6]})


@pytest.mark.parametrize(
    ("container", "nodes", "value"),
    [
        ("seq({}[1])", "t = ConcatFromSequence<axis=0>(x)", [[0.5], [2.0]]),
        ("optional({}[1])", "t = OptionalGetElement(x)", [0.5]),
        ("map(int64,{})", "t = ai.onnx.ml.DictVectorizer<int64_vocabulary=[1]>(x)", {1: 0.5}),
    ],
)
def test_the_elements_of_containers_are_converted(container, nodes, value):
    def graph(element):
        return f"g({container.format(element)} x) => (double[] y) {{ {nodes} y = Cast<to=11>(t) }}"

    assert compared(graph("float"), graph("double"), inputs={"x": value}).outputs[0].verdict == "same"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("[5,m]", "[n,7]"), ("[]", "[5,7]"), ("[5,7]", "[]")],
)
def test_made_up_calls_have_each_size_that_either_model_fixes(ours, theirs):
    (output,) = compared(echo(f"float{ours}"), echo(f"float{theirs}"), samples=1).outputs
    assert output.elements == 35


def test_made_up_values_lie_in_the_ranges_of_both_models():
    ours = edit(model(echo("float[50]")), ranges={"x": (10, 30)})
    graph = "g(float[50] z) => (double[] y) <float low = {20}, float high = {30}> "
    theirs = model(graph + "{ held = Clip(z, low, high) y = Cast<to=11>(held) }")
    assert compare_models(ours, edit(theirs, ranges={"z": (20, 40)})).outputs[0].verdict == "same"
    assert compare_models(ours, edit(theirs, ranges={"z": (15, None)})).outputs[0].verdict == "different"


def test_the_columns_of_either_model_read_a_table(tmp_path):
    (tmp_path / "rows.csv").write_text("c,a,b\n100,0,0\n")
    ours = model(AFFINE.replace("{1, 2, 3}", "{1, 2, 4}"))
    theirs = edit(model(AFFINE), columns={"x": ["a", "b", "c"]})
    assert compare_models(ours, theirs, inputs=tmp_path / "rows.csv").outputs[0].max_abs == 100


MASKED = """g(float[past] old, float[new] fresh, float[total] mask) => (float[?] y) {
    joined = Concat<axis=0>(old, fresh) y = Mul(joined, mask) }"""


def test_other_sizes_are_searched_for_when_neither_side_takes_the_first():
    first = sample(Signature.from_model(model(MASKED)), seed=0)
    assert len(first["mask"]) not in (1, len(first["old"]) + len(first["fresh"]))
    assert compared(MASKED).verdict == "same"
    assert compared(MASKED.replace("Mul", "Add"), MASKED).verdict == "different"


def test_given_inputs_that_neither_side_takes_are_an_error():
    with pytest.raises(ExecutionError, match="both sides fail"):
        compared(MASKED, inputs={"old": [1.0], "fresh": [1.0], "mask": [1.0, 1.0, 1.0]})


def test_a_model_that_no_size_suits_is_an_error():
    past_the_end = "g(float[2] x) => (float[] y) { size = Shape(x) y = Gather(x, size) }"
    with pytest.raises(ExecutionError, match="both sides fail .* give real ones.* A: .*Gather.* B: .*Gather"):
        compared(past_the_end, optimization="disable", against_optimization="disable")


@pytest.mark.parametrize(("side", "letter"), [("backend", "A"), ("against", "B")])
def test_a_side_that_fails_alone_is_different(side, letter):
    result = compared(NEGATING, inputs={"x": [1.0]}, **{side: named("RaisesAtNeg")})
    assert result.verdict == "different"
    assert result.failure.startswith(f"{letter} fails: ")
    assert "no luck" in result.failure
    assert result.outputs == ()


def test_a_panic_is_a_failure_too():
    assert "index out of bounds" in compared(NEGATING, backend=named("PanicsAtNeg")).failure


@pytest.mark.parametrize(("side", "letter"), [("backend", "A"), ("against", "B")])
def test_a_backend_that_declines_the_model_gives_no_verdict(side, letter):
    with pytest.raises(UnsupportedError, match=f"model {letter} on .*DeclinesNeg.*no kernel for Neg"):
        compared(NEGATING, **{side: named("DeclinesNeg")})


@pytest.mark.parametrize(("side", "letter"), [("backend", "a"), ("against", "b")])
def test_a_side_that_disagrees_with_itself_is_random(side, letter):
    result = compared(NEGATING, **{side: named("Noisy")})
    assert result.verdict == "different"
    assert result.random == (letter,)
    assert result.notes == (f"{letter.upper()} is random: it gives other outputs for the same call",)


def test_two_backends_that_cannot_load_the_model_are_both_quoted():
    with pytest.raises(ExecutionError, match="both sides fail .* A: .*no luck B: .*index out of bounds"):
        compared(NEGATING, backend=named("RaisesAtNeg"), against=named("PanicsAtNeg"))


def test_dimensions_go_by_the_names_of_a():
    (output,) = compared(echo("float[n]"), echo("float[m]"), dims={"n": 7}, samples=1).outputs
    assert output.elements == 7
