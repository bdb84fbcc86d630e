"""What an audit finds."""

from typing import Any, Literal, TypeAlias

import attrs

from onnxbind._util import and_more, public
from onnxbind.errors import Problem
from onnxbind.typeinfo import Signature

Kind: TypeAlias = Literal["pinned", "bounded", "untied", "overtied", "output", "unused", "mixed", "fails"]

_FORMAT = 1


@public
@attrs.frozen
class Untruth:
    """One way in which a signature is untrue.

    `path` is the input, output or dimension. `expected` is what the signature says, and `actual` what the
    calls showed. `note` adds the cause, and `node` names the node that shows it, if one does. `others` are
    further inputs, outputs or dimensions of which the same is true.
    """

    kind: Kind
    path: str
    expected: str
    actual: str
    note: str = ""
    node: str | None = None
    others: tuple[str, ...] = ()

    def __str__(self) -> str:
        path = self.path + and_more(len(self.others))
        return f"{self.kind}: {Problem(path, self.expected, self.actual, self.note)}"


@public
@attrs.frozen
class Audit:
    """The result of `audit`.

    `observed` is the signature as the calls showed it, and `problems` lists each `Untruth`. `undecided`
    says what the calls could not tell, and `notes` what they showed that is no untruth. `calls` counts
    the calls that were made, and `working_calls` those that the result rests on. `ignored` has the text of
    each problem and undecided question that `ignore` accepted.
    """

    observed: Signature
    problems: list[Untruth]
    undecided: list[str]
    notes: list[str]
    calls: int
    working_calls: int
    ignored: list[str] = attrs.field(factory=list)

    @property
    def ok(self) -> bool:
        """Whether `onnxbind check MODEL` exits with 0: there is no problem, and nothing is undecided."""
        return not self.problems and not self.undecided

    def to_json(self) -> dict[str, Any]:
        """What `onnxbind check MODEL --json` prints."""
        fields = attrs.asdict(self, filter=attrs.filters.exclude("observed"))
        return {"format": _FORMAT, "ok": self.ok, **fields, "observed": self.observed.to_json()}
