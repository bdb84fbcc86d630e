"""`Session.run_table`: its sources, `keep`, `fill`, batches and errors."""

import math
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from onnxbind import Cancelled, Session, ValidationError
from tests.paths import EXPORTED_MODELS
from tests.sessions.models import COUNTER, FOREVER, passing_through, session
from tests.tables.reading import constrained, echo, in_batches
from tests.tables.sources import (
    SOURCES,
    TYPED_SOURCES,
    as_csv,
    as_folder,
    as_json_lines,
    as_parquet,
    every_source,
    every_typed_source,
)

PASSENGERS = EXPORTED_MODELS / "sklearn_column_transformer" / "model.onnx"
TYPES = "a: float[?]; b: int64[?]; s: string[?]"
MATRIX = "X: float[?,2]"
NEGATE = "g(float[n,2] X) => (float[n,2] y) { y = Neg(X) }"

pytestmark = pytest.mark.filterwarnings("error")


@every_source
def test_an_exported_pipeline_gives_what_one_call_gives(source, tmp_path):
    random = np.random.default_rng(0)
    table = pa.table(
        {
            "age": random.integers(1, 90, 25),
            "fare (EUR)": random.integers(0, 9000, 25) / 100,
            "weight": random.integers(400, 999, 25) / 10,
            "home.city": random.choice(["Oslo", "Köln", 'a "b", c'], 25),
            "class": random.integers(1, 4, 25),
        }
    )
    scorer = Session(PASSENGERS)
    found = scorer.run_table(source(table, tmp_path), batch_size=10).read_all().to_pydict()
    expected = scorer.run(table)
    assert found["label"] == expected["label"].tolist()
    assert_allclose(found["probabilities"], expected["probabilities"], rtol=1e-5)


@pytest.mark.parametrize(
    "table",
    [
        np.array([(1, 2), (3, 4)], [("p", "i1"), ("q", "f8")]),
        {"p": np.array([1, 3]), "q": (2, 4)},
        {"id": [7, 8], "X": np.array([[1, 2], [3, 4]])},
        pa.table({"id": [7, 8], "X": [[1, 2], [3, 4]]}),
        pa.concat_tables([pa.table({"p": [1], "q": [2]}), pa.table({"p": [3], "q": [4]})]),
        pd.DataFrame({"p": pd.Categorical([1, 3]), "q": np.array([2, 4.0], object)}),
        pd.DataFrame({"p": np.array([True, 3.0], object), "q": [2, 4]}),
    ],
)
def test_other_forms_of_a_matrix(table):
    assert in_batches(table, MATRIX) == {"X": [[1, 2], [3, 4]]}


def test_parquet_is_recognised_under_any_name(tmp_path):
    path = as_parquet(pa.table({"p": [1], "q": [2]}), tmp_path).rename(tmp_path / "part-0")
    assert in_batches(str(path), MATRIX) == {"X": [[1, 2]]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (7, "table: expected a path, a table or a list of records, got int"),
        ([[1, 2]], "table: expected a path, a table or a list of records"),
        ({"p": [1], "q": [1, 2]}, r"expected columns of one length, got lengths \[1, 2\]"),
    ],
)
def test_what_is_no_table_is_refused(table, message):
    with pytest.raises(ValidationError, match=message):
        in_batches(table, MATRIX)


@every_source
def test_a_missing_column_is_refused_before_any_batch_is_read(source, tmp_path):
    with pytest.raises(ValidationError, match=r"(^|t\.[a-z.]+: )s: expected .* its column is missing"):
        echo(TYPES).run_table(source(pa.table({"a": [1], "b": [2]}), tmp_path))


@every_source
def test_stated_columns_are_found_by_name(source, tmp_path):
    scorer = constrained(NEGATE, columns={"X": ["width", "height"]})
    table = source(pa.table({"Height": [2], "id": ["x"], "width": [1], "X": ["no number"]}), tmp_path)
    assert scorer.run_table(table, keep=["id"]).read_all().to_pydict() == {"id": ["x"], "y": [[-1, -2]]}


def test_stated_columns_are_taken_in_order_from_a_file_with_no_header(saved):
    scorer = constrained(NEGATE, columns={"X": ["width", "height"]})
    assert scorer.run_table(saved("1,2\n")).read_all().to_pydict() == {"y": [[-1, -2]]}


def test_a_title_above_stated_columns_may_be_as_wide_as_they(saved):
    scorer = constrained(NEGATE, columns={"X": ["width", "height"]})
    with pytest.warns(UserWarning, match="line 1 above the table"):
        found = scorer.run_table(saved("Sizes,in cm\nheight,width\n2,1\n")).read_all()
    assert found.to_pydict() == {"y": [[-1, -2]]}


@every_source
def test_a_kept_column_does_not_feed_a_matrix_that_is_whole_without_it(source, tmp_path):
    table = source(pa.table({"p": [1], "id": ["007"], "q": [2]}), tmp_path)
    assert in_batches(table, MATRIX, keep=["id"]) == {"id": ["007"], "X": [[1, 2]]}


@pytest.mark.parametrize(
    ("table", "declared", "keep", "expected"),
    [
        ({"p": [1], "q": [2]}, MATRIX, "q", [[1, 2]]),
        ({"p": [1], "id": [7], "q": [2]}, "X: float[?,?]", "id", [[1, 2]]),
        ({"id": [7], "vector": [[1, 2, 3]]}, "X: float[?,3]", "id", [[1, 2, 3]]),
        ({"id": [7], "x": [1], "other": [2]}, "X: float[?]", "x", [1]),
    ],
)
def test_what_a_lone_input_takes_beside_a_kept_column(table, declared, keep, expected):
    assert in_batches(table, declared, keep=[keep]) == {keep: table[keep], "X": expected}


@every_typed_source
def test_a_kept_column_has_its_own_type_and_gaps(source, tmp_path):
    table = source(pa.table({"x": [1.0, 2, 3], "id": [2**53 + 1, None, 3]}), tmp_path)
    assert in_batches(table, "x: float[?]", keep=["id"])["id"] == [2**53 + 1, None, 3]


def test_a_kept_column_may_have_only_gaps_in_a_later_batch():
    records = [{"x": 1, "id": "a"}, {"x": 2, "id": None}]
    assert in_batches(records, "x: float[?]", keep=["id"], batch_size=1)["id"] == ["a", None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"keep": ["idd"]}, "keep: expected one of the columns .* did you mean 'id'"),
        ({"keep": ["id", "id"]}, "keep: expected each name once"),
        ({"keep": ["a"]}, "keep: expected names that no result has, got 'a'"),
        ({"fill": {"c": 1}}, "fill: expected one of the columns"),
        ({"fill": {"b": 1.5}}, r"fill\['b'\]: .* not a whole number"),
        ({"fill": {"a": "many"}}, r"fill\['a'\]: expected float"),
        ({"fill": {"a": [1, 2]}}, r"fill\['a'\]: expected one value"),
        ({"fill": {"s": 1}}, r"fill\['s'\]: expected string"),
        ({"keep": [0]}, "keep, fill: expected names of columns"),
        ({"fill": [1]}, "keep, fill: expected names of columns"),
        ({"batch_size": 0}, "batch_size: expected a positive whole number, got 0"),
        ({"batch_size": 2.0}, "batch_size: expected a positive whole number, got 2.0"),
        ({"outputs": ["z"]}, "z: expected one of the outputs"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises(ValidationError, match=message):
        in_batches({"id": [1], "a": [1], "b": [1], "s": ["x"]}, TYPES, **arguments)


@every_source
def test_a_fill_replaces_missing_values_and_nan_with_no_warning(source, tmp_path):
    table = pa.table({"a": [1.5, None, math.nan], "b": [None, 2, 3], "s": ["x", "y", None], "id": [1, 2, 3]})
    found = in_batches(source(table, tmp_path), TYPES, fill={"a": -1, "b": 2**53 + 1, "s": "?", "id": "-"})
    assert found == {"a": [1.5, -1, -1], "b": [2**53 + 1, 2, 3], "s": ["x", "y", "?"]}


def test_a_fill_may_be_spelt_as_a_cell_is():
    table = {"a": [None], "b": [None], "s": [None]}
    found = in_batches(table, TYPES, fill={"a": "1e2", "b": "7", "s": "007"})
    assert found == {"a": [100], "b": [7], "s": ["007"]}


@pytest.mark.parametrize("name", ["fare (EUR)", "fare__EUR_"])
def test_a_fill_names_the_column_or_its_input(name):
    assert in_batches({"fare (EUR)": [None]}, "fare__EUR_: float[?]", fill={name: 3}) == {"fare__EUR_": [3]}


def test_a_fill_reaches_a_column_of_a_matrix_and_a_categorical():
    table = pd.DataFrame({"p": [1, None], "q": pd.Categorical([None, 4.0])})
    assert in_batches(table, MATRIX, fill={"p": 3, "q": 2}) == {"X": [[1, 2], [3, 4]]}


def test_a_fill_replaces_nan_in_an_encoded_column():
    table = pa.table({"x": pa.array([1, math.nan]).dictionary_encode()})
    assert in_batches(table, "x: float[?]", fill={"x": 2}) == {"x": [1, 2]}


def test_a_fill_stays_exact_among_integers_that_are_held_as_floats():
    table = pd.DataFrame({"n": [1, None]})
    assert in_batches(table, "n: int64[?]", fill={"n": 2**53 + 1}) == {"n": [1, 2**53 + 1]}


def test_a_fill_reaches_a_column_that_records_leave_out(saved):
    expected = {"a": [1], "b": [7], "s": ["x"]}
    assert in_batches([{"a": 1, "s": "x"}], TYPES, fill={"b": 7}) == expected
    assert in_batches(saved('{"a": 1, "s": "x"}', "t.jsonl"), TYPES, fill={"b": 7}) == expected


def test_a_fill_is_no_stand_in_for_a_whole_list():
    with pytest.raises(ValidationError, match="^row 2, "):
        in_batches({"X": [[1], None]}, "X: float[?,1]", fill={"X": 0})


@pytest.mark.parametrize("source", [each for each in TYPED_SOURCES.values() if each is not as_folder])
def test_without_a_fill_each_column_with_gaps_has_one_warning(source, tmp_path):
    table = pa.table({"a": [1.5, 2.5, None, None], "b": [1, 2, 3, 4], "s": ["x", None, "y", None]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = in_batches(source(table, tmp_path), TYPES, batch_size=1)
    np.testing.assert_equal(
        found, {"a": [1.5, 2.5, math.nan, math.nan], "b": [1, 2, 3, 4], "s": ["x", "", "y", ""]}
    )
    notes = sorted(str(each.message).partition("column ")[2].replace("line", "row") for each in caught)
    if source is not SOURCES["pandas"]:  # There a missing float is NaN already.
        assert notes[0] == "'a', first in row 3: a missing value, read as NaN"
    assert notes[-1] == "'s', first in row 2: a missing value, read as empty text"
    assert len(notes) <= 2


@every_source
@pytest.mark.parametrize("bad", [0, 3, 4, 6])
def test_a_missing_integer_is_named_by_its_row_and_column(source, tmp_path, bad):
    cells = [1] * 7
    cells[bad] = None
    table = source(pa.table({"a": [0.5] * 7, "B": cells}), tmp_path)
    place = f"row {bad + 1}"
    if source is as_json_lines:
        place = f"line {bad + 1}"
    if source in (as_csv, SOURCES["csv.gz"]):
        place = f"line {bad + 2}"
    with pytest.raises(ValidationError, match="column 'B'") as caught:
        in_batches(table, "a: float[?]; b: int64[?]", batch_size=4)
    if source is as_folder:
        place = f"part.{bad // 2}.parquet, row {bad % 2 + 1}"
    assert f"{place}," in str(caught.value)


def test_a_missing_value_of_an_arrow_column_is_shown_as_python_spells_it():
    with pytest.raises(ValidationError, match="^row 2, column 'b': expected int64, got None"):
        in_batches(pa.table({"b": [1, None]}), "b: int64[?]")


def test_the_first_bad_row_is_named_with_each_of_its_bad_cells():
    with pytest.raises(ValidationError) as caught:
        in_batches({"p": [1, "x", "y"], "q": [1, 1, 1], "r": [1, "z", 1]}, "X: float[?,3]")
    assert [problem.path for problem in caught.value.problems] == ["row 2, column 'p'", "row 2, column 'r'"]
    assert "[0]" not in str(caught.value)


@every_source
def test_a_value_out_of_range_is_named_by_its_row_and_column(source, tmp_path):
    scorer = constrained(NEGATE, ranges={"X": (0, 9)})
    with pytest.raises(
        ValidationError,
        match=r"(row 3|line [34]|part.1.parquet, row 1), column 'q': expected values of 0 to 9, got 10",
    ):
        scorer.run_table(source(pa.table({"p": [0, 1, 2], "q": [9, 9, 10]}), tmp_path)).read_all()


def test_a_list_of_the_wrong_length_is_named_by_its_row():
    with pytest.raises(ValidationError, match=r"^row 2, X: expected float\[\?, ?2\], got float\[1, ?3\]"):
        in_batches({"X": [[1, 2], [1, 2, 3]]}, MATRIX)


def test_lists_that_differ_in_length_are_named_by_their_rows():
    with pytest.raises(ValidationError, match="^row 3 to row 4: X: .* differ in length"):
        in_batches({"X": [[1], [1], [1], [1, 2]]}, "X: float[?,?]")


def test_a_strict_session_converts_no_column():
    scorer = session("g(float[n] a) => (float[n] y) { y = Neg(a) }", strict=True)
    assert scorer.run_table({"a": np.float32([1])}).read_all().to_pydict() == {"y": [-1]}
    with pytest.raises(ValidationError, match="strict mode does not convert float64"):
        scorer.run_table({"a": np.float64([1])})


def test_a_timeout_stops_a_call():
    assert session(COUNTER).run_table({"n": [3]}, timeout=60).read_all().to_pydict() == {"total": [3]}
    with pytest.raises(Cancelled):
        session(COUNTER).run_table({"n": [FOREVER]}, timeout=0.02)


def test_only_the_columns_that_the_outputs_need_are_asked_for():
    scorer = session("g(float[n] a, float[n] b) => (float[n] x, float[n] y) { x = Neg(a) y = Neg(b) }")
    assert scorer.run_table({"b": [1], "c": [2]}, outputs=["y"]).read_all().to_pydict() == {"y": [-1]}


def test_a_call_has_as_many_rows_as_the_batch_size_allows():
    scorer = session("g(int64[n] a) => (int64[n] rows) { shape = Shape(a) rows = Expand(shape, shape) }")
    assert scorer.run_table({"a": [0] * 5}, batch_size=3).read_all()["rows"].to_pylist() == [3, 3, 3, 2, 2]


@pytest.mark.parametrize(
    ("graph", "table", "expected"),
    [
        ("g(float[4,1] a) => (float[4,1] y) { y = Neg(a) }", {"a": range(6)}, [0, -1, -2, -3, -4, -5]),
        ("g(float a) => (float y) { y = Neg(a) }", {"a": [1, 2]}, [-1, -2]),
        (
            "g(float[1,2] a) => (float[2] y) <int64[1] s = {2}> { y = Reshape(a, s) }",
            {"p": [1, 3], "q": [2, 4]},
            [[1, 2], [3, 4]],
        ),
        (
            "g(optional(float[2]) a) => (float[2] y) { y = OptionalGetElement(a) }",
            {"a": [1, 2, 3]},
            [1, 2, 3],
        ),
        (
            """g(map(string, float) m) => (float[1,2] y) {
                y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["q", "p"]>(m)
            }""",
            {"p": [1, 3], "q": [2, 4]},
            [[2, 1], [4, 3]],
        ),
    ],
)
def test_a_model_that_fixes_its_rows_gets_that_many(graph, table, expected):
    assert session(graph).run_table(pa.table(table)).read_all()["y"].to_pylist() == expected


def test_a_sequence_is_padded_with_the_tensors_beside_it():
    scorer = session(passing_through(x="int64[2]", s="seq(int64)"), "reference")
    table = {"x": [1, 2, 3], "s": [4, 5, 6]}
    assert scorer.run_table(table).read_all().to_pydict() == table


def test_a_fill_reaches_the_items_of_a_sequence():
    scorer = session(passing_through(s="seq(int64)"), "reference")
    assert scorer.run_table({"s": [1, None]}, fill={"s": 2}).read_all().to_pydict() == {"s": [1, 2]}


@pytest.mark.parametrize("name", [name for name in SOURCES if name != "jsonl"])
def test_no_rows_give_the_columns_of_the_results(name, tmp_path):
    table = pa.table({"id": ["x"], "a": [1.0], "b": [2], "s": ["x"]}).slice(0, 0)
    reader = echo(TYPES).run_table(SOURCES[name](table, tmp_path), keep=["id"])
    assert reader.schema.names == ["id", "a", "b", "s"]
    assert reader.schema.types[1:] == [pa.float32(), pa.int64(), pa.string()]
    assert list(reader) == []


@pytest.mark.parametrize("declared", ["float[?,?]", "float[]", "seq(float)"])
def test_no_rows_give_a_column_also_where_its_shape_is_open(declared):
    found = session(passing_through(x=declared), "reference").run_table({"x": []}).read_all()
    assert found.to_pydict() == {"x": []}


def test_a_reader_is_read_only_as_far_as_the_results_are():
    batches = iter(pa.table({"x": range(10)}).to_batches(1))
    results = echo("x: float[?]").run_table(
        pa.RecordBatchReader.from_batches(pa.schema({"x": pa.int64()}), batches)
    )
    assert results.read_next_batch().to_pydict() == {"x": [0]}
    assert len(list(batches)) >= 8


@pytest.mark.parametrize("name", ["parquet", "arrow", "records"])
def test_progress_counts_the_rows_and_their_share(name, tmp_path):
    reports = []
    table = SOURCES[name](pa.table({"x": range(6)}), tmp_path)
    in_batches(table, "x: float[?]", batch_size=3, progress=lambda rows, share: reports.append((rows, share)))
    assert reports == [(3, 0.5), (6, 1)]


def test_progress_counts_the_batches_of_one_block(saved):
    counts = []
    in_batches(saved("x\n1\n2\n3"), "x: float[?]", batch_size=2, progress=lambda rows, _: counts.append(rows))
    assert counts == [2, 3]
