"""Signatures kept in either form: a model, or the JSON that `inspect` wrote."""

import re
from pathlib import Path

import attrs

from onnxbind._util import decode_text, naming, parse_json
from onnxbind.typeinfo import Signature, stated_constraints


def starts_like_json(head: bytes) -> bool:
    """Whether a file opens with a JSON object, in any Unicode encoding."""
    return re.match(rb'[\xef\xbb\xbf\xff\xfe\0\s]*\{[\0\s]*["}]', head) is not None


def read_signature(path: Path) -> Signature:
    """The signature of a model, or the one that `inspect --json` wrote."""
    with open(path, "rb") as file:
        head = file.read(256)
        is_json = path.suffix.lower() == ".json" or starts_like_json(head)
        if is_json or not file.seekable():  # A pipe, such as `<(git show ...)`, can be read only once.
            data = head + file.read()
            with naming(path):
                return (
                    Signature.from_json(parse_json(decode_text(data)[0]))
                    if is_json
                    else Signature.from_model(data, derive=True)
                )
    return Signature.from_model(path, derive=True)


def signature_for_calls(path: Path) -> Signature:
    """As `read_signature`, but a derived range allows the negative indices that ONNX counts from the end."""
    signature = read_signature(path)
    ranges, stated = dict(signature.constraints.ranges), stated_constraints(signature).ranges
    for name in (ranges.keys() & signature.inputs.keys()) - stated.keys():
        high = ranges[name][1]
        ranges[name] = None if high is None else -high - 1, high
    return attrs.evolve(signature, constraints=attrs.evolve(signature.constraints, ranges=ranges))


def files_of(model: Path) -> list[Path]:
    """A model's file and its data files, none of which a command may overwrite."""
    from onnxbind.errors import FormatError
    from onnxbind.testdata_loader import external_files

    try:
        return [model, *external_files(model).values()] if model.is_file() else [model]
    except FormatError:  # It is a signature, or its damage is reported where it is read.
        return [model]
