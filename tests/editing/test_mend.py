"""`mend` declares what the audit observes."""

import numpy as np
import onnx
import pytest

from onnxbind import FormatError, Signature, SignatureWarning, ValidationError
from onnxbind.auditing import audit
from onnxbind.editing import _mend, edit
from onnxbind.typeinfo import parse
from tests.editing.models import IRIS, bare, edited, types
from tests.paths import EXPORTED_MODELS, PIPELINES
from tests.sessions.models import AFFINE, model

JOINED = "g(float[?,1] a, float[?,2] b) => (float[1,9] y) { y = Concat<axis=1>(a, b) }"
ADDED = "g(float[n] a, float[m] b) => (float[?] y) { y = Add(a, b) }"
CUT = """g(float[rows,seq] x) => (float[rows,1] y)
    <int64[1] zero = {0}, int64[1] end = {16}, int64[1] one = {1}> {
    head = Slice(x, zero, end, one) y = ReduceMean(head, one) }"""
FOLDED = "g(float[2,?] x) => (float[2,?,4] y) <int64[3] s = {2, -1, 4}> { y = Reshape(x, s) }"
PINNED = "g(float[n,k] x) => (float[n,1] y) <float[3,1] w = {1, 2, 3}> { y = MatMul(x, w) }"


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        (JOINED, {"a": "float[N,1]", "b": "float[N,2]", "y": "float[N,3]"}),
        (PINNED, {"x": "float[n,3]", "y": "float[n,1]"}),
        (FOLDED, {"x": "float[2,x_1]", "y": "float[2,?,4]"}),
        (
            "g(float[?] x) => (float[1] y, float[?] z) { y = Concat<axis=0>(x, x) z = Neg(x) }",
            {"x": "float[N]", "y": 'float["2*N"]', "z": "float[N]"},
        ),
        (
            'g(float[N,?] "0.in") => (float[?,?] y) { y = Neg("0.in") }',
            {"0.in": "float[N,_0_in_1]", "y": "float[N,_0_in_1]"},
        ),
        ("g(float[?,N] x) => (float[?,?] y) { y = Neg(x) }", {"x": "float[N_1,N]", "y": "float[N_1,N]"}),
        (
            "g(float[?,2] x, float[2,?] h) => (float[?,4] y) { t = Transpose(h) y = Concat<axis=1>(x, t) }",
            {"x": "float[N,2]", "h": "float[2,N]", "y": "float[N,4]"},
        ),
    ],
    ids=["ties", "pinned", "multiple", "formula", "odd name", "taken name", "first in one"],
)
def test_the_mended_signature_is_true(graph, expected):
    result = edited(graph, mend=True)
    assert types(result) == expected
    assert audit(result).ok
    assert result.graph.node == model(graph).graph.node


def test_bounds_and_multiples_are_stated_beside_what_was_stated():
    constraints = Signature.from_model(
        edited(CUT, mend=True, ranges={"x": (0, 1), "seq": (2, None)})
    ).constraints
    assert constraints.ranges == {"x": (0, 1), "seq": (2, 16)}
    assert Signature.from_model(edited(FOLDED, mend=True)).constraints.multiples == {"x_1": 4}


def test_a_true_signature_is_left_as_it_is():
    assert edited(AFFINE, mend=True) == model(AFFINE)


def test_what_the_graph_proves_is_not_stated():
    result = edit(EXPORTED_MODELS / "torchscript_kv_reused_symbol" / "model.onnx", mend=True)
    assert not Signature.from_model(result).constraints
    assert audit(result).ok


def test_a_count_of_elements_is_not_taken_for_the_size_of_the_input():
    result = edited("g(float[n] x) => (int64[7,?] y) { y = NonZero(x) }", mend=True)
    assert types(result)["y"] == "int64[1,?]"


def test_denotations_stay():
    subject = model(JOINED)
    subject.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    subject.graph.output[0].type.denotation = "TENSOR"
    result = edit(subject, mend=True)
    assert result.graph.input[0].type.tensor_type.shape.dim[0].denotation == "DATA_BATCH"
    assert result.graph.output[0].type.denotation == "TENSOR"


def test_the_denotations_of_a_wrong_rank_go():
    subject = model(JOINED.replace("float[1,9]", "float[9]"))
    subject.graph.output[0].type.tensor_type.shape.dim[0].denotation = "DATA_FEATURE"
    assert Signature.from_model(edit(subject, mend=True)).outputs["y"] == parse("float[N,?]")


@pytest.mark.parametrize("path", sorted(PIPELINES.glob("*.onnx")), ids=lambda path: path.stem)
def test_a_real_pipeline_passes_the_audit_after_it(path):
    assert audit(edit(path, mend=True)).ok


def test_a_zipmap_that_is_declared_as_a_tensor_loads_again():
    subject = onnx.load(IRIS)
    subject.graph.output[1].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, [None, 3]))
    with pytest.raises(FormatError):
        edit(subject, rename={"X": "x"})
    result = edit(subject, mend=True)
    call = {"X": np.float32([[5.1, 3.5, 1.4, 0.2]])}
    assert bare(result, call)["output_probability"] == bare(onnx.load(IRIS), call)["output_probability"]
    assert types(result)["output_probability"] == "seq(map(string, float))"


@pytest.mark.parametrize(
    "graph",
    [
        "g(float[n] x) => (double[count] y) { y = Unique(x) }",
        "g(float[n] x) => (float[count] y) <double[n] h> { h = Neg(x) y = Unique(h) }",
    ],
    ids=["output", "inner value"],
)
def test_a_wrong_element_type_is_corrected_and_the_shape_stays(graph):
    assert types(edited(graph, mend=True))["y"] == "float[count]"


def test_a_model_that_is_refused_for_its_nodes_is_not_mended():
    with pytest.raises(FormatError):
        edited("g(float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }", mend=True)


PICKY = "g(string[?] i) => (float[1] y) { y = Cast<to=1>(i) }"


def test_without_a_call_that_works_nothing_is_mended():
    with pytest.raises(ValidationError, match="works in none of the audit's calls"):
        edited(PICKY.replace("?", "1"), mend=True, verify=False)


def test_an_undecided_audit_mends_only_what_the_user_accepts_unverified():
    with pytest.raises(ValidationError, match="the audit cannot judge"):
        edited(PICKY, mend=True)
    with pytest.warns(SignatureWarning, match="could not tell"):
        assert types(edited(PICKY, mend=True, verify=False))["y"] == "float[?]"
    assert types(edited(PICKY, mend=True, inputs={"i": ["1"]}))["y"] == "float[N]"


@pytest.mark.parametrize(
    ("graph", "left"),
    [
        ("g(float[n] x, float[n] z) => (float[n] y) { y = Neg(x) }", "unused: z"),
        ("g(float[batch,2] x) => (float[batch,2] y) { y = Softmax<axis=0>(x) }", "mixed: batch"),
    ],
)
def test_what_no_declaration_mends_is_told(graph, left):
    with pytest.warns(SignatureWarning, match=f"`check` still reports it: {left}"):
        edited(graph, mend=True)


@pytest.fixture
def printed(cli, tmp_path):
    def lines(graph, *options):
        onnx.save(model(graph), tmp_path / "m.onnx")
        result = cli("edit", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", "--mend", *options)
        assert result.exit_code == 0
        return result.stdout.splitlines()[1:]

    return lines


def test_a_corrected_declaration_is_printed_as_one(printed):
    assert printed(PINNED) == [
        "corrected   input 'x' is float[n,3], and was declared as float[n,k]",
        "1 corrected; no node has changed, and the calls that worked still fit",
    ]
    assert "corrected   dimension 'x_1' is a multiple of 4" in printed(FOLDED)
    assert printed(AFFINE) == ["nothing to mend"]


def test_a_call_that_no_longer_fits_is_printed_as_breaking(printed):
    cut, summary = printed(CUT)
    assert cut.startswith("breaking    dimension 'seq' takes at most 16; a call with rows = ")
    assert summary == "0 corrected, 1 breaking; no node has changed"
    tied, output, summary = printed(ADDED)
    assert tied.startswith("breaking    input ")
    assert output.startswith("corrected   output 'y'")
    assert summary.startswith("1 corrected, 1 breaking")


def test_a_requested_change_is_printed_apart_from_the_corrections(printed):
    lines = printed(PINNED, "--rename", "y=z")
    assert "output-renamed" in lines[0]
    assert lines[1] == "1 breaking"
    assert lines[2].startswith("corrected   input 'x'")


def test_a_type_that_kept_the_model_from_loading_is_printed(printed):
    lines = printed("g(float[n] x) => (double[n] y) { y = Neg(x) }")
    assert "refused the model for a declared type" in lines[0]
    assert lines[1] == "corrected   output 'y' is float[n], and was declared as double[n]"


def test_a_mended_model_is_run_beside_its_original_unless_that_is_turned_off(monkeypatch):
    def changing(model, constraints):
        model.graph.node[0].op_type = "Sub"

    monkeypatch.setattr(_mend, "state_constraints", changing)
    with pytest.raises(ValidationError, match="gives another 'y' than the original"):
        edited(ADDED, mend=True)
    assert edited(ADDED, mend=True, verify=False).graph.node[0].op_type == "Sub"
