"""How a node answers Flower's messages. Importing this needs Flower."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from flwr.app import Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from onnxbind._util import listed
from onnxbind.errors import OnnxBindError, Problem, ValidationError
from onnxbind.federated._client import FlowerClient
from onnxbind.federated._flower import from_record, to_record
from onnxbind.federated._weights import keys_in_order
from onnxbind.training import Array

# The new weights if there are any, the number of samples, and the metrics.
_Answer: TypeAlias = tuple[list[Array] | None, int, dict[str, Any]]
_Work: TypeAlias = Callable[[FlowerClient, list[Array], Mapping[str, Any]], _Answer]

# What the strategies of `flwr.server.strategy` send. They expect Flower's own translation in reply.
_OLDER_RECORDS = ("fitins.config", "evaluateins.config")
_OLDER_TYPES = ("get_parameters", "get_properties")


class NodeApp(ClientApp):  # type: ignore[misc]
    """Makes a client for each message. It holds nothing of a node, so one app can serve many."""

    def __init__(
        self, client_of: Callable[[Context], FlowerClient], weighted_by_key: str, mods: list[Any]
    ) -> None:
        super().__init__()
        self._client_of = client_of
        self._weighted_by_key = weighted_by_key
        self._older = ClientApp(client_fn=lambda context: client_of(context).to_client())
        # The mods that clip or add noise fail on a reply without arrays, such as that to an evaluation.
        self.train(mods=mods)(partial(self._reply, _train))
        self.evaluate()(partial(self._reply, _evaluate))

    def __call__(self, message: Message, context: Context) -> Message:
        try:
            if message.metadata.message_type in _OLDER_TYPES:
                return self._older(message, context)
            return super().__call__(message, context)
        except OnnxBindError as error:  # Outside the mods, since some fail on a reply that is an error.
            reason = f"{type(error).__name__}: {error}"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)

    def _reply(self, work: _Work, message: Message, context: Context) -> Message:
        if any(key in message.content for key in _OLDER_RECORDS):
            return self._older(message, context)
        return Message(self._content(work, message.content, context), reply_to=message)

    def _content(self, work: _Work, asked: RecordDict, context: Context) -> RecordDict:
        arrays_key = _key_of(asked.array_records, "arrays", "ArrayRecord")
        received = from_record(asked[arrays_key])
        config = {}
        if asked.config_records:
            config = asked[_key_of(asked.config_records, "config", "ConfigRecord")]
        client = self._client_of(context)
        with client.session:
            keys = keys_in_order(client.session, received)
            weights, samples, metrics = work(client, [received[key] for key in keys], config)
        content = RecordDict({"metrics": MetricRecord({**metrics, self._weighted_by_key: samples})})
        if weights is not None:
            trained = dict(zip(keys, weights, strict=True))
            # QFedAvg and the clipping mods pair the arrays by their order.
            content[arrays_key] = to_record({key: trained[key] for key in received})
        return content


def _key_of(records: Mapping[str, Any], usual: str, kind: str) -> str:
    if usual in records:
        return usual
    if len(records) != 1:
        raise ValidationError(Problem("message", f"one {kind}, or one named {usual!r}", listed(records)))
    return next(iter(records))


def _train(client: FlowerClient, weights: list[Array], config: Mapping[str, Any]) -> _Answer:
    weights, samples, metrics = client.fit(weights, config)
    return weights, samples, {"train_loss": metrics["loss"], "steps": metrics["steps"]}


def _evaluate(client: FlowerClient, weights: list[Array], config: Mapping[str, Any]) -> _Answer:
    loss, samples, metrics = client.evaluate(weights, config)
    return None, samples, {"loss": loss, **metrics}
