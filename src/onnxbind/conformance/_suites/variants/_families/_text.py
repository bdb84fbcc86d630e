"""Operators on strings and tokens."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxbind.conformance._suites.variants._core import Array, Draw, by_reference, recipe

_TEXTS = ("one two", "a,b,,c", "  padded  twice ", "", "écho,東京 x", "ab12", "42", "Ab")


def _texts(d: Draw, shape: Sequence[int], among: Sequence[str] = _TEXTS) -> Array:
    return np.array([d.pick(among) for _ in range(math.prod(shape))], object).reshape(shape)


@recipe("StringConcat")
def concat(d: Draw) -> Any:
    shape = d.shape()
    d.give(first := _texts(d, shape), second := _texts(d, d.broadcast(shape)))
    return first + second


@recipe("RegexFullMatch")
def full_match(d: Draw) -> Any:
    pattern = d.pick(("[a-z]+[0-9]*", "[0-9]+", ".*,.*", "a|Ab", "(?i)ab.*", ".{9}"))
    d.put("pattern", pattern)
    d.give(x := _texts(d, d.shape()))
    return np.array([re.fullmatch(pattern, text) is not None for text in x.flat], bool).reshape(x.shape)


@recipe("StringSplit", weight=2)
def split(d: Draw) -> Any:
    delimiter, most = d.option("delimiter", ","), d.option("maxsplit", 1, 2, default=-1)
    d.tag("comma" if delimiter else "spaces")
    # Nothing says what an empty string gives, or whether the last piece keeps its spaces.
    settled = [each for each in _TEXTS if each and (most < 0 or each == each.strip())]
    d.give(x := _texts(d, d.shape(0, 3, empty=False), settled))
    pieces = [text.split(delimiter, most) for text in x.flat]
    width = max(map(len, pieces))
    padded = np.array([each + [""] * (width - len(each)) for each in pieces], object)
    return padded.reshape(*x.shape, width), np.reshape(list(map(len, pieces)), x.shape)


@recipe("StringNormalizer")
def normalizer(d: Draw) -> Any:
    """Without a change of case, which needs a locale."""
    words = _texts(d, [d.number(1, 6)], ("monday", "Monday", "week", "東京"))
    stopwords = d.attributes["stopwords"] = d.pick((["monday"], ["week", "東京"]))
    d.put("is_case_sensitive", 1)
    shape = [1, -1] if d.flag("row") else [-1]
    d.give(words.reshape(shape))
    return np.array([word for word in words if word not in stopwords] or [""], object).reshape(shape)


@recipe("TfIdfVectorizer")
def tf_idf(d: Draw) -> Any:
    tokens, pool = d.random.randint(1, 4, [2] * d.flag("batch") + [d.number(2, 7)]), [1, 2, 3, 1, 2, 2, 3]
    least = d.number(1, 2)
    d.attributes.update(mode="TF", min_gram_length=least, max_gram_length=d.number(least, 2))
    d.attributes.update(max_skip_count=d.number(0, 2), pool_int64s=pool)
    d.attributes.update(ngram_counts=[0, 3], ngram_indexes=d.random.permutation(5).tolist())
    d.give(tokens)
    (counts,) = by_reference(d)
    if d.dtype.hasobject:
        d.attributes["pool_strings"] = list(map(str, d.attributes.pop("pool_int64s")))
    d.give(tokens.astype(str).astype(object) if d.dtype.hasobject else tokens.astype(d.dtype))
    return counts
