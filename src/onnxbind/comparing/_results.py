"""What a comparison finds."""

import math
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs

from onnxbind._util import public

_FORMAT = 1

Verdict: TypeAlias = Literal["same", "rounding", "undecided", "different"]
CauseKind: TypeAlias = Literal["wrong", "fused", "magnifies", "changed", "non_finite", "random", "fails"]


@public
@attrs.frozen(kw_only=True)
class OutputDifference:
    """How one output of the tested side differs from the trusted side's, over all calls.

    The figures cover the numbers that are finite on both sides, and are None where they have no meaning.
    `problem` says what no figure can: another shape, other keys or strings, NaN on one side only.
    `percentiles` maps "50", "90" and "99" to the absolute error. `top_class` is the share of rows whose
    largest element is the same. `passing_tolerance` is the smallest value that passes as both `rtol` and
    `atol`. Each element has a tolerance of its own; `rtol` and `atol` are one that gives the same verdict.
    `histogram` counts the errors, as pairs of an upper bound and the number of elements up to it.
    """

    name: str
    verdict: Verdict
    problem: str = ""
    elements: int = 0
    max_abs: float | None = None
    max_rel: float | None = None
    cosine: float | None = None
    percentiles: dict[str, float] = attrs.field(factory=dict, hash=False)
    top_class: float | None = None
    passing_tolerance: float | None = None
    rtol: float = 0.0
    atol: float = 0.0
    histogram: tuple[tuple[float, int], ...] = ()


@public
@attrs.frozen(kw_only=True)
class Cause:
    """The first node at fault, and the `value` of it that shows the fault.

    `kind` says how it is at fault, and `detail` says the same in a sentence. `nodes` names the nodes of
    the smallest case that shows it. `side` is "a" or "b". A node without a name goes by its first output.
    """

    node: str
    op_type: str
    value: str
    kind: CauseKind
    detail: str
    nodes: tuple[str, ...] = ()
    side: Literal["a", "b"] = "a"


@public
@attrs.frozen(kw_only=True)
class Layer:
    """A value of model A that model B also has, there under the name `matches`.

    `error` is the length of their difference over the length of B's value. `own_error` is the same when
    the step that computes it is given B's inputs: the part that this step adds.
    """

    node: str
    op_type: str
    value: str
    matches: str
    max_abs: float | None
    cosine: float | None
    error: float | None
    own_error: float | None


@public
@attrs.frozen(kw_only=True)
class Comparison:
    """The result of `compare_models`.

    `a` and `b` describe the sides. `made_up` counts the calls, and is 0 if the inputs were given.
    `boundary` says what A no longer takes or gives as B does, and `doubts` why the calls allow no pass.
    `random` lists those of "a" and "b" that disagree with themselves.
    `failure` says how one side failed where the other ran. `loads` counts how often the tested side
    loaded a model or a part of one. `saved` is the folder of the case, if one was written.
    """

    verdict: Verdict
    a: str
    b: str
    outputs: tuple[OutputDifference, ...] = ()
    made_up: int = 0
    boundary: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    cause: Cause | None = None
    layers: tuple[Layer, ...] = ()
    random: tuple[str, ...] = ()
    failure: str = ""
    notes: tuple[str, ...] = ()
    loads: int = 1
    saved: Path | None = None

    def to_json(self) -> dict[str, Any]:
        """What `onnxbind compare --json` prints."""
        return {"format": _FORMAT, **_plain(attrs.asdict(self))}


def _plain(item: Any) -> Any:
    match item:
        case dict():
            return {key: _plain(value) for key, value in item.items()}
        case list() | tuple():
            return [_plain(value) for value in item]
        case float() if not math.isfinite(item):
            return None
        case Path():
            return str(item)
    return item
