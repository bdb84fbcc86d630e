"""The calls that the audit makes, and what it cannot tell from them."""

import onnxruntime
import pytest

from onnxbind import FormatError, UnsupportedError, ValidationError
from onnxbind.auditing import audit
from tests.auditing import backends
from tests.auditing.backends import named
from tests.auditing.models import audited, findings, observed, problems
from tests.sessions.models import model

NEGATING = "g(float[n] x) => (float[n] y) { y = Neg(x) }"


@pytest.fixture
def calls():
    backends.calls.clear()
    return backends.calls


def sizes(calls):
    return [len(inputs[0]) for inputs in calls]


def test_each_size_is_called_once_and_counted(calls):
    result = audited(NEGATING, backend=named("Recording"))
    assert result.calls == result.working_calls == len(calls)
    assert len(set(sizes(calls))) == len(calls)
    assert {1, 2, 3} < set(sizes(calls))


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_a_timeout_that_no_call_could_meet_is_refused(timeout):
    with pytest.raises(ValidationError, match="timeout: expected a positive number or None"):
        audited(NEGATING, timeout=timeout)


def test_a_given_size_is_where_the_calls_start(calls):
    audited(NEGATING, backend=named("Recording"), dims={"n": 100})
    assert sizes(calls)[0] == 100
    assert {1, 99, 101} < set(sizes(calls))


def test_calls_keep_to_the_stated_ranges(calls):
    result = audited(NEGATING, backend=named("Recording"), ranges={"n": (10, 12), "x": (5, 6)})
    assert findings(result) == []
    assert len(calls) > 1
    assert set(sizes(calls)) <= {10, 11, 12}
    assert all(5 <= x.min() <= x.max() <= 6 for (x,) in calls)


def test_the_search_for_a_call_ends(calls):
    graph = "g(float[a,b] x, float[c] w) => (float[a,b] y) { h = Neg(x) y = Add(h, w) }"
    result = audited(graph, backend=named("RefusesEveryShape"))
    assert result.working_calls == 0
    assert 20 < len(calls) < 1000
    assert "the call fails" in str(findings(result))


def test_an_unknown_dimension_is_refused():
    with pytest.raises(ValidationError, match="'batch'"):
        audited(NEGATING, dims={"batch": 2})


def test_a_model_that_does_not_load_is_an_error():
    with pytest.raises((FormatError, UnsupportedError), match="Nonesuch"):
        audited(NEGATING.replace("Neg", "Nonesuch"))


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        audit(tmp_path / "missing.onnx")


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[n] x, int64[2] a", "s = Add(a, nine) y = Reshape(x, s)"),
        ("int64[n] i", "j = Add(i, nine) y = Gather(table, j)"),
    ],
)
def test_values_that_make_no_sense_are_no_untruth(inputs, nodes):
    result = audited(
        f"g({inputs}) => (float[] y) <float[2] table = {{1, 2}}, int64 nine = {{9}}> {{ {nodes} }}"
    )
    assert {"pinned", "untied", "overtied", "output"}.isdisjoint(problem.kind for problem in result.problems)
    assert "node 'y' fails" in result.undecided[0]


def test_a_stated_range_gives_values_that_work():
    graph = """g(int64[n] i) => (float[n] y) <float[2] table = {1, 2}, int64 shift = {900}> {
        j = Sub(i, shift) y = Gather(table, j) }"""
    assert audited(graph).undecided
    assert findings(audited(graph, ranges={"i": (900, 901)})) == []


def test_a_size_that_follows_an_inputs_values_is_undecided():
    graph = "g(float[n] x, int64[1] size) => (float[?] y) { y = Reshape(x, size) }"
    result = audited(graph, ranges={"size": (2, 2)})
    assert result.problems == []
    assert result.notes == []
    assert result.undecided[0].startswith("whether n is free, as made-up values may be the cause")


def test_a_size_that_follows_an_inputs_shape_is_decided():
    graph = "g(float[n] x, float[2] like) => (float[?] y) { size = Shape(like) y = Reshape(x, size) }"
    result = audited(graph)
    assert problems(result) == [("pinned", "n")]
    assert result.undecided == []


def test_a_size_in_a_weight_that_is_also_an_input_is_decided():
    graph = "g(float[n] x, int64[1] size) => (float[?] y) <int64[1] size = {2}> { y = Reshape(x, size) }"
    assert problems(audited(graph)) == [("pinned", "n")]


def test_an_index_past_the_size_is_undecided_only_if_it_is_an_input():
    given = "g(float[n] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }"
    assert audited(given, ranges={"i": (1, 1)}).undecided[0].startswith("whether n is free")

    stored = audited("g(float[n] x) => (float[1] y) <int64[1] i = {1}> { y = Gather(x, i) }")
    assert stored.undecided == []
    assert stored.notes


def test_a_failure_that_blames_no_size_is_undecided():
    result = audited("""g(float[n] x) => (int64[1] y) <int64[1] three = {3}> {
        size = Shape(x) gap = Sub(size, three) y = Div(size, gap) }""")
    assert result.notes == []
    assert "with n = 3, the Div node 'y' fails" in result.undecided[0]


def test_an_input_with_no_type_is_undecided():
    subject = model(NEGATING)
    subject.graph.input[0].ClearField("type")
    result = audited(subject, backend=named("Recording"))
    assert result.calls == 0
    assert result.undecided[0].startswith("no call can be made up: input 'x'")


def test_a_call_that_would_be_too_large_is_not_made(calls):
    result = audited(NEGATING, backend=named("Recording"), dims={"n": 2**24 + 1})
    assert calls == []
    assert "too large" in result.undecided[0]


def test_a_size_that_no_failure_names_is_found_in_the_graph(calls):
    graph = """g(float[batch,n] x) => (float[batch,n] y) <int64[2] sizes = {-1, 37}> {
        h = Reshape(x, sizes) y = Neg(h) }"""
    assert audited(graph, backend=named("TakesRowsOf37")).working_calls
    assert max(len(x) for (x,) in calls if x.shape[1] == 32) == 2  # A large size is tried with a small batch.


def in_ort_format(graph, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(folder / "m.ort")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(model(graph).SerializeToString(), options)
    return folder / "m.ort"


def test_a_model_in_onnxruntimes_own_format_is_audited_without_its_nodes(tmp_path):
    result = audit(in_ort_format("g(float[n] x) => (float[n] y) { y = Concat<axis=0>(x, x) }", tmp_path))
    assert problems(result) == [("output", "y")]
    assert "no constant was tried" in result.notes[0]


def test_rows_that_differ_are_undecided_where_no_quantiser_could_be_seen(tmp_path):
    result = audit(in_ort_format("g(float[batch] x) => (float[batch] y) { y = Softmax(x) }", tmp_path))
    assert result.problems == []
    assert result.undecided[0].startswith("whether the rows of batch mix")


def test_a_crash_is_only_one_failed_call(real_workers):
    result = audited(NEGATING, backend=named("CrashesAtThree"))
    assert result.problems == []
    assert "with n = 3, the call fails" in result.undecided[0]
    assert "SIGABRT" in result.undecided[0]
    assert result.working_calls >= 4
    assert observed(result)["y"] == "float[n]"


def test_a_hang_is_only_one_failed_call(real_workers):
    result = audited(NEGATING, backend=named("HangsAtThree"), timeout=2)
    assert result.problems == []
    assert "with n = 3, the call fails: no answer within 2 s" in result.undecided[0]
    assert result.working_calls >= 4
