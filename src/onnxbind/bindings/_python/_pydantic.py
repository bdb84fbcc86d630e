"""What `bind --pydantic` writes in place of the attrs classes."""

import pprint
from collections.abc import Mapping
from typing import Any

from onnxbind.bindings._python._spelling import literal
from onnxbind.typeinfo import Constraints, TypeInfo
from onnxbind.values import schema_within

# The attributes of pydantic's BaseModel, and the helpers below.
_TAKEN = """
Config construct copy dict feeds from_orm json model_computed_fields model_config model_construct model_copy
model_dump model_dump_json model_extra model_fields model_fields_set model_json_schema model_parametrized_name
model_post_init model_rebuild model_validate model_validate_json model_validate_strings parse_file parse_obj
parse_raw schema schema_json update_forward_refs validate
"""
RESERVED = frozenset(_TAKEN.split())
IMPORTED = frozenset({"Annotated", "copy", "core_schema", "from_json", "pydantic", "to_json", "validate"})

HELPERS = '''

class _Values(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, populate_by_name=True, serialize_by_alias=True, protected_namespaces=()
    )


class _Codec:
    """Reads and writes one value as onnxbind's JSON. An input is also held to its shape and constraints."""

    def __init__(self, name: str, *, is_input: bool) -> None:
        self.name, self.is_input = name, is_input
        self.info = (SIGNATURE.inputs | SIGNATURE.overridable if is_input else SIGNATURE.outputs)[name]

    def read(self, data: Any) -> Any:
        if not self.is_input:
            return from_json(data, self.info)
        if data is None and self.name in SIGNATURE.overridable:
            return None
        alone = Signature({self.name: self.info}, {}, constraints=SIGNATURE.constraints)
        try:
            return from_json({self.name: data}, alone)[self.name]
        except ValidationError as error:
            raise ValueError(str(error)) from None  # FastAPI must be able to write it as JSON.

    def write(self, value: Any) -> Any:
        return None if value is None else to_json(value, self.info)

    def __get_pydantic_core_schema__(self, *_: Any) -> core_schema.CoreSchema:
        writer = core_schema.plain_serializer_function_ser_schema(self.write, when_used="json")
        return core_schema.no_info_plain_validator_function(self.read, serialization=writer)

    def __get_pydantic_json_schema__(self, *_: Any) -> dict[str, Any]:
        return copy.deepcopy(_SCHEMAS[self.is_input][self.name])
'''

SIZES_CHECK = """
    @pydantic.model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        given = {{{feeds}}}
        try:
            validate({{name: value for name, value in given.items() if value is not None}}, SIGNATURE)
        except ValidationError as error:
            raise ValueError(str(error)) from None
        return self
"""


def field(name: str, declaration: str, *, is_input: bool) -> str:
    """From `identifier: annotation`, which may end in a default."""
    identifier, _, rest = declaration.partition(": ")
    annotation = rest.removesuffix(" = None")
    aliases = f"validation_alias={literal(name)}, serialization_alias={literal(name)}"
    codec = f"_Codec({literal(name)}, is_input={is_input})"
    default = " = None" if annotation != rest else ""
    return f"{identifier}: Annotated[{annotation}, {codec}, pydantic.Field({aliases})]{default}"


def schemas(
    inputs: Mapping[str, TypeInfo | None], outputs: Mapping[str, TypeInfo | None], constraints: Constraints
) -> str:
    """The source of each value's JSON Schema, by whether it is an input and by name."""
    found = {}
    for is_input, types in ((True, inputs), (False, outputs)):
        whole = schema_within(types, constraints)
        found[is_input] = _inlined(whole["properties"], whole.get("$defs", {}), ())
    text = pprint.pformat(found, width=110, sort_dicts=False)
    return f"\n_SCHEMAS: dict[bool, dict[str, dict[str, Any]]] = {text}\n"


def _inlined(schema: Any, definitions: Mapping[str, Any], within: tuple[str, ...]) -> Any:
    """pydantic resolves only its own references. Where one recurs, anything is allowed."""
    if isinstance(schema, list):
        return [_inlined(item, definitions, within) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(schema.get("$ref"), str):
        name = schema["$ref"].rpartition("/")[2]
        return {} if name in within else _inlined(definitions[name], definitions, (*within, name))
    return {key: _inlined(item, definitions, within) for key, item in schema.items()}
