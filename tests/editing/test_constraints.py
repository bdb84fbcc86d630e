"""Stating ranges, columns and labels, and carrying them through an edit."""

import pytest

from onnxbind import Session, Signature, ValidationError
from onnxbind.editing import edit
from tests.editing.models import edited
from tests.sessions.models import AFFINE


def echo(declared):
    return f"g({declared} x) => ({declared} y) {{ y = Identity(x) }}"


def constraints(result):
    return Signature.from_model(result).constraints


@pytest.fixture(scope="module")
def stated():
    ranges = {"x": (0, 1), "n": (1, 8)}
    return edited(AFFINE, ranges=ranges, columns={"x": ["r", "g", "b"]}, labels={"y": ["a", "b", "c"]})


def test_a_stated_range_holds_in_a_session(stated):
    session = Session(stated)
    assert session.run({"x": [[0, 1, 1]]})["y"].tolist() == [[1, 3, 4]]
    with pytest.raises(ValidationError):
        session.run({"x": [[0, 1, 1.5]]})


def test_constraints_follow_their_subjects(stated):
    renamed = constraints(edit(stated, rename={"x": "pixels", "y": "z"}, dims={"n": "batch"}))
    assert renamed.ranges == {"pixels": (0, 1), "batch": (1, 8)}
    assert renamed.columns == {"pixels": ("r", "g", "b")}
    assert renamed.labels == {"z": ("a", "b", "c")}


def test_constraints_go_with_their_subjects(stated):
    cut = constraints(edit(stated, outputs=["scaled"], dims={"n": 4}))
    assert cut.ranges == {"x": (0, 1)}
    assert cut.labels == {}


def test_a_new_constraint_replaces_its_namesake_only(stated):
    assert constraints(edit(stated, ranges={"x": (None, 5)})).ranges == {"x": (None, 5), "n": (1, 8)}


def test_constraints_alone_are_stated_without_running_the_model():
    result = edited(AFFINE.replace("Mul", "Nonesuch"), ranges={"x": (0, 1)})
    assert constraints(result).ranges == {"x": (0, 1)}


@pytest.mark.parametrize(
    ("declared", "changes", "cause"),
    [
        ("float[n,3]", {"ranges": {"X": (0, 1)}}, "did you mean 'x'"),
        ("float[n,3]", {"ranges": {"y": (0, 1)}}, "got 'y'"),
        ("float[n,3]", {"columns": {"y": ["a", "b", "c"]}}, "got 'y'"),
        ("float[n,3]", {"labels": {"x": [1, 2, 3]}}, "got 'x'"),
        ("string[n]", {"ranges": {"x": (0, 1)}}, "real numbers"),
        ("complex64[n]", {"ranges": {"x": (0, 1)}}, "real numbers"),
        ("int64[n]", {"ranges": {"x": (0.2, 0.8)}}, "a range that holds some value"),
        ("optional(uint8[n])", {"ranges": {"x": (256, 300)}}, "a range that holds some value"),
        ("float[n]", {"ranges": {"n": (-5, -1)}}, "a range that holds some value"),
        ("float[n,3]", {"columns": {"x": ["a", "b"]}}, "a matrix of 2 columns"),
        ("float[2]", {"columns": {"x": ["a", "b"]}}, "a matrix of 2 columns"),
        ("float[n,2,2]", {"columns": {"x": ["a", "b"]}}, "a matrix of 2 columns"),
        ("seq(float[n,2])", {"columns": {"x": ["a", "b"]}}, "a matrix of 2 columns"),
        ("float[n,3]", {"labels": {"y": ["a", "b"]}}, "scores for 2 classes"),
        ("float[2,3]", {"labels": {"y": ["a", "b"]}}, "scores for 2 classes"),
        ("float[3]", {"labels": {"y": ["a", "b"]}}, "scores for 2 classes"),
        ("float[n,1]", {"labels": {"y": ["a", "b", "c"]}}, "scores for 3 classes"),
    ],
)
def test_a_constraint_that_does_not_fit_is_refused(declared, changes, cause):
    with pytest.raises(ValidationError, match=cause):
        edited(echo(declared), **changes)


@pytest.mark.parametrize(
    ("declared", "section", "name", "stated"),
    [
        ("float[n]", "ranges", "x", (0.2, 0.8)),
        ("uint8[n]", "ranges", "x", (255, 300)),
        ("seq(float[n])", "ranges", "x", (0, 1)),
        ("float[n,2]", "columns", "x", ("a", "b")),
        ("float[n,m]", "columns", "x", ("a", "b")),
        ("float[]", "columns", "x", ("a", "b")),
        ("optional(float[n,2])", "columns", "x", ("a", "b")),
        ("float[n,m]", "labels", "y", ("a", "b")),
        ("float[2]", "labels", "y", ("a", "b")),
        ("float[n,1]", "labels", "y", ("no", "yes")),
        ("float[n,2,9,9]", "labels", "y", ("sky", "road")),
        ("float[]", "labels", "y", ("a", "b")),
        ("int64[n,5]", "labels", "y", ("a", "b")),
    ],
)
def test_a_constraint_that_fits_is_stated(declared, section, name, stated):
    result = edited(echo(declared), **{section: {name: stated}})
    assert getattr(constraints(result), section) == {name: stated}
