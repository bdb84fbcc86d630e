"""The code that turns a container into its plain tensors, and back. docs/tensors-only.md has the layout."""

from onnxbind.bindings._code import Code, call
from onnxbind.bindings._helpers import Helpers
from onnxbind.bindings._typescript._spelling import member
from onnxbind.bindings._typescript._types import Tables
from onnxbind.typeinfo import OptionalInfo, SequenceInfo, fixed_size, without_optional
from onnxbind.values import TensorForm


def packed(name: str, form: TensorForm, helpers: Helpers, tables: Tables) -> dict[str, Code]:
    """The code of each tensor of an input, by the tensor's name."""
    use = helpers.use
    value = member("given", name)
    types = form.types()
    if "item" in types:
        sizes = [str(fixed_size(dim) or 0) for dim in (types["item"].shape or ())[1:]]
        element = tables.element(types["item"].element_type)
        return {form.tensors["item"]: call(use("stacked"), value, element, *sizes)}
    items = _as_list(value, form, helpers)
    tensors: dict[str, Code] = {}
    for role, tensor in form.tensors.items():
        if role == "present":
            tensors[tensor] = call(use("presence"), value)
        elif role in ("shapes", "counts"):
            tensors[tensor] = call(use(f"{role}Of"), items)
        else:
            function = f"{role}Of" if "keys" in types else "joined"
            tensors[tensor] = call(use(function), items, tables.element(types[role].element_type))
    return tensors


def _as_list(value: str, form: TensorForm, helpers: Helpers) -> Code:
    is_sequence = isinstance(without_optional(form.info), SequenceInfo)
    if not isinstance(form.info, OptionalInfo):
        return value if is_sequence else f"[{value}]"
    return f"{value} ?? []" if is_sequence else call(helpers.use("listOf"), value)


def unpacked(form: TensorForm, keys: str, helpers: Helpers) -> Code:
    """The code of an output. `keys` is the constant that holds those of a ZipMap."""
    use = helpers.use
    parts = {role: member("results", tensor) for role, tensor in form.tensors.items()}
    if "matrix" in parts:
        return call(use("zipped"), parts["matrix"], keys)
    if "item" in parts:
        return call(use("unstacked"), parts["item"])
    if "counts" in parts:
        value = call(use("mapsOf"), parts["keys"], parts["values"], parts["counts"])
    elif "keys" in parts:
        value = call(use("mapOf"), parts["keys"], parts["values"])
    elif isinstance(without_optional(form.info), SequenceInfo):
        value = call(use("split"), parts["values"], parts["shapes"])
    else:
        return call(use("onlyItem"), parts["values"], parts["shapes"])
    return call(use("ifPresent"), parts["present"], value) if "present" in parts else value
