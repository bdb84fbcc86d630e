"""The conformance cases with a container at the boundary give their expected values through tensors."""

import warnings

import pytest

from onnxbind import OnnxBindError, Session, UnsupportedError
from onnxbind.conformance import Selection
from onnxbind.conformance._suites.containers import container_cases
from onnxbind.testdata_loader import discover
from onnxbind.typeinfo import Signature, TensorInfo, levels
from onnxbind.values import compare, is_container, pack_inputs, unpack_outputs
from tests.graphs.containers.lowering import lowered, through_tensors
from tests.paths import EXPORTED_MODELS

TOO_DEEP = [
    "map_of_tensors",
    "map_of_sequences",
    "map_of_maps",
    "sequence_of_sequences",
    "sequence_of_optionals",
]


def types_of(signature):
    return [*signature.inputs.values(), *signature.outputs.values()]


def with_containers(cases):
    return [case for case in cases if any(map(is_container, types_of(case.signature)))]


def mismatches(case, run):
    found = []
    for data_set in case.data_sets:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Some of ONNX's cases declare untrue shapes for their items.
            outputs = run(data_set.inputs)
        for name, info in case.signature.outputs.items():
            found += compare(outputs[name], data_set.outputs[name], info, rtol=case.rtol, atol=case.atol)
    return found


def passes_on_onnxruntime(case):
    try:
        return not mismatches(case, Session(case.model).run)
    except OnnxBindError:
        return False


def lowered_run(case):
    result = lowered(case.model)
    signature = Signature.from_model(result)
    assert all(isinstance(info, TensorInfo) for info in types_of(signature))
    if all(info.element_type.is_native for info in types_of(signature)):
        return lambda feeds: through_tensors(result, feeds)
    session = Session(result)  # InferenceSession takes no array of a type that numpy lacks.
    return lambda feeds: unpack_outputs(signature, session.run(pack_inputs(signature, feeds)))


def assert_all_pass(cases, at_least):
    cases = list(filter(passes_on_onnxruntime, with_containers(cases)))
    assert len(cases) >= at_least
    assert [case.name for case in cases if mismatches(case, lowered_run(case))] == []


@pytest.fixture(scope="module")
def suite():
    return with_containers(container_cases())


def test_the_containers_suite(suite):
    assert_all_pass(suite, at_least=200)


def test_only_these_cases_of_the_containers_suite_are_refused(suite):
    refused = []
    for case in suite:
        try:
            lowered(case.model)
        except UnsupportedError:
            refused.append(case.name.removeprefix("test_containers_"))
    assert refused == TOO_DEEP


def test_the_exported_models():
    assert_all_pass(discover(EXPORTED_MODELS), at_least=3)


@pytest.mark.slow
def test_the_node_suite():
    assert_all_pass(Selection(suites="node").cases(), at_least=15)


def test_each_added_tensor_has_a_rank_that_triton_takes(suite):
    for case in suite:
        if case.name.removeprefix("test_containers_") not in TOO_DEEP:
            plain = [info for info in types_of(case.signature) if len(levels(info)) == 1]
            added = [
                info for info in types_of(Signature.from_model(lowered(case.model))) if info not in plain
            ]
            assert all(info.shape for info in added), case.name
