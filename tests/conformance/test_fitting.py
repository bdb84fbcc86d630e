"""Cases are lowered where that keeps their meaning, and left out where it does not."""

import pytest

from onnxbind.conformance import Selection, Settings, run


def fitted(*names, **fit):
    return {case.name: case for case in Selection(suites="node", names=names, **fit).cases()}


def test_lowered_cases_keep_their_names_and_still_pass():
    names = ["test_basic_conv_with_padding", "test_gridsample_bicubic", "test_reduce_max_keepdims_example"]
    cases = fitted(*names, max_opset=17)
    assert set(cases) == set(names)
    assert {case.model.opset_import[0].version for case in cases.values()} == {17}
    assert run(Selection(suites="node", names=names, max_opset=17), Settings()).summary["passed"] == 3


@pytest.mark.parametrize(
    ("name", "opset"),
    [
        ("test_wrap_pad", 17),
        ("test_gridsample_volumetric_nearest_align_corners_0", 17),
        ("test_softmax_axis_0", 11),
        ("test_resize_upsample_scales_linear", 11),
        ("test_bernoulli", 17),
    ],
)
def test_a_case_with_no_earlier_form_is_left_out(name, opset):
    assert set(fitted("test_abs", name, max_opset=opset)) == {"test_abs"}


def test_the_ir_version_is_lowered_unless_a_type_needs_it():
    cases = fitted("test_abs", "test_cast_FLOAT_to_INT4", max_ir_version=6)
    assert {name: case.model.ir_version for name, case in cases.items()} == {"test_abs": 6}


def test_later_inputs_become_initializers():
    [case] = fitted("test_gemm_default_vector_bias", constant_inputs=True).values()
    assert list(case.data_sets[0].inputs) == ["a"]
    assert [tensor.name for tensor in case.model.graph.initializer] == ["b", "c"]
    selection = Selection(suites="node", names=[case.name], constant_inputs=True)
    report = run(selection, Settings(backend="reference"))
    assert report.ok
    assert report.settings["constant_inputs"] is True
