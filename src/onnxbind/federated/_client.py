"""A client that trains in rounds, and keeps its progress in Flower's context."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from onnxbind._util import StrPath, public, shortened
from onnxbind.errors import Problem, ValidationError
from onnxbind.federated._flower import from_record, need_flower, to_record
from onnxbind.federated._weights import checked, get_parameters, set_parameters
from onnxbind.training import (
    Array,
    Batches,
    Progress,
    Round,
    RoundTrainer,
    TrainingParameters,
    TrainingSession,
)

try:
    from flwr.client import NumPyClient
except ImportError:
    NumPyClient = object

_Metrics = dict[str, Any]

# Our records in `context.state`.
_COUNTERS = "onnxbind.counters"
_MOMENTS = "onnxbind.moments"


@public
class FlowerClient(NumPyClient):  # type: ignore[misc]
    """A client for the strategies of `flwr.server.strategy`. Give Flower `FlowerClient(...).to_client()`.

    The server's config may set `epochs` or `steps`, `learning_rate` and `reset_optimizer` for a round.
    A round that fails or diverges raises. The client keeps its weights and moments, and its next round
    starts after the batches that this one has met.

    Args:
        artifacts: A folder of artifacts, or a forward model. Every client needs the same.
        training_batches, testing_batches: As for `Trainer`. One of the two may be `None` or empty.
        context: The `Context` that a `client_fn` gets. Its state then carries the place in the data and the
            optimizer's moments to the client of the next round.
        reset_optimizer: Start each round with moments of zero.
        settings: Those of `TrainingParameters`. Its `epochs` or `steps` are the length of a round.
    """

    def __init__(
        self,
        artifacts: StrPath,
        training_batches: Batches | None,
        testing_batches: Batches | None = None,
        *,
        context: Any = None,
        reset_optimizer: bool = False,
        **settings: Any,
    ) -> None:
        need_flower("FlowerClient")
        parameters = checked_settings(artifacts, reset_optimizer, settings)
        if context is not None and not hasattr(context, "state"):
            raise ValidationError(Problem("context", "Flower's Context", type(context).__name__))
        self._context = context
        self._resets = reset_optimizer
        self._trainer = RoundTrainer(
            parameters, training_batches, testing_batches, is_carried=context is not None
        )
        if context is not None and _COUNTERS in context.state:
            state = context.state
            self._trainer.take_over(Progress(dict(state[_COUNTERS]), from_record(state[_MOMENTS])))

    @property
    def session(self) -> TrainingSession:
        """The session that is trained."""
        return self._trainer.session

    def get_parameters(self, config: Mapping[str, Any]) -> list[Array]:
        """The parameters that are shared."""
        return get_parameters(self.session)

    def fit(
        self, parameters: Sequence[Array], config: Mapping[str, Any]
    ) -> tuple[list[Array], int, _Metrics]:
        """One round. Gives the new parameters, the number of samples, and the mean training loss."""
        asked = _round_of(config, self._resets)
        weights = checked(self.session, parameters)
        try:
            result, samples = self._trainer.train_round(weights, asked)
        finally:  # A round that fails moves on in the data too.
            self._carry_progress()
        metrics = {"loss": float(np.mean(result.losses)), "steps": len(result.losses)}
        return get_parameters(self.session), samples, metrics

    def evaluate(self, parameters: Sequence[Array], config: Mapping[str, Any]) -> tuple[float, int, _Metrics]:
        """The loss on the testing data, the number of its samples, and the accuracy of a classifier."""
        if not self._trainer.can_evaluate:
            note = "this client has no testing data; give it some, or the strategy fraction_evaluate=0"
            raise ValidationError(Problem("testing_batches", "data", "None", note))
        set_parameters(self.session, parameters)
        found = self._trainer.evaluate()
        if not math.isfinite(found.loss):
            note = "check the testing data and the weights"
            raise ValidationError(Problem("evaluation", "a finite loss", str(found.loss), note))
        return found.loss, found.samples, {} if found.accuracy is None else {"accuracy": found.accuracy}

    def _carry_progress(self) -> None:
        from flwr.app import ConfigRecord

        if self._context is not None:
            counters, moments = self._trainer.progress()
            self._context.state.update({_COUNTERS: ConfigRecord(counters), _MOMENTS: to_record(moments)})


def checked_settings(
    artifacts: StrPath, reset_optimizer: bool, settings: Mapping[str, Any]
) -> TrainingParameters:
    _checked_reset(reset_optimizer)
    parameters = TrainingParameters(artifacts, **settings)
    if parameters.schedule in ("linear", "cosine"):
        note = "it would reach 0 after the first round; send learning_rate in the server's config"
        actual = repr(parameters.schedule)
        raise ValidationError(Problem("schedule", "'constant' or a function", actual, note))
    return parameters


def _checked_reset(value: Any) -> bool:
    if value not in (True, False):
        raise ValidationError(Problem("reset_optimizer", "True or False", shortened(repr(value))))
    return bool(value)


def _round_of(config: Mapping[str, Any], resets: bool) -> Round:
    """Flower's own keys have a hyphen in the Message API, and an underscore in the older strategies."""
    number = config.get("server-round", config.get("server_round"))
    return Round(
        number=int(number) if isinstance(number, Integral) and int(number) > 0 else None,
        epochs=config.get("epochs"),
        steps=config.get("steps"),
        learning_rate=config.get("learning_rate"),
        reset_optimizer=_checked_reset(config.get("reset_optimizer", resets)),
        proximal_mu=config.get("proximal-mu", config.get("proximal_mu", 0.0)),
    )


def average_metrics(results: Sequence[tuple[int, Mapping[str, Any]]]) -> _Metrics:
    """The clients' metrics, weighted by their samples. It suits the strategies of `flwr.server.strategy`."""
    pairs = defaultdict(list)
    for samples, metrics in results:
        for name, value in metrics.items():
            if samples and isinstance(value, int | float):
                pairs[name].append((value, samples))
    return {name: sum(v * n for v, n in each) / sum(n for _, n in each) for name, each in pairs.items()}
