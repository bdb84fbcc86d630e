"""One pass over the testing data."""

import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._session import TrainingSession
from onnxbind.training._trainer_batches import Feeds, sample_count
from onnxbind.values import NamedValues, coerce
from onnxbind.values._infer import describe

OnError: TypeAlias = Callable[[NamedValues, NamedValues], object]


@attrs.frozen
class Evaluation:
    """The totals of one pass over the testing data, made after `step` steps.

    `loss` is the mean over all `samples`. `accuracy` is the share of `labels` that have the highest score in
    the model's first output, or `None` when the model is no classifier. `totals` sums the numbers in the
    mappings that `on_error` returned.
    """

    step: int
    samples: int
    loss: float
    accuracy: float | None
    totals: Mapping[str, float]


def evaluate(
    session: TrainingSession, batches: Iterable[Feeds], step: int, on_error: OnError | None
) -> Evaluation:
    samples, loss, correct, labelled = 0, 0.0, 0, 0
    totals: Counter[str] = Counter()
    for batch in batches:
        outputs = session.eval_step(batch)
        feeds = _canonical(batch, session)
        size = sample_count(feeds)
        samples += size
        loss += size * float(outputs.at(0).item())
        if (hits := _hits(feeds.get("labels"), outputs)) is not None:
            correct += int(np.count_nonzero(hits))
            labelled += hits.size
        if on_error is not None and isinstance(found := on_error(feeds, outputs), Mapping):
            totals.update({name: _plain(name, value) for name, value in found.items()})
    return Evaluation(
        step, samples, loss / max(samples, 1), correct / labelled if labelled else None, dict(totals)
    )


def _canonical(batch: Feeds, session: TrainingSession) -> NamedValues:
    """A batch that the session has accepted, as the values that it ran with."""
    inputs = session.eval_signature.inputs
    named = batch if isinstance(batch, Mapping) else dict(zip(inputs, batch, strict=False))
    given = {name: info for name, info in inputs.items() if name in named}
    return NamedValues(
        {name: coerce(named[name], info) if info else named[name] for name, info in given.items()}
    )


def _hits(labels: Any, outputs: NamedValues) -> Any:
    scores = outputs.at(1) if len(outputs) > 1 else None
    if not (isinstance(labels, np.ndarray) and isinstance(scores, np.ndarray) and labels.dtype.kind == "i"):
        return None
    if scores.ndim < 2 or not scores.size or labels.shape != scores.shape[:1] + scores.shape[2:]:
        return None
    return (scores.argmax(axis=1) == labels)[labels >= 0]  # Losses ignore a negative label.


def _plain(name: str, value: Any) -> Any:
    """A numpy total would keep its narrow type, and wrap or round as it grew."""
    try:
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    except (TypeError, ValueError):
        raise ValidationError(Problem(f"on_error's {name!r}", "a number to sum", describe(value))) from None
