"""What `bind --pydantic` writes in place of the attrs classes."""

from onnxbind.bindings._code import Brackets, Code, call
from onnxbind.bindings._description import BoundField
from onnxbind.bindings._python._spelling import literal

# The attributes of pydantic's BaseModel, and the names that a field's annotation uses.
_TAKEN = """
Config construct copy dict feeds from_orm json model_computed_fields model_config model_construct model_copy
model_dump model_dump_json model_extra model_fields model_fields_set model_json_schema model_parametrized_name
model_post_init model_rebuild model_validate model_validate_json model_validate_strings parse_file parse_obj
parse_raw schema schema_json update_forward_refs validate JsonField SIGNATURE
"""
RESERVED = frozenset(_TAKEN.split())
IMPORTED = frozenset({"Annotated", "BaseInputs", "BaseOutputs", "JsonField", "run_request"})


def annotated(field: BoundField, identifier: str, annotation: Code) -> Code:
    """An annotation with the field's codec, and with its name in JSON if that is not its identifier."""
    name = literal(field.name)
    parts = [annotation, call("JsonField", "SIGNATURE", name, f"is_input={field.side == 'input'}")]
    if identifier != field.name:
        parts.append(call("pydantic.Field", f"validation_alias={name}", f"serialization_alias={name}"))
    return Brackets("Annotated[", parts, "]", is_open=identifier != field.name)
