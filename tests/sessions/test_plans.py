import gc
import threading
import warnings
import weakref

import ml_dtypes
import numpy as np
import pytest

from onnxbind import Cancelled, ExecutionError, SignatureWarning, ValidationError
from tests.sessions.models import (
    AFFINE,
    assert_same,
    floats,
    model,
    needs_onnxruntime,
    on_both,
    passing_through,
    session,
    strings,
)

PAIR = "g(float[n] a, float[n] b) => (float[n] less, float[n] more) { less = Sub(a, b) more = Add(a, b) }"
RAMP = """g(float n) => (float[?] y, float z) <float zero = {0}, float one = {1}> {
    y = Range(zero, n, one) z = Neg(n)
}"""


@on_both
def test_a_plan_takes_and_gives_values_in_its_own_order(backend):
    plan = session(PAIR, backend).plan(inputs=["b", "a"], outputs=["more", "less"])
    assert (plan.inputs, plan.outputs) == (("b", "a"), ("more", "less"))
    for _ in range(2):
        results = plan(floats(1), floats(5))
        assert type(results) is tuple
        assert_same(list(results), [floats(6), floats(4)])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"inputs": ["a"]}, "b: expected a place among the plan's inputs"),
        ({"inputs": ["a", "b", "c"]}, "c: expected one of the inputs"),
        ({"inputs": ["a", "b", "a"]}, "'a' twice"),
        ({"outputs": ["mor"]}, "did you mean 'more'"),
        ({"outputs": []}, "at least one name"),
        ({"on_device": ["a"]}, "a: expected one of the numeric tensor outputs"),
    ],
)
def test_names_are_checked_when_the_plan_is_made(names, message):
    with pytest.raises(ValidationError, match=message):
        session(PAIR).plan(**names)


@on_both
def test_a_plan_keeps_checking_after_calls_that_passed(backend):
    plan = session(AFFINE, backend).plan()
    x = floats([1, 1, 1], [2, 2, 2])
    expected = floats([2, 3, 4], [3, 5, 7])
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    for value in 2 * [x, x.astype(">f4"), x.astype(np.float64), np.asfortranarray(x), strided, x.tolist()]:
        assert_same(plan(value)[0], expected)
    for wrong in (x[:, :2], x[0], x.astype(str), np.ma.masked_equal(x, 1)):
        with pytest.raises(ValidationError):
            plan(wrong)
    for values in ((), (x, x)):
        with pytest.raises(ValidationError, match="one value for each input"):
            plan(*values)


def test_values_are_checked_again_where_dtype_and_shape_do_not_settle_it():
    whole = session(passing_through(x="int64[1]")).plan()
    assert_same(whole(np.array([2.0]))[0], np.array([2]))
    with pytest.raises(ValidationError):
        whole(np.array([1.7]))
    text = session(passing_through(x="string[1]")).plan()
    assert_same(text(strings("a"))[0], strings("a"))
    with pytest.raises(ValidationError):
        text(strings(None))


def test_an_exotic_dtype_is_not_mistaken_for_another_of_its_size():
    plan = session(passing_through(x="float8e4m3fn[1]"), "reference").plan()
    for dtype in 2 * [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz]:
        assert_same(plan(np.array([2], dtype))[0], np.array([2], ml_dtypes.float8_e4m3fn))


def test_run_reuses_plans_and_keeps_a_bounded_number():
    names = [f"x{index}" for index in range(5)]
    optionals = session(passing_through(**dict.fromkeys(names, "optional(float)")), "reference")
    optionals.run({})
    first = weakref.ref(*optionals._cached.values())
    optionals.run({})
    assert list(optionals._cached.values()) == [first()]
    for subset in range(1, 32):
        outputs = optionals.run({name: 1 for bit, name in enumerate(names) if subset >> bit & 1})
        assert [value is not None for value in outputs.values()] == [bool(subset >> b & 1) for b in range(5)]
    gc.collect()
    assert first() is None


@on_both
def test_out_is_written_and_returned(backend):
    pair, more = session(PAIR, backend), np.zeros(2, np.float32)
    outputs = pair.run([floats(5, 6), floats(1, 2)], out={"more": more})
    assert outputs["more"] is more
    assert_same(list(outputs.values()), [floats(4, 4), floats(6, 8)])
    assert pair.plan()(floats(1, 1), floats(1, 2), out={"more": more})[1] is more
    assert_same(more, floats(2, 3))


@needs_onnxruntime
@pytest.mark.parametrize("element", ["float", "bfloat16"])
def test_onnxruntime_writes_out_itself(element, monkeypatch):
    cast = session(
        f"g(float[2] x) => ({element}[2] y) {{ y = Cast<to = {1 if element == 'float' else 16}>(x) }}"
    )
    y = np.zeros(2, cast.signature.outputs["y"].element_type.dtype)
    monkeypatch.setattr(np, "copyto", None)
    cast.run([floats(1, -2)], out={"y": y})
    assert y.tolist() == [1, -2]


@on_both
@pytest.mark.parametrize(
    ("graph", "x", "expected"),
    [
        ("g(float[2] x) => (float[2] x) {}", floats(1, 2), floats(1, 2)),
        ("g(float[2] x) => (float[2] w) <float[2] w = {3, 4}> {}", floats(1, 2), floats(3, 4)),
        ("g(float[n] x) => (float[n] y) { y = Neg(x) }", floats(), floats()),
        ("g(float x) => (float y) { y = Neg(x) }", 2, np.array(-2, np.float32)),
        ("g(string[1] x) => (string[1] y) { y = Identity(x) }", ["é"], strings("é")),
        ("g(string[1] x) => (float[1] y) { y = Cast<to = 1>(x) }", ["2"], floats(2)),
    ],
)
def test_out_takes_every_kind_of_tensor_output(backend, graph, x, expected):
    opened, buffer = session(graph, backend), np.zeros_like(expected)
    opened.run([x], out={next(iter(opened.signature.outputs)): buffer})
    assert_same(buffer, expected)


@on_both
def test_out_may_be_an_input(backend):
    x = floats([1, 2], [3, 4])
    session("g(float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }", backend).run([x], out={"y": x})
    assert_same(x, floats([7, 10], [15, 22]))


def read_only(array):
    array.flags.writeable = False
    return array


SHARED = np.zeros(3, np.float32)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"more": np.zeros(2)}, "got an array of float64"),
        ({"more": np.zeros(2, ">f4")}, "got an array of >f4"),
        ({"more": np.zeros(3, np.float32)}, "n is 2"),
        ({"more": np.zeros((2, 1), np.float32)}, "the rank must be 1"),
        ({"more": np.zeros(4, np.float32)[::2]}, "C-contiguous"),
        ({"more": np.zeros(9, np.uint8)[1:].view(np.float32)}, "aligned"),
        ({"more": read_only(np.zeros(2, np.float32))}, "writable"),
        ({"more": [0, 0]}, "a numpy array"),
        ({"a": np.zeros(2, np.float32)}, "one of the outputs"),
        ({"more": SHARED[:2], "less": SHARED[1:]}, "memory shared with"),
        ([np.zeros(2, np.float32)], "a mapping"),
    ],
)
def test_an_unfit_out_is_refused_before_anything_runs(out, message):
    class NeverRuns:
        def run_model(self, *arguments):
            pytest.fail("the model ran")

    with pytest.raises(ValidationError, match=message):
        session(PAIR, NeverRuns()).run([floats(1, 2), floats(3, 4)], out=out)


@on_both
def test_a_size_that_only_running_tells_is_refused_afterwards(backend):
    ramp, y = session(RAMP, backend), np.zeros(2, np.float32)
    with pytest.raises(ValidationError, match=r"out\['y'\]: expected float\[3\], got float\[2\]"):
        ramp.run([3], out={"y": y})
    assert_same(y, floats(0, 0))
    assert_same(ramp.run([2], out={"y": y})["y"], floats(0, 1))


@on_both
def test_a_failure_beside_out_is_still_the_runtimes(backend):
    lookup = session("g(int64 i) => (float y) <float[2] w = {1, 2}> { y = Gather(w, i) }", backend)
    with pytest.raises(ExecutionError, match="out of"):
        lookup.run([7], out={"y": np.zeros((), np.float32)})


def test_only_a_tensor_can_be_written_in_place():
    with pytest.raises(ValidationError, match="only a tensor"):
        session(passing_through(x="seq(float[1])")).run([[]], out={"x": floats(0)})


def warmed(plan, *values):
    for _ in range(3):
        plan(*values)
    return plan


@on_both
def test_a_plan_keeps_its_checks_after_many_like_calls(backend):
    opened = session(PAIR, backend, dims="error")
    plan = opened.plan(inputs=["b", "a"])
    one = floats(1)
    assert_same(list(warmed(plan, one, one)(one, floats(5))), [floats(4), floats(6)])
    assert_same(warmed(plan, one, one)(one, floats(5).astype(">f4"))[0], floats(4))
    assert_same(warmed(plan, one, one)(one, [5])[0], floats(4))
    buffer = floats(0)
    assert warmed(plan, one, one)(one, one, out={"more": buffer})[1] is buffer
    for values, words in (
        ((one, floats(1, 2)), "n is"),
        ((one, np.ma.array(one, mask=True)), "missing"),
        ((one,), "one value for each"),
        ((one, one, one), "one value for each"),
    ):
        with pytest.raises(ValidationError, match=words):
            warmed(plan, one, one)(*values)
    stopped = threading.Event()
    stopped.set()
    for stop in ({"timeout": 0}, {"cancel": stopped}):
        with pytest.raises(Cancelled):
            warmed(plan, one, one)(one, one, **stop)
    opened.close()
    with pytest.raises(ExecutionError, match="closed"):
        plan(one, one)


def test_a_plan_checks_stated_values_after_many_like_calls():
    bounded = model(PAIR)
    bounded.metadata_props.add(key="onnxbind.constraints", value='{"ranges": {"a": [0, 1]}}')
    plan = warmed(session(bounded).plan(), floats(1), floats(1))
    with pytest.raises(ValidationError, match="0 to 1"):
        plan(floats(2), floats(1))


@needs_onnxruntime
def test_a_plan_notices_an_untrue_output_after_many_like_calls():
    plan = session(RAMP.replace("float[?] y", "float[2] y")).plan()
    with warnings.catch_warnings(action="error"):
        warmed(plan, np.array(2, np.float32))
    with pytest.warns(SignatureWarning, match="must have size 2"):
        assert len(plan(np.array(3, np.float32))[0]) == 3
