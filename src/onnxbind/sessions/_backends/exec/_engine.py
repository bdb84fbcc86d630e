"""A program in any language, as a backend. Values travel as ONNX's protobuf files."""

import json
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from onnxbind.errors import FormatError, Problem, ValidationError
from onnxbind.sessions._backends.exec._program import Program
from onnxbind.sessions._cancellation import Stop
from onnxbind.sessions._engine import Engine, MalformedOutputs, ResolvedBackend, Route
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings, device_of, keywords_of
from onnxbind.typeinfo import TensorInfo, TypeInfo
from onnxbind.values import load, save

_programs: dict[tuple[str, str, int], Program] = {}
_starting = threading.Lock()


def backend(command: str) -> ResolvedBackend:
    """One process serves every session of the same command, started from the same folder."""
    key = (command, os.getcwd(), os.getpid())  # A forked child must not talk over its parent's pipes.
    with _starting:
        if key not in _programs:
            _programs[key] = Program(command)
    program = _programs[key]
    name, version = program.greeting.get("name", program.label), program.greeting.get("version", "unknown")
    return ResolvedBackend(str(name), str(version), ExecEngine, partial(ExecEngine, program))


class ExecEngine(Engine):
    def __init__(self, program: Program, model: StoredModel, settings: EngineSettings) -> None:
        super().__init__(model, settings)
        self._program = program
        self.providers = (device_of(settings),)
        options = keywords_of(settings, program.label)
        try:
            json.dumps(options)
        except (TypeError, ValueError) as error:
            raise ValidationError(Problem("options", "JSON data", "something else", str(error))) from None
        files = ExitStack()
        self._release = weakref.finalize(self, files.close)
        self._request = {
            "request": "run",
            "model": str(files.enter_context(model.as_file())),
            "model_id": os.urandom(8).hex(),
            "device": device_of(settings),
            "threads": settings.threads,
            "options": options,
        }

    def route(self, inputs: Sequence[str], outputs: Sequence[str]) -> Route:
        def run(feeds: dict[str, Any], stop: Stop | None) -> list[Any]:
            with tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True) as folder:
                given, wanted = (
                    {name: Path(folder, f"{role}_{index}.pb") for index, name in enumerate(types)}
                    for role, types in (("input", self.signature.inputs), ("output", self.signature.outputs))
                )
                for name, path in given.items():
                    save(path, feeds.get(name), self.signature.inputs[name], name=name)
                files = {
                    "inputs": [
                        _entry(name, self.signature.inputs[name], path) for name, path in given.items()
                    ],
                    "outputs": [
                        _entry(name, self.signature.outputs[name], path) for name, path in wanted.items()
                    ],
                }
                self._program.ask(self._request | files, stop)
                return [self._read(name, wanted[name]) for name in outputs]

        return run

    def _read(self, name: str, path: Path) -> Any:
        info = self.signature.outputs[name]
        try:
            value = load(path, info)
            # Reading takes stored uint16 for bfloat16, as old test data needs; here that is a wrong type.
            return load(path) if isinstance(info, TensorInfo) and not info.element_type.is_native else value
        except FormatError as error:
            reason = str(error).removeprefix(f"{path}: ")
        except FileNotFoundError:
            reason = "it wrote no file"
        raise MalformedOutputs(f"{self._program.label}: output {name!r}: {reason}")

    def close(self) -> None:
        self._release()


def _entry(name: str, info: TypeInfo | None, path: Path) -> dict[str, Any]:
    return {"name": name, "type": None if info is None else str(info), "file": str(path)}
