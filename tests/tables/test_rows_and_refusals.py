"""Which outputs belong to the rows, and which row is at fault when a model does not take one."""

import csv

import pandas as pd
import pyarrow as pa
import pytest

from onnxbind import ExecutionError, Session, UnsupportedError, ValidationError
from onnxbind.editing import edit
from onnxbind.tables import write_table
from onnxbind.testdata_loader import read_feeds
from onnxbind.values import feeds_from_table
from tests.paths import EXPORTED_MODELS
from tests.sessions.models import passing_through, session
from tests.tables.reading import constrained
from tests.tables.sources import every_source

PAIRS = {"a": [1.0, 3.0, 5.0, 7.0, 9.0], "b": [2.0, 4.0, 6.0, 8.0, 10.0]}
CITIES = 'ai.onnx.ml.OneHotEncoder<cats_strings = ["Oslo", "New York", "Köln"], zeros = {}>'
LOOKUPS = """g(int64[n] i, int64[n] j, int64[n] k) => (float[n] y) <float[2] w = {1, 2}> {
    a = Gather(w, i) b = Gather(w, j) c = Gather(w, k) y = Sum(a, b, c)
}"""

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore::onnxbind.SignatureWarning", "ignore:.*kept as it is"
)


def results(scorer, table, **arguments):
    return scorer.run_table(table, **arguments).read_all().to_pydict()


@pytest.mark.parametrize("batch_size", [1, 2, 3, 9])
@pytest.mark.parametrize(
    "graph",
    [
        "g(float[n,2] x) => (float[2,n] y) { y = Transpose(x) }",
        "g(float[?,2] x) => (float[?,?] y) { y = Transpose(x) }",
        "g(float[2,2] x) => (float[2,2] y) { y = Transpose(x) }",
        "g(float[n,2] x) => (float[n,2] y) { y = Transpose(x) }",
        "g(float[n,2] x) => (float[n] y) { y = SUM(x) }",
        "g(float[n,2] x) => (float[n,n] y) { t = Transpose(x) y = MatMul(x, t) }",
        "g(float[n,2] x) => (float[2] y) { y = SUM(x) }",
        "g(float[2,2] x) => (float[2] y) { y = SUM(x) }",
        "g(float[n,2] x) => (float[m,2] y) { y = Unique<axis = 0>(x) }",
        "g(float[4,2] x) => (float[8,2] y) { y = Concat<axis = 0>(x, x) }",
    ],
)
def test_an_output_whose_first_axis_is_not_the_rows_is_refused_at_any_batch_size(graph, batch_size):
    graph = graph.replace("SUM", 'Einsum<equation = "ij->j">')
    with pytest.raises(UnsupportedError, match="the output 'y' is .* so it is no column"):
        results(session(graph), PAIRS, batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [1, 2, 9])
@pytest.mark.parametrize(
    "graph",
    [
        "g(float[?,2] x) => (float[?,?] y) { y = Neg(x) }",
        "g(float[2,2] x) => (float[2,2] y) { y = Neg(x) }",
        "g(float[?,2] x) => (float[1,2] y) { y = Neg(x) }",
        "g(float[n,2] x) => (float[] y) { m = Neg(x) y = Squeeze(m) }",
    ],
)
def test_an_output_that_follows_the_rows_is_dealt_to_them_whatever_it_declares(graph, batch_size):
    expected = [[-a, -b] for a, b in zip(*PAIRS.values(), strict=True)]
    assert results(session(graph), PAIRS, batch_size=batch_size) == {"y": expected}


def test_rows_that_a_range_pins_must_move_with_their_results():
    scorer = constrained("g(float[n,2] x) => (float[?,?] y) { y = Transpose(x) }", ranges={"n": (2, 2)})
    with pytest.raises(UnsupportedError, match="does not move with them"):
        results(scorer, PAIRS)


def test_rows_may_be_padded_to_the_longest_of_their_batch():
    scorer = session(
        "g(string[?] s) => (string[?,?] words, int64[?] count) { words, count = StringSplit(s) }"
    )
    assert results(scorer, {"s": ["a", "b c", "d", "e"]})["words"][:2] == [["a", ""], ["b", "c"]]


def test_whole_numbers_must_move_with_their_rows_too():
    graph = "g(int64[2,2] x) => (int64[2,2] y) {{ y = {}(x) }}"
    table = {"a": [10_000, 10_002], "b": [10_001, 10_003]}
    assert results(session(graph.format("Abs")), table) == {"y": [[10_000, 10_001], [10_002, 10_003]]}
    with pytest.raises(UnsupportedError, match="does not move with them"):
        results(session(graph.format("Transpose")), table)


def test_a_model_that_works_only_for_one_row_is_scored_a_row_at_a_time():
    scorer = session("g(float[n,2] x) => (float[2] y) <int64[1] s = {2}> { y = Reshape(x, s) }")
    assert results(scorer, PAIRS, batch_size=1)["y"][-1] == [9, 10]
    with pytest.raises(ExecutionError, match="^row 1 to row 2: "):
        results(scorer, PAIRS)


def test_only_an_output_that_is_in_doubt_costs_more_calls(monkeypatch):
    from onnxbind.sessions._call import Call

    sizes = []
    run_with = Call.run_with
    monkeypatch.setattr(Call, "run_with", lambda *given: sizes.append(len(given[1]["x"])) or run_with(*given))
    for shape, expected in [("n,k", [4, 1]), ("?,2", [4, 2, 1]), ("4,2", [4, 4]), ("1,2", [1] * 5)]:
        sizes.clear()
        results(session(f"g(float[{shape}] x) => (float[{shape}] y) {{ y = Neg(x) }}"), PAIRS, batch_size=4)
        assert sizes == expected


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        ({"ranges": {"n": (None, 2)}}, [2, 2, 2, 2, 1]),
        ({"ranges": {"n": (8, None)}}, [8] * 5),
        ({"ranges": {"n": (0, 5)}, "multiples": {"n": 2}}, [4, 4, 4, 4, 2]),
    ],
)
def test_a_call_has_a_number_of_rows_that_the_model_allows(constraints, expected):
    graph = "g(int64[n] a) => (int64[n] rows) { shape = Shape(a) rows = Expand(shape, shape) }"
    assert results(constrained(graph, **constraints), {"a": [0] * 5}) == {"rows": expected}


def test_rows_of_differing_shapes_are_refused():
    scorer = session(passing_through(x="float[1,?]"))
    with pytest.raises(UnsupportedError, match=r"'x' has rows of the shapes \[2\] and \[3\]"):
        results(scorer, {"x": [[1, 2], [1, 2, 3]]})


@pytest.mark.parametrize(
    ("declared", "cells", "message"),
    [("string[?]", [b"\xff"], "bytes that are not UTF-8"), ("float[?,?]", [[]], "its rows have no items")],
)
def test_an_output_that_a_table_cannot_hold_is_named(declared, cells, message):
    with pytest.raises(UnsupportedError, match=f"a table cannot hold the output 'x': .*{message}"):
        results(Session(passing_through(x=declared), backend="reference"), {"x": cells})


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_key_that_a_map_of_the_results_lacks_is_missing(batch_size):
    scorer = session(passing_through(m="seq(map(string, float))"), "reference")
    found = results(scorer, [{"a": 1, "b": 2}, {"b": 3}], batch_size=batch_size)
    assert found == {"m.a": [1, None], "m.b": [2, 3]}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([1, 2], {"y.1": [1], "y.2": [2]}), (["crane", "crane"], {"y.crane.0": [1], "y.crane.1": [2]})],
)
def test_stated_labels_name_the_columns(labels, expected):
    scorer = constrained("g(float[n,2] x) => (float[n,2] y) { y = Abs(x) }", labels={"y": labels})
    assert results(scorer, {"a": [1], "b": [2]}) == expected


def test_the_labels_of_an_output_that_holds_one_of_them_name_no_column():
    scorer = constrained("g(int64[n] x) => (int64[n] y) { y = Abs(x) }", labels={"y": [1, 2]})
    assert results(scorer, {"x": [1, 2]}) == {"y": [1, 2]}


def test_a_classifier_writes_the_same_file_without_its_zipmap(tmp_path):
    path = EXPORTED_MODELS / "sklearn_zipmap_string_labels" / "model.onnx"
    files = []
    for model in (path, edit(path, no_zipmap=True, verify=False)):
        write_table(Session(model).run_table(dict.fromkeys("abcd", (1, 5))), tmp_path / "out.csv")
        files.append(list(csv.reader((tmp_path / "out.csv").read_text().splitlines())))
    assert files[0] == files[1]


@pytest.mark.parametrize("column", "ijk")
@pytest.mark.parametrize("row", [0, 3, 6])
def test_a_refusal_by_the_runtime_names_the_row_and_the_column(saved, column, row):
    table = pd.DataFrame(dict.fromkeys("ijk", [0] * 7))
    table.loc[row, column] = 9
    with pytest.raises(ExecutionError, match=rf"t\.csv: line {row + 2}, column '{column}': .*idx=9"):
        results(session(LOOKUPS), saved(table.to_csv(index=False)), batch_size=5)


def test_the_first_row_that_is_refused_is_named_with_its_own_message():
    table = {"i": [0, 0, 0, 8], "j": [0, 9, 0, 0], "k": [0] * 4}
    with pytest.raises(ExecutionError, match="^row 2, column 'j': .*idx=9"):
        results(session(LOOKUPS), table)


def test_what_the_graph_proves_names_the_column_if_no_row_is_good():
    with pytest.raises(ExecutionError, match="^row 1, column 'j': "):
        results(session(LOOKUPS), {"i": [0, 9], "j": [9, 0], "k": [0, 0]})


def test_the_row_above_shows_the_column_where_those_below_fail_too():
    scorer = session("""g(int64[n] i, int64[n] j) => (float[n] y) <float[2] w = {1, 2}> {
        s = Add(i, j) y = Gather(w, s)
    }""")
    with pytest.raises(ExecutionError, match="^row 2, column 'j': "):
        results(scorer, {"i": [0, 0, 0], "j": [0, 9, 9]})


def test_no_column_is_named_without_evidence():
    summed = """g(int64[n] i, int64[n] j) => (float[n] y) <float[2] w = {1, 2}> {
        s = Add(i, j) y = Gather(w, s)
    }"""
    with pytest.raises(ExecutionError, match="^row 2: "):
        results(session(summed), {"i": [0, 1], "j": [0, 1]})


def encoder(zeros=1):
    return session(f"g(string[n] city) => (float[n,3] y) {{ y = {CITIES.format(zeros)}(city) }}")


@pytest.mark.parametrize("zeros", [0, 1])
@pytest.mark.parametrize(
    ("cell", "known"),
    [
        ("OSLO", "Oslo"),
        ("Oslo ", "Oslo"),
        ("Ｏｓｌｏ", "Oslo"),
        ("Os\u200blo", "Oslo"),
        ("New\xa0 York", "New York"),
        ("Ko\u0308ln", "Köln"),
    ],
)
def test_a_known_category_in_another_spelling_is_refused(zeros, cell, known):
    table = pd.DataFrame({"City": ["Köln", cell, "Oslo"]})
    message = f"expected the category '{known}', got .* in the column 'City'"
    with pytest.raises(ValidationError, match=f"^row 2, city: {message}"):
        results(encoder(zeros), table)
    with pytest.raises(ValidationError, match=message):
        encoder(zeros).run(table)


@every_source
def test_every_source_is_held_to_the_spelling_and_may_have_unknown_categories(source, tmp_path):
    with pytest.raises(ValidationError, match="expected the category 'Oslo', got 'oslo'"):
        results(encoder(), source(pa.table({"city": ["Köln", "oslo"]}), tmp_path))
    found = results(encoder(), source(pa.table({"city": ["Oslo", "Lima"]}), tmp_path))
    assert found == {"y": [[1, 0, 0], [0, 0, 0]]}


def test_feeds_that_were_made_from_a_table_are_held_to_the_spelling(saved):
    scorer = encoder()
    table = pd.DataFrame({"city": ["OSLO"]})
    for feeds in (
        read_feeds(saved("city\nOSLO"), scorer.signature),
        feeds_from_table(table, scorer.signature),
    ):
        with pytest.raises(ValidationError, match="expected the category 'Oslo', got 'OSLO'"):
            scorer.run(feeds)
        assert scorer.run(dict(feeds))["y"].tolist() == [[0, 0, 0]]


def test_a_cell_that_is_longer_than_any_spelling_is_not_normalised(monkeypatch):
    scorer = encoder()
    assert scorer.run([{"city": "Lima"}])["y"].tolist() == [[0, 0, 0]]
    monkeypatch.setattr("onnxbind.values._tables._spellings._folded", None)
    assert scorer.run([{"city": "a" + "\u0301\u0323" * 4}])["y"].tolist() == [[0, 0, 0]]


def test_each_column_of_a_matrix_has_its_own_spellings():
    scorer = session("""g(string[n,2] X) => (float[n,1] p, float[n,1] q) <int64 zero = {0}, int64 one = {1}> {
        a = Gather<axis = 1>(X, zero) p = ai.onnx.ml.OneHotEncoder<cats_strings = ["us"]>(a)
        b = Gather<axis = 1>(X, one) q = ai.onnx.ml.OneHotEncoder<cats_strings = ["US"]>(b)
    }""")
    assert results(scorer, {"word": ["us"], "land": ["US"]}) == {"p": [1], "q": [1]}
    with pytest.raises(ValidationError, match="expected the category 'US', got 'us' in the column 'land'"):
        results(scorer, {"word": ["us"], "land": ["us"]})


def test_stated_categories_still_refuse_what_the_encoder_would_ignore():
    graph = f"g(string[n] city) => (float[n,3] y) {{ y = {CITIES.format(1)}(city) }}"
    with pytest.raises(ValidationError, match="row 1, column 'city': expected one of the categories"):
        results(constrained(graph, categories={"city": ["Oslo"]}), {"city": ["Köln"]})
