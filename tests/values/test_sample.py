"""Made-up values: `sample`, and `onnxbind.testing`."""

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from onnxbind import ElementType, FormatError, TensorInfo, UnsupportedError, testing
from onnxbind.typeinfo import parse
from onnxbind.values import coerce, compare, sample, validate
from tests.notation import signature

FINDING = settings(max_examples=500, phases=[Phase.generate])


@given(testing.signatures(), st.integers(0, 99))
def test_a_sample_is_a_canonical_call_that_its_seed_decides(declared, seed):
    feeds = sample(declared, seed=seed)
    validate(feeds, declared, strict=True)
    assert all(coerce(feeds[name], info) is feeds[name] for name, info in declared.inputs.items())
    testing.assert_close(sample(declared, seed=seed), feeds, rtol=0, atol=0)


@pytest.mark.parametrize("element_type", ElementType, ids=str)
def test_samples_vary_and_are_finite(element_type):
    first, second = (sample(TensorInfo(element_type, [40]), seed=seed) for seed in (0, 1))
    assert compare(first, second)
    assert element_type is ElementType.STRING or np.isfinite(first.tolist()).all()


def test_given_sizes_are_used_and_arithmetic_follows():
    declared = signature(
        'mask: bool["past + seq"]; ids: int64[seq,?]; cache: float[past,?]; edge: float["h - 20",h]'
    )
    feeds = sample(declared, dims={"past": 0, "seq": 7})
    assert [feeds[name].shape[0] for name in ("mask", "ids", "cache")] == [7, 7, 0]
    assert feeds["ids"].shape[1] == feeds["cache"].shape[1]
    assert feeds["edge"].shape[0] == feeds["edge"].shape[1] - 20


@pytest.mark.parametrize(
    ("info", "dims", "error"),
    [
        (parse("float[1000000,1000000]"), {}, FormatError),
        (parse("float[0,9223372036854775807]"), {}, FormatError),
        (parse('float["n - 5"]'), {"n": 2}, FormatError),
        (parse("float[n]"), {"n": -1}, ValueError),
        (parse("opaque(a,b)"), {}, UnsupportedError),
        (signature("x:"), {}, UnsupportedError),
    ],
)
def test_what_cannot_be_sampled_is_refused(info, dims, error):
    with pytest.raises(error):
        sample(info, dims=dims)


def test_deep_and_vast_types_give_small_samples():
    assert len(repr(sample(parse("seq(" * 30 + "float" + ")" * 30)))) < 5000
    assert len(sample(parse("sparse_tensor(float[1000000,1000000])")).values) == 8


@given(st.data())
def test_drawn_feeds_are_valid(data):
    declared = data.draw(testing.signatures())
    dims = {"batch": 2} if "batch" in str(declared) else {}
    sizes = validate(data.draw(testing.feeds(declared, dims=dims)), declared, strict=True)
    assert sizes.get("batch", 2) == 2


@pytest.mark.parametrize(
    ("declared", "is_wanted"),
    [
        ("bfloat16[8]", lambda value: np.isnan(value).any()),
        ("int4[8]", lambda value: -8 in value.tolist()),
        ("float[n]", lambda value: not value.size),
        ("string[2]", lambda value: isinstance(value[0], bytes)),
        ("optional(float)", lambda value: value is None),
        ("float[3,224,224]", lambda value: value.shape == (3, 224, 224)),
    ],
)
def test_strategies_reach_the_edges(declared, is_wanted):
    assert is_wanted(find(testing.values(parse(declared)), is_wanted, settings=FINDING))


def test_assert_close_names_the_place_and_honours_tolerances():
    expected = [{"cat": np.ones(2, np.float32)}]
    actual = [{"cat": np.array([1, 1.01], np.float32)}]
    testing.assert_close(actual, expected, rtol=0.02)
    with pytest.raises(AssertionError, match=r"\[0\]\['cat'\]"):
        testing.assert_close(actual, expected)
