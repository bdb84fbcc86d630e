"""Building the suites that exist only as code. This runs in processes of its own."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto

from onnxbind import values
from onnxbind.conformance._entry import Facts
from onnxbind.conformance._suites._cache import EncodedCase
from onnxbind.testdata_loader import Case
from onnxbind.typeinfo import Signature, TypeInfo

_ONNX_DEFAULT_RTOL = 1e-3


def generate(suite: str, part: str) -> list[EncodedCase]:
    """The cases of one part of a suite; for `node`, a part is one of onnx's modules."""
    if suite == "node":
        return list(_node_cases(part))
    if suite == "containers":
        from onnxbind.conformance._suites.containers import container_cases

        return list(_own_cases(container_cases()))
    from onnxbind.conformance._suites.variants import operators, variant_cases

    index, count = map(int, part.split("/"))
    return list(_own_cases(case for name in operators()[index::count] for case in variant_cases(name)))


def _node_cases(module: str) -> Iterator[EncodedCase]:
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Many cases overflow or divide by zero on purpose.
        import_module(f"{node.__name__}.{module}")  # It adds its cases to a list, with a fresh seed for each.
        # Should onnx rename that list, the public call still gives the cases, though all at once.
        gathered = node._NodeTestCases if hasattr(node, "_NodeTestCases") else node.collect_testcases()
    cases = gathered.copy()
    gathered.clear()
    for case in cases:
        assert case.model is not None
        rtol = None if case.rtol == _ONNX_DEFAULT_RTOL else case.rtol
        yield _encoded(case.name, case.model, case.data_sets or (), rtol, case.atol)


def _own_cases(cases: Iterable[Case]) -> Iterator[EncodedCase]:
    for case in cases:
        signature = case.signature
        data_sets = [
            (
                [each.inputs[name] for name in signature.inputs],
                [each.outputs[name] for name in signature.outputs],
            )
            for each in case.data_sets
        ]
        yield _encoded(case.name, case.model, data_sets, case.rtol if case.states_rtol else None, case.atol)


def _encoded(
    name: str,
    model: ModelProto,
    data_sets: Iterable[tuple[Iterable[Any], Iterable[Any]]],
    rtol: float | None,
    atol: float,
) -> EncodedCase:
    signature = Signature.from_model(model)
    encoded = [
        (_messages(signature.inputs, inputs), _messages(signature.outputs, outputs))
        for inputs, outputs in data_sets
    ]
    return EncodedCase(name, Facts.of(model), rtol, atol, model.SerializeToString(), encoded)


def _messages(infos: Mapping[str, TypeInfo | None], items: Iterable[Any]) -> list[bytes]:
    return [
        item.SerializeToString() if isinstance(item, TensorProto) else values.dumps(_canonical(item), info)
        for info, item in zip(infos.values(), items, strict=True)
    ]


def _canonical(item: Any) -> Any:
    """ONNX's cases also hold numpy scalars, which stand for rank-0 tensors."""
    if isinstance(item, np.generic):
        return np.asarray(item)
    return [_canonical(each) for each in item] if isinstance(item, list) else item
