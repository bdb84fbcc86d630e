"""Texts, and rows of tokens, that are made of the words and n-grams that a model counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxbind.graphs import Words
from onnxbind.workers._branches import cycled

_GRAMS_IN_A_TEXT = 12  # More would saturate a classifier's probabilities.
_MOST_REPEATS = 4


def texts_wanted(words: Words) -> int:
    return -(-len(words.grams) // _GRAMS_IN_A_TEXT)


def texts(words: Words, count: int, fillers: Sequence[Any], rng: np.random.Generator) -> list[str]:
    """So many texts. Each has its share of the n-grams, some of them twice, and may have a filler."""
    grams = list(words.grams)
    share = min(-(-len(grams) // count), _GRAMS_IN_A_TEXT)
    found = []
    for own in cycled(np.arange(len(grams)), count * share, rng).reshape(count, share).tolist():
        own += rng.integers(len(grams), size=rng.integers(_MOST_REPEATS)).tolist()
        own += rng.choice(own, rng.integers(_MOST_REPEATS)).tolist()
        parts = [(words.separator or "").join(grams[place]) for place in own]
        if fillers and rng.random() < 0.25:
            parts.insert(rng.integers(len(parts) + 1), fillers[int(rng.integers(len(fillers)))])
        if words.folds_case and parts[0].isascii() and rng.random() < 0.25:
            parts.append(parts[0].swapcase())
        found.append((words.separator or "").join(parts))
    return found


def tokens(words: Words, count: int, rng: np.random.Generator) -> list[Any]:
    """So many tokens, in which the n-grams follow one another."""
    grams = list(words.grams)
    places = [place for _ in range(-(-count // len(grams))) for place in rng.permutation(len(grams))[:count]]
    return [token for place in places for token in grams[place]][:count]
