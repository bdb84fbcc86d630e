"""Stating constraints, and carrying them through an edit."""

import onnx
import pytest

from onnxbind import Session, Signature, ValidationError
from onnxbind.editing import edit
from tests.editing.models import edited
from tests.sessions.models import AFFINE, model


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


@pytest.mark.parametrize(
    ("declared", "given", "stored"),
    [
        ("string[n]", "1,02", ("1", "02")),
        ("string[n]", '"a,b", c,', ("a,b", "c", "")),
        ("int64[n]", "1, -2,1", (1, -2)),
        ("float[n]", "1,02", (1, 2)),
        ("seq(uint64[n])", "18446744073709551615", (2**64 - 1,)),
    ],
)
def test_the_type_decides_what_a_category_is(cli, tmp_path, declared, given, stored):
    onnx.save(model(echo(declared)), tmp_path / "a.onnx")
    out = tmp_path / "b.onnx"
    result = cli("edit", tmp_path / "a.onnx", "-o", out, "--categories", f"x={given}", "--multiple", "n=32")
    assert constraints(out).categories == {"x": stored}
    assert constraints(out).multiples == {"n": 32}
    assert result.stdout.endswith("\n2 breaking\n")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--multiple=n=2.5", "not a whole number"),
        ("--multiple=n=0", "from 1"),
        ("--range=x=0:1e400", "large"),
    ],
)
def test_the_command_refuses_a_bad_number(cli, tmp_path, option, cause):
    onnx.save(model(AFFINE), tmp_path / "a.onnx")
    result = cli("edit", tmp_path / "a.onnx", "-o", tmp_path / "b.onnx", option)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_command_keeps_every_digit_of_a_bound(cli, tmp_path):
    onnx.save(model(echo("uint64[n]")), tmp_path / "a.onnx")
    cli("edit", tmp_path / "a.onnx", "-o", tmp_path / "b.onnx", f"--range=x=-inf:{2**64 - 2}")
    assert constraints(tmp_path / "b.onnx").ranges == {"x": (None, 2**64 - 2)}


@pytest.fixture(scope="module")
def coded():
    ranges = {"h": (0, 64), "w": (16, 256)}
    return edited(echo("int64[h,w]"), categories={"x": [1, 300]}, multiples={"h": 4, "w": 6}, ranges=ranges)


def test_categories_follow_a_rename_and_a_cast(coded):
    result = edit(coded, rename={"x": "code"}, types={"x": "string"}, verify=False)
    assert constraints(result).categories == {"code": ("1", "300")}
    assert constraints(edit(result, types={"code": "int32"}, verify=False)).categories == {"code": (1, 300)}


@pytest.mark.parametrize(
    ("dims", "multiples", "ranges"),
    [
        ({"h": "rows", "w": 18}, {"rows": 4}, {"rows": (0, 64)}),
        ({"x[0]": "rows", "w": None}, {"rows": 4}, {"rows": (0, 64)}),
        ({"x[0]": "w", "x[1]": "h"}, {"w": 4, "h": 6}, {"w": (0, 64), "h": (16, 256)}),
        ({"h": "w"}, {"w": 12}, {"w": (16, 64)}),
    ],
)
def test_multiples_and_ranges_follow_their_axes(coded, dims, multiples, ranges):
    result = constraints(edit(coded, dims=dims, verify=False))
    assert result.multiples == multiples
    assert result.ranges == ranges


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dims": {"w": 12}}, "a size in its stated range, 16 to 256, got 12"),
        ({"dims": {"h": "x"}}, "the range of 'h' would be taken for that of the input's elements"),
        ({"rename": {"x": "h"}}, "the range of 'h' would be taken for that of the input's elements"),
    ],
)
def test_no_range_is_lost_or_broken(coded, changes, cause):
    with pytest.raises(ValidationError, match=cause):
        edit(coded, verify=False, **changes)


def test_a_freed_axis_is_verified_at_its_multiples():
    graph = (
        """g(float[1,64] x) => (float[1,2,32] y) <int64[3] shape = {1, -1, 32}> { y = Reshape(x, shape) }"""
    )
    result = edited(graph, dims={"x[1]": "w"}, multiples={"w": 32})
    assert Session(result).run([[[0] * 96]])["y"].shape == (1, 3, 32)


def test_a_multiple_follows_a_name_inside_arithmetic():
    doubled = edited(echo("float[n]"), dims={"n": "2*k"}, multiples={"k": 4}, verify=False)
    assert constraints(edit(doubled, dims={"k": "half"}, verify=False)).multiples == {"half": 4}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"categories": {"X": [1]}}, "did you mean 'x'"),
        ({"categories": {"x": [1, "two"]}}, "that int64 holds, got 'two'"),
        ({"types": {"x": "uint8"}}, "that uint8 holds, got 300"),
        ({"types": {"x": "bfloat16"}, "categories": {"x": [256, 257]}}, "that bfloat16 holds, got 257"),
        ({"ranges": {"x": (2, 299)}}, "a category within its range"),
        ({"multiples": {"x": 2}}, "one of 'h', 'w', got 'x'"),
        ({"multiples": {"w": 512}}, "no size is 16 to 256 and a multiple of 512"),
        ({"dims": {"h": 10}}, "a multiple of 4, got 10"),
    ],
)
def test_categories_and_multiples_that_do_not_fit_are_refused(coded, changes, cause):
    with pytest.raises(ValidationError, match=cause):
        edit(coded, verify=False, **changes)


def test_a_category_that_the_graph_fails_on_is_refused():
    graph = """g(string[n] x) => (float[n,2] y) {
        y = ai.onnx.ml.OneHotEncoder<cats_strings = ["a", "b"], zeros = 0>(x)
    }"""
    narrowed = edited(graph, categories={"x": ["a"]})
    assert constraints(edit(narrowed, categories={"x": ["b"]})).categories == {"x": ("b",)}
    with pytest.raises(ValidationError, match=r"that the model takes \('a', 'b'\), got 'c'"):
        edited(graph, categories={"x": ["a", "c"]})
    ignoring = edited(graph.replace("zeros = 0", "zeros = 1"), categories={"x": ["a", "c"]})
    assert constraints(ignoring).categories == {"x": ("a", "c")}


def test_dimensions_without_a_common_size_cannot_become_one(coded):
    with pytest.raises(ValidationError, match="ranges overlap"):
        edit(edit(coded, ranges={"h": (0, 8)}), dims={"h": "w"}, verify=False)


def test_an_input_stays_lenient_until_its_categories_are_stated_anew():
    source = model("g(string[n] x, map(string, float) m) => (string[n] y) { y = Identity(x) }")
    stored = '{"categories": {"x": ["a"]}, "lenient": ["x"], "keys": {"m": ["age"]}}'
    onnx.helper.set_model_props(source, {"onnxbind.constraints": stored})
    renamed = constraints(edit(source, rename={"x": "z", "m": "row"}, verify=False))
    assert renamed.lenient == {"z"}
    assert renamed.keys == {"row": ("age",)}
    assert not constraints(edit(source, rename={"x": "z"}, categories={"x": ["b"]}, verify=False)).lenient


def test_an_output_that_is_declared_anew_keeps_its_denotations():
    source = model(echo("float[1,3]"))
    source.graph.output[0].type.denotation = "IMAGE"
    source.graph.output[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    declared = edit(source, dims={"x[0]": "n"}).graph.output[0].type
    assert declared.denotation == "IMAGE"
    assert [dim.denotation for dim in declared.tensor_type.shape.dim] == ["", "DATA_CHANNEL"]
