"""The node at which a model fails, where no other side can run that model."""

import re
from bisect import bisect_left

from onnxbind.comparing._locate._finding import Finding, Progress, cause_of
from onnxbind.comparing._locate._network import Network
from onnxbind.comparing._sides import Answer, Side
from onnxbind.workers import Values

_ALIKE = 0.6  # The share of their words that two reports of one failure have in common.
_NAMES = re.compile(r"""'[^']*'|"[^"]*"|\S*[/\\]\S*""")


def fails_alike(part: Answer, whole: Answer) -> bool:
    """Whether a part fails as the whole model did. It may also fail in its own way, for being cut."""
    if not part.failure or part.last.is_refusal:
        return False
    ours = _words(part.failure)
    theirs = _words(whole.failure)
    return len(ours & theirs) >= _ALIKE * min(len(ours), len(theirs))


def _words(failure: str) -> set[str]:
    return set(re.findall(r"[A-Za-z]{3,}", _NAMES.sub(" ", failure)))


def first_failing(
    side: Side, network: Network, feeds: Values, whole: Answer, progress: Progress
) -> Finding | None:
    """Bisect for the shortest start of the model that fails. The case has no expected outputs."""
    steps = network.steps

    def start_fails(count: int) -> bool:
        progress(f"looking for the failure: {count} of {len(steps)} nodes")
        piece = network.cut(steps[:count], feeds)
        return fails_alike(side.answer(side.store(piece.model), [piece.feeds]), whole)

    count = bisect_left(range(len(steps) + 1), True, lo=1, key=start_fails)
    if count > len(steps):
        return None
    last = steps[count - 1]
    piece = network.cut(network.ancestors(last), feeds)
    detail = f"the model fails here: {whole.failure}"
    return Finding(cause_of(network.results(last)[0], "fails", detail, side, network, piece), piece, {})
