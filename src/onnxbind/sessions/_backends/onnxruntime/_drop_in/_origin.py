"""What a session was opened from, which its signature, its pickle and the C library need later."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from onnxbind._util import HeldFile
from onnxbind.errors import FormatError, OnnxBindError, UnsupportedError

if TYPE_CHECKING:
    from onnxbind.sessions._model import StoredModel
    from onnxbind.sessions._settings import EngineSettings


class SessionOrigin:
    """onnxruntime decides whether a model loads. One that our own reader refuses only lacks what needs that.

    Attributes:
        arguments: The keywords of the session's constructor, after its options.
        options: The session's own copy of the `SessionOptions`, if it was given one. The caller's may change.
        runtime_attributes: The names of the attributes that onnxruntime's constructor has set.
    """

    def __init__(self, source: Any, options: Any, arguments: dict[str, Any]) -> None:
        self.source = source
        self.arguments = arguments
        self.providers: list[str] = []
        self.runtime_attributes: set[str] = set()
        self._callers_options = options
        self.options: Any = None
        self._file: HeldFile | None = None
        self._stored: StoredModel | OnnxBindError | None = None

    def with_providers(self, providers: Any, provider_options: Any) -> "SessionOrigin":
        arguments = {"providers": providers, "provider_options": provider_options}
        return SessionOrigin(self.source, self._callers_options, arguments)

    @contextmanager
    def loading(self, session: Any, attributes: dict[str, Any]) -> Iterator[None]:
        """Note what the block has loaded into `session`, which has onnxruntime's own methods."""
        earlier = dict(attributes)
        if isinstance(self.source, str | os.PathLike) and os.path.isfile(self.source):
            with suppress(OSError, FormatError):
                self._file = HeldFile(self.source, copied=False)
        try:
            yield
        except Exception as error:
            from onnxbind.sessions._backends.onnxruntime._drop_in._errors import raise_load_error

            raise_load_error(error, self.source)
        kept = {name for name, value in earlier.items() if attributes.get(name) is value}
        self.runtime_attributes |= attributes.keys() - kept
        self.providers = list(session.get_providers())
        if self._callers_options is not None:
            self.options = session.get_session_options()
        if self._file is not None and not self._file.is_in_place():
            self._file = None
        if self._file is not None and _may_change(self._file):
            with suppress(OnnxBindError):
                self.stored()

    def in_force(self) -> "tuple[StoredModel, EngineSettings]":
        """What another session needs to compute the same."""
        from onnxbind.sessions._settings import EngineSettings

        stored = self.stored()
        settings = EngineSettings({name: {} for name in self.providers}, options=self.options)
        if self.options is not None and (stored.folder is not None or stored.missing_data is not None):
            _refuse_external_weights(stored, settings, EngineSettings(options=self._callers_options))
        return stored, settings

    def stored(self) -> "StoredModel":
        if self._stored is None:
            try:
                self._stored = self._read()
            except OnnxBindError as error:
                self._stored = error.with_traceback(None)
        if isinstance(self._stored, OnnxBindError):
            raise type(self._stored)(*self._stored.args)
        return self._stored

    def _read(self) -> "StoredModel":
        from onnxbind.sessions._backends.onnxruntime._engine import OrtEngine
        from onnxbind.sessions._model import StoredModel
        from onnxbind.sessions._settings import EngineSettings

        source = self.source if isinstance(self.source, bytes) else self._file
        if source is None:
            raise FormatError(
                f"{os.fspath(self.source)}: it is no file, or changed while it was being opened"
            )
        return StoredModel.with_data_from(
            source, OrtEngine.supplied_data(EngineSettings(options=self.options))
        )


def _refuse_external_weights(stored: "StoredModel", own: "EngineSettings", callers: "EngineSettings") -> None:
    """A session's options let go of the external data that they supply, and the caller's may change."""
    from onnxbind.sessions._backends.onnxruntime._in_force import supplied_weights

    def supplied(settings: "EngineSettings") -> dict[str, bytes]:
        return {name: array.tobytes() for name, array in supplied_weights(stored, settings).items()}

    if stored.missing_data is not None or supplied(own) != supplied(callers):
        raise UnsupportedError(
            "the session's weights cannot be told: its SessionOptions supplies external data, or has been"
            " given other weights since; keep that data in the model's files"
        )


def _may_change(file: HeldFile) -> bool:
    """Whether reading the model has to be done now: it is not in memory, or may have data files."""
    return not file.is_in_memory or b"location" in file.read()
