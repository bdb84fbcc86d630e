"""How onnxbind's code appears to its callers: under public names, and with warnings at their line."""

import sys
import warnings
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

_PUBLIC_HOMES = {"comparing": "conformance"}


def public(cls: _Class) -> _Class:
    """Make a class print and pickle under its package's name, so that its file is free to move."""
    package = cls.__module__.split(".")[1]
    cls.__module__ = f"onnxbind.{_PUBLIC_HOMES.get(package, package)}"
    return cls


def warn(warning: Warning) -> None:
    """Issue `warning` at the nearest caller outside onnxbind."""
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "onnxbind":
        frame = frame.f_back
        level += 1
    warnings.warn(warning, stacklevel=level)
