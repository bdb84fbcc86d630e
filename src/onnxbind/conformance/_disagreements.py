"""How the outputs of a call differ from those expected, in words."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxbind.typeinfo import ElementType, Signature
from onnxbind.values import compare


def disagreements(
    outputs: Mapping[str, Any],
    expected: Mapping[str, Any],
    signature: Signature,
    *,
    rtol: float,
    atol: float,
    bfloat16_rtol: float = 0.0,
) -> list[str]:
    """One line for each way in which `outputs` differ from those `expected`."""
    lines = []
    for name, value in expected.items():
        bound = max(rtol, bfloat16_rtol) if _holds_bfloat16(value) else rtol
        for mismatch in compare(outputs[name], value, signature.outputs[name], rtol=bound, atol=atol):
            separator = "" if mismatch.path else ": "
            lines.append(f"output {name!r}{separator}{mismatch}")
    return lines


def _holds_bfloat16(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_bfloat16, value.values()))
    if isinstance(value, list):
        return any(map(_holds_bfloat16, value))
    if not isinstance(value, np.ndarray) or value.dtype.kind != "V":
        return False
    return bool(value.dtype == ElementType.BFLOAT16.dtype)
