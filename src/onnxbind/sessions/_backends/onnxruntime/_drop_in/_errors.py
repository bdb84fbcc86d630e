"""Errors that are ours, and that a handler for onnxruntime's still catches."""

import os
from functools import cache
from typing import Any, NoReturn

from onnxbind.errors import FormatError, OnnxBindError, Problem, ValidationError
from onnxbind.sessions._backends._onnxruntime_errors import translated
from onnxbind.typeinfo import Signature
from onnxbind.values import onnxruntime

_Kinds = tuple[type[BaseException], ...]


class _OfBoth(OnnxBindError):
    kinds: _Kinds

    def __str__(self) -> str:
        return Exception.__str__(self)  # A Unicode error's own would want five arguments.

    def __reduce__(self) -> tuple[Any, ...]:
        return _instance, (self.kinds, self.args), vars(self)


@cache
def _class_of(*kinds: Any) -> type[OnnxBindError]:
    ours = kinds[0]
    members = {"kinds": kinds, "__module__": "onnxbind.errors", "__doc__": ours.__doc__}
    return type(ours.__name__, (_OfBoth, *kinds), members)


def _instance(kinds: tuple[Any, ...], arguments: tuple[Any, ...]) -> OnnxBindError:
    both = _class_of(*kinds)
    built_in: Any = both
    while built_in.__module__ != "builtins":  # Only the base with the largest layout may allocate it.
        built_in = built_in.__base__
    error: OnnxBindError = built_in.__new__(both)
    error.args = arguments
    return error


def as_both(ours: OnnxBindError, *theirs: type[BaseException]) -> OnnxBindError:
    """`ours`, as an instance of the classes `theirs` too."""
    others = [kind for kind in dict.fromkeys(theirs) if not isinstance(ours, kind)]
    most_specific = [kind for kind in others if sum(issubclass(other, kind) for other in others) == 1]
    error = _instance((type(ours), *most_specific), ours.args)
    vars(error).update(vars(ours))
    return error


def refusal_classes() -> _Kinds:
    """What onnxruntime raises for a value that it cannot take, depending on the value."""
    state = onnxruntime().capi.onnxruntime_pybind11_state
    return state.InvalidArgument, state.Fail, RuntimeError


def is_not_the_runtimes(error: Exception) -> bool:
    """Whether `error` is to pass as it is: it is translated already, or says nothing of the call."""
    return isinstance(error, _OfBoth | Warning | MemoryError)


def raise_as_both(error: Exception) -> NoReturn:
    raise as_both(translated(error), type(error)) from error


def raise_load_error(error: Exception, source: object) -> NoReturn:
    """Our reader tells why a file is no model, where onnxruntime only says that it is none."""
    if is_not_the_runtimes(error):
        raise error
    ours = translated(error, loading=True)
    kinds = [type(error)]
    if type(error) in (TypeError, ValueError):
        ours = ValidationError(Problem("", "the arguments of onnxruntime's session", "others", str(error)))
    elif isinstance(source, str | os.PathLike) and not os.path.exists(source):
        ours = FormatError(f"{os.fsdecode(source)}: there is no such file")
        kinds.append(FileNotFoundError)
    elif isinstance(source, bytes) or (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
        try:
            Signature.from_model(source)
        except FormatError as refusal:
            ours = refusal
        except OSError as refusal:
            ours = FormatError(f"{os.fsdecode(source)}: {refusal.strerror}")
    raise as_both(ours, *kinds) from error
