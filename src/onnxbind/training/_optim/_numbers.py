"""Checks of the numbers in an optimizer's or a schedule's settings."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from onnxbind.errors import Problem, ValidationError


def checked_number(name: str, value: Any, expected: str, accepts: Callable[[float], bool]) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not accepts(float(value)):
        raise ValidationError(Problem(name, expected, repr(value)))
    return float(value)


def not_negative(name: str, value: Any) -> float:
    return checked_number(name, value, "a finite number, 0 or more", lambda number: 0 <= number < math.inf)


def positive(name: str, value: Any) -> float:
    return checked_number(name, value, "a finite number above 0", lambda number: 0 < number < math.inf)


def below_one(name: str, value: Any) -> float:
    return checked_number(name, value, "a number from 0 up to, but not, 1", lambda number: 0 <= number < 1)


def weight_decay_setting(value: float) -> float:
    return not_negative("weight_decay", value)
