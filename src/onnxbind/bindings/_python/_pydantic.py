"""What `bind --pydantic` writes in place of the attrs classes."""

from onnxbind.bindings._python._spelling import literal

# The attributes of pydantic's BaseModel, and the names that a field's annotation uses.
_TAKEN = """
Config construct copy dict feeds from_orm json model_computed_fields model_config model_construct model_copy
model_dump model_dump_json model_extra model_fields model_fields_set model_json_schema model_parametrized_name
model_post_init model_rebuild model_validate model_validate_json model_validate_strings parse_file parse_obj
parse_raw schema schema_json update_forward_refs validate JsonField SIGNATURE
"""
RESERVED = frozenset(_TAKEN.split())
IMPORTED = frozenset({"Annotated", "BaseInputs", "BaseOutputs", "JsonField", "pydantic", "run_request"})


def field(name: str, declaration: str, *, is_input: bool) -> str:
    """From `identifier: annotation`, which may end in a default."""
    identifier, _, rest = declaration.partition(": ")
    annotation = rest.removesuffix(" = None")
    aliases = f"validation_alias={literal(name)}, serialization_alias={literal(name)}"
    codec = f"JsonField(SIGNATURE, {literal(name)}, is_input={is_input})"
    default = " = None" if annotation != rest else ""
    return f"{identifier}: Annotated[{annotation}, {codec}, pydantic.Field({aliases})]{default}"
