"""Moving a checkpoint's parameters and optimizer state into the flat memory that sessions work on."""

from collections.abc import Collection
from weakref import WeakKeyDictionary

import numpy as np

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._checkpoint import Checkpoint
from onnxbind.training._checkpoint_format import Array, OptimizerState
from onnxbind.training._flat import FlatArrays, Specs
from onnxbind.training._optimizers import AdamW, Optimizer
from onnxbind.typeinfo import ElementType, TensorInfo

# Sessions that share a checkpoint share this memory, so that none is left bound to a stale copy.
_weights: WeakKeyDictionary[Checkpoint, FlatArrays] = WeakKeyDictionary()
_moments: WeakKeyDictionary[OptimizerState, list[FlatArrays]] = WeakKeyDictionary()


def check_parameters(checkpoint: Checkpoint, specs: Specs, trainable: Collection[str]) -> None:
    """Raise `ValidationError` unless `checkpoint` holds the parameters that a training graph takes."""
    parameters, problems = checkpoint.parameters, []
    trained = set(checkpoint.trainable)
    for name, (dtype, shape) in specs.items():
        path, expected = f"checkpoint parameter {name!r}", TensorInfo(ElementType.from_dtype(dtype), shape)
        if name not in parameters:
            problems.append(Problem(path, str(expected), "nothing", "is this another model's checkpoint?"))
            continue
        array = parameters._arrays[name]
        if array.dtype != dtype or (array.shape != shape and name not in parameters._unshaped):
            actual = TensorInfo(ElementType.from_dtype(array.dtype), array.shape)
            problems.append(Problem(path, str(expected), str(actual)))
        elif (name in trained) != (name in trainable):
            roles = ("a trainable one", "a frozen one")
            note = "the artifacts were generated with another requires_grad"
            problems.append(Problem(path, roles[name in trained], roles[name in trainable], note))
    problems += [
        Problem(f"checkpoint parameter {name!r}", "a parameter of the training model", "an unknown name")
        for name in checkpoint.trainable
        if name not in specs
    ]
    if problems:
        raise ValidationError(problems)


def trainable_specs(checkpoint: Checkpoint, specs: Specs) -> Specs:
    return {name: specs[name] for name in checkpoint.trainable}


def bind_parameters(checkpoint: Checkpoint, specs: Specs) -> FlatArrays:
    """The trainable parameters, flat. Afterwards no array of `specs` in the checkpoint moves again."""
    parameters = checkpoint.parameters
    if checkpoint not in _weights:
        weights = _weights[checkpoint] = FlatArrays(trainable_specs(checkpoint, specs))
        for name, view in weights.views.items():
            parameters._adopt(name, view)
    for name in parameters._unshaped & specs.keys():
        dtype, shape = specs[name]
        parameters._adopt(name, np.zeros(shape, dtype))
    return _weights[checkpoint]


def bind_moments(
    checkpoint: Checkpoint, specs: Specs, settings: Optimizer
) -> tuple[OptimizerState, list[FlatArrays]]:
    """The checkpoint's optimizer state, made if it has none, and its moments laid out like the weights."""
    specs = trainable_specs(checkpoint, specs)
    count = 2 if isinstance(settings, AdamW) else 1  # 1.19 keeps one for SGD, even without momentum.
    state = checkpoint._optimizer
    if state is None or (state.step == 0 and any(len(kept) != count for kept in state.moments.values())):
        state = OptimizerState(0, settings.learning_rate, {})
    else:
        _check_moments(state, specs, count, type(settings).__name__)
    if state not in _moments:
        moments = _moments[state] = [FlatArrays(specs, working=True) for _ in range(count)]
        for name in specs:
            views = [moment.views[name] for moment in moments]
            for view, saved in zip(views, state.moments.get(name, ()), strict=False):
                np.copyto(view, saved, casting="unsafe")
            state.moments[name] = views
    checkpoint._optimizer = state
    return state, _moments[state]


def _check_moments(state: OptimizerState, specs: Specs, count: int, optimizer: str) -> None:
    for name, (_, shape) in specs.items():
        saved = state.moments.get(name, [])
        if len(saved) != count or not all(_fits(moment, shape) for moment in saved):
            raise ValidationError(
                Problem(
                    f"optimizer state of {name!r}",
                    f"{optimizer}'s {count} moment(s) of shape {list(shape)}",
                    f"{len(saved)} of shape {[list(moment.shape) for moment in saved]}",
                    "to change optimizer, save the checkpoint with optimizer_state=False",
                )
            )


def _fits(moment: Array, shape: tuple[int, ...]) -> bool:
    return moment.shape == shape and ElementType.from_dtype(moment.dtype).is_floating
