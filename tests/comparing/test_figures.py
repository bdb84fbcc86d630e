"""The figures of an `OutputDifference`, held against numpy."""

import json

import numpy as np
import pytest

from onnxbind.conformance import compare_models
from tests.comparing.models import compared, difference, giving, texts

GENERATOR = np.random.default_rng(0)
EXPECTED = GENERATOR.normal(size=(50, 4))
ACTUAL = EXPECTED + GENERATOR.normal(size=(50, 4)) / 2
ERRORS = np.abs(ACTUAL - EXPECTED)


@pytest.fixture(scope="module")
def figures():
    return difference(ACTUAL, EXPECTED)


def test_the_largest_errors(figures):
    assert figures.elements == 200
    assert figures.max_abs == ERRORS.max()
    assert figures.max_rel == (ERRORS / np.abs(EXPECTED)).max()


def test_the_percentiles(figures):
    assert figures.percentiles == {str(rank): np.percentile(ERRORS, rank) for rank in (50, 90, 99)}


def test_the_cosine(figures):
    lengths = np.linalg.norm(ACTUAL) * np.linalg.norm(EXPECTED)
    assert figures.cosine == pytest.approx(np.vdot(ACTUAL, EXPECTED) / lengths)


def test_the_share_of_rows_with_the_same_top_class(figures):
    assert figures.top_class == np.mean(ACTUAL.argmax(axis=1) == EXPECTED.argmax(axis=1))
    assert 0 < figures.top_class < 1


@pytest.mark.parametrize(("error", "passing"), [(0.0, 0), (0.124, 0.13), (0.126, 0.13), (0.0999, 0.1)])
def test_the_passing_tolerance_is_rounded_up_to_two_digits(error, passing):
    assert difference(np.array([3 + 4 * error]), np.array([3.0])).passing_tolerance == passing


def test_the_passing_tolerance_passes_and_a_tenth_less_does_not(figures):
    bound = figures.passing_tolerance
    assert difference(ACTUAL, EXPECTED, rtol=bound, atol=bound).verdict == "rounding"
    assert difference(ACTUAL, EXPECTED, rtol=0.9 * bound, atol=0.9 * bound).verdict == "different"


def test_the_histogram_counts_errors_by_powers_of_ten():
    errors = np.array([0, 0, 0.002, 0.009, 0.5, 7])
    histogram = difference(errors, np.zeros(6)).histogram
    assert histogram == ((0, 2), (0.01, 2), (0.1, 0), (1, 1), (10, 1))


def test_the_histogram_shows_the_six_largest_powers():
    histogram = difference(np.array([1e-30, 2e-6, 0.5]), np.zeros(3)).histogram
    assert histogram == ((0, 0), (1e-5, 2), (1e-4, 0), (1e-3, 0), (1e-2, 0), (0.1, 0), (1, 1))


def test_equal_outputs_have_no_error():
    output = difference(np.zeros(3), np.zeros(3))
    assert (output.max_abs, output.max_rel, output.cosine) == (0, 0, 1)
    assert output.histogram == ((0, 3),)


def test_a_relative_error_leaves_out_the_zeros():
    assert difference(np.array([5.0, 3.0]), np.array([0.0, 2.0])).max_rel == 0.5


def test_the_cosine_with_nothing_but_zeros_is_zero():
    assert difference(np.ones(2), np.zeros(2)).cosine == 0
    assert difference(np.zeros(2), np.ones(2)).cosine == 0


def test_the_largest_doubles_do_not_overflow():
    result = compare_models(giving(y=np.array([1e308, 1e308])), giving(y=np.array([-1e308, 0])), inputs={})
    assert result.verdict == "different"
    assert result.outputs[0].cosine == pytest.approx(-np.sqrt(0.5))
    json.dumps(result.to_json(), allow_nan=False)


def test_strings_have_no_figures():
    output = difference(texts("a"), texts("b"))
    assert output.elements == 0
    assert (output.max_abs, output.max_rel, output.cosine, output.top_class) == (None, None, None, None)
    assert output.histogram == ()


ROWS = np.float32([[1, 2], [1, 2]])
ONE_ROW_FLIPPED = np.float32([[1, 2], [2, 1]])


@pytest.mark.parametrize(
    ("name", "form", "share"),
    [
        ("y", lambda rows: rows, 0.5),
        ("y", lambda rows: [{"cat": cat, "dog": dog} for cat, dog in rows], 0.5),
        ("Logits", lambda rows: rows[None], 0.5),
        ("y", lambda rows: rows[None], None),
        ("y", lambda rows: rows.astype(np.int64), None),
        ("y", lambda rows: rows.reshape(4, 1), None),
        ("score", lambda rows: np.array(rows[1, 1]), None),
    ],
    ids=["matrix", "maps", "named scores", "other tensor", "integers", "one column", "scalar"],
)
def test_only_rows_of_scores_have_a_top_class(name, form, share):
    assert difference(form(ONE_ROW_FLIPPED), form(ROWS), name).top_class == share


def test_complex_rows_have_no_top_class():
    rows = ROWS.astype(np.complex64)
    output = difference(rows * 1j, rows, backend="reference", against="reference")
    assert output.verdict == "different"
    assert output.top_class is None


def test_the_figures_cover_every_call():
    negating = "g(float[n,3] x) => (float[n,3] y) { y = Neg(x) }"
    (output,) = compared(negating, samples=5, dims={"n": 7}).outputs
    assert output.elements == 5 * 7 * 3


def test_the_json_holds_every_field():
    report = compare_models(giving(y=np.array([3.0])), giving(y=np.array([1.0])), inputs={}, atol=1).to_json()
    assert json.loads(json.dumps(report)) == report
    assert (report["format"], report["verdict"]) == (1, "different")
    assert (report["cause"], report["layers"], report["saved"]) == (None, [], None)
    assert report["outputs"] == [
        {
            "name": "y",
            "verdict": "different",
            "problem": "",
            "elements": 1,
            "max_abs": 2,
            "max_rel": 2,
            "cosine": 1,
            "percentiles": {"50": 2, "90": 2, "99": 2},
            "top_class": None,
            "passing_tolerance": 1.1,
            "rtol": 0,
            "atol": 1,
            "histogram": [[0, 0], [10, 1]],
        }
    ]
