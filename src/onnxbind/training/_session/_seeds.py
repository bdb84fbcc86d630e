"""The seed and the step counter from which a session's dropout masks are derived."""

import numbers
import os

import attrs

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._convention import mixed


@attrs.define
class _Request:
    """The last call of `set_seed`. It is `claimed` once a session has been opened under it."""

    seed: int
    claimed: bool = False


_request: _Request | None = None


def checked_seed(seed: int) -> int:
    """`seed` as the int64 that a checkpoint stores."""
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or not -(2**63) <= int(seed) < 2**64:
        raise ValidationError(Problem("seed", "a whole number that fits 64 bits", repr(seed)))
    return (int(seed) + 2**63) % 2**64 - 2**63


def set_seed(seed: int) -> None:
    """Make dropout repeatable in the sessions that are opened from now on.

    Until one is opened, the call also restarts the masks of any open session that takes a step.
    A checkpoint keeps its seed and its count of steps, so a resumed run continues the same masks.
    """
    global _request
    _request = _Request(checked_seed(seed))


class RandomStream:
    """One key for each train step. Its place is kept in `counters`, which a checkpoint saves."""

    def __init__(self, counters: dict[str, int]) -> None:
        self._counters = counters
        self._first_step = counters.setdefault("random_step", 0)
        self._seen = _request
        if _request is not None and not (_request.claimed and "random_seed" in counters):
            self.reseed(_request.seed)
            _request.claimed = True
        elif "random_seed" not in counters:
            self.reseed(int.from_bytes(os.urandom(8)))

    def reseed(self, seed: int) -> None:
        self._counters["random_seed"] = checked_seed(seed)
        self._seen = _request

    def key(self) -> tuple[int, int]:
        """Two well-mixed numbers of 31 bits for the coming step."""
        if _request is not None and _request is not self._seen and not _request.claimed:
            self.reseed(_request.seed)
            self._counters["random_step"] = self._first_step
        bits = mixed(mixed(self._counters["random_seed"]) + self._counters["random_step"])
        return bits >> 33, bits & (2**31 - 1)

    def advance(self) -> None:
        self._counters["random_step"] += 1
