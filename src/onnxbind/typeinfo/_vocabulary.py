"""What exporters' names for inputs, outputs and dimensions suggest.

Every pattern about such names stands here, once. A name is text that a model's author chose, so it is the
weakest evidence there is. Code that has a graph asks `graphs.InputRoles`, which reads the graph first.
"""

import re
from enum import Enum


class NameHint(Enum):
    """A meaning, with the pattern of the names that suggest it."""

    # Inputs
    TOKENS = r"^input_ids$"
    MASK = r"mask"
    POSITIONS = r"^(position_ids|positions|cache_position)$"
    PERHAPS_POSITIONS = r"position"  # Also in `start_positions`, so it needs the shape of the tokens too.
    SEGMENTS = r"type_ids|segment"
    LENGTH = r"(?<![a-z])(len|lens|lengths?|seqlens?)$"
    FACTOR = r"(?<![a-z])(speed|scales?|temperature|rate)$"
    CACHE = r"past|cache"
    CACHE_SWITCH = r"^use_cache_branch$"  # optimum's merged decoders take it, false for the first call.

    # Outputs
    SCORES = r"logit|prob|score|class|softmax"
    ACTIVATIONS = r"(?-i:last_hidden_state|hidden_states)"  # transformers' names for what is no state.

    # Dimensions
    BATCH = r"^batch"
    PERHAPS_BATCH = r"^(b|n|bs)$"  # `n` is often a length, so it counts only where a batch has to be found.
    TIME = r"seq|time|step|frame|^t$"
    PAST_LENGTH = r"past|cache_?len"
    WHOLE_LENGTH = r"total|cache_?size|kv_?len|history"

    def fits(self, name: str) -> bool:
        return re.search(self.value, name, re.IGNORECASE) is not None


_SIDE_WORD = re.compile(
    "past|present|new|next|prev|previous|old|in|out|inputs?|outputs?|init|initial|final|last|updated|n"
)
_STATE_WORD = re.compile(
    "past|present|states?|h|c|hidden|cell|cache[sd]?|mems?|memory|kv|lstm|gru|rnn|new|next|prev|previous|updated"
)
_SPELLINGS = (
    (r"past_key_values?|present_key_values?", "past"),
    (r"(?<![a-z])([hc])_?(?:0|n|x|t)(?![a-z0-9])", r"\1"),  # PyTorch's h0 and hn.
    (r"(?<![a-z])staten(?![a-z])", "state"),
    (r":0$", ""),  # TensorFlow's port.
)


def state_stem(name: str) -> tuple[str, ...]:
    """The words of `name` but for those that tell before from after: `h0` and `new_h` have the same."""
    return tuple(sorted(word for word in _words(name) if not _SIDE_WORD.fullmatch(word)))


def sounds_like_state(name: str) -> bool:
    """Whether a word of `name` tells state from data, as `past` does and `input` does not."""
    return any(_STATE_WORD.fullmatch(word) for word in _words(name))


def _words(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    for pattern, spelling in _SPELLINGS:
        name = re.sub(pattern, spelling, name)
    return re.findall(r"[a-z]+|[0-9]+", name)
