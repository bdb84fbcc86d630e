"""Whether a checkpoint fits a training graph."""

from collections.abc import Collection

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._checkpoint import TrainingState
from onnxbind.training._flat import Specs
from onnxbind.typeinfo import ElementType, TensorInfo


def check_parameters(state: TrainingState, specs: Specs, trainable: Collection[str]) -> None:
    """Raise `ValidationError` unless `state` holds the parameters that a training graph takes."""
    problems = []
    trained = set(state.trainable)
    for name, (dtype, shape) in specs.items():
        path, expected = f"checkpoint parameter {name!r}", TensorInfo(ElementType.from_dtype(dtype), shape)
        if name not in state.arrays:
            problems.append(Problem(path, str(expected), "nothing", "is this another model's checkpoint?"))
            continue
        array = state.arrays[name]
        if array.dtype != dtype or (array.shape != shape and name not in state.unshaped):
            actual = TensorInfo(ElementType.from_dtype(array.dtype), array.shape)
            problems.append(Problem(path, str(expected), str(actual)))
        elif (name in trained) != (name in trainable):
            wanted, found = "a trainable one", "a frozen one"
            if name in trained:
                wanted, found = found, wanted
            note = "the artifacts were generated with another requires_grad"
            problems.append(Problem(path, wanted, found, note))
    problems += [
        Problem(f"checkpoint parameter {name!r}", "a parameter of the training model", "an unknown name")
        for name in state.trainable
        if name not in specs
    ]
    if problems:
        raise ValidationError(problems)
