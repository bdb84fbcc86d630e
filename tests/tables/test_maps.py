"""A map input takes sparse records, columns with gaps, and a column of maps."""

import json
import math
from functools import cache
from unittest import mock

import attrs
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from onnxbind import FormatError, ValidationError
from onnxbind.testdata_loader import read_feeds
from onnxbind.typeinfo import Constraints
from onnxbind.values import coerce, feeds_from_table
from tests.notation import signature
from tests.sessions.models import session
from tests.tables.sources import as_json_lines, as_parquet, every_source, every_typed_source

SPARSE = [{"a": 1.0, "b": 2.0, "c": 3.0}, {"a": 1.0}, {"b": 2.0}]
DENSE = [[1, 2, 3], [1, 0, 0], [0, 2, 0]]
MAPS = signature("m: seq(map(string, float))")
ARROW_MAPS = pa.array([list(each.items()) for each in SPARSE], pa.map_(pa.string(), pa.float32()))

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*an empty cell, left out of its map")


@cache
def vectorizer(key="string", vocabulary='"a", "b", "c"'):
    node = f"y = ai.onnx.ml.DictVectorizer<{key}_vocabulary = [{vocabulary}]>(m)"
    return session(f"g(map({key}, float) m) => (float[1,3] y) {{ {node} }}")


def scores(table, **arguments):
    return vectorizer().run_table(table, **arguments).read_all()["y"].to_pylist()


@every_source
@pytest.mark.parametrize("batch_size", [1, 9])
def test_a_missing_cell_has_no_key(source, tmp_path, batch_size):
    table = pa.Table.from_pylist(SPARSE).append_column("id", pa.array(["x", "y", "007"]))
    found = vectorizer().run_table(source(table, tmp_path), keep=["id"], batch_size=batch_size).read_all()
    assert found.to_pydict() == {"id": ["x", "y", "007"], "y": DENSE}


@every_source
def test_a_kept_column_that_is_a_key_still_reaches_the_model(source, tmp_path):
    table = pa.Table.from_pylist(SPARSE).append_column("id", pa.array(list("xyz")))
    assert scores(source(table, tmp_path), keep=["id", "c"], fill={"c": 9}) == [
        [1, 2, 3],
        [1, 0, 9],
        [0, 2, 9],
    ]
    with pytest.raises(ValidationError, match="expected the key 'b', got 'B'"):
        scores(source(pa.table({"a": [1], "B": [2]}), tmp_path), keep=["B"])


def test_a_kept_column_that_is_an_integer_key_still_reaches_the_model():
    found = vectorizer("int64", "-1, 0, 30").run_table([{30: 5, "id": "x"}], keep=["30", "id"]).read_all()
    assert found.to_pydict() == {"30": [5], "id": ["x"], "y": [[0, 0, 5]]}


def test_an_empty_cell_of_a_csv_file_is_pointed_out(saved):
    with pytest.warns(UserWarning, match="column 'b', line 2: an empty cell, left out of its map"):
        feeds = read_feeds(saved("a,b\n1,\n2,3"), signature("m: seq(map(string, int64))"))
    assert feeds["m"] == [{"a": 1}, {"a": 2, "b": 3}]


def test_a_blank_row_of_a_csv_file_is_an_empty_map(saved):
    with pytest.warns(UserWarning, match="a blank row, read as missing values"):
        feeds = read_feeds(saved("a,b\n,\n2,3"), signature("m: seq(map(string, int64))"))
    assert feeds["m"] == [{}, {"a": 2, "b": 3}]


@pytest.mark.parametrize(
    "table", [SPARSE, pd.DataFrame(SPARSE), pl.DataFrame(SPARSE), pa.table({"m": ARROW_MAPS})]
)
def test_one_call_gets_the_same_maps(table):
    assert feeds_from_table(table, MAPS)["m"] == SPARSE


def test_a_table_may_be_the_value_of_a_sequence_of_maps():
    table = pd.DataFrame({"a": [2**24 + 1, 1], "b": [None, 2]})
    assert coerce(table, MAPS.inputs["m"]) == [{"a": 2**24}, {"a": 1, "b": 2}]


def test_nan_is_a_value_where_a_table_has_another_word_for_missing():
    assert math.isnan(scores(pa.table({"a": [math.nan]}))[0][0])
    assert math.isnan(scores([{"a": math.nan}])[0][0])


def test_a_column_of_numbers_under_the_inputs_name_is_one_key_among_others(tmp_path):
    assert scores(as_parquet(pa.table({"m": [1], "a": [2], "b": [3]}), tmp_path)) == [[2, 3, 0]]


def test_a_key_may_first_show_in_any_line_or_frame(saved):
    path = saved("\n".join(map(json.dumps, SPARSE[::-1])), "t.jsonl")
    with mock.patch("onnxbind.tables._records._PART", 1):
        assert scores(path) == DENSE[::-1]
    assert scores(pd.DataFrame([each]) for each in SPARSE[::-1]) == DENSE[::-1]


@every_source
def test_a_fill_gives_a_key_its_value(source, tmp_path):
    table = pa.table({"a": [1.0, None, math.nan], "b": [None, 2.0, 2.0], "id": [None, "x", "y"]})
    found = scores(source(table, tmp_path), keep=["id"], fill={"a": 7, "id": "-"})
    assert found == [[1, 0, 0], [7, 2, 0], [7, 2, 0]]


def test_a_key_in_another_case_is_found_in_any_map_of_a_sequence():
    stated = attrs.evolve(MAPS, constraints=Constraints(keys={"m": ["a", "b"]}))
    with pytest.raises(ValidationError, match="expected the key 'b', got 'B'"):
        feeds_from_table([{"a": 1}, {"B": 2}], stated)


def test_a_fill_may_name_a_key_that_only_the_model_has():
    assert scores([{"a": 1}], fill={"c": 7}) == [[1, 0, 7]]
    with pytest.raises(ValidationError, match="fill: expected one of the columns"):
        scores([{"a": 1}], fill={"d": 7})


@every_typed_source
@pytest.mark.parametrize("column", [ARROW_MAPS, pa.array(SPARSE)], ids=["maps", "structs"])
def test_a_column_may_hold_the_maps(source, tmp_path, column):
    assert scores(source(pa.table({"note": list("xyz"), "m": column}), tmp_path), batch_size=2) == DENSE


def test_a_map_may_be_a_list_of_keys_and_values():
    assert scores({"m": [[{"key": "b", "value": 2}], []]}) == [[0, 2, 0], [0, 0, 0]]


@every_source
def test_titles_are_the_numerals_of_integer_keys(source, tmp_path):
    table = source(pa.table({"30": [1.0], "-1": [2**24 + 1]}), tmp_path)
    assert vectorizer("int64", "-1, 0, 30").run_table(table).read_all()["y"].to_pylist() == [[2**24, 0, 1]]


def test_a_file_with_no_header_has_no_keys(saved):
    with pytest.raises(FormatError, match="a map's keys are the titles .* --header"):
        scores(saved("1,2\n3,4"))


def test_json_spells_the_values_of_a_map_as_elsewhere(saved):
    assert scores(saved('{"a": "Infinity"}', "t.jsonl")) == [[math.inf, 0, 0]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([{"a": 1}, {"b": "x"}], r"^row 2, m\['b'\]: expected float"),
        ({"m": [{"a": 1}, None]}, r"^row 2, m: expected map\(string, float\)"),
        ({"m": [[("a", 1), ("a", 2)]]}, "^row 1, m: expected each key once, got the key 'a' again"),
        ({"m": pa.array([None], ARROW_MAPS.type)}, r"^row 1, m: expected map\(string, float\), got None"),
        ({"m": [{"a": 1}, 7]}, r"^row 2, m: expected map\(string, float\), got int"),
        ({"m": [[([1], 2)]]}, r"^row 1, m: expected map\(string, float\), got list"),
        ({"m": [[1, 2]]}, r"^row 1, m: expected map\(string, float\)"),
        (pa.table([[1], [2]], names=["a", "a"]), "two columns have the same name"),
    ],
)
def test_what_is_no_map_is_named(table, message):
    with pytest.raises(ValidationError, match=message):
        scores(table)


def test_one_map_takes_no_more_than_one_row_of_a_long_file(tmp_path):
    path = as_json_lines(pa.Table.from_pylist(SPARSE), tmp_path)
    with (
        mock.patch("onnxbind.tables._records._PART", 1),
        pytest.raises(ValidationError, match="line 2 to line 3: .* a map takes one row"),
    ):
        read_feeds(path, vectorizer().signature)


@every_source
def test_a_key_in_another_case_is_not_ignored(source, tmp_path):
    with pytest.raises(ValidationError, match="expected the key 'b', got 'B'"):
        scores(source(pa.table({"a": [1], "B": [2]}), tmp_path))
    assert scores(source(pa.table({"a": [1], "other": [2]}), tmp_path)) == [[1, 0, 0]]
