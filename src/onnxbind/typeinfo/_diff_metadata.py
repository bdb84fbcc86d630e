"""What changed in what two models say about themselves: versions, metadata entries and denotations."""

from collections.abc import Iterator, Mapping

from onnxbind._util import shortened
from onnxbind.typeinfo._constraints import METADATA_KEY
from onnxbind.typeinfo._denotations import denotations_of
from onnxbind.typeinfo._diff_constraints import Difference
from onnxbind.typeinfo._metadata import ModelMetadata
from onnxbind.typeinfo._types import TypeInfo

# ONNX's MetadataProps.md defines these, and says that case plays no part in their keys or values.
_IMAGE_KEYS = ("image.bitmappixelformat", "image.colorspacegamma", "image.nominalpixelrange")
_WIDTH = 50
_CONTEXT = 12  # The characters that a message shows before the first difference.


def metadata_changes(old: ModelMetadata, new: ModelMetadata) -> Iterator[Difference]:
    if ModelMetadata() in (old, new):  # Built by hand.
        return
    if old.ir_version and new.ir_version:
        yield from _version_change(
            "ir-version", "ir_version", "the IR version", old.ir_version, new.ir_version
        )
    if old.opsets and new.opsets:
        both_complete = old.complete and new.complete
        yield from _opset_changes(_versions(old, both_complete), _versions(new, both_complete))
    yield from _property_changes(old.properties, new.properties)


def _version_change(kind: str, path: str, subject: str, old: int, new: int) -> Iterator[Difference]:
    message = f"{subject} was {old}, and is now {new}"
    if new > old:
        yield Difference(f"{kind}-raised", path, f"{message}; an older runtime may not load the model")
    elif new < old:
        yield Difference(f"{kind}-lowered", path, message)


def _versions(metadata: ModelMetadata, both_complete: bool) -> dict[str, int]:
    """The version of each domain, read in the way that both sides have recorded."""
    recorded = metadata.opsets if both_complete else metadata.opsets | metadata.last_opsets
    versions: dict[str, int] = {}
    for spelling, version in recorded.items():
        domain = spelling or "ai.onnx"
        versions[domain] = max(version, versions.get(domain, version))
    return versions


def _opset_changes(old: Mapping[str, int], new: Mapping[str, int]) -> Iterator[Difference]:
    for domain in {**old, **new}:
        if domain not in new:
            yield Difference("opset-removed", domain, f"the model no longer imports {domain!r}")
        elif domain not in old:
            yield Difference(
                "opset-added", domain, f"the model now imports {domain!r}, at opset {new[domain]}"
            )
        else:
            yield from _version_change("opset", domain, f"the opset of {domain!r}", old[domain], new[domain])


def _property_changes(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Difference]:
    before = _by_meaning(old)
    after = _by_meaning(new)
    for meaning, (key, text) in before.items():
        is_defined = meaning in _IMAGE_KEYS
        rule = "image-metadata-changed" if is_defined else "metadata-changed"
        if meaning not in after:
            yield Difference(rule, key, f"metadata {key!r} was {_excerpt(text)}, and is now absent")
            continue
        _, new_text = after[meaning]
        is_same = text.lower() == new_text.lower() if is_defined else text == new_text
        if not is_same:
            yield Difference(rule, key, f"metadata {key!r} {_difference(text, new_text)}")
    for meaning, (key, text) in after.items():
        if meaning not in before:
            yield Difference("metadata-added", key, f"metadata {key!r} was added, as {_excerpt(text)}")


def _by_meaning(properties: Mapping[str, str]) -> dict[str, tuple[str, str]]:
    """Each key and value, under a spelling that all keys of one meaning share."""
    return {
        key.lower() if key.lower() in _IMAGE_KEYS else key: (key, text)
        for key, text in properties.items()
        if key != METADATA_KEY  # The constraints have rules of their own.
    }


def _difference(old: str, new: str) -> str:
    if max(len(old), len(new)) <= _WIDTH:
        return f"was {old!r}, and is now {new!r}"
    differences = (place for place, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    place = next(differences, min(len(old), len(new)))
    start = max(place - _CONTEXT, 0)
    where = f"they first differ at position {place}"
    return f"was {_excerpt(old, start)}, and is now {_excerpt(new, start)}; {where}"


def _excerpt(text: str, start: int = 0) -> str:
    lead = "..." if start else ""
    return repr(lead + shortened(text[start:], _WIDTH))


def denotation_changes(
    role: str, name: str, old: TypeInfo | None, new: TypeInfo | None, *, both_complete: bool
) -> Iterator[Difference]:
    """Unless both sides were read with their denotations, one that is absent says nothing."""
    before = denotations_of(old)
    after = denotations_of(new)
    for place in before | after:
        was = before.get(place)
        now = after.get(place)
        if was == now or (None in (was, now) and not both_complete):
            continue
        path = name + place.steps
        subject = f"{role} {path!r}" if place.axis is None else f"{role} {path!r} axis {place.axis}"
        if was is None:
            yield Difference("denotation-stated", path, f"{subject} now denotes {now!r}")
        else:
            meaning = "nothing" if now is None else repr(now)
            yield Difference(
                "denotation-changed", path, f"{subject} denoted {was!r}, and now denotes {meaning}"
            )
