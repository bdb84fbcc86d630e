"""Every job reads a model's file alike, and refuses a faulty one in the same words."""

import os
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
import pytest
from google.protobuf import text_format

from onnxbind import FormatError, Session
from onnxbind.auditing import audit
from onnxbind.conformance import compare_models
from onnxbind.editing import edit
from onnxbind.training import Checkpoint, generate_artifacts
from tests.in_process import workers_in_process  # noqa: F401
from tests.training.models import linear, normal

MODEL = linear(inputs=40, outputs=30)  # Its weight is large enough to be mapped.
CONTENT = MODEL.SerializeToString()
X = normal(2, 40)
WEIGHT, BIAS = map(onnx.numpy_helper.to_array, MODEL.graph.initializer)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/fd, and file names of any bytes")


def opens_a_session(source):
    np.testing.assert_allclose(Session(source).run([X])["y"], X @ WEIGHT + BIAS, atol=1e-5)


def generates_artifacts(source):
    generate_artifacts(source, "artifacts")
    np.testing.assert_array_equal(Checkpoint.load("artifacts/checkpoint").parameters["w"], WEIGHT)


def edits(source):
    edited = edit(source, rename={"y": "z"})
    np.testing.assert_allclose(Session(edited).run([X])["z"], X @ WEIGHT + BIAS, atol=1e-5)


def compares(source):
    assert compare_models(source).verdict in ("same", "rounding")


JOBS = [opens_a_session, generates_artifacts, edits, compares]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(job, source):
    with pytest.raises(FormatError) as caught:
        job(source)
    return str(caught.value)


@contextmanager
def piped(content):
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reading}"


def written(content, name="m.onnx"):
    with open(name, "wb") as file:
        file.write(content)
    return name


def with_a_damaged_node():
    model = linear()
    model.graph.node[0].doc_string = "." * 20_000  # A signature's reader steps over a node this large.
    return model.SerializeToString().replace(b"\x12\x01y", b"\x17\x01y", 1)


DAMAGED = "not an ONNX model: it is cut short, damaged or of another kind"
FAULTY = {
    "empty": (b"", "not an ONNX model: it is empty"),
    "no graph": (b"\x08\x08", "not an ONNX model: it has no graph"),
    "cut short": (CONTENT[:-40], DAMAGED),
    "a damaged node": (with_a_damaged_node(), DAMAGED),
    "zip": (b"PK\x03\x04" + bytes(40), "not a binary ONNX model: it is a zip archive"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "a Git LFS pointer stands in place"),
    "text": (
        text_format.MessageToBytes(linear()),
        "not a binary ONNX model: it is in protobuf's text format",
    ),
}
faulty = pytest.mark.parametrize(("content", "cause"), FAULTY.values(), ids=FAULTY)


@faulty
def test_a_faulty_file_is_named_with_one_cause(content, cause):
    [message] = {refusal(job, written(content)) for job in JOBS}
    assert message.startswith(f"m.onnx: {cause}")


@faulty
def test_faulty_bytes_get_the_same_cause(content, cause):
    [message] = {refusal(job, content) for job in JOBS}
    assert message.startswith(cause)


@on_linux
@faulty
@pytest.mark.parametrize("job", JOBS)
def test_a_faulty_pipe_is_named_too(job, content, cause):
    with piped(content) as path:
        assert refusal(job, path).startswith(f"{path}: {cause}")


@on_linux
@pytest.mark.parametrize("job", JOBS)
def test_a_sound_model_is_read_from_a_pipe_and_under_a_name_that_is_not_utf8(job):
    with piped(CONTENT) as path:
        job(path)
    job(written(CONTENT, os.fsdecode(b"mod\xe8le.onnx")))


@on_linux
def test_the_audit_reads_a_pipe():
    with piped(CONTENT) as path:
        assert audit(path).working_calls > 0


@pytest.mark.parametrize("job", [opens_a_session, edits, compares])
def test_a_model_that_only_the_runtime_refuses_is_named(job):
    model = linear()
    model.graph.node[0].input[0] = "nonesuch"
    assert refusal(job, written(model.SerializeToString())).startswith("m.onnx")


@on_linux
def test_a_faulty_file_is_named_though_its_name_is_not_utf8():
    name = written(CONTENT[:-40], os.fsdecode(b"mod\xe8le.onnx"))
    assert {refusal(job, name) for job in JOBS} == {f"{name}: {DAMAGED}"}


def test_the_ort_format_is_refused_by_the_jobs_that_need_the_graph():
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "m.ort"
    options.log_severity_level = 3
    onnxruntime.InferenceSession(CONTENT, options)
    opens_a_session("m.ort")
    [message] = {refusal(job, "m.ort") for job in (generates_artifacts, edits)}
    assert message.startswith("m.ort: not a binary ONNX model: it is in onnxruntime's .ort format")


def with_external_data():
    onnx.save(linear(inputs=40, outputs=30), "m.onnx", save_as_external_data=True, location="data")
    return "m.onnx"


@pytest.mark.parametrize("job", JOBS)
def test_external_data_is_found_beside_the_model(job):
    job(with_external_data())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.remove, "external data 'data': No such file"),
        (lambda name: os.truncate(name, 100), "external data 'data' has 100 bytes"),
    ],
)
def test_faulty_external_data_is_named_with_one_cause(spoil, cause):
    path = with_external_data()
    spoil("data")
    [message] = {refusal(job, path) for job in JOBS}
    assert message.startswith(f"m.onnx: tensor 'w': {cause}")


def test_bytes_cannot_lead_to_external_data():
    with open(with_external_data(), "rb") as file:
        content = file.read()
    [message] = {refusal(job, content) for job in JOBS}
    assert message == "tensor 'w': its data is in a file beside the model's, so give the model by its path"
