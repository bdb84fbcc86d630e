"""`onnxbind inspect --parameters`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs


class ParametersView:
    def __init__(self, path: Path) -> None:
        from onnxbind.training import describe_parameters

        self._parameters = describe_parameters(path)

    def to_json(self) -> dict[str, Any]:
        return {"parameters": [attrs.asdict(info) | {"trained": info.trained} for info in self._parameters]}

    def lines(self) -> Iterator[str]:
        """Small constants, such as shapes and axes, are only counted."""
        shown = [info for info in self._parameters if info.role != "constant" or math.prod(info.shape) > 16]
        for info in shown:
            aliases = f" ({', '.join(info.aliases)})" if info.aliases else ""
            yield f"{info.name}{aliases}: {info.element_type}[{','.join(map(str, info.shape))}]"
            verdict = f"{'trained' if info.trained else 'not trained'}{', by a guess' * info.guessed}"
            yield f"  {info.role}, {verdict}: {info.reason}"
        trained = [math.prod(info.shape) for info in self._parameters if info.trained]
        hidden = len(self._parameters) - len(shown)
        yield f"Trained by default: {sum(trained):,} values in {len(trained)} weights"
        yield f"Not shown: {hidden} small constants"
