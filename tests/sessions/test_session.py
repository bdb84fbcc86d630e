import gc
import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

from onnxbind import ExecutionError, FormatError, Session, SignatureWarning, UnsupportedError, ValidationError
from onnxbind.graphs import _writing
from onnxbind.testdata_loader import load_case
from onnxbind.values import NamedValues, compare, infer
from tests.paths import EXPORTED_MODELS
from tests.sessions.models import AFFINE, assert_same, floats, model, needs_onnxruntime, on_both, session

X, Y = floats([1, 1, 1], [2, 0, -1]), floats([2, 3, 4], [3, 1, -2])
TWO = "g(float[n] a, float[n] b) => (float[n] sum, float[n] negated) { sum = Add(a, b) negated = Neg(b) }"


@on_both
def test_feeds_are_a_mapping_or_a_list_and_outputs_come_in_order(backend):
    two = session(TWO, backend)
    for feeds in ({"b": [3], "a": [1]}, [[1], [3]], (floats(1), floats(3)), NamedValues(a=[1], b=[3])):
        outputs = two.run(feeds)
        assert type(outputs) is NamedValues
        assert list(outputs) == ["sum", "negated"]
        assert_same(list(outputs.values()), [floats(4), floats(-3)])


def test_a_table_feeds_one_input_a_column():
    pandas = pytest.importorskip("pandas")
    assert_same(session(TWO).run(pandas.DataFrame({"a": [1.0, 2], "b": [3.0, 4]}))["sum"], floats(4, 6))


@on_both
def test_a_model_is_a_path_bytes_or_a_message(backend, tmp_path):
    proto = model(AFFINE)
    onnx.save(proto, tmp_path / "m.onnx")
    for source in (proto, proto.SerializeToString(), tmp_path / "m.onnx", str(tmp_path / "m.onnx")):
        assert_same(Session(source, backend=backend).run([X])["y"], Y)


def test_one_error_lists_all_that_is_wrong_with_a_call():
    with pytest.raises(ValidationError) as raised:
        session(TWO).run({"a": "text", "c": [1]})
    assert sorted(problem.path for problem in raised.value.problems) == ["a", "b", "c"]


@pytest.mark.parametrize("feeds", [[X, X], X, None, {0: X}])
def test_feeds_of_another_form_are_refused(feeds):
    with pytest.raises(ValidationError):
        session(AFFINE).run(feeds)


@pytest.mark.parametrize(
    "arguments", [{"threads": 0}, {"threads": 1.5}, {"dims": "no"}, {"providers": [1]}, {"options": 3}]
)
@on_both
def test_unusable_arguments_are_refused(backend, arguments):
    with pytest.raises(ValidationError, match=next(iter(arguments))):
        Session(model(AFFINE), backend=backend, **arguments)


def test_strict_refuses_to_convert():
    with pytest.raises(ValidationError, match="double"):
        session(AFFINE, strict=True).run([X.astype(np.float64)])


@on_both
def test_dimension_names_warn_once_a_session_at_the_callers_line(backend):
    two, feeds = session(TWO, backend), {"a": floats(1, 2, 3), "b": floats(1)}
    with pytest.warns(SignatureWarning, match="n is 3, set by input 'a'") as caught:
        sums = [two.run(each)["sum"] for each in (feeds, feeds | {"a": floats(1, 2)})]
    assert_same(sums, [floats(2, 3, 4), floats(2, 3)])
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ValidationError, match="n is 3"):
        session(TWO, backend, dims="error").run(feeds)
    with warnings.catch_warnings(action="error"):
        session(TWO, backend, dims="ignore").run(feeds)


@on_both
def test_a_finding_is_added_to_the_runtimes_error(backend):
    with pytest.warns(SignatureWarning), pytest.raises(ExecutionError, match="likely cause: b: .*n is 3"):
        session(TWO, backend).run({"a": floats(1, 2, 3), "b": floats(1, 2)})


@on_both
def test_an_outputs_shape_is_only_a_warning_even_after_a_call_that_fitted(backend):
    ramp = session(
        "g(float n) => (float[2] y) <float zero = {0}, float one = {1}> { y = Range(zero, n, one) }",
        backend,
        dims="error",
    )
    ramp.run([np.array(2, np.float32)])
    with pytest.warns(SignatureWarning, match="y: expected float\\[2\\], got float\\[3\\]"):
        assert_same(ramp.run([np.array(3, np.float32)])["y"], floats(0, 1, 2))


@pytest.mark.parametrize("backend", [pytest.param("onnxruntime", marks=needs_onnxruntime), "reference"])
@pytest.mark.parametrize(("ir_version", "opset"), [(10, 21), (3, 8)])
def test_an_initializer_listed_as_an_input_can_be_overridden(backend, ir_version, opset):
    graph = "g(float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }"
    scaling = session(model(graph, ir_version=ir_version, opset=opset), backend)
    assert_same(scaling.run({"x": [3, 3], "w": [5, 6]})["y"], floats(15, 18))
    assert_same(scaling.run({"x": [3, 3]})["y"], floats(3, 6))
    with pytest.raises(ValidationError, match="w: expected float\\[2\\]"):
        scaling.run({"x": [3, 3], "w": [5]})


@on_both
def test_outputs_share_no_memory_with_inputs_constants_or_later_calls(backend):
    aliasing = session(
        """g(float[2] x, seq(float[2]) items)
        => (float[2] x, float[2] w, float[1,2] row, float[1,2] constant_row, seq(float[2]) items,
            seq(float[2]) longer)
        <float[2] w = {1, 2}, int64[2] shape = {1, 2}> {
            row = Reshape(x, shape)
            constant_row = Reshape(w, shape)
            longer = SequenceInsert(items, w)
        }""",
        backend,
    )
    x, item = floats(3, 4), floats(5, 6)
    expected = [[3, 4], [1, 2], [[3, 4]], [[1, 2]], [[5, 6]], [[5, 6], [1, 2]]]
    for _ in range(2):
        outputs = aliasing.run({"x": x, "items": [item]})
        assert [np.array(value).tolist() for value in outputs.values()] == expected
        for value in outputs.values():
            for array in value if isinstance(value, list) else [value]:
                array[...] = 0
    assert (x.tolist(), item.tolist()) == ([3, 4], [5, 6])


@on_both
def test_the_callers_model_is_neither_changed_nor_watched(backend):
    proto = model(TWO)
    before = proto.SerializeToString()
    two = Session(proto, backend=backend)
    two.subgraph(outputs=["sum"])
    assert proto.SerializeToString() == before
    proto.graph.node[1].op_type = "Abs"
    assert_same(two.run({"b": [3]}, outputs=["negated"])["negated"], floats(-3))


@on_both
def test_everything_fails_clearly_after_close(backend):
    with session(AFFINE, backend) as affine:
        plan = affine.plan()
        plan(X), affine.run([X])
    affine.close()
    for use in (
        lambda: affine.run([X]),
        lambda: plan(X),
        affine.plan,
        affine.subgraph,
        lambda: affine.devices,
    ):
        with pytest.raises(ExecutionError, match="the session is closed"):
            use()
    assert "closed" in repr(affine)
    assert list(affine.signature.inputs) == ["x"]


def save_with_external_data(folder):
    proto = model(
        "g(float[3] x) => (float[3] y, float[3] z) { scaled = Mul(x, w) y = Neg(scaled) z = Add(x, b) }"
    )
    for name, values in (("w", floats(1, 2, 3)), ("b", floats(4, 5, 6))):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    folder.mkdir(exist_ok=True)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    return folder / "m.onnx"


@on_both
def test_external_data_serves_the_whole_model_and_its_parts(backend, tmp_path, monkeypatch):
    save_with_external_data(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    opened = Session("model/m.onnx", backend=backend)
    monkeypatch.chdir(tmp_path.parent)
    assert_same(opened.run([[1, 1, 1]])["y"], floats(-1, -2, -3))
    assert_same(opened.run([[1, 1, 1]], outputs=["z"])["z"], floats(5, 6, 7))
    assert_same(opened.subgraph(outputs=["scaled"]).run([[2, 2, 2]])["scaled"], floats(2, 4, 6))


@needs_onnxruntime
def test_external_data_serves_a_part_beside_the_callers_options(tmp_path):
    import onnxruntime

    opened = Session(save_with_external_data(tmp_path), options=onnxruntime.SessionOptions())
    assert_same(opened.run([[1, 1, 1]], outputs=["z"])["z"], floats(5, 6, 7))


@on_both
@pytest.mark.parametrize("kept", [0, 1 << 20])
def test_external_data_stays_inside_the_models_folder(backend, kept, tmp_path, monkeypatch):
    monkeypatch.setattr("onnxbind._util._held_file._LARGEST_IN_MEMORY", kept)
    monkeypatch.setattr("onnxbind.typeinfo._boundary._CHUNK", 11)
    proto = onnx.load(save_with_external_data(tmp_path), load_external_data=False)
    with pytest.raises(FormatError, match="give the model by its path"):
        Session(proto, backend=backend)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = "../m.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(FormatError, match="m.onnx: tensor 'w'.*inside its folder"):
        Session(tmp_path / "inner/m.onnx", backend=backend)


@on_both
def test_a_model_too_large_for_one_message_goes_through_a_temporary_folder(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(_writing, "MESSAGE_LIMIT", 2000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    proto = model("g(float x) => (float[1000] y, float z) { y = Mul(x, w) z = Neg(x) }")
    weights = np.arange(1000, dtype=np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    with Session(proto, backend=backend) as large:
        part = large.subgraph(outputs=["y"])
        assert_same(large.run([2])["y"], 2 * weights)
    assert_same(part.subgraph().run([3])["y"], 3 * weights)
    part.close()
    gc.collect()
    assert list(tmp_path.iterdir()) == []


@on_both
def test_what_is_not_a_model_is_refused(backend, tmp_path):
    (tmp_path / "m.onnx").write_bytes(model(AFFINE).SerializeToString()[:40])
    with pytest.raises(FormatError, match="m.onnx"):
        Session(tmp_path / "m.onnx", backend=backend)
    with pytest.raises(FileNotFoundError):
        Session(tmp_path / "absent.onnx", backend=backend)
    with pytest.raises(TypeError, match="not int"):
        Session(3, backend=backend)


@on_both
def test_a_missing_operator_is_unsupported_and_a_failing_one_an_error(backend, capfd):
    with pytest.raises(UnsupportedError, match="Nonesuch"):
        session("g(float x) => (float y) { y = com.microsoft.Nonesuch(x) }", backend)
    lookup = session("g(int64 i) => (float y) <float[2] w = {1, 2}> { y = Gather(w, i) }", backend)
    with pytest.raises(ExecutionError, match="out of"):
        lookup.run([7])
    assert_same(lookup.run([1])["y"], np.array(2, np.float32))
    assert capfd.readouterr() == ("", "")


@needs_onnxruntime
@pytest.mark.filterwarnings("ignore::onnxbind.SignatureWarning")
@pytest.mark.parametrize("name", sorted(path.parent.name for path in EXPORTED_MODELS.glob("*/model.onnx")))
def test_exported_models_give_their_frameworks_outputs(name):
    case = load_case(EXPORTED_MODELS / name)
    exported = Session(case.model_path, threads=1)
    for data_set in case.data_sets:
        outputs = exported.run(data_set.inputs)
        for output, expected in data_set.outputs.items():
            assert compare(outputs[output], expected, case.signature.outputs[output]) == []


def test_without_onnxruntime_the_default_is_the_reference(tmp_path):
    onnx.save(model(AFFINE), tmp_path / "m.onnx")
    script = """
import sys
sys.modules["onnxruntime"] = None
import onnxbind
session = onnxbind.Session("m.onnx")
print(session.backend, session.run([[[1, 1, 1]]])["y"].tolist())
for attempt in (lambda: onnxbind.Session("m.onnx", backend="onnxruntime"), lambda: onnxbind.values.to_ort(1)):
    try:
        attempt()
    except onnxbind.UnsupportedError as error:
        print("onnxbind[cpu]" in str(error))
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["reference [[2.0, 3.0, 4.0]]", "True", "True"], result.stderr


@on_both
def test_damage_among_the_nodes_names_the_file(tmp_path, backend):
    whole = model("g(float[n] x) => (float[n] y) { y = Relu(x) }")
    whole.graph.node[0].doc_string = "." * 100_000  # The signature's reader steps over a node this large.
    path = tmp_path / "damaged.onnx"
    path.write_bytes(whole.SerializeToString().replace(b"\x0a\x01x\x12\x01y", b"\x0a\x01x\x17\x01y"))
    with pytest.raises(FormatError) as caught:
        Session(path, backend=backend)
    assert str(caught.value).count("damaged.onnx") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd, and file names of any bytes")
def test_a_model_in_a_pipe_or_under_a_name_that_is_not_utf8(tmp_path):
    data = model(AFFINE).SerializeToString()
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(data)
        assert_same(Session(f"/dev/fd/{reading}").run([X])["y"], Y)
    path = tmp_path / os.fsdecode(b"mod\xe8le.onnx")
    path.write_bytes(data)
    assert_same(Session(path).run([X])["y"], Y)


@on_both
def test_a_rank_past_what_numpys_flat_iterator_takes(backend):
    text, other = (np.full((1,) * 40, item, object) for item in "ab")
    identity = session("g(string[] x) => (string[] y) { y = Identity(x) }", backend)
    result = identity.run([text])["y"]
    assert_same(result, text)
    assert "is 'a' and should be 'b'" in compare(result, other)[0].message
    assert infer(text).shape == text.shape
    with pytest.raises(ValidationError, match="1e"):
        session("g(float[] x) => (float[] x) {}", backend).run([np.full(text.shape, 1e300)])
