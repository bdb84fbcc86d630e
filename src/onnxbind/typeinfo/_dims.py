"""What a declared dimension means: a size, a name, arithmetic on names, or nothing at all."""

import re
from typing import TYPE_CHECKING

from onnxbind import limits

if TYPE_CHECKING:
    from onnxbind.typeinfo._expressions import Expression

_ANONYMOUS = re.compile(r"|\?|None|-[0-9]+")
_OPERATOR = re.compile(r"[-+*/%()]")


def is_anonymous(dim: int | str | None) -> bool:
    """Whether `dim` allows any size and ties it to nothing."""
    if isinstance(dim, str):
        return _ANONYMOUS.fullmatch(dim) is not None
    return dim is None or dim < 0


def fixed_size(dim: int | str | None) -> int | None:
    """The one size that `dim` allows, if it is a number."""
    return dim if isinstance(dim, int) and dim >= 0 else None


def parse_expression(text: str) -> "Expression | None":
    """The arithmetic in a dimension's text, or None if the text is a plain name."""
    if not _OPERATOR.search(text):
        return None
    from onnxbind.typeinfo._expressions import parse_arithmetic

    limits.check("expression_length", len(text), "the length of a dimension's arithmetic")
    return parse_arithmetic(text.strip())
