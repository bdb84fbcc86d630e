"""Arithmetic on the names of dimensions, such as `past + seq`.

The text comes from a file. It is parsed into postfix steps and never executed, and neither parsing nor
evaluation recurses, so the length limit also bounds how deeply it nests.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import attrs

Number: TypeAlias = int | Fraction

_TOKEN = re.compile(
    r"\s*(?:(?P<number>[0-9]{1,30}(?:\.[0-9]{1,30})?)"
    r"|(?P<function>[A-Za-z][\w.]*)\s*\("
    r"|(?P<name>[^\W\d][\w.]*)"
    r"|(?P<sign>\*\*|//|[-+*/%(),]))"
)
_MAX_BITS = 256  # Far above any size; keeps a tower of powers from filling memory.


class _Operation(NamedTuple):
    apply: Callable[..., Number]
    arity: int | None  # None takes any number of arguments.
    precedence: int = 0


def _power(base: Number, exponent: Number) -> Number:
    if exponent.denominator != 1 or abs(exponent.numerator) > _MAX_BITS:
        raise OverflowError
    return Fraction(base) ** int(exponent)


_NEGATE = _Operation(operator.neg, 1, 3)
_POWER = _Operation(_power, 2, 4)
_INFIX = {
    "+": _Operation(operator.add, 2, 1),
    "-": _Operation(operator.sub, 2, 1),
    "*": _Operation(operator.mul, 2, 2),
    "/": _Operation(Fraction, 2, 2),
    "//": _Operation(operator.floordiv, 2, 2),
    "%": _Operation(operator.mod, 2, 2),
    "**": _POWER,
}
# The spellings of sympy and of torch.export, in lower case.
_FUNCTIONS = {
    name: operation
    for names, operation in {
        "min": _Operation(lambda *numbers: min(numbers), None),
        "max": _Operation(lambda *numbers: max(numbers), None),
        "abs": _Operation(abs, 1),
        "floor floortoint": _Operation(math.floor, 1),
        "ceil ceiling ceiltoint": _Operation(math.ceil, 1),
        "trunc trunctoint": _Operation(math.trunc, 1),
        "round roundtoint": _Operation(round, 1),
        "identity tofloat": _Operation(operator.pos, 1),
        "floordiv cleandiv": _INFIX["//"],
        "ceildiv": _Operation(lambda top, bottom: -(-top // bottom), 2),
        "inttruediv floattruediv": _INFIX["/"],
        "mod pythonmod": _INFIX["%"],
        "pow powbynatural": _POWER,
    }.items()
    for name in names.split()
}

_Step: TypeAlias = Number | str | _Operation


@attrs.frozen
class Expression:
    """Arithmetic on dimension names. `names` are in order of appearance."""

    steps: tuple[_Step, ...]
    names: tuple[str, ...]

    def evaluate(self, sizes: Mapping[str, int]) -> Number | None:
        """The value, or None if a name is unbound or the arithmetic has no usable result."""
        stack: list[Number] = []
        try:
            for step in self.steps:
                if isinstance(step, _Operation):
                    first = len(stack) - (step.arity or 0)
                    result = step.apply(*stack[first:])
                    if max(result.numerator.bit_length(), result.denominator.bit_length()) > _MAX_BITS:
                        return None
                    stack[first:] = [result]
                else:
                    stack.append(sizes[step] if isinstance(step, str) else step)
        except (KeyError, ArithmeticError):
            return None
        return stack[0]


@attrs.define
class _Parenthesis:
    function: _Operation | None
    arguments: int = 1


@lru_cache(maxsize=512)
def parse_arithmetic(text: str) -> Expression | None:
    """Dijkstra's shunting yard."""
    steps: list[_Step] = []
    waiting: list[_Operation | _Parenthesis] = []

    def release(precedence: int) -> None:
        while waiting and isinstance(top := waiting[-1], _Operation) and top.precedence >= precedence:
            steps.append(top)
            waiting.pop()

    position, wants_operand = 0, True
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            return None
        position = token.end()
        number, function, name, sign = token.groups()
        if wants_operand:
            if number or name:
                steps.append(name or (int(number) if number.isdigit() else Fraction(number)))
                wants_operand = False
            elif function and (known := _FUNCTIONS.get(function.rpartition(".")[2].lower())):
                waiting.append(_Parenthesis(known))
            elif sign in ("(", "-"):
                waiting.append(_NEGATE if sign == "-" else _Parenthesis(None))
            else:
                return None
        elif infix := _INFIX.get(sign):
            release(infix.precedence + (infix is _POWER))  # Powers group from the right.
            waiting.append(infix)
            wants_operand = True
        elif sign in (",", ")"):
            release(0)
            if not waiting or not isinstance(opened := waiting[-1], _Parenthesis):
                return None
            if sign == ",":
                opened.arguments += 1
                wants_operand = True
                continue
            waiting.pop()
            if (opened.function.arity if opened.function else 1) not in (None, opened.arguments):
                return None
            if opened.function:
                steps.append(opened.function._replace(arity=opened.arguments))
        else:
            return None
    release(0)
    if waiting or wants_operand:
        return None
    return Expression(tuple(steps), tuple(dict.fromkeys(step for step in steps if isinstance(step, str))))
