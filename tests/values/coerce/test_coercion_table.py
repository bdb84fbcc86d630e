"""Every row of the tables of coercions in docs/values.md."""

import math
import re
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from onnxbind import SparseTensorInfo, TensorInfo, ValidationError
from onnxbind.typeinfo import parse
from onnxbind.values import SparseTensor, coerce
from tests.doc_tables import table_rows

ROWS = list(table_rows("values.md", "Given"))
LIBRARIES = {"pd": "pandas", "pa": "pyarrow", "sp": "scipy.sparse", "torch": "torch"}
NAMES = {
    "np": np,
    "inf": math.inf,
    "nan": math.nan,
    "Counter": Counter,
    "Decimal": Decimal,
    "Fraction": Fraction,
}


def evaluate(cell):
    needed = {
        name: pytest.importorskip(LIBRARIES[name]) for name in re.findall(r"\b(pd|pa|sp|torch)\.", cell)
    }
    return eval(cell.strip("`"), NAMES | needed)


def plain(value):
    if isinstance(value, SparseTensor):
        value = value.to_dense()
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list) else value


def test_the_tables_were_found():
    assert len(ROWS) > 80


@pytest.mark.parametrize(("section", "row"), ROWS, ids=[f"{row[0]} as {row[1]}" for _, row in ROWS])
def test_row(section, row):
    given, info, result = evaluate(row[0]), parse(row[1].strip("`")), row[2]
    strict, before = section == "Strict mode", repr(given)
    if result.startswith("refused: "):
        with pytest.raises(ValidationError, match=re.escape(result.removeprefix("refused: "))):
            coerce(given, info, strict=strict)
        return
    value = coerce(given, info, strict=strict)
    np.testing.assert_equal(plain(value), evaluate(result))
    if isinstance(info, TensorInfo | SparseTensorInfo):
        array = value if isinstance(info, TensorInfo) else value.values
        assert (type(array), array.dtype) == (np.ndarray, info.element_type.dtype)
    assert coerce(value, info, strict=True) is value
    assert repr(given) == before
