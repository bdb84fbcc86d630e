"""The rule that is found for an axis, given which of its sizes work."""

import pytest

from onnxbind.auditing._axis import VariedAxis
from onnxbind.auditing._constants import Constant
from onnxbind.auditing._extents import Extent, extent_of
from onnxbind.typeinfo import Signature, parse
from onnxbind.workers import Reply, Space, Trials


def explored(works, start, constant=100):
    """The extent, and every size that was called."""
    sizes = []

    def run(feeds):
        sizes.append(len(feeds["x"]))
        return Reply() if works(sizes[-1]) else Reply(failure="no")

    trials = Trials(Space(Signature({"x": parse("bool[n]")}, {})), run, real={})
    assert trials.at({"n": start}).works
    return extent_of(VariedAxis(trials, "n", {"n": start}, {}), [Constant(constant, 1, "", "Slice")]), sizes


RULES = {
    "any": (lambda n: True, [1, 2, 50], Extent()),
    "not one": (lambda n: n > 1, [2, 50], Extent(1, 2)),
    "between": (lambda n: 10 <= n <= 77, [10, 40, 77], Extent(1, 10, 77)),
    "up to three": (lambda n: n <= 3, [2, 3], Extent(1, None, 3)),
    "broadcast below the lowest": (lambda n: n == 1 or n >= 9, [9], Extent()),
    "even": (lambda n: n % 2 == 0, [2, 64], Extent(2)),
    "multiple": (lambda n: n % 32 == 0, [32, 96, 640], Extent(32)),
    "prime multiple": (lambda n: n % 37 == 0, [37, 74], Extent(37)),
    "just below multiples": (lambda n: n <= 4 or -n % 32 < 4, [2, 30, 64], Extent(32)),
    "half below multiples": (lambda n: -n % 8 < 4, [5, 8, 16], Extent(8)),
    "multiple between": (lambda n: n % 16 == 0 and 48 <= n <= 320, [48, 64, 320], Extent(16, 48, 320)),
    "chunks once long": (lambda n: n <= 64 or n % 64 == 0, [2], Extent(64)),
    "half above multiples": (lambda n: n % 32 < 16 and n > 16, [32], Extent(32)),
    "just above multiples": (lambda n: n % 32 < 4, [2, 32, 224], Extent(32)),
    "odd": (lambda n: n % 2 == 1 and n < 20, [5], None),
    "one size": (lambda n: n == 6, [6], None),
    "one size or broadcast": (lambda n: n in (1, 2), [2], None),
}


@pytest.mark.parametrize(
    ("name", "start"), [(name, start) for name, (_, starts, _) in RULES.items() for start in starts]
)
def test_the_rule_is_found_from_any_start(name, start):
    works, _, expected = RULES[name]
    assert explored(works, start)[0] == expected


def test_a_bound_is_found_in_few_calls():
    extent, sizes = explored(lambda n: n <= 3000, 2, constant=3000)
    assert extent.highest == 3000
    assert len(sizes) < 35
    assert max(sizes) < 10000


def test_a_bound_on_frames_is_found_at_its_multiple():
    assert explored(lambda n: n % 64 == 0 and n <= 6400, 64)[0] == Extent(64, None, 6400)


@pytest.mark.parametrize(("size", "nearest"), [(8, 16), (16, 16), (17, 24), (32, 32), (40, 32)])
def test_an_extent_allows_only_the_sizes_that_are_their_own_nearest(size, nearest):
    extent = Extent(8, 16, 32)
    assert extent.nearest(size) == nearest
    assert extent.allows(size) == (size == nearest)
