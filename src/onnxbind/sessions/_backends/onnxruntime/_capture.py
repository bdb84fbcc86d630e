"""Refusing graph capture, such as `enable_cuda_graph`.

A provider that captures a call replays it on the addresses of that first call. Each of our calls binds the
memory of its own values, so a replay would compute from old inputs, and report no error.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from onnxbind.errors import UnsupportedError

# As the CUDA, TensorRT, TensorRT RTX, ROCm, DirectML and WebGPU providers name it.
_OPTIONS = (
    "enable_cuda_graph",
    "trt_cuda_graph_enable",
    "nv_cuda_graph_enable",
    "enable_hip_graph",
    "enable_graph_capture",
    "enableGraphCapture",
)
_VARIABLE = "ORT_TENSORRT_CUDA_GRAPH_ENABLE"
_SPELLINGS = tuple(name.lower() for name in (*_OPTIONS, _VARIABLE))
_OFF = ("0", "false", "", "none")


def refuse_capture(options: Mapping[Any, Any]) -> None:
    """Raise if one of a provider's options, or of a session's configuration entries, turns capture on."""
    for name, value in options.items():
        if str(name).lower().endswith(_SPELLINGS) and str(value).lower() not in _OFF:
            raise UnsupportedError(
                f"{name} is on: a captured graph needs the same addresses in every call, which a session "
                "does not keep, so it would answer from old inputs; set it to 0"
            )


def refuse_capture_by_variable(providers: Iterable[str]) -> None:
    if "TensorrtExecutionProvider" in providers:
        refuse_capture({_VARIABLE: os.environ.get(_VARIABLE)})


def capture_entries(providers: Iterable[str]) -> list[str]:
    """The configuration entries under which a `SessionOptions` may hold these providers' option."""
    names = [provider.lower() for provider in providers]
    names += [name.removesuffix("executionprovider") for name in names]
    return [f"ep.{name}.{option}" for name in names for option in _OPTIONS]
