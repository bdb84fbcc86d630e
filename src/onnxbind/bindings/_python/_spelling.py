"""Text from a model as Python source: an escaped string literal, or reduced to an identifier."""

import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping

from onnxbind.bindings._code import Brackets, Code, CodeStyle, between
from onnxbind.bindings._names import distinct

STYLE = CodeStyle(width=88, step=4)

# A field of one of these names would hide what the annotations and methods beside it refer to.
_RESERVED = {
    *("Any", "Inputs", "Mapping", "NDArray", "Outputs", "Sequence", "SparseTensor", "attrs", "np"),
    *("Annotated", "SupportsFloat", "SupportsIndex", "StepOutputs", "pydantic"),
    *("bool", "complex", "dict", "float", "int", "list", "mro", "self", "str"),
}


def literal(text: str) -> str:
    """In the quotes that formatters prefer."""
    quote = "'" if text.count('"') > text.count("'") else '"'
    spelt = (f"\\{char}" if char == quote else repr(char)[1:-1] for char in text)
    return quote + "".join(spelt) + quote


def value(data: object) -> Code:
    """Plain data, such as constraints have."""
    if isinstance(data, str):
        return literal(data)
    if isinstance(data, Mapping):
        return Brackets("{", [between(f"{value(key)}: ", value(item)) for key, item in data.items()], "}")
    if isinstance(data, tuple | list):
        return Brackets("[", list(map(value, data)), "]")
    return repr(data)


def identifiers(names: Iterable[str], reserved: Collection[str] = ()) -> dict[str, str]:
    return distinct(names, lambda name: _stem(name, reserved))


def _stem(name: str, reserved: Collection[str]) -> str:
    # Python reads identifiers in NFKC form, so two spellings could be one field.
    letters = (char if f"a{char}".isidentifier() and char.isprintable() else " " for char in _nfkc(name))
    # attrs strips leading underscores, and Python mangles two of them.
    stem = re.sub(" +", "_", "".join(letters).strip()).lstrip("_")
    stem = _nfkc(stem if stem.isidentifier() else f"value_{stem}".rstrip("_"))
    return f"{stem}_" if keyword.iskeyword(stem) or stem in _RESERVED or stem in reserved else stem


def _nfkc(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
