"""Every short text of quotes and delimiters, against Python's own reader."""

import csv
import io
import itertools

from onnxbind.tables._csv._marking import CsvDialect, marked
from onnxbind.tables._csv._rows import CsvRows


def test_each_text_is_split_as_the_csv_module_splits_it():
    for characters in itertools.product('",a\n', repeat=6):
        text = "".join(characters) + "\n"
        found = marked(text.encode(), CsvDialect(",", spaced=False))
        try:
            expected = [row or [""] for row in csv.reader(io.StringIO(text), strict=True)]
        except csv.Error:
            assert found.end < len(text), text
        else:
            assert [row.cells for row in CsvRows(found.text, 1)] == expected, text
