"""Signatures kept in either form: a model, or the JSON that `inspect` wrote."""

import re
from pathlib import Path

from onnxbind._files import naming
from onnxbind.testdata_loader._text_files import decode, parse_json
from onnxbind.typeinfo import Signature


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
                    Signature.from_json(parse_json(decode(data)[0]))
                    if is_json
                    else Signature.from_model(data)
                )
    return Signature.from_model(path)
