"""What the readers of both kinds of file check and say alike."""

import re

from onnxbind._util import shortened
from onnxbind.errors import FormatError


def line_at_fault(text: str, error: Exception) -> str:
    """The line that a parser's message numbers, quoted so that an invisible character shows."""
    lines = text.split("\n")
    numbered = re.search(r"line ([0-9]+),? column [0-9]+[^']*$", str(error))
    return f": {shortened(ascii(lines[int(numbered[1]) - 1]))}" if numbered else ""


def tolerance_value(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**1023:
        raise FormatError(f"{shown(key)} must be a number that is not negative, not {shown(value)}")
    return float(value)


def shown(value: object) -> str:
    if isinstance(value, int) and value.bit_length() > 256:  # Python refuses to print very long numbers.
        return "a huge number"
    if isinstance(value, str | int | float):
        return shortened(repr(value), 60)
    return f"a {type(value).__name__}"
