"""A session on its way to another process."""

from typing import Any, NamedTuple

from onnxbind.sessions._backends.onnxruntime._drop_in._origin import SessionOrigin
from onnxbind.sessions._backends.onnxruntime._in_force import config_entries, with_supplied_weights
from onnxbind.sessions._backends.onnxruntime._session import options_from
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings
from onnxbind.values import onnxruntime

_NOT_SHIPPED = ("optimized_model_filepath",)  # Every copy would write that file again.


class Shipment(NamedTuple):
    """`settings` are the attributes and entries of the `SessionOptions`, if the session was given one."""

    stored: StoredModel
    settings: dict[str, Any] | None
    arguments: dict[str, Any]

    def model(self) -> str | bytes:
        return self.stored.for_runtime()

    def options(self) -> Any:
        return None if self.settings is None else options_from(self.settings)


def shipped(origin: SessionOrigin) -> Shipment:
    if origin.options is None:
        return Shipment(origin.stored(), None, origin.arguments)
    members = vars(onnxruntime().SessionOptions).items()
    names = [name for name, member in members if isinstance(member, property)]
    attributes = {name: getattr(origin.options, name) for name in names if name not in _NOT_SHIPPED}
    entries = config_entries(EngineSettings(options=origin.options))
    # The options may have chosen the providers.
    arguments = origin.arguments | {"providers": origin.arguments["providers"] or origin.providers}
    return Shipment(with_supplied_weights(*origin.in_force()), attributes | entries, arguments)
