"""Coercion beyond the manual's rows: every pair of element types, views, and hostile lists."""

import array
import enum
import gc
import itertools
import math
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxbind import ElementType, FormatError, TensorInfo, ValidationError, limits, testing
from onnxbind.typeinfo import parse
from onnxbind.values import SparseTensor, coerce

REAL = [member for member in ElementType if member is not ElementType.STRING and not member.is_complex]
EDGES = sorted(
    {
        sign * (2**power + step)
        for power in (0, 1, 2, 3, 4, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
        for step in (-1, 0, 1)
        for sign in (1, -1)
    }
)


def integer_bounds(member):
    if member is ElementType.BOOL:
        return 0, 1
    signed = not member.name.startswith("U")
    return -signed << (member.bits - 1), (1 << (member.bits - signed)) - 1


def is_held(number, member):
    """Whether the type has exactly this value: by its range, or by trying it."""
    if not member.is_floating:
        low, high = integer_bounds(member)
        return math.isfinite(number) and number == int(number) and low <= number <= high
    with np.errstate(all="ignore"):
        return float(np.array(float(number)).astype(member.dtype)) == number


def outcome(obj, member):
    try:
        return coerce(obj, TensorInfo(member)).item()
    except ValidationError:
        return None


@pytest.mark.parametrize("target", REAL, ids=str)
def test_integers_survive_exactly_or_are_refused(target):
    for number in EDGES:
        expected = number if is_held(number, target) else None
        holders = [member for member in REAL if not member.is_floating and is_held(number, member)]
        for obj in (number, *(np.array([number], member.dtype) for member in holders)):
            assert outcome(obj, target) == expected, repr(obj)


@pytest.mark.parametrize("target", [member for member in REAL if not member.is_floating], ids=str)
def test_floats_become_integers_only_when_whole_and_in_range(target):
    numbers = [*map(float, EDGES), 0.5, -0.5, math.inf, -math.inf]
    for number, source in itertools.product(
        numbers, (np.float16, np.float32, np.float64, ml_dtypes.bfloat16)
    ):
        if is_held(number, ElementType.from_dtype(source)):
            expected = number if is_held(number, target) else None
            assert outcome(np.array([number], source), target) == expected, (number, source)


@pytest.mark.parametrize(
    "target", [m for m in REAL if m.is_floating and m is not ElementType.DOUBLE], ids=str
)
def test_floats_round_at_the_top_of_the_range_but_never_overflow(target):
    largest = float(ml_dtypes.finfo(target.dtype).max)
    assert outcome(largest * (1 + 2**-30), target) == largest
    assert outcome(largest * 1.6, target) is None
    assert outcome(-largest * 1.6, target) is None
    assert outcome(math.inf, target) == (math.inf if is_held(math.inf, target) else None)


@pytest.mark.parametrize(
    "obj",
    [10**400, 10**5000, Decimal("1e999"), Decimal("sNaN"), Fraction(1, 3), 2**64],
    ids=lambda obj: type(obj).__name__,
)
def test_numbers_that_numpy_cannot_hold_are_refused_as_integers(obj):
    assert outcome(obj, ElementType.UINT64) is None


def test_complex_parts_follow_the_rules_for_floats():
    assert outcome(complex(1, 1e300), ElementType.COMPLEX64) is None
    assert outcome(2**24 + 1, ElementType.COMPLEX64) is None
    assert outcome(2**70, ElementType.COMPLEX64) == 2**70
    assert outcome(complex(math.inf, 1), ElementType.COMPLEX64) == complex(math.inf, 1)


@given(st.data())
def test_a_canonical_value_comes_back_as_it_is(data):
    info = data.draw(testing.type_infos())
    value = data.draw(testing.values(info))
    assert coerce(value, info, strict=True) is value


@given(st.data())
def test_nested_lists_give_back_the_array_they_came_from(data):
    info = TensorInfo(data.draw(testing.element_types()), (2, 3))
    value = data.draw(testing.values(info))
    testing.assert_close(coerce(value.tolist(), info), value, info, rtol=0, atol=0)


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.binary(max_size=2),
        lambda inner: (
            st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1) | st.integers(), inner)
        ),
        max_leaves=8,
    ),
    testing.type_infos(max_depth=2),
)
def test_any_plain_data_is_coerced_or_refused_with_our_error(obj, info):
    try:
        value = coerce(obj, info)
    except ValidationError as error:
        problems = error.problems
        assert all(problem.expected and problem.actual for problem in problems)
    else:
        assert coerce(value, info) is value


def test_every_faulty_item_of_a_container_is_listed_with_its_path():
    with pytest.raises(ValidationError) as caught:
        coerce([{"cat": "x", "dog": 1}, {}, {"cat": None, 3: 1}], parse("seq(map(string, float))"))
    assert [problem.path for problem in caught.value.problems] == ["[0]['cat']", "[2]['cat']", "[2][3]"]


def test_lists_that_hold_themselves_or_share_rows_are_refused_at_once():
    narrow, wide, mixed = [], [], [np.zeros(1)]
    narrow.append(narrow)
    wide += [wide] * 100_000
    mixed.append(mixed)
    for obj in (narrow, wide, mixed, [[0] * 100_000] * 100_000, range(10**12)):
        with pytest.raises(ValidationError, match="limit"):
            coerce(obj, parse("float[]"))


def test_subclasses_give_their_value_and_not_their_name():
    class Colour(str, enum.Enum):  # noqa: UP042
        RED = "red"

    (text,) = coerce([Colour.RED], parse("string[1]"))
    assert (type(text), text) == (str, "red")
    assert coerce([enum.IntEnum("Level", "LOW HIGH").HIGH], parse("int8[1]")).tolist() == [2]
    assert coerce([np.str_("a"), np.str_("bcd")], parse("string[2]")).tolist() == ["a", "bcd"]


@pytest.mark.parametrize(
    ("obj", "declared"),
    [
        ([np.ma.array([1.0], mask=True)], "float[]"),
        ([1.0, np.ma.masked], "float[]"),
        (np.ma.array(["a"], mask=True), "string[]"),
        (np.array(["a", None], np.dtypes.StringDType(na_object=None)), "string[]"),
        (np.array(["a", np.nan], np.dtypes.StringDType(na_object=np.nan)), "string[]"),
        (np.ma.array([(1, 2)], "i8,i8", mask=[(0, 1)]), "int64[]"),
    ],
)
def test_missing_values_are_found_wherever_they_hide(obj, declared):
    with pytest.raises(ValidationError, match="missing"):
        coerce(obj, parse(declared))


def test_nulls_inside_arrow_and_pandas_containers_are_found():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    for obj in (
        pa.array([[1.0, None]]),
        pa.array([[1.0], None]),
        pa.array([[1.0], None], pa.list_(pa.float32(), 1)),
        pa.DictionaryArray.from_arrays([0], pa.array([None], pa.float32())),
        pa.table({"a": [1.0, None]}),
        pa.scalar(None, pa.float32()),
        pd.Series([1.0, None], dtype="float[pyarrow]"),
        pd.Series([True, None], dtype="boolean"),
        pd.array([1, None], dtype="Int8"),
        pd.Series([1.0, pd.NA], dtype=object),
        [pd.NaT],
    ):
        with pytest.raises(ValidationError, match="missing"):
            coerce(obj, parse("float[]"))


def test_dates_and_classes_are_not_tensors_and_a_null_scalar_is_absent():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    for obj in ([pd.Timestamp(0)], pd.Series([pd.Timestamp(0, tz="UTC")]), pd.Timedelta(1), np.float32):
        with pytest.raises(ValidationError, match="expected int64"):
            coerce(obj, parse("int64[]"))
    assert coerce(pa.scalar(None, pa.int64()), parse("optional(int64)")) is None


def test_slices_and_encodings_of_columns_give_their_own_values():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    for obj, expected in (
        (pa.array([[1, 2], [3, 4], None], pa.list_(pa.int8(), 2))[1:2], [[3, 4]]),
        (pa.array([5, 6, 5]).dictionary_encode()[1:], [6, 5]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 1, 2))), [[[1, 1]]]),
        (pa.array([Decimal("3.00")]), [3]),
        (pa.scalar(4), 4),
        (pa.array([]), []),
        (pd.Series([7, 5], dtype="category"), [7, 5]),
        (pd.Categorical([7, 5]), [7, 5]),
        (pd.Index([7, 5], dtype="category"), [7, 5]),
        (pd.RangeIndex(2), [0, 1]),
        (pd.Series([0, 3], dtype="Sparse[int]"), [0, 3]),
        (pd.Series([2**63 - 1], dtype="Int64"), [2**63 - 1]),
        (pd.Series([8], dtype="int64[pyarrow]"), [8]),
    ):
        assert coerce(obj, parse("int64[]")).tolist() == expected


def test_polars_columns_keep_their_nulls():
    pl = pytest.importorskip("polars")
    assert coerce(pl.DataFrame({"a": [1], "b": [0.5]}), parse("float[1,2]")).tolist() == [[1, 0.5]]
    assert coerce(pl.Series([[1, 2]]), parse("float[1,2]")).tolist() == [[1, 2]]
    with pytest.raises(ValidationError, match="missing"):
        coerce(pl.Series([1.0, None]), parse("float[2]"))


class Producer:
    """Offers DLPack and nothing else."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


def test_dlpack_producers_and_buffers_are_viewed():
    source = np.arange(6, dtype=np.float32).reshape(2, 3).T
    value = coerce(Producer(source), parse("float[3,2]"))
    assert np.shares_memory(value, source)
    assert value.tolist() == source.tolist()
    buffer = array.array("f", [1, 2])
    assert np.shares_memory(coerce(buffer, parse("float[2]")), np.frombuffer(buffer, np.float32))


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, Producer], ids=["torch", "dlpack"])
@pytest.mark.parametrize(
    ("name", "declared"), [("float32", "float"), ("bfloat16", "bfloat16"), ("float8_e5m2", "float8e5m2")]
)
def test_torch_tensors_are_viewed_and_kept_alive(wrap, name, declared):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[1.0, 2.0], [-3.0, 0.5]]).to(getattr(torch, name)).T
    value = coerce(wrap(tensor), parse(f"{declared}[2,2]"), strict=True)
    assert value.ctypes.data == tensor.data_ptr()
    del tensor
    gc.collect()
    assert value.tolist() == [[1, -3], [2, 0.5]]


def test_sparse_torch_tensors_and_those_without_data():
    torch = pytest.importorskip("torch")
    dense = torch.tensor([[0.0, 2.0], [0.0, 0.0], [3.0, 0.0]])
    for tensor in (dense.to_sparse(), dense.to_sparse(1)):
        assert coerce(tensor, parse("sparse_tensor(double[3,2])")).to_dense().tolist() == dense.tolist()
    with pytest.raises(ValidationError, match="cannot be read as an array"):
        coerce(torch.empty(2, device="meta"), parse("float[2]"))


def test_repeated_sparse_entries_add_up_and_the_source_is_kept():
    sparse = pytest.importorskip("scipy.sparse")
    matrix = sparse.coo_array(([1.0, 2.0, 4.0], ([1, 0, 1], [0, 1, 0])), shape=(2, 2))
    value = coerce(matrix, parse("sparse_tensor(float[2,2])"))
    assert (value.values.tolist(), value.to_dense().tolist(), matrix.nnz) == ([2, 5], [[0, 2], [5, 0]], 3)


def test_densifying_is_bounded():
    huge = SparseTensor(np.ones(1, np.float32), np.array([0]), (1000, 1000))
    with limits.override(dense_bytes=1000), pytest.raises(FormatError, match="dense_bytes"):
        coerce(huge, parse("float[]"))


def test_no_optional_library_is_imported():
    program = """
import sys
from onnxbind import Signature, typeinfo, values
from onnxbind.testdata_loader import read_feeds
signature = Signature({"x": typeinfo.parse("float[?,2]")}, {})
feeds = read_feeds("-", signature)
assert values.validate(feeds, signature) == {}
values.coerce([range(2)], typeinfo.parse("float[]"))
print(*{"pandas", "pyarrow", "scipy", "torch", "sympy"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", program], input="a,b\n1,2", text=True).strip() == ""


def test_repeated_data_is_refused_before_it_is_expanded():
    row = np.broadcast_to(np.float64(1), (2**20,))
    for huge in (np.broadcast_to(row, (2**20, 2**20)), [row] * 2**20):
        with pytest.raises(ValidationError, match="dense_bytes"):
            coerce(huge, parse("float[]"))
    with pytest.raises(ValidationError, match="dense_bytes"):
        coerce(np.broadcast_to(np.array("a", object), (2**40,)), parse("string[]"))


def test_a_column_of_arrow_maps_is_a_sequence_of_maps():
    pa, pd = pytest.importorskip("pyarrow"), pytest.importorskip("pandas")
    rows = [None, [("a", 1.0)], [], [("b", 2.0), ("c", 3.0)]]
    column, info = pa.array(rows, pa.map_(pa.string(), pa.float64())), parse("seq(map(string, float))")
    for given_rows in (column[1:], pd.Series(column[1:], dtype=pd.ArrowDtype(column.type))):
        assert coerce(given_rows, info) == [{"a": 1.0}, {}, {"b": 2.0, "c": 3.0}]
    with pytest.raises(ValidationError, match=r"^\[0\]: expected map"):
        coerce(column, info)
