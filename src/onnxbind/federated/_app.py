"""`client_app`, and what its `load_data` may give."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from onnxbind._util import StrPath
from onnxbind.errors import Problem, ValidationError
from onnxbind.federated._client import FlowerClient, checked_settings
from onnxbind.federated._flower import need_flower
from onnxbind.training import Batches

_Data: TypeAlias = Batches | tuple[Batches | None, Batches | None]


def client_app(
    artifacts: StrPath,
    load_data: Callable[[Any], _Data],
    *,
    reset_optimizer: bool = False,
    weighted_by_key: str = "num-examples",
    mods: Sequence[Any] = (),
    **settings: Any,
) -> Any:
    """A Flower `ClientApp` that trains and evaluates on each node's own data.

    The node's `context.state` carries its place in the data and the optimizer's moments between rounds.
    A round that is refused or diverges is answered with an error, and leaves the moments as they were.

    Args:
        artifacts: A folder of artifacts, or a forward model. Every node needs the same.
        load_data: Gets the node's `Context` for each message. It gives the training data, or the tuple
            `(training, testing)`, each in any form that `Trainer` takes. One of the two may be `None`.
        reset_optimizer, settings: As for `FlowerClient`, but without the paths that a run writes.
        weighted_by_key: The metric that holds the number of samples. It must be the strategy's.
        mods: Flower's mods, such as `fixedclipping_mod`. They wrap training only.
    """
    need_flower("client_app")
    from onnxbind.federated._messages import NodeApp

    if not callable(load_data):
        raise ValidationError(Problem("load_data", "a function of a Context", type(load_data).__name__))
    checked_settings(artifacts, reset_optimizer, settings)
    for name in ("checkpoint_path", "best_path", "export_path", "bundle_path"):
        if settings.get(name) is not None:
            note = "the nodes of a machine would share it; each has its context, and the server exports"
            raise ValidationError(Problem(name, "None", repr(settings[name]), note))

    def client_of(context: Any) -> FlowerClient:
        training, testing = _split(load_data(context))
        return FlowerClient(
            artifacts, training, testing, context=context, reset_optimizer=reset_optimizer, **settings
        )

    return NodeApp(client_of, weighted_by_key, list(mods))


def _split(data: Any) -> tuple[Batches | None, Batches | None]:
    """A tuple is always the pair. A list of two could be the pair or two batches, so it is refused."""
    expected = "training data, or the tuple (training, testing)"
    if isinstance(data, list) and len(data) == 2:
        note = "make a pair a tuple, and give two training batches as (batches, None)"
        raise ValidationError(Problem("load_data's result", expected, "a list of 2", note))
    if not isinstance(data, tuple):
        return data, None
    if len(data) != 2:
        note = "give batches as a list"
        raise ValidationError(Problem("load_data's result", expected, f"a tuple of {len(data)}", note))
    return data
