"""ONNX's types: element types, the type hierarchy and model signatures."""

from onnxbind.typeinfo._constraints import Constraints
from onnxbind.typeinfo._diff import Change
from onnxbind.typeinfo._elements import ElementType
from onnxbind.typeinfo._metadata import ModelMetadata
from onnxbind.typeinfo._signature import Signature, read_signature
from onnxbind.typeinfo._syntax import parse
from onnxbind.typeinfo._types import (
    MapInfo,
    OpaqueInfo,
    OptionalInfo,
    SequenceInfo,
    SparseTensorInfo,
    TensorInfo,
    TypeInfo,
    from_proto,
)

# isort: split
# Not public: for the other packages of onnxbind.
from onnxbind.typeinfo._constraints import METADATA_KEY as METADATA_KEY
from onnxbind.typeinfo._constraints import Choices as Choices
from onnxbind.typeinfo._constraints import Range as Range
from onnxbind.typeinfo._constraints import column_lists as column_lists
from onnxbind.typeinfo._constraints import column_path as column_path
from onnxbind.typeinfo._constraints import stated_in as stated_in
from onnxbind.typeinfo._denotations import denotations_of as denotations_of
from onnxbind.typeinfo._denotations import denotations_to_json as denotations_to_json
from onnxbind.typeinfo._denotations import with_denotations as with_denotations
from onnxbind.typeinfo._diff import RULES as RULES
from onnxbind.typeinfo._dims import Expression as Expression
from onnxbind.typeinfo._dims import fixed_size as fixed_size
from onnxbind.typeinfo._dims import is_anonymous as is_anonymous
from onnxbind.typeinfo._dims import parse_expression as parse_expression
from onnxbind.typeinfo._elements import BY_CODE as BY_CODE
from onnxbind.typeinfo._elements import MAP_KEY_TYPES as MAP_KEY_TYPES
from onnxbind.typeinfo._elements import element_type_of as element_type_of
from onnxbind.typeinfo._encoders import Categories as Categories
from onnxbind.typeinfo._encoders import EncoderTracer as EncoderTracer
from onnxbind.typeinfo._forward import Rule as Rule
from onnxbind.typeinfo._forward import Unreadable as Unreadable
from onnxbind.typeinfo._nodes import TO_THE_END as TO_THE_END
from onnxbind.typeinfo._nodes import Moving as Moving
from onnxbind.typeinfo._nodes import Producers as Producers
from onnxbind.typeinfo._nodes import attribute as attribute
from onnxbind.typeinfo._nodes import field as field
from onnxbind.typeinfo._nodes import is_op as is_op
from onnxbind.typeinfo._nodes import operand as operand
from onnxbind.typeinfo._outline import parse_model as parse_model
from onnxbind.typeinfo._outline import read_outline as read_outline
from onnxbind.typeinfo._signature import signature_for_calls as signature_for_calls
from onnxbind.typeinfo._strands import MISSING as MISSING
from onnxbind.typeinfo._strands import Curve as Curve
from onnxbind.typeinfo._strands import Flow as Flow
from onnxbind.typeinfo._strands import InputPlace as InputPlace
from onnxbind.typeinfo._strands import Strand as Strand
from onnxbind.typeinfo._types import Dim as Dim
from onnxbind.typeinfo._types import Shape as Shape
from onnxbind.typeinfo._types import checked_key_type as checked_key_type
from onnxbind.typeinfo._types import concrete as concrete
from onnxbind.typeinfo._types import element_type_from_code as element_type_from_code
from onnxbind.typeinfo._types import levels as levels
from onnxbind.typeinfo._types import without_optional as without_optional
from onnxbind.typeinfo._vocabulary import NameHint as NameHint
from onnxbind.typeinfo._vocabulary import sounds_like_state as sounds_like_state
from onnxbind.typeinfo._vocabulary import state_stem as state_stem

__all__ = [
    "Change",
    "Constraints",
    "ElementType",
    "MapInfo",
    "ModelMetadata",
    "OpaqueInfo",
    "OptionalInfo",
    "SequenceInfo",
    "Signature",
    "SparseTensorInfo",
    "TensorInfo",
    "TypeInfo",
    "from_proto",
    "parse",
    "read_signature",
]
