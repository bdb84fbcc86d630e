"""Signatures written as in the manual: `x: float[n]; w= float -> y: float[n]`."""

import re

from onnxbind import Signature
from onnxbind.typeinfo import parse


def signature(text):
    sections = {"inputs": {}, "outputs": {}, "overridable": {}}
    for section, part in zip(("inputs", "outputs"), text.split("->"), strict=False):
        for name, mark, written in re.findall(r"\s*([^:=;]+)([:=])([^;]*);?", part):
            info = parse(written.strip()) if written.strip() else None
            sections["overridable" if mark == "=" else section][name] = info
    return Signature(**sections)
