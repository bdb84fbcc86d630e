"""Where things live, and what a move must not break."""

import ast
import io
import pickle
from collections import Counter

import pytest

from onnxbind import FormatError, ValidationError
from onnxbind.errors import Problem
from onnxbind.typeinfo import MissingExternalData, parse
from tests.paths import DATA, ROOT
from tools.docs.api_reference import MODULES, public_names


def test_each_class_has_a_name_of_its_own():
    names = Counter()
    for path in (ROOT / "src").rglob("*.py"):
        if path.name != "compat.py":  # Its names are those of onnxruntime-training.
            statements = ast.parse(path.read_text("utf-8")).body
            names.update(each.name for each in statements if isinstance(each, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("module", MODULES)
def test_public_classes_go_by_their_public_name(module):
    for _, item in public_names(module):
        if isinstance(item, type):
            assert item.__module__.removeprefix("onnxbind.") in MODULES
            assert pickle.loads(pickle.dumps(item)) is item


def test_types_that_a_release_pickled_load():
    texts = [
        "float[n,3]",
        "seq(map(string,float))",
        "optional(int64[])",
        "sparse_tensor(float[2,2])",
        "opaque(a,b)",
    ]
    assert pickle.loads((DATA / "types-2e5e25f.pickle").read_bytes()) == [parse(text) for text in texts]


@pytest.mark.parametrize(
    "error",
    [FormatError("cut short"), ValidationError(Problem("x", "one", "two")), MissingExternalData("no file")],
    ids=lambda error: type(error).__name__,
)
def test_errors_survive_the_pickling_that_dask_installs(error):
    support = pytest.importorskip("tblib.pickling_support")
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream)
    pickler.dispatch_table = {type(error): support.pickle_exception}
    pickler.dump(error)
    again = pickle.loads(stream.getvalue())
    assert type(again) is type(error)
    assert str(again) == str(error)
