"""The `containers` suite is valid, covers what it claims, and expects what two runtimes give."""

import numpy as np
import onnx
import pytest

from onnxbind import (
    ElementType,
    ExecutionError,
    MapInfo,
    OptionalInfo,
    SequenceInfo,
    Session,
    TensorInfo,
    UnsupportedError,
    values,
)
from onnxbind.conformance._suites.containers import container_cases
from onnxbind.conformance._suites.containers._build import hard_values
from onnxbind.testdata_loader import load_case, save_case


@pytest.fixture(scope="module")
def cases():
    return {case.name.removeprefix("test_containers_"): case for case in container_cases()}


def disagreements(actual, expected, infos):
    return [
        mismatch
        for name, value in expected.items()
        for mismatch in values.compare(actual[name], value, infos[name], rtol=0, atol=0)
    ]


def test_there_are_enough_cases_with_distinct_names_and_no_tolerance(cases):
    assert len({name.lower() for name in cases}) == len(list(container_cases()))
    assert len(cases) == 516 or onnx.defs.onnx_opset_version() < 29  # Older ones lack some element types.
    assert {(case.rtol, case.atol) for case in cases.values()} == {(0, 0)}


def test_every_model_passes_the_checker_and_every_value_fits_it(cases):
    for case in cases.values():
        onnx.checker.check_model(case.model, full_check=True)
        assert case.data_sets
        for data_set in case.data_sets:
            values.validate(data_set.inputs, case.signature)
            assert list(data_set.outputs) == list(case.signature.outputs)
            for name, value in data_set.outputs.items():
                values.coerce(value, case.signature.outputs[name], strict=True)


def test_every_element_type_of_this_onnx_goes_in_and_out_in_each_container(cases):
    def kind(info):
        return info.element_type if isinstance(info, TensorInfo) else (type(info), kind(info.element))

    of_elements = [
        case for name, case in cases.items() if name.split("_")[0] in ("tensor", "sequence", "optional")
    ]
    elements = [ElementType(code) for code in onnx.TensorProto.DataType.values() if code in list(ElementType)]
    wanted = {*elements, *((holder, each) for holder in (SequenceInfo, OptionalInfo) for each in elements)}
    for side in ("inputs", "outputs"):
        infos = [info for case in of_elements for info in getattr(case.signature, side).values()]
        assert wanted <= {kind(info) for info in infos if "map" not in str(info)}


@pytest.mark.parametrize("operator", ["ZipMap", "DictVectorizer", "CastMap"])
def test_every_map_type_that_an_operator_allows_meets_it(cases, operator):
    allowed = onnx.defs.get_schema(operator, domain="ai.onnx.ml").type_constraints[0].allowed_type_strs
    covered = {
        str(info)
        for case in cases.values()
        if operator in [node.op_type for node in case.model.graph.node]
        for info in (*case.signature.inputs.values(), *case.signature.outputs.values())
        if isinstance(info, MapInfo | SequenceInfo)
    }
    assert covered >= set(allowed)


def test_the_values_are_the_hard_ones():
    assert {2**63 - 1, -(2**63), 2**53 + 1} <= set(hard_values(ElementType.INT64).tolist())
    assert 2**64 - 1 in hard_values(ElementType.UINT64).tolist()
    assert set(hard_values(ElementType.INT4).tolist()) == set(range(-8, 8))
    assert len(set(hard_values(ElementType.FLOAT8E5M2).tobytes())) == 256
    assert {np.inf, 2.0**-24} <= set(hard_values(ElementType.FLOAT16).tolist())
    assert all(len(hard_values(element)) % 2 for element in ElementType)


def test_generation_gives_the_same_bytes_each_time(cases):
    def stored(case):
        outputs = case.data_sets[0].outputs.items()
        return case.model, [values.dumps(value, case.signature.outputs[name]) for name, value in outputs]

    assert list(map(stored, container_cases())) == list(map(stored, cases.values()))


def test_cases_survive_the_disk(cases, tmp_path):
    others = tuple(
        f"_{element}" for element in ElementType if element.name not in ("FLOAT", "INT4", "STRING")
    )
    for name, case in cases.items():
        if not any(f"{other}_" in f"{name}_" for other in others):
            save_case(tmp_path / name, case.model, case.data_sets)
            for before, after in zip(case.data_sets, load_case(tmp_path / name).data_sets, strict=True):
                assert disagreements(after.inputs, before.inputs, case.signature.inputs) == [], name
                assert disagreements(after.outputs, before.outputs, case.signature.outputs) == [], name


def run(case, backend):
    session = Session(case.model, backend=backend, threads=1 if backend == "onnxruntime" else None)
    outputs = case.signature.outputs
    return [
        each
        for data in case.data_sets
        for each in disagreements(session.run(data.inputs), data.outputs, outputs)
    ]


def test_onnxruntime_gives_the_expected_values_wherever_it_runs(cases):
    onnxruntime = pytest.importorskip("onnxruntime")
    passed = set()
    for name, case in cases.items():
        try:
            assert run(case, "onnxruntime") == [], name
        except UnsupportedError:
            continue
        passed.add(name)
    assert len(passed) == 362 or onnxruntime.__version__ != "1.32.0"
    assert len(passed) >= 300
    assert {"zipmap_int64_extreme", "dictvectorizer_string_float", "castmap_string_to_float_sparse"} <= passed


def test_the_reference_gives_the_expected_values_of_the_types_that_onnxruntime_lacks(cases):
    checked = 0
    for name, case in cases.items():
        if name.startswith(("tensor_", "sequence_")):
            try:
                assert run(case, "reference") == [], name
            except (UnsupportedError, ExecutionError):
                continue
            checked += 1
    assert checked >= 200
