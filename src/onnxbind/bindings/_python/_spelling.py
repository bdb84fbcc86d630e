"""Text from a model as Python source: an escaped string literal, or reduced to an identifier."""

import json
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterable

# A field of one of these names would hide what the annotations and methods beside it refer to.
_RESERVED = {
    *("Any", "Inputs", "Mapping", "NDArray", "Outputs", "Sequence", "SparseTensor", "attrs", "np"),
    *("Annotated", "SupportsFloat", "SupportsIndex", "pydantic"),
    *("bool", "complex", "dict", "float", "int", "list", "mro", "self", "str"),
}


def literal(text: str) -> str:
    # For ASCII, JSON's escapes are Python's too, and they come with the quotes that formatters prefer.
    return json.dumps(text) if text.isascii() else repr(text)


def lines(items: Iterable[str], indent: int) -> str:
    """The inside of a bracket, an item to a line."""
    body = "".join(f"\n{' ' * (indent + 4)}{item}," for item in items)
    return f"{body}\n{' ' * indent}" if body else ""


def identifiers(names: Collection[str], reserved: Collection[str] = ()) -> dict[str, str]:
    """A distinct identifier for each name. A name that is already a good one keeps it."""
    stems = {name: _stem(name, reserved) for name in names}
    taken = {name for name, stem in stems.items() if name == stem}
    found = {}
    for name, stem in stems.items():
        identifier = stem
        number = 1
        while name != stem and identifier in taken:
            number += 1
            identifier = f"{stem.rstrip('_')}_{number}"
        taken.add(identifier)
        found[name] = identifier
    return found


def _stem(name: str, reserved: Collection[str]) -> str:
    # Python reads identifiers in NFKC form, so two spellings could be one field.
    letters = (char if f"a{char}".isidentifier() and char.isprintable() else " " for char in _nfkc(name))
    # attrs strips leading underscores, and Python mangles two of them.
    stem = re.sub(" +", "_", "".join(letters).strip()).lstrip("_")
    stem = _nfkc(stem if stem.isidentifier() else f"value_{stem}".rstrip("_"))
    return f"{stem}_" if keyword.iskeyword(stem) or stem in _RESERVED or stem in reserved else stem


def _nfkc(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
