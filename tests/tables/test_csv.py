"""CSV files as people save them. Each rule holds for a file that is read whole, and in batches."""

import csv
import io
import math

import numpy as np
import pytest

from onnxbind import FormatError, ValidationError
from onnxbind.testdata_loader import read_feeds
from tests.notation import signature
from tests.tables.reading import both_ways, whole, with_notes

PEOPLE = "age: int64[?]; fare__EUR_: float[?]; city: string[?]"
CLEAN = {"age": [31, 4], "fare__EUR_": [1234.5, 0.25], "city": ["São Paulo", "007"]}
MATRIX = "X: float[?,2]"
TEXT = "text: string[?]"
ROW_INDEX = "the first column has no title; taken as the row index"
LOOKALIKE = "text with outer spaces, invisible characters or decomposed accents, kept as it is"

pytestmark = pytest.mark.filterwarnings("error")


@both_ways
@pytest.mark.parametrize(
    "text",
    [
        "age,fare (EUR),city\n31,1234.5,São Paulo\n4,0.25,007\n",
        "age;fare (EUR);city\r\n31;1.234,5;São Paulo\r\n4;0,25;007",
        "age|fare (EUR)|city\r31|1 234.5|São Paulo\r4|.25|007\r",
        'age,fare (EUR),city\n31,"1,234.5",São Paulo\n4.0,2.5E-1,007',
        'age,fare (EUR),city\n31,"1\u202f234,5",São Paulo\n+4,",25",007',
        "sep=;\nage;fare (EUR);city\n31;1'234.50;São Paulo\n4;0.25;007",
        '"sep=§"\nage§fare (EUR)§city\n31§1234.5§São Paulo\n4§0.25§007',
        "city\t AGE \tFare EUR\tid\nSão Paulo\t31\t1234.5\tx\n007\t4\t0.25\t\n",
        'age, fare (EUR), city\n31, 1234.5, "São Paulo"\n4, 0.25, "007"',
        "age,fare (EUR),city\n31, 1234.5, São Paulo\n4, 0.25, 007",
        "age | fare (EUR) |city     \n31  | 1234.5 |São Paulo\n4   | 0.25   |007      ",
        "\n\nage,fare (EUR),city\n\n31,1234.5,São Paulo\n  \n4,0.25,007\n\n\n",
        ",age,,fare (EUR),city,\n,31,,1234.5,São Paulo,\n,4, ,0.25,007,,\n",
        'age,"fare\n(EUR)",city\n31,1234.5,São Paulo\n4,0.25,007',
        "```csv\nage,fare (EUR),city\n31,1234.5,São Paulo\n4,0.25,007\n```\n",
        "age,fare (EUR),city\r\r\n31,1234.5,São Paulo\r\r\n4,0.25,007\r\r\n\x1a",
    ],
)
def test_a_layout_that_leaves_no_doubt_is_read_with_no_warning(read, saved, text):
    assert read(saved(text), PEOPLE) == CLEAN


@both_ways
@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("Age, by city\n{header}\n{first}\n{second}", "line 1 above the table taken as a title"),
        (
            "\nExport,,\n,,\nby us\n{header}\n{first}\n{second}",
            "line 2 to 4 above the table taken as a title",
        ),
        ("age\n{header}\n{first}\n{second}", "line 1 above the table taken as a title"),
        (",{header}\n0,{first}\n1,{second}", ROW_INDEX),
        (
            "{header}\n{first}\n{header}\n{second}",
            "line 3: the header again, as in files that were joined; left out",
        ),
    ],
)
def test_what_is_left_out_is_warned_of(read, saved, text, note):
    text = text.format(header="age,fare (EUR),city", first="31,1234.5,São Paulo", second="4,0.25,007")
    values, notes = with_notes(read, saved(text), PEOPLE)
    assert values == CLEAN
    assert notes == [note]


@both_ways
@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("1.5,2\n3,4.125", []),
        ("1,5;2\n3;4,125", []),
        ("a,b\n1.5,2\n3,4.125,,", []),
        (",1.5,2,\n,3,4.125,", []),
        ("X,b\n1.5,2\n3,4.125", []),
        ("Sizes\nX\na,b\n1.5,2\n3,4.125", ["line 1 to 2 above the table taken as a title"]),
        ("Of 2024\n\nlength, cm;width, cm\n1,5;2\n3;4,125", ["line 1 above the table taken as a title"]),
        ("Measurements\n1.5,2\n3,4.125", ["line 1 above the table taken as a title"]),
        (",a,b\n0,1.5,2\n1,3,4.125", [ROW_INDEX]),
        (",0,1\n0,1.5,2\n1,3,4.125", [ROW_INDEX]),
    ],
)
def test_a_matrix_with_or_without_a_header(read, saved, text, notes):
    assert with_notes(read, saved(text), MATRIX) == ({"X": [[1.5, 2], [3, 4.125]]}, notes)


@both_ways
def test_years_above_years_are_data(read, saved):
    assert read(saved("1999,2020\n2001,2003"), MATRIX) == {"X": [[1999, 2020], [2001, 2003]]}


@both_ways
def test_a_title_may_hold_a_number(read, saved):
    values, notes = with_notes(read, saved("Year,2024\n1,2,3\n4,5,6\n7,8,9"), "X: float[?,3]")
    assert values == {"X": [[1, 2, 3], [4, 5, 6], [7, 8, 9]]}
    assert notes == ["line 1 above the table taken as a title"]


@both_ways
def test_a_first_row_with_a_gap_is_data(read, saved):
    values, _ = with_notes(read, saved("5,\n1,2\n3,4"), MATRIX)
    np.testing.assert_equal(values, {"X": [[5, math.nan], [1, 2], [3, 4]]})


@both_ways
def test_equal_rows_of_a_file_with_no_header_all_count(read, saved):
    values, notes = with_notes(read, saved("1,2\n,\n1,2"), MATRIX, blank_rows="keep")
    np.testing.assert_equal(values, {"X": [[1, 2], [math.nan, math.nan], [1, 2]]})
    assert not any("header" in note for note in notes)


@both_ways
def test_a_row_of_units_under_the_header_is_no_header(read, saved):
    with pytest.raises(ValidationError, match="in line 2, 'cm' is not a number"):
        read(saved("length,width\ncm,cm\n1,2\n3,4"), MATRIX)


@both_ways
@pytest.mark.parametrize(
    ("text", "notes"),
    [
        ("0\n1\n2", []),
        ("size\n0\n1\n2", []),
        ("Sizes\n\nsize\n0\n1\n2", ["line 1 above the table taken as a title"]),
        (
            "Sizes\nsize\n0\n1\n2",
            [
                "line 2 taken as the header, as it is the last with no number",
                "line 1 above the table taken as a title",
            ],
        ),
    ],
)
def test_the_header_of_one_column_of_numbers(read, saved, text, notes):
    assert with_notes(read, saved(text), "x: float[?]") == ({"x": [0, 1, 2]}, notes)


@both_ways
def test_with_header_a_second_word_above_numbers_is_a_bad_cell(read, saved):
    with pytest.raises(ValidationError, match="in line 2, 'n/a' is not a number"):
        with_notes(read, saved("size\nn/a\n1\n2"), "x: float[?]", header=True)


@both_ways
@pytest.mark.parametrize(
    ("text", "header", "expected", "is_guess"),
    [
        ("text\na\nb", None, ["a", "b"], False),
        ("review\na\nb", None, ["a", "b"], True),
        ("review\na\nb", True, ["a", "b"], False),
        ("review\na\nb", False, ["review", "a", "b"], False),
        ("007\na\nb", None, ["007", "a", "b"], False),
        ("007\na\nb", True, ["a", "b"], False),
        ("review\na\n10\nb", None, ["a", "10", "b"], True),
        ("review\na\nText!\nb", None, ["a", "Text!", "b"], True),
        ("review\na\ntext\nb", True, ["a", "text", "b"], False),
        ("text\na\ntext\nb", None, ["a", "text", "b"], False),
    ],
)
def test_the_header_of_one_column_of_text(read, saved, text, header, expected, is_guess):
    values, notes = with_notes(read, saved(text), TEXT, header=header)
    assert values == {"text": expected}
    assert notes == (["line 1 taken as the header; if it is data, use --no-header"] if is_guess else [])


@both_ways
@pytest.mark.parametrize(
    ("text", "declared", "expected"),
    [
        ("Reviews\nid,text\n1,a\n2,b", TEXT, {"text": ["a", "b"]}),
        ("Words\nleft,right\na,b\nc,d", "X: string[?,2]", {"X": [["a", "b"], ["c", "d"]]}),
        (",Sizes,\na,b,c\n1,2,3", "X: int64[?,3]", {"X": [[1, 2, 3]]}),
        ("Sizes\na,b\n", MATRIX, {"X": []}),
        ("Sizes\nx\n1\n2", "x: int64[?]", {"x": [1, 2]}),
    ],
)
def test_a_title_above_a_lone_input(read, saved, text, declared, expected):
    assert with_notes(read, saved(text), declared, header=True) == (
        expected,
        ["line 1 above the table taken as a title"],
    )


@both_ways
def test_a_header_with_no_rows_gives_no_rows(read, saved):
    assert read(saved("age,fare (EUR),city"), PEOPLE) == {"age": [], "fare__EUR_": [], "city": []}
    assert read(saved("a,b\n"), MATRIX, header=True) == {"X": []}
    values, notes = with_notes(read, saved("a,b\n"), MATRIX)
    assert values == {"X": []}
    assert notes == ["line 1 taken as the header; if it is data, use --no-header"]


@both_ways
@pytest.mark.parametrize(
    ("text", "message", "choice", "expected"),
    [
        ('a,b\n"1,500",2', "'1,500' in line 2 is ambiguous.*--decimal", {"decimal": "."}, [[1500, 2]]),
        ("a;b\n1.500;2", "'1.500' in line 2 is ambiguous", {"decimal": ","}, [[1500, 2]]),
        ("a;b\n1.500;2", "'1.500' in line 2 is ambiguous", {"decimal": "."}, [[1.5, 2]]),
        ("a;b\n1,500;2\n2,500;2", "'1,500' in line 2 is", {"decimal": ","}, [[1.5, 2], [2.5, 2]]),
        ("0,1\n2,3", "line 1 may be a header or data.*--no-header", {"header": True}, [[2, 3]]),
        ("0,1\n2,3", "line 1 may be a header or data", {"header": False}, [[0, 1], [2, 3]]),
        (",0,1\n,2,3", "line 1 may be a header or data", {"header": False}, [[0, 1], [2, 3]]),
        ("2019,2020\n2,3", "line 1 may be a header or data", {"header": True}, [[2, 3]]),
        ("size,2024\n2,3", "line 1 may be a header or data", {"header": True}, [[2, 3]]),
    ],
)
def test_an_ambiguous_file_asks_for_the_option_that_settles_it(read, saved, text, message, choice, expected):
    with pytest.raises(FormatError, match=message):
        read(saved(text), MATRIX)
    assert read(saved(text), MATRIX, **choice) == {"X": expected}


@both_ways
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.500,2", [[1.5, 2]]),
        ("a;b\n1.500;2,5", [[1500, 2.5]]),
        ("a;b\n1.500;2.5", [[1.5, 2.5]]),
        ("a;b\n1,500;2\n2.5;2\n1,500;2", [[1500, 2], [2.5, 2], [1500, 2]]),
        ("a;b\n1,5;2.5", [[1.5, 2.5]]),
        ("a;b\n12,34,567.5;1e-1", [[1234567.5, 0.1]]),
    ],
)
def test_a_mark_is_read_as_the_other_numbers_show(read, saved, text, expected):
    assert read(saved(text), "X: double[?,2]") == {"X": expected}


@both_ways
def test_integers_are_read_exactly_and_words_as_numbers(read, saved):
    path = saved("n,b,f\n9007199254740993,TRUE,-inf\n\u2212\uff11,0,NaN")
    values = read(path, "n: int64[?]; b: bool[?]; f: double[?]")
    np.testing.assert_equal(values, {"n": [2**53 + 1, -1], "b": [True, False], "f": [-math.inf, math.nan]})


@both_ways
def test_text_keeps_its_commas_quotes_and_lines(read, saved):
    assert read(saved('text\n"a, ""b""\nc"\nNA\n5" nail'), TEXT) == {"text": ['a, "b"\nc', "NA", '5" nail']}
    assert read(saved("text\ngood, not great\nbad"), TEXT) == {"text": ["good, not great", "bad"]}


@both_ways
@pytest.mark.parametrize("cell", [" Oslo", "Oslo ", "New\xa0York", "Ko\u0308ln", "Os\u200blo", "\ufeffOslo"])
def test_text_that_only_looks_like_another_is_kept_and_pointed_out(read, saved, cell):
    values, notes = with_notes(read, saved(f"text\n{cell}\nRome"), TEXT)
    assert values == {"text": [cell, "Rome"]}
    assert notes == [f"column 'text', line 2: {LOOKALIKE}"]


@both_ways
@pytest.mark.parametrize("text", ["n,text\n1, a", "n, text\n1,b\n2, a"])
def test_one_space_before_text_is_padding_only_under_a_padded_title(read, saved, text):
    values, _ = with_notes(read, saved(text), TEXT)
    assert values["text"][-1] == ("a" if ", text" in text else " a")


@both_ways
@pytest.mark.parametrize(
    ("row", "expected", "note"),
    [
        ("1,,x", [math.nan, "x"], "column 'fare (EUR)', line 3: an empty cell, read as NaN"),
        ("1,2,", [2, ""], "column 'city', line 3: an empty cell, read as empty text"),
    ],
)
def test_an_empty_cell_is_nan_or_empty_text_with_a_warning(read, saved, row, expected, note):
    values, notes = with_notes(read, saved(f"age,fare (EUR),city\n1,2,y\n{row}\n"), PEOPLE)
    np.testing.assert_equal([values["fare__EUR_"][1], values["city"][1]], expected)
    assert notes == [note]


@both_ways
def test_a_warning_lists_five_lines_and_counts_the_rest(read, saved):
    _, notes = with_notes(read, saved("a,b\n1,2\n" + "1,\n" * 7), MATRIX)
    assert notes == ["column 'b', line 3, 4, 5, 6, 7 and 2 more: an empty cell, read as NaN"]


@both_ways
@pytest.mark.parametrize(
    ("text", "declared", "expected"),
    [
        ('text\na\n""\nb\n', TEXT, ["a", "", "b"]),
        ("text\na\n\nb\n", TEXT, ["a", "", "b"]),
        ("x\n1\n\n3\n\n", "x: float[?]", [1, math.nan, 3]),
        ("a,b\n1,2\n,\n3,4\n", MATRIX, [[1, 2], [math.nan, math.nan], [3, 4]]),
    ],
)
def test_a_row_of_missing_values_keeps_its_place(read, saved, text, declared, expected):
    values, notes = with_notes(read, saved(text), declared)
    np.testing.assert_equal(list(values.values()), [expected])
    assert notes[0] == "line 3: a blank row, read as missing values; --blank-rows skip leaves it out"
    assert list(read(saved(text), declared, blank_rows="skip").values()) == [expected[::2]]


@both_ways
@pytest.mark.parametrize(
    ("text", "declared", "expected"),
    [("a,b\n1,2\n,\n", MATRIX, [[1, 2]]), ("n\n1\n\n2", "n: int64[?]", [1, 2])],
)
def test_a_blank_row_at_the_end_or_among_integers_is_left_out(read, saved, text, declared, expected):
    values, notes = with_notes(read, saved(text), declared)
    assert list(values.values()) == [expected]
    assert notes == ["line 3: a blank row, left out; --blank-rows keep reads it as missing values"]


@both_ways
def test_blank_rows_can_be_kept(read, saved):
    values, _ = with_notes(read, saved("a,b\n1,2\n,\n"), MATRIX, blank_rows="keep")
    np.testing.assert_equal(values, {"X": [[1, 2], [math.nan, math.nan]]})
    with pytest.raises(ValidationError, match="in line 3, the cell is empty"):
        read(saved("n\n1\n\n2"), "n: int64[?]", blank_rows="keep")


@both_ways
@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ("1.5,2,x", ValidationError, "'age'; in line 2, 1.5 is not a whole number"),
        ("1,2,x\n,2,x", ValidationError, "'age'; in line 3, the cell is empty, and the value missing$"),
        ("1,€2,x\n1,b,x\n1,c,x", ValidationError, r"in line 2, '€2' is not a number \(and 2 more\)"),
        ("1_0,2,x", ValidationError, "'1_0' is not a number"),
        ("1,1_0,x", ValidationError, "'1_0' is not a number"),
        ("0x10,2,x", ValidationError, "'0x10' is not a number"),
        ("0X10,2,x", ValidationError, "'0X10' is not a number"),
        ("1,1e999,x", ValidationError, "too large for float"),
        ("1,2,x\n1,1e39,x", ValidationError, "in line 3, .* outside the range of float"),
        ('1,2,"x\ny"\nz,2,x', ValidationError, "in line 4, 'z' is not a number"),
        ("1,2,5,x", FormatError, "t.csv: line 2 has 4 cells under a header of 3"),
        ("1", FormatError, "line 2 ends after cell 1 of 3"),
        ("1,2", FormatError, "line 2 ends after cell 2 of 3"),
        ('1,2,"x\n3,4,y', FormatError, "line 2 is not valid CSV"),
        ('1,2,x\n1,2,"x"y\n', FormatError, "line 3 is not valid CSV"),
        ('1,2.5,x\n1,"2,5",x', FormatError, "mixes decimal points and commas: '2.5' in line 2 and '2,5'"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, saved, rows, error, message):
    with pytest.raises(error, match=message):
        read(saved(f"age,fare (EUR),city\n{rows}"), PEOPLE)


@both_ways
def test_every_fault_of_the_header_is_reported(read, saved):
    with pytest.raises(ValidationError) as caught:
        read(saved("age,fares,town\n1,2,x"), PEOPLE)
    assert len(caught.value.problems) == 2
    assert "fare__EUR_: expected float[?], got nothing; its column is missing" in str(caught.value)


def test_a_bad_column_is_one_problem(saved):
    with pytest.raises(ValidationError) as caught:
        whole(saved("a,b\n1,2\n3,x"), MATRIX)
    assert [problem.path for problem in caught.value.problems] == ["X"]


@both_ways
@pytest.mark.parametrize("text", ["", "\n \n", "\ufeff"])
def test_an_empty_file_is_refused(read, saved, text):
    with pytest.raises(FormatError, match="t.csv: the file is empty"):
        read(saved(text), PEOPLE)


@both_ways
@pytest.mark.parametrize(("above", "line"), [("", 1), ("Title\n", 2)])
def test_a_quote_left_open_in_the_header_is_named(read, saved, above, line):
    with pytest.raises(FormatError, match=f"line {line} is not valid CSV"):
        read(saved(f'{above}age,"fare (EUR),city\n1,2,x'), PEOPLE)


@both_ways
def test_bytes_that_are_no_text_are_refused(read, saved):
    with pytest.raises(FormatError, match="it is not text, or .* --encoding"):
        read(saved("город\nрим".encode("utf-16-le")), TEXT)


@both_ways
def test_a_type_that_csv_cannot_hold_is_refused(read, saved):
    with pytest.raises(ValidationError, match="CSV cannot hold it; use JSON"):
        read(saved("s,x\n1,2"), "s: seq(float[?]); x: float[?]")


def test_csv_holds_no_complex_numbers(saved):
    with pytest.raises(ValidationError, match="CSV cannot hold it; use JSON"):
        whole(saved("z\n1"), "z: complex64[?]")


@both_ways
def test_a_value_after_the_last_title_is_refused(read, saved):
    with pytest.raises(FormatError, match="line 2 has 3 cells under a header of 2"):
        read(saved("a,b,\n1,2,3"), "a: float[?]; b: float[?]")


@both_ways
def test_a_column_with_no_title_is_named_by_its_number(read, saved):
    with pytest.raises(ValidationError, match="'column 2'; in line 2, 'x' is not a number"):
        read(saved("1,2\n3,x"), MATRIX)


def test_rows_become_maps(saved):
    feeds = read_feeds(saved("a,b\n1,2.5\n3,4"), signature("m: seq(map(string, float))"))
    assert feeds["m"] == [{"a": 1, "b": 2.5}, {"a": 3, "b": 4}]


@both_ways
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("sentence", ["word", 'a "b", c;\nd'])
def test_a_cell_may_hold_a_long_document(read, saved, sentence, quoting):
    document = sentence * (csv.field_size_limit() // len(sentence) + 1)
    rows = [["a", 1], [document, 2], ["b", 3], [document, 4]]
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerows([["text", "n"], *rows])
    values = read(saved(text.getvalue().rstrip()), "text: string[?]; n: int64[?]")
    assert values == {"text": ["a", document, "b", document], "n": [1, 2, 3, 4]}


@both_ways
def test_lines_are_counted_across_a_long_document(read, saved):
    path = saved('n, text\n1, "' + "a line\n" * 20_000 + 'end"\nx, b\n')
    with pytest.raises(ValidationError, match="in line 20003, 'x' is not a number"):
        read(path, "text: string[?]; n: int64[?]")


def test_a_long_cell_leaves_the_limit_of_the_csv_module_alone(saved, monkeypatch):
    monkeypatch.delattr(csv, "field_size_limit")
    assert whole(saved("text\n" + "a" * 200_000), TEXT) == {"text": ["a" * 200_000]}
