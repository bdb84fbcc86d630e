"""What an audit finds."""

from typing import Any, Literal

import attrs

from onnxbind._util import public
from onnxbind.errors import Problem
from onnxbind.typeinfo import Signature

_FORMAT = 1


@public
@attrs.frozen
class Untruth:
    """One way in which a signature is untrue.

    `path` is the input, output or dimension. `expected` is what the signature says, and `actual` what the
    calls showed. `note` adds the cause, and `node` names the node that shows it, if one does.
    """

    kind: Literal["pinned", "untied", "overtied", "output", "unused"]
    path: str
    expected: str
    actual: str
    note: str = ""
    node: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {Problem(self.path, self.expected, self.actual, self.note)}"


@public
@attrs.frozen
class Audit:
    """The result of `audit`.

    `observed` is the signature as the calls showed it, and `problems` lists each `Untruth`. `undecided`
    says what the calls could not tell, and `notes` what they showed that is no untruth. `calls` counts
    the calls that were made, and `working_calls` those that the result rests on.
    """

    observed: Signature
    problems: list[Untruth]
    undecided: list[str]
    notes: list[str]
    calls: int
    working_calls: int

    @property
    def ok(self) -> bool:
        """Whether `onnxbind check MODEL` exits with 0."""
        return not self.problems

    def to_json(self) -> dict[str, Any]:
        """What `onnxbind check MODEL --json` prints."""
        fields = attrs.asdict(self, filter=attrs.filters.exclude("observed"))
        return {"format": _FORMAT, "ok": self.ok, **fields, "observed": self.observed.to_json()}
