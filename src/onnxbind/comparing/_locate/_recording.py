"""Every value that one side computes in a call."""

from collections.abc import Sequence
from typing import Any

from onnxbind.comparing._locate._network import Network
from onnxbind.comparing._sides import Side, Values
from onnxbind.errors import OnnxBindError


class NotRecorded(OnnxBindError):
    """A side that ran the model does not run it with its inner values as outputs."""


def record(side: Side, network: Network, calls: Sequence[Values]) -> list[dict[str, Any]]:
    """For each call, its feeds and every tensor that the model computes from them."""
    whole = network.cut(range(len(network.nodes)), calls[0], exposed=network.tensors)
    feeds = [{name: call.get(name) for name in whole.feeds} for call in calls]
    answer = side.run(side.store(whole.model), feeds)
    if answer.error is not None:
        raise NotRecorded(f"{side.letter.upper()} cannot give the model's inner values: {answer.failure}")
    return [{**call, **outputs} for call, outputs in zip(calls, answer.outputs, strict=True)]
