"""What a model says about itself, read from the model or from JSON."""

import attrs

from onnxbind._util import public
from onnxbind.errors import FormatError
from onnxbind.typeinfo._boundary import ModelMessage

_ENTRY_TYPES = {"opsets": int, "last_opsets": int, "properties": str}


@public
@attrs.frozen(kw_only=True)
class ModelMetadata:
    """What a model says about itself.

    Attributes:
        opsets: The highest version of each domain that the model imports.
        properties: The model's `metadata_props`.
        last_opsets: For a domain that is imported again at a lower version, the version that comes last.
        complete: False if it was built by hand, or read from the signature file of an earlier release. Such
            a file has no denotations, and has only the last version of each domain.
    """

    graph_name: str = ""
    ir_version: int = 0
    opsets: dict[str, int] = attrs.field(factory=dict, hash=False)
    producer_name: str = ""
    producer_version: str = ""
    domain: str = ""
    model_version: int = 0
    doc_string: str = ""
    properties: dict[str, str] = attrs.field(factory=dict, hash=False)
    last_opsets: dict[str, int] = attrs.field(factory=dict, hash=False, eq=False, repr=False)
    complete: bool = attrs.field(default=False, eq=False, repr=False)


def _text(field: str | bytes) -> str:
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def metadata_of(model: ModelMessage) -> ModelMetadata:
    highest: dict[str, int] = {}
    last = {}
    for entry in model.opset_import:
        domain = _text(entry.domain)
        highest[domain] = max(entry.version, highest.get(domain, entry.version))
        last[domain] = entry.version
    return ModelMetadata(
        graph_name=_text(model.graph.name),
        ir_version=model.ir_version,
        opsets=highest,
        producer_name=_text(model.producer_name),
        producer_version=_text(model.producer_version),
        domain=_text(model.domain),
        model_version=model.model_version,
        doc_string=_text(model.doc_string),
        properties={_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        last_opsets={domain: version for domain, version in last.items() if version != highest[domain]},
        complete=True,
    )


def metadata_from_json(data: object) -> ModelMetadata:
    if not isinstance(data, dict):
        raise FormatError("a signature's 'metadata' must be an object")
    defaults = attrs.asdict(ModelMetadata())
    for key, default in defaults.items():
        if not isinstance(data.get(key, default), type(default)):
            raise FormatError(f"metadata {key!r} must be of type {type(default).__name__}")
    for key, kind in _ENTRY_TYPES.items():
        for name, value in data.get(key, {}).items():
            if not isinstance(value, kind):
                raise FormatError(f"metadata {key!r}: the entry {name!r} must be of type {kind.__name__}")
    return ModelMetadata(**{key: data[key] for key in defaults.keys() & data.keys()})
