"""Types from ONNX's text syntax."""

import re
from typing import NoReturn

from onnxbind import limits
from onnxbind._util import shortened
from onnxbind.errors import FormatError
from onnxbind.typeinfo._elements import BY_NAME, ElementType
from onnxbind.typeinfo._types import (
    DOTTED_IDENTIFIER,
    IDENTIFIER,
    Dim,
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    Shape,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    checked_key_type,
)

_SPACE = re.compile(r"\s*")
_WORD = re.compile(IDENTIFIER)
_DOTTED_WORD = re.compile(DOTTED_IDENTIFIER)
_SIZE = re.compile(r"-?[0-9]{1,19}")
_QUOTED = re.compile(r'"(?:[^"\\\ud800-\udfff]++|\\[^\ud800-\udfff])*+"')
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)


def parse(text: str) -> TypeInfo:
    """The type written in ONNX's text syntax; the inverse of `str(info)`. Raises `FormatError`.

    `float` is a scalar and `float[]` has unknown rank. Other forms: `float[?,3,batch,"past + seq"]`,
    `seq(map(string, float))`, `optional(bfloat16[3])`, `sparse_tensor(float[3,4])`, `opaque(domain,name)`.
    """
    parser = _Parser(text)
    info = parser.type(0)
    parser.end()
    return info


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._advance(0)

    def type(self, depth: int) -> TypeInfo:
        limits.check("depth", depth, "the nesting depth of a type")
        word = self._peek(_WORD)
        if word in BY_NAME:
            return TensorInfo(self._element_type(), self._shape())
        if word not in ("seq", "optional", "map", "sparse_tensor", "opaque"):
            self._fail("a type")
        self._advance(len(word))
        self._expect("(")
        info = self._contents(word, depth)
        self._expect(")")
        return info

    def end(self) -> None:
        if self._position < len(self._text):
            self._fail("the end")

    def _contents(self, kind: str, depth: int) -> TypeInfo:
        match kind:
            case "seq":
                return SequenceInfo(self.type(depth + 1))
            case "optional":
                return OptionalInfo(self.type(depth + 1))
            case "map":
                key_type = checked_key_type(self._element_type())
                self._expect(",")
                return MapInfo(key_type, self.type(depth + 1))
            case "sparse_tensor":
                return SparseTensorInfo(self._element_type(), self._shape())
            case _:
                first = self._name(_DOTTED_WORD) or ""
                if self._accept(","):
                    return OpaqueInfo(first, self._name(_DOTTED_WORD) or "")
                return OpaqueInfo("", first)

    def _element_type(self) -> ElementType:
        word = self._peek(_WORD)
        if word not in BY_NAME:
            self._fail("an element type")
        self._advance(len(word))
        return BY_NAME[word]

    def _shape(self) -> Shape:
        if not self._accept("["):
            return ()
        if self._accept("]"):
            return None
        dims = [self._dim()]
        while self._accept(","):
            dims.append(self._dim())
            limits.check("rank", len(dims), "the rank of a type")
        self._expect("]")
        return tuple(dims)

    def _dim(self) -> Dim:
        if self._accept("?"):
            return None
        if (size := self._peek(_SIZE)) and -(2**63) <= int(size) < 2**63:
            self._advance(len(size))
            return int(size)
        if (name := self._name(_WORD)) is None:
            self._fail("a 64-bit size, a name or '?'")
        return name

    def _name(self, bare: re.Pattern[str]) -> str | None:
        if quoted := self._peek(_QUOTED):
            self._advance(len(quoted))
            return _ESCAPE.sub(r"\1", quoted[1:-1])
        word = self._peek(bare)
        self._advance(len(word))
        return word or None

    def _peek(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._position)
        return found.group() if found else ""

    def _advance(self, length: int) -> None:
        self._position += length
        self._position += len(self._peek(_SPACE))

    def _accept(self, symbol: str) -> bool:
        if found := self._text.startswith(symbol, self._position):
            self._advance(len(symbol))
        return found

    def _expect(self, symbol: str) -> None:
        if not self._accept(symbol):
            self._fail(repr(symbol))

    def _fail(self, expected: str) -> NoReturn:
        rest = self._text[self._position :]
        found = repr(shortened(rest, 20)) if rest else "the end"
        raise FormatError(
            f"type {shortened(self._text)!r}: expected {expected} at column {self._position + 1}, got {found}"
        )
