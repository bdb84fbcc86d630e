"""A session's call by position."""

import threading
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from onnxbind._util import listed, public
from onnxbind.errors import Problem, ValidationError
from onnxbind.sessions._call import Call


@public
class Plan:
    """A call of a session with fixed inputs and outputs; get one from `Session.plan`, not from here.

    `plan(a, b)` takes the values of `inputs` by position, and returns those of `outputs` as a tuple.
    `out`, `timeout` and `cancel` are as in `Session.run`. Threads may share a plan, and it can be pickled.
    """

    def __init__(self, call: Call) -> None:
        self.inputs, self.outputs = call.inputs, call.outputs
        self._call = call

    def __call__(
        self,
        *values: Any,
        out: Mapping[str, NDArray[Any]] | None = None,
        timeout: float | None = None,
        cancel: threading.Event | None = None,
    ) -> tuple[Any, ...]:
        """Run the model on a value for each of `inputs`, and give those of `outputs`."""
        names = self.inputs
        if len(values) != len(names):
            expected = f"one value for each input of the plan ({listed(names)})"
            raise ValidationError(Problem("", expected, str(len(values))))
        feeds = {names[0]: values[0]} if len(names) == 1 else dict(zip(names, values))  # noqa: B905
        if out is None and timeout is None and cancel is None:
            return tuple(self._call.run(feeds))
        return tuple(self._call.run_with(feeds, out, timeout, cancel))

    def __repr__(self) -> str:
        return f"Plan(inputs={list(self.inputs)}, outputs={list(self.outputs)})"
