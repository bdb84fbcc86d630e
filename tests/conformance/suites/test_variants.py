"""The variants suite: what it covers, that its answers are right, and that it finds faults."""

import pytest
from onnx import checker, defs

from onnxbind.conformance import Outcome, Settings
from onnxbind.conformance._judge import judge
from onnxbind.conformance._suites.variants import operators, variant_cases
from onnxbind.values import compare

PLANTED = {
    "AbsIn32Bits": "Abs",
    "AddThroughDouble": "Add",
    "GreaterAsNotLessOrEqual": "Greater",
    "SigmoidDropsNan": "Sigmoid",
    "ExpOfDoubleInFloat": "Exp",
    "ArgMaxTakesTheLastTie": "ArgMax",
    "SubSwapsAConstant": "Sub",
    "SqrtLosesAScalarsRank": "Sqrt",
    "ConvRepeatsTheFirstImage": "Conv",
    "TanhMissesItsTail": "Tanh",
}


def outcome(case, backend):
    return judge(lambda: case, Settings(backend=backend))[0]


@pytest.mark.parametrize(("fault", "operator"), PLANTED.items())
def test_a_planted_fault_is_found_by_a_case_that_the_sound_runtime_passes(fault, operator):
    backend = f"tests.conformance.planted_kernels:{fault}"
    found = next(case for case in variant_cases(operator) if outcome(case, backend) is Outcome.WRONG)
    assert outcome(found, "onnxruntime") is Outcome.PASSED


def test_most_operators_have_cases():
    names = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    assert set(operators()) <= names
    assert len(operators()) > 180


def test_cases_are_valid_and_the_same_each_time():
    for one, other in zip(variant_cases("Gemm"), variant_cases("Gemm"), strict=True):
        checker.check_model(one.model, full_check=True)
        assert (one.name, one.model) == (other.name, other.model)
        assert not compare(one.data_sets[0].outputs["y0"], other.data_sets[0].outputs["y0"], rtol=0, atol=0)


def test_names_are_unique_and_cover_each_version():
    names = [case.name for case in variant_cases("Softmax")]
    assert len(set(names)) == len(names)
    assert {name.split("_")[3] for name in names} >= {"v1", "v11", "v13"}


def test_softmax_before_opset_13_flattens_where_the_reference_evaluator_does_not():
    cases = [case for case in variant_cases("Softmax") if "_v11_float_plain" in case.name]
    assert {outcome(case, "onnxruntime") for case in cases} == {Outcome.PASSED}
