"""The names under which optimizers are chosen and stored."""

from collections.abc import Iterator
from typing import Any

from onnxbind.errors import Problem, ValidationError
from onnxbind.training._optim._adamw import AdamW
from onnxbind.training._optim._optimizer import Optimizer
from onnxbind.training._optim._sgd import SGD

OPTIMIZERS: dict[str, type[Optimizer]] = {"adamw": AdamW, "sgd": SGD}


def resolve_optimizer(choice: str | Optimizer) -> Optimizer:
    if isinstance(choice, Optimizer):
        return choice
    if isinstance(choice, str) and choice in OPTIMIZERS:
        return OPTIMIZERS[choice]()
    expected = f"{', '.join(map(repr, OPTIMIZERS))} or an Optimizer"
    raise ValidationError(Problem("optimizer", expected, repr(choice)))


def foreign_name(optimizer: Optimizer) -> str | None:
    """The name of a third party's class; None if the optimizer takes the step of one of ours."""
    if any(type(optimizer).step is ours.step for ours in OPTIMIZERS.values()):
        return None
    return type(optimizer).__name__


def stored_name(optimizer: Optimizer) -> str:
    own = (name for name, ours in OPTIMIZERS.items() if isinstance(optimizer, ours))
    return foreign_name(optimizer) or next(own)


def class_named(name: str) -> type[Optimizer] | None:
    """The class of a `stored_name`, among those that are imported: a file never causes an import."""
    if name in OPTIMIZERS:
        return OPTIMIZERS[name]
    found = [kind for kind in _subclasses(Optimizer) if kind.__name__ == name]
    return found[-1] if found else None  # attrs replaces a class, and so does running a cell again.


def _subclasses(kind: type) -> Iterator[type[Optimizer]]:
    subclasses: list[Any] = kind.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)
