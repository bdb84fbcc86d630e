"""Signatures kept in either form: a model, or the JSON that `onnxbind inspect --json` wrote."""

import re
from pathlib import Path

import attrs

from onnxbind._util import StrPath, decode_settings, naming, parse_json
from onnxbind.typeinfo._signature import Signature, stated_constraints

_JSON_OBJECT = re.compile(rb'[\xef\xbb\xbf\xff\xfe\0\s]*\{[\0\s]*["}]')  # In any Unicode encoding.


def read_signature(path: StrPath) -> Signature:
    """The signature in a file: a model, or the JSON that `onnxbind inspect --json` wrote.

    A model's signature has the constraints that its nodes prove, beside the stated ones.
    """
    with open(path, "rb") as file, naming(path):
        head = file.read(256)
        if Path(path).suffix.lower() == ".json" or _JSON_OBJECT.match(head):
            return Signature.from_json(parse_json(decode_settings(head + file.read())))
        if not file.seekable():  # A pipe, such as `<(git show ...)`, can be read only once.
            return Signature.from_model(head + file.read(), derive=True)
    return Signature.from_model(path, derive=True)


def signature_for_calls(path: StrPath) -> Signature:
    """As `read_signature`, but a derived range allows the negative indices that ONNX counts from the end."""
    signature = read_signature(path)
    ranges = dict(signature.constraints.ranges)
    derived = ranges.keys() - stated_constraints(signature).ranges.keys()
    for name in derived & signature.inputs.keys():
        _, high = ranges[name]
        low = None if high is None else -high - 1
        ranges[name] = low, high
    return attrs.evolve(signature, constraints=attrs.evolve(signature.constraints, ranges=ranges))
