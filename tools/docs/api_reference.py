"""Write docs/api.md from the docstrings of the public names: `python -m tools.docs.api_reference`."""

import enum
import inspect
import re
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxbind._util import write_atomically

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = (
    *("errors", "limits", "typeinfo", "values", "values.open_inference", "tables", "sessions"),
    *("testdata_loader", "auditing", "editing", "bindings", "conformance", "autodiff", "training"),
    *("federated", "backend", "compat", "testing"),
)

# Classes that only onnxbind constructs. They are listed by name, without a call form.
HANDED_OUT = {
    *("BackendRep", "Builder", "Case", "CheckpointState", "Node", "Plan", "Profile", "Stop"),
    *("StoredModel", "Stream", "TokenRows", "TypeInfo", "Value"),
}
# The same for records, whose fields are listed in its place.
RESULTS = {
    *("BatchRequest", "Body", "Cause", "Change", "Comparison", "EngineSettings", "Evaluation", "Layer"),
    *("Mismatch", "OutputDifference", "ParameterInfo", "ReportChanges", "TensorState", "TrainingData"),
    *("Audit", "TrainingResult", "TrainingStep", "Untruth"),
}
# For a class that also has methods which only onnxbind calls: the others.
MEMBERS_FOR_USERS = {
    "AdamW": "",
    "Builder": "call constant",
    "Case": "in_memory model signature data_sets rtol atol post_processing notes",
    "Engine": "newest_opset route bound_route adopt overrides output_type device_of end_profiling close",
    "InferenceSession": "signature run set_providers",
    "Node": "get wants result attr",
    "Problem": "",
    "SGD": "",
    "Stop": "is_due check interruptible",
    "StoredModel": "parse as_file",
    "TokenRows": "",
    "ValidationError": "",
    "Value": "dtype rank constant cast_like size reshape reshape_like swap sum",
}

_INTRODUCTION = """\
# API reference

Generated from the docstrings by `make docs`. These names are the public API; everything else may change.
`import onnxbind` also offers `Signature`, `Session`, `InferenceSession`, the type classes and the errors.
A class that is shown without arguments is not one that you construct.
"""


def call_form(name: str, function: Any) -> str:
    """`name(a, *, b=1)`. Annotations are left out: editors show them, and their text varies with Python."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return name
    shown = [item for item in parameters if item.name not in ("self", "cls") and item.name[0] != "_"]
    bare = [item.replace(annotation=item.empty) for item in shown]
    return name + re.sub(r"<([\w.]+): [^>]*>", r"\1", str(inspect.Signature(bare))).replace("NOTHING", "...")


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The methods and properties that our own classes give `cls` for users, as their call forms."""
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("onnxbind")]
    defined = {name: member for base in ours for name, member in vars(base).items()}
    names = [name for name in defined if not name.startswith("_") or name == "__call__"]
    if cls.__name__ in MEMBERS_FOR_USERS:
        names = MEMBERS_FOR_USERS[cls.__name__].split()
    for name in names:
        member = defined[name]
        if isinstance(member, property | cached_property):
            yield name, member
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield call_form(name, getattr(cls, name)), getattr(cls, name)


def fields(cls: type) -> list[str]:
    """The fields of a record that is listed without a call form."""
    return list(inspect.signature(cls).parameters) if cls.__name__ in RESULTS else []


def public_names(module_name: str) -> Iterator[tuple[str, Any]]:
    module = import_module(f"onnxbind.{module_name}")
    for name in module.__all__:
        item = getattr(module, name)
        if name in HANDED_OUT | RESULTS or not callable(item) or isinstance(item, enum.EnumType):
            yield name, item
        else:
            yield call_form(name, item), item


def prose(item: Any) -> str:
    """The docstring, with its doctest and indented examples fenced."""
    paragraphs = (inspect.getdoc(item) or "").split("\n\n")
    return "\n\n".join(f"```pycon\n{part}\n```" if part.startswith(">>>") else part for part in paragraphs)


def sections(module_name: str) -> Iterator[str]:
    yield f"## onnxbind.{module_name}"
    yield prose(import_module(f"onnxbind.{module_name}"))
    for form, item in public_names(module_name):
        yield f"### `{form}`"
        yield prose(item)
        if isinstance(item, type):
            if issubclass(item, enum.Enum):
                yield "Members: " + ", ".join(f"`{member.name}`" for member in item) + "."
            if fields(item):
                yield "Fields: " + ", ".join(f"`{name}`" for name in fields(item)) + "."
            for member_form, member in members(item):
                yield f"#### `{item.__name__}.{member_form}`"
                yield prose(member)


def page() -> str:
    contents = " · ".join(f"[{name}](#onnxbind{name.replace('.', '')})" for name in MODULES)
    parts = [part for name in MODULES for part in sections(name) if part]
    return "\n\n".join([_INTRODUCTION.rstrip(), contents, *parts]) + "\n"


if __name__ == "__main__":
    write_atomically(PAGE, page())
