"""Federated training with Flower. `FlowerClient` needs the `federated` extra."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxbind._util import StrPath
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.training import Array, Batches, Trainer, TrainingParameters, TrainingSession, core_of, state_of

try:
    from flwr.client import NumPyClient
except ImportError:
    NumPyClient = object

__all__ = ["FlowerClient", "average_metrics", "get_parameters", "set_parameters"]

_Metrics = dict[str, Any]


def _shared(session: TrainingSession) -> dict[str, Array]:
    core = core_of(session)
    roles = core.graphs.roles
    return {
        name: core.arrays[name]
        for name in roles.parameters
        if name in roles.gradients or name in roles.statistics
    }


def get_parameters(session: TrainingSession) -> list[Array]:
    """What a client sends: copies of the trained parameters and running statistics, float32 or wider."""
    return [
        array.astype(np.float64 if array.dtype == np.float64 else np.float32)
        for array in _shared(session).values()
    ]


def set_parameters(session: TrainingSession, arrays: Sequence[Array]) -> None:
    """Give a session the arrays that `get_parameters` made of another.

    An array that has the wrong shape or is not finite raises `ValidationError`, and then nothing changes.
    """
    own = _shared(session)
    if len(arrays) != len(own):
        raise ValidationError(
            Problem("update", f"{len(own)} arrays", str(len(arrays)), "is it another model's?")
        )
    values, problems = {}, []
    for (name, like), given in zip(own.items(), map(np.asarray, arrays), strict=True):
        if given.shape != like.shape or given.dtype.kind != "f":
            problems.append(
                Problem(
                    repr(name), f"floats of shape {list(like.shape)}", f"{given.dtype}{list(given.shape)}"
                )
            )
            continue
        with np.errstate(over="ignore"):
            values[name] = given.astype(like.dtype)
        if not np.isfinite(values[name]).all():
            problems.append(Problem(repr(name), f"numbers that are finite in {like.dtype}", "others"))
    if problems:
        raise ValidationError(problems).under("the update's ")
    state_of(session.checkpoint).assign(values)


class FlowerClient(NumPyClient):  # type: ignore[misc]
    """A Flower client that trains on its own data in each round. Give Flower `FlowerClient(...).to_client()`.

    The server's config may set `epochs` or `steps`, `learning_rate` and `reset_optimizer` for a round.

    Args:
        artifacts: A folder of artifacts, or a forward model. Every client needs the same.
        training_batches, testing_batches: As for `Trainer`.
        reset_optimizer: Start each round with moments of zero.
        settings: Those of `TrainingParameters`. Its `epochs` or `steps` are the length of a round.
    """

    def __init__(
        self,
        artifacts: StrPath,
        training_batches: Batches,
        testing_batches: Batches | None = None,
        *,
        reset_optimizer: bool = False,
        **settings: Any,
    ) -> None:
        if NumPyClient is object:
            raise UnsupportedError('FlowerClient needs a package: pip install "onnxbind[federated]"')
        self._settings = TrainingParameters(artifacts, **settings)
        if self._settings.schedule in ("linear", "cosine"):
            note = "it would reach 0 after the first round; send learning_rate in the server's config"
            raise ValidationError(
                Problem("schedule", "'constant' or a function", repr(self._settings.schedule), note)
            )
        self._resets = reset_optimizer
        self._trainer = Trainer(
            self._settings, training_batches=training_batches, testing_batches=testing_batches
        )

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
        set_parameters(self.session, parameters)
        if config.get("reset_optimizer", self._resets):
            self.session.reset_optimizer()
        if "learning_rate" in config:
            self.session.learning_rate = config["learning_rate"]
        length = {name: config[name] for name in ("epochs", "steps") if name in config}
        if not length:
            length = (
                {"steps": self._settings.steps}
                if self._settings.steps
                else {"epochs": self._settings.epochs or 1}
            )
        result = self._trainer.run(**length)
        metrics = {"loss": float(np.mean(result.losses)), "steps": len(result.losses)}
        return get_parameters(self.session), result.labels // length.get("epochs", 1), metrics

    def evaluate(self, parameters: Sequence[Array], config: Mapping[str, Any]) -> tuple[float, int, _Metrics]:
        """The loss on the testing data, the number of its samples, and the accuracy of a classifier."""
        set_parameters(self.session, parameters)
        found = self._trainer.evaluate()
        return found.loss, found.samples, {} if found.accuracy is None else {"accuracy": found.accuracy}


def average_metrics(results: Sequence[tuple[int, Mapping[str, Any]]]) -> _Metrics:
    """The clients' metrics, weighted by their samples. It suits a strategy's two aggregation functions."""
    pairs = defaultdict(list)
    for samples, metrics in results:
        for name, value in metrics.items():
            if samples and isinstance(value, int | float):
                pairs[name].append((value, samples))
    return {name: sum(v * n for v, n in each) / sum(n for _, n in each) for name, each in pairs.items()}
