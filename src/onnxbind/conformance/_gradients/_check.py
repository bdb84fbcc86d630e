"""Running a case through the training session, and checking its outputs and its gradients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from onnx import ModelProto

from onnxbind.autodiff import DOMAIN, lower_training_operators
from onnxbind.conformance._disagreements import disagreements
from onnxbind.conformance._gradients import _models as models
from onnxbind.conformance._gradients._differences import Array, Differences, GradientVerdict, Point
from onnxbind.conformance._gradients._models import BackendUnderTest, Oracle
from onnxbind.conformance._reports import Outcome
from onnxbind.errors import ExecutionError, OnnxBindError, UnsupportedError
from onnxbind.graphs import load_model, model_nodes
from onnxbind.graphs.opsets import raise_opset
from onnxbind.sessions import BackendDied, MalformedOutputs
from onnxbind.testdata_loader import Case, DataSet
from onnxbind.training import Artifacts, TrainingSession, build_artifacts
from onnxbind.typeinfo import TensorInfo
from onnxbind.values import NamedValues

_NO_PATH = "nothing to differentiate: no floating input leads to an element of output"
_UNSETTLED = "finite differences settle nothing: the model is random, empty or ill-conditioned"
GRADIENTS_AGREE = "the gradients agree with finite differences"
WRONG_GRADIENT = "the gradient of"

_OPSET = 17
_PRECISION = 1e-4
_SLIGHT_FACTORS = (0.9993, 1.0003, 1.0011)
_NOISY = 1e-2
_WORST_FIRST = (Outcome.WRONG, Outcome.PASSED, Outcome.SKIPPED)


def run_training_case(
    case: Case,
    *,
    backend: str | None,
    providers: Sequence[Any] | None,
    threads: int | None,
    rtol: float,
    atol: float,
    bfloat16_rtol: float = 2**-6,
) -> tuple[Outcome, str]:
    """The outcome and its detail. Raises UnsupportedError for a missing rule, or a missing kernel."""
    model = load_model(case.model_path or case.model, external_data=True)
    if not models.trainable_names(model.graph.output):
        return Outcome.SKIPPED, "nothing to differentiate: no output is a tensor of 16-bit or wider floats"
    if any(node.domain == DOMAIN for node in model_nodes(model)):
        model = lower_training_operators(model)
    runtime = BackendUnderTest(backend, providers, threads)
    tolerances = {"rtol": rtol, "atol": atol, "bfloat16_rtol": bfloat16_rtol}
    with np.errstate(all="ignore"):
        results = [_Check(case, model, data_set, runtime, tolerances).run() for data_set in case.data_sets]
    outcome = min((outcome for outcome, _ in results), key=_WORST_FIRST.index)
    return outcome, "\n".join(dict.fromkeys(detail for found, detail in results if found is outcome))


class _Check:
    """One data set, with its floating inputs as parameters and a weighted sum of its outputs as the loss."""

    def __init__(
        self,
        case: Case,
        model: ModelProto,
        data_set: DataSet,
        runtime: BackendUnderTest,
        tolerances: Mapping[str, float],
    ) -> None:
        self._case, self._model, self._data_set, self._runtime = case, model, data_set, runtime
        self._tolerances, inputs = tolerances, data_set.inputs
        trainable = models.trainable_names(model.graph.input)
        self._parameters = {name: inputs[name] for name in trainable if name in inputs}
        outputs = models.trainable_names(model.graph.output)
        self._summed = [name for name in outputs if name in data_set.outputs and data_set.outputs[name].size]
        self._weight_names: dict[str, str] = {}
        self._random = np.random.default_rng(0)

    def run(self) -> tuple[Outcome, str]:
        artifacts = self._artifacts()
        if artifacts is None:
            return Outcome.SKIPPED, _NO_PATH
        runtime, expected = self._runtime, self._data_set.outputs
        try:
            with TrainingSession(
                artifacts.checkpoint,
                artifacts.training_model,
                backend=runtime.backend,
                providers=runtime.providers,
                threads=runtime.threads,
                dims="ignore",
            ) as session:
                ones = [np.ones([1] * expected[name].ndim) for name in self._summed]
                outputs = self._step(session, self._parameters, ones)
                faults = self._disagreements(outputs)
                verdict = self._judge(session, {name: outputs[name] for name in self._summed})
        except (BackendDied, MalformedOutputs):
            raise
        except OnnxBindError as error:
            # If the backend fails on the model as given too, that is its outcome; else the fault is ours.
            with runtime.open(self._model) as plain:
                faults = self._disagreements(plain.run(self._data_set.inputs))
            if not faults:
                message = f"the backend runs the model, but not its training graph: {error}"
                raise ExecutionError(message) from error
            verdict = GradientVerdict(False)
        if faults or verdict.fault:
            lines = [*faults, verdict.fault or (GRADIENTS_AGREE if verdict.settled else "")]
            return Outcome.WRONG, "\n".join(f"{self._data_set.name}: {line}" for line in lines if line)
        if not verdict.settled:
            return Outcome.SKIPPED, _UNSETTLED
        return Outcome.PASSED, ""

    def _artifacts(self) -> Artifacts | None:
        """Inputs that ONNX marks as not differentiable are trained too, where there is a rule for them."""
        model = raise_opset(self._model, _OPSET)
        ranks = {name: self._data_set.outputs[name].ndim for name in self._summed}
        while self._parameters and ranks:
            forward, self._weight_names = models.with_loss(model, self._parameters, ranks)
            try:
                return build_artifacts(
                    forward, requires_grad=list(self._parameters), loss=None, optimizer=None, keep_modes=True
                )
            except UnsupportedError:
                settings = models.settings(model)
                if settings.isdisjoint(self._parameters):
                    raise
                for name in settings:
                    self._parameters.pop(name, None)
        return None

    def _disagreements(self, outputs: NamedValues) -> list[str]:
        expected, signature = self._data_set.outputs, self._case.signature
        return disagreements(outputs, expected, signature, **self._tolerances)

    def _step(self, session: TrainingSession, point: Point, weights: Sequence[Array]) -> NamedValues:
        for name, array in point.items():
            session.checkpoint.parameters[name] = array
        feeds = {name: value for name, value in self._data_set.inputs.items() if name not in point}
        for name, array in zip(self._weight_names.values(), weights, strict=True):
            info = session.train_signature.inputs[name]
            feeds[name] = array.astype(info.element_type.dtype) if isinstance(info, TensorInfo) else array
        session.lazy_reset_grad()
        return session.train_step(feeds)

    def _judge(self, session: TrainingSession, answers: Mapping[str, Array]) -> GradientVerdict:
        oracle = models.find_oracle(self._model, self._data_set.inputs, answers, self._runtime)
        unsettled = {name for name, array in self._parameters.items() if array.size}
        if oracle is None or not unsettled:
            return GradientVerdict(False)
        with closing(oracle.session):
            for required, where, point in self._points():
                if not (required or unsettled):
                    break
                differences, weights = self._differentiate(session, oracle, point, answers)
                for name in point:
                    verdict = differences.judge(name, session.gradients[name], self._random)
                    if verdict.fault and self._is_rounding_noise(session, name, differences, weights):
                        return GradientVerdict(False)
                    if verdict.fault:
                        return GradientVerdict(True, f"{WRONG_GRADIENT} {name!r}, {where}, {verdict.fault}")
                    unsettled -= {name} if verdict.settled else set()
        return GradientVerdict(not unsettled)

    def _is_rounding_noise(
        self, session: TrainingSession, name: str, differences: Differences, weights: Sequence[Array]
    ) -> bool:
        """Whether the gradient is only what rounding left of huge terms that cancel.

        That happens in a network whose weights are all equal. A slight change of the loss's weights then
        changes the gradient wholly, where it changes any other, right or wrong, slightly.
        """
        before = session.gradients[name].astype(np.float64)
        changes = []
        for factor in _SLIGHT_FACTORS:
            self._step(session, differences.point, [array * factor for array in weights])
            changes.append(np.linalg.norm(session.gradients[name].astype(np.float64) - before))
        return bool(max(changes) > max(_NOISY, differences.precision) * np.linalg.norm(before))

    def _points(self) -> Iterator[tuple[bool, str, Point]]:
        """Cases favour round numbers, which sit on kinks and hide terms; so others are tried too."""
        random, given = self._random, self._parameters

        def nudged(x: Array) -> Array:
            x = x.astype(np.float64)
            size = abs(abs(x) + 0.05 * random.standard_normal(x.shape) * np.clip(abs(x), 0.2, 1))
            return np.asarray(np.where(x < 0, -size, size))  # The sign keeps roots and logarithms defined.

        yield True, "at the case's inputs", given
        yield True, "near the case's inputs", {name: nudged(x).astype(x.dtype) for name, x in given.items()}
        drawn = {name: np.asarray(random.uniform(0.25, 0.75, x.shape), x.dtype) for name, x in given.items()}
        yield False, "at random inputs", drawn

    def _differentiate(
        self, session: TrainingSession, oracle: Oracle, point: Point, answers: Mapping[str, Array]
    ) -> tuple[Differences, list[Array]]:
        """Take a train step at `point`, with random weights for the outputs that are finite there."""
        centre = oracle.arrays(point)
        weights = []
        for array, answer in zip(centre, answers.values(), strict=True):
            drawn = self._random.standard_normal(array.shape, np.float32)
            weights.append(np.where(np.isfinite(array.astype(answer.dtype)), drawn, 0))
        self._step(session, point, weights)
        precision = max(_PRECISION, 8 * models.coarsest_epsilon(self._model))
        flat = models.flattened(centre), models.flattened(weights)
        return Differences(oracle, oracle.dtype, point, *flat, precision), weights
