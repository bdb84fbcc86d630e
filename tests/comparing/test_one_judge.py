"""`compare` and `test --against` judge by one rule. tests/editing holds `edit` to the same bounds."""

import numpy as np
import pytest

from onnxbind.conformance import compare_models
from onnxbind.testdata_loader import save_case
from tests.comparing.backends import named
from tests.conformance.tiny_cases import judged
from tests.sessions.models import model

NEGATING = "g(float[2] x) => (float[2] y) { y = Neg(x) }"
ONES = np.float32([1, 1])


def saved(folder, graph, x, **tolerances):
    """A case whose stored output plays no part under `--against`."""
    save_case(folder, model(graph), [([x], [np.zeros_like(x)])], **tolerances)
    return folder


def outcome(folder, backend, **settings):
    return judged(folder, backend=named(backend), against="onnxruntime", **settings)[0]


@pytest.mark.parametrize(
    ("graph", "backend", "verdict", "expected"),
    [
        (NEGATING, "Honest", "same", "passed"),
        (NEGATING, "RoundsNegUp", "rounding", "passed"),
        (NEGATING, "BarelyWrongNeg", "different", "wrong"),
        (NEGATING, "NanFromNeg", "different", "wrong"),
        (NEGATING.replace("y = Neg(x)", "h = Neg(x) y = Tanh(h)"), "WrongNeg", "different", "wrong"),
    ],
)
def test_the_outcome_follows_the_verdict(tmp_path, graph, backend, verdict, expected):
    assert compare_models(model(graph), backend=named(backend), inputs=[ONES]).verdict == verdict
    assert outcome(saved(tmp_path, graph, ONES), backend) == expected


def test_rounding_that_onnxs_own_tolerance_fails_passes_both(tmp_path):
    graph = "g(float[2] x) => (float[2] y) <float one = {1}> { h = Neg(x) s = Add(h, one) y = Tanh(s) }"
    x = np.float32([1, 0.5])
    assert compare_models(model(graph), backend=named("RoundsNegUp"), inputs=[x]).verdict == "rounding"
    assert outcome(saved(tmp_path, graph, x), "RoundsNegUp") == "passed"
    assert outcome(tmp_path, "RoundsNegUp", rtol=1e-3) == "wrong"


@pytest.mark.parametrize("stated", [{"rtol": 1e-3}, {"atol": 1e-3}])
def test_a_tolerance_of_the_run_or_of_the_case_replaces_the_rule(tmp_path, stated):
    assert outcome(saved(tmp_path / "plain", NEGATING, ONES), "BarelyWrongNeg", **stated) == "passed"
    assert outcome(saved(tmp_path / "stating", NEGATING, ONES, **stated), "BarelyWrongNeg") == "passed"


def test_stored_outputs_keep_onnxs_tolerance(tmp_path):
    save_case(tmp_path, model(NEGATING), [([ONES], [-ONES])])
    assert judged(tmp_path, backend=named("BarelyWrongNeg"))[0] == "passed"
    assert judged(tmp_path, backend=named("WrongNeg"))[0] == "wrong"


def test_the_detail_names_the_output_and_its_error(tmp_path):
    _, detail = judged(saved(tmp_path, NEGATING, ONES), backend=named("WrongNeg"), against="onnxruntime")
    assert "output 'y': 2 of 2 elements differ, off by up to 0.05" in detail


def test_equal_numbers_in_another_element_type_are_wrong(tmp_path):
    assert outcome(saved(tmp_path, NEGATING, ONES), "Widens") == "wrong"


@pytest.mark.parametrize("stated", [{}, {"atol": 9}])
def test_unequal_integers_are_wrong_at_any_tolerance(tmp_path, stated):
    folder = saved(tmp_path, NEGATING.replace("float", "int64"), np.int64([1, 1]))
    assert outcome(folder, "Honest", **stated) == "passed"
    assert outcome(folder, "NegIsAbs", **stated) == "wrong"
