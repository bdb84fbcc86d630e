"""Training in rounds, each of which starts from weights that come from outside.

The weights belong to whoever sends them. All else that a round changes is the trainer's `Progress`: its place
in the data, the place of dropout's stream, and the optimizer's state. A new trainer that takes over another's
progress computes what the other would have. A round that fails gives back both weights and progress, but
for the place in the data: a bad batch would otherwise fail every later round.
"""

import math
import zlib
from collections.abc import Mapping
from itertools import islice
from typing import NamedTuple

import attrs
import numpy as np

from onnxbind._util import listed
from onnxbind.errors import ExecutionError, OnnxBindError, Problem, ValidationError
from onnxbind.training._checkpoint import Array, SignalsHeld
from onnxbind.training._flat import is_narrow
from onnxbind.training._optim import not_negative
from onnxbind.training._session import TrainingSession, core_of
from onnxbind.training._trainer._batches import Batches, Feeds, is_empty
from onnxbind.training._trainer._best import Best
from onnxbind.training._trainer._evaluation import Evaluation
from onnxbind.training._trainer._parameters import TrainingParameters
from onnxbind.training._trainer._start import Place
from onnxbind.training._trainer._trainer import BatchLoss, Diverged, Trainer, TrainingResult, TrainingStep

_MOST_GROWTH = 1000  # Of a batch's loss within a round. A loss below 1 counts as 1.
_MOST_READ = 1024  # Batches, to choose one from a function that may never end.


def shared_weights(session: TrainingSession) -> dict[str, Array]:
    """The live trained parameters and running statistics. Of a narrow parameter, its float32 master copy."""
    core = core_of(session)
    roles = core.graphs.roles
    core.state.refresh_masters()
    names = [name for name in roles.parameters if name in roles.gradients or name in roles.statistics]
    return {name: core.arrays[name] for name in names} | _masters(session)


def assign_shared(session: TrainingSession, values: Mapping[str, Array]) -> None:
    """Set all of `shared_weights`. The caller has checked the values, and given them those types."""
    core = core_of(session)
    with core.turn(), SignalsHeld():
        core.state.assign({name: values[name].astype(core.arrays[name].dtype, copy=False) for name in values})
        for name, master in _masters(session).items():
            np.copyto(master, values[name])


def _masters(session: TrainingSession) -> dict[str, Array]:
    state = core_of(session).state
    if state.masters is None:
        return {}
    return {name: view for name, view in state.masters.views.items() if is_narrow(state.arrays[name].dtype)}


class Progress(NamedTuple):
    """What a trainer takes from one round to the next. `moments` are named as in "momentum of w"."""

    counters: dict[str, int]
    moments: dict[str, Array]


@attrs.frozen(kw_only=True)
class Round:
    """What is asked of one round. Without `epochs` or `steps`, it has the length of the trainer's settings.

    `number` counts from 1. `learning_rate` is the rate that the warm-up and the schedule scale.
    `proximal_mu` adds `mu / 2 * |w - w_received|^2` to the loss, as FedProx does.
    """

    number: int | None = None
    epochs: int | None = None
    steps: int | None = None
    learning_rate: float | None = None
    reset_optimizer: bool = False
    proximal_mu: float = 0.0


class _Seen(NamedTuple):
    batch: Feeds
    loss: float


@attrs.define
class _Trail:
    """What a round has met. A place is an epoch, and a batch within it."""

    first_place: tuple[int, int] | None = None
    last_place: tuple[int, int] | None = None
    step_batches: int = 0  # Those of the step in progress.
    whole_epochs: int = 0
    whole_epoch_labels: int = 0


class RoundTrainer(Trainer):
    """A `Trainer` for `train_round`. With `is_carried`, each new one is given the progress of the last."""

    def __init__(
        self,
        parameters: TrainingParameters,
        training: Batches | None,
        testing: Batches | None,
        *,
        is_carried: bool,
    ) -> None:
        self.can_evaluate = not is_empty(testing)
        self._can_train = not is_empty(training)
        if not self.can_evaluate:
            self._require_training_data()
            testing = None
        if training is None or not self._can_train:
            training = []
        super().__init__(parameters, training_batches=training, testing_batches=testing)
        self._trail = _Trail()
        self._given = parameters
        self._is_carried = is_carried
        self._proximal_mu = 0.0
        self._received: Mapping[str, Array] = {}
        self._peaks: list[_Seen] = []  # The round's first batch, and the one with the highest loss.

    def train_round(self, weights: Mapping[str, Array], asked: Round) -> tuple[TrainingResult, int]:
        """Train from `weights`. Also gives the number of labels in one epoch, or in all of the `steps`."""
        self._require_training_data()
        core = self._core
        epochs, steps = self._length(asked)
        self._proximal_mu = not_negative("proximal-mu", asked.proximal_mu)
        own_rate = (core.schedule, core.rate, core.is_rate_chosen)
        own = _copies(shared_weights(self._session))
        if asked.learning_rate is not None:
            not_negative("learning_rate", asked.learning_rate)
        if not (self._place.step or self._place.epoch or self._place.batch):
            self._find_place(weights, own, asked.number, epochs, steps)
        progress = self.progress()
        self._trail = _Trail()
        try:
            if epochs and self._place.batch:
                self._meet_short_epoch()  # The rest of an epoch would count as a whole one.
            assign_shared(self._session, weights)
            self._received = weights
            if asked.reset_optimizer:
                self._session.reset_optimizer()
            if asked.learning_rate is not None:
                core.schedule = attrs.evolve(self._own_schedule(), initial_lr=asked.learning_rate)
                core.is_rate_chosen = False
            result = self.run(epochs=epochs, steps=steps)
            return result, self._samples(result, epochs)
        except BaseException as error:
            self._undo(own, progress, moves_on=isinstance(error, OnnxBindError))
            raise
        finally:
            self._received = {}
            if asked.learning_rate is not None:
                core.schedule, core.rate, core.is_rate_chosen = own_rate

    def _require_training_data(self) -> None:
        if not self._can_train:
            raise ValidationError(Problem("training data", "1 or more rows", "none"))

    def _samples(self, result: TrainingResult, epochs: int | None) -> int:
        samples = result.labels
        if epochs and self._trail.whole_epochs:  # With patience, there may be fewer than were asked for.
            samples = self._trail.whole_epoch_labels // self._trail.whole_epochs
        if not samples:  # An average divides by the sum of the samples.
            actual = f"none in {self._met_batches()}"
            raise ValidationError(Problem("training data", "a label that is not ignored", actual))
        return samples

    def _undo(self, weights: Mapping[str, Array], progress: Progress, *, moves_on: bool) -> None:
        assign_shared(self._session, weights)
        self.take_over(progress)
        self._core.state.is_torn = False
        self._diverged_step = None
        self._peaks = []
        if moves_on and self._trail.last_place is not None:
            self._place.epoch, last_batch = self._trail.last_place
            self._place.batch = last_batch + 1
            self._save()  # A checkpoint may be what carries the place to the next round.

    def progress(self) -> Progress:
        """A copy, which later rounds leave alone."""
        counters = dict(self._core.state.counters)
        self._place.write(counters)
        counters["optimizer_step"] = self._session.step_count
        counters["order_seed"] = self._training.seed - self._settings.seed
        return Progress({name: int(count) for name, count in counters.items()}, _copies(self._moments()))

    def take_over(self, progress: Progress) -> None:
        """Go on from where a trainer with the same parameters and optimizer stood."""
        moments = self._moments()
        expected, actual = (
            {f"{name} {list(moment.shape)}" for name, moment in each.items()}
            for each in (moments, progress.moments)
        )
        if expected != actual:
            note = "an earlier round had another model or optimizer; start a new run"
            missing, strange = (listed(sorted(each)) for each in (expected - actual, actual - expected))
            raise ValidationError(Problem("the carried moments", missing, strange, note))
        for name, moment in moments.items():
            np.copyto(moment, progress.moments[name])
        counters = self._core.state.counters
        counters.clear()
        counters.update(progress.counters)
        self._core.need_updater("a round").progress.step = counters.pop("optimizer_step")
        self._training.seed = self._settings.seed + counters.pop("order_seed")
        self._place = Place.read(counters)
        self._best = Best.read(counters)

    def _moments(self) -> dict[str, Array]:
        kinds = self._core.need_updater("a round").optimizer.moments
        moments = self._core.state.moments
        assert moments is not None
        return {
            f"{kind} of {name}": view
            for kind, moment in zip(kinds, moments, strict=True)
            for name, view in moment.views.items()
        }

    def _length(self, asked: Round) -> tuple[int | None, int | None]:
        length = self._given
        if asked.epochs is not None or asked.steps is not None:
            length = attrs.evolve(length, epochs=asked.epochs, steps=asked.steps)  # It checks them.
        if length.steps:
            return None, length.steps
        return length.epochs or 1, None

    # A trainer that has taken no step may be the successor of others, whose rows it must not repeat.

    def _find_place(
        self,
        weights: Mapping[str, Array],
        own: Mapping[str, Array],
        number: int | None,
        epochs: int | None,
        steps: int | None,
    ) -> None:
        if number is not None:
            self._skip(number - 1, epochs, steps)
        elif not self._is_carried and not all(np.array_equal(weights[name], own[name]) for name in own):
            self._draw_place(weights, is_within_epoch=steps is not None)

    def _skip(self, rounds: int, epochs: int | None, steps: int | None) -> None:
        """Go to where so many rounds of this length would have led."""
        if not rounds:
            return
        place = self._place
        accumulation = self._settings.accumulation
        batches = self._epoch_batches(None if steps is None else rounds * steps * accumulation + 1)
        epoch_steps = math.ceil(batches / accumulation)
        place.step = rounds * (steps or epoch_steps * (epochs or 1))
        place.epoch, steps_into_epoch = divmod(place.step, epoch_steps)
        place.batch = steps_into_epoch * accumulation
        self._core.state.counters["random_step"] = place.epoch * batches + place.batch

    def _draw_place(self, weights: Mapping[str, Array], *, is_within_epoch: bool) -> None:
        """Let the weights choose the order and the masks, since only they differ from round to round."""
        mark = zlib.crc32(b"".join(array.tobytes() for array in weights.values()))
        self._training.seed += mark
        self._session.reseed(self._training.seed % 2**64)
        if is_within_epoch:  # Batches that are not shuffled have only this way to vary.
            self._place.batch = mark % self._epoch_batches(_MOST_READ)

    def _epoch_batches(self, most_read: int | None) -> int:
        known = self._training.count(by_reading=False)
        return known or sum(1 for _ in islice(self._training.epoch(0), most_read))

    # Where a round differs from a run

    def _meet_short_epoch(self) -> None:
        """A device may have less data than in the last round."""
        self._place.epoch += 1
        self._place.batch = 0

    def _evaluate(self, *, counts: bool) -> list[Evaluation]:
        settings = self._settings
        is_read = settings.patience or settings.best_path or settings.checkpoint_path
        return super()._evaluate(counts=counts) if is_read else []

    def _train_on(self, batch: Feeds) -> BatchLoss:
        trail = self._trail
        trail.last_place = (self._place.epoch, self._place.batch + trail.step_batches)
        trail.first_place = trail.first_place or trail.last_place
        trail.step_batches += 1
        try:
            loss = super()._train_on(batch)
        except Diverged:
            raise
        except ValidationError as error:
            raise error.under(f"{self._training.locate(*trail.last_place)}: ") from None
        except ExecutionError as error:
            raise ExecutionError(f"{self._training.locate(*trail.last_place)}: {error}") from error
        if loss.weight and (not self._peaks or loss.mean > self._peaks[-1].loss):
            self._peaks = [*self._peaks[:1], _Seen(batch, loss.mean)]
        return loss

    def _finish_step(self, parts: list[BatchLoss], ends_epoch: bool) -> TrainingStep:
        done = super()._finish_step(parts, ends_epoch)
        self._trail.step_batches = 0
        if ends_epoch:
            self._trail.whole_epochs += 1
            self._trail.whole_epoch_labels = self._labels
        return done

    def _diverged(self, cause: str) -> Diverged:
        where = self._met_batches()
        is_intact = all(np.isfinite(array).all() for array in shared_weights(self._session).values())
        if self._trail.step_batches and self._trail.last_place and is_intact:  # No earlier batch did it.
            where = self._training.locate(*self._trail.last_place)
        return Diverged(f"{cause}, in {where}; check the data, or lower the learning rate")

    def _met_batches(self) -> str:
        first = self._trail.first_place
        last = self._trail.last_place
        if first is None or last is None:
            return "the received weights"
        if first == last:
            return self._training.locate(*last)
        return f"batch {first[1]} of epoch {first[0]} to batch {last[1]} of epoch {last[0]}"

    def _update(self) -> None:
        if self._proximal_mu:
            gradients = self._core.gradients
            weights = shared_weights(self._session)
            for name in gradients.names():
                pull = self._proximal_mu * (weights[name] - self._received[name])
                gradients.assign(name, gradients.view(name) + pull)
        super()._update()

    def _require_finite(self) -> None:
        """Also refuses weights that are finite but ruined, as an average with them would be."""
        super()._require_finite()
        if not self._peaks or not self._is_finished():
            return
        first = self._peaks[0]
        highest = self._peaks[-1]
        self._peaks = []
        # No step has seen the last weights. And after a blow-up, dead units can give a modest loss again.
        for batch, loss in (_Seen(first.batch, self._trial_loss(first.batch)), highest):
            if not _has_blown_up(loss, first.loss):
                continue
            before = self._received_loss(batch)  # The batch may just be a hard one.
            if _has_blown_up(loss, before):
                raise self._diverged(f"the loss of a batch went from {before:.3g} to {loss:.3g}")
        for name, moment in self._moments().items():
            if not np.isfinite(moment).all():
                raise self._diverged(f"the optimizer's {name!r} is not finite")

    def _trial_loss(self, batch: Feeds) -> float:
        """The loss of a train step that is undone."""
        with self._core.state.whole_step(self._core.graphs.roles.statistics):
            return float(self._session.train_step(batch).at(0).item())

    def _received_loss(self, batch: Feeds) -> float:
        trained = _copies(shared_weights(self._session))
        assign_shared(self._session, self._received)
        loss = self._trial_loss(batch)
        assign_shared(self._session, trained)
        return loss


def _has_blown_up(loss: float, before: float) -> bool:
    return math.isnan(loss) or loss > _MOST_GROWTH * max(abs(before), 1)


def _copies(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array.copy() for name, array in arrays.items()}
