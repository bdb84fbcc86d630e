"""Dimension arithmetic, against Python's own."""

import math
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxbind import FormatError, limits
from onnxbind.typeinfo._dims import parse_expression

SIZES = {"a": 7, "b": 3}
ARITHMETIC = st.recursive(
    st.sampled_from(["a", "b", "two"]),
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from(["+", "-", "*", "/", "//", "%"]), inner)
        | st.builds(
            str.format, st.sampled_from(["({})", "-{}", "floor({})", "Max({}, b, a)", "({})**two"]), inner
        )
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(ARITHMETIC)
def test_precedence_and_grouping_are_pythons(text):
    text = f"({text})"
    names = {name: Fraction(size) for name, size in (SIZES | {"two": 2}).items()}
    try:
        expected = eval(text, names | {"floor": math.floor, "Max": max})
    except ZeroDivisionError:
        expected = None
    result = parse_expression(text.replace("two", "2")).evaluate(SIZES)
    assert result == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Min(4, a)", 4),
        ("floor(a/2 - 1/2) + 1", 4),
        ("ceiling(a/b)", 3),
        ("(((a - 1)//2)) + 1", 4),
        ("CeilToInt(IntTrueDiv(a, 2))", 4),
        ("TruncToInt(1.5*ToFloat(a))", 10),
        ("PythonMod(-a, b)", 2),
        ("math.floor(a/2)", 3),
        ("2**b**2", 512),
        ("a + unbound", None),
        ("a // (b - 3)", None),
        ("9**9**9**9", None),
        ("((9**200)**200)**200", None),
        ("a**(1/2)", None),
    ],
)
def test_what_exporters_write(text, expected):
    assert parse_expression(text).evaluate(SIZES) == expected


@pytest.mark.parametrize(
    "text",
    [
        "batch",
        "batch size",
        "unk__3",
        "a +",
        "(a",
        "a)",
        "()",
        "(a, b)",
        "floor(a, b)",
        "exit(1)",
        "*",
        "n (rows)",
        "__import__('os').getcwd()",
    ],
)
def test_other_text_is_a_name(text):
    assert parse_expression(text) is None


def test_depth_costs_no_stack_and_length_is_limited():
    assert parse_expression("(" * 2000 + "a" + ")" * 2000).evaluate(SIZES) == 7
    assert parse_expression("-" * 4000 + "a").evaluate(SIZES) == 7
    long = "+".join("a" * 3000)
    with pytest.raises(FormatError, match="ONNXBIND_MAX_EXPRESSION_LENGTH"):
        parse_expression(long)
    with limits.override(expression_length=10_000):
        assert parse_expression(long).evaluate(SIZES) == 21_000


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"ab12()+-*/%,. ", "**", "Min(", "floor(", "²", "\0"]), max_size=10).map(
        "".join
    )
)
def test_any_text_is_a_name_or_evaluates(text):
    expression = parse_expression(text)
    assert expression is None or isinstance(expression.evaluate(SIZES), int | Fraction | None)
