"""Data sets in `.npz` files, and in onnxruntime's `inputs.pb` and `outputs.pb`."""

import io
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from onnxbind import FormatError
from onnxbind.testdata_loader import load_case
from tests.testdata_loader.folders import DIFFERENCE, NEG, SUB, A, B, assert_sound, plain, write_case

IMAGE = "(float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"


def npz_set(folder, graph, **arrays):
    np.savez_compressed(write_case(folder, graph) / "test_data_0.npz", **arrays)
    return load_case(folder).data_sets[0]


@pytest.mark.parametrize(
    "arrays",
    [
        {"inputs": [A, B], "outputs": [DIFFERENCE]},
        {"inputs": np.asfortranarray(np.array([A, B], ">f8")), "outputs": DIFFERENCE},
        {"b": B, "a": A, "y": DIFFERENCE},
        {"input_1": B, "input_0": A, "output_0": DIFFERENCE},
    ],
)
def test_the_forms_of_an_npz_set(tmp_path, arrays):
    data_set = npz_set(tmp_path, SUB, **arrays)
    assert_sound(data_set)
    assert (data_set.name, data_set.notes) == ("test_data_0.npz", ())
    assert data_set.inputs["a"].dtype == np.float32


@pytest.mark.parametrize("stored", [A[None, None], A[None]], ids=["stacked", "axis left out"])
def test_the_declared_rank_tells_whether_there_is_an_extra_axis(tmp_path, stored):
    data_set = npz_set(tmp_path, IMAGE, inputs=stored, outputs=-stored)
    assert (plain(data_set.inputs), plain(data_set.outputs)) == ({"x": [[5, 7]]}, {"y": [[-5, -7]]})


def test_without_a_declared_rank_the_reading_is_reported(tmp_path):
    data_set = npz_set(tmp_path, "(float[] x) => (float[] y) { y = Neg(x) }", inputs=[A], labels=B)
    assert plain(data_set.inputs) == {"x": [5, 7]}
    assert "declares no rank" in data_set.notes[0]
    assert data_set.notes[1] == "ignored the arrays 'labels'"


def test_bfloat16_which_numpy_saves_as_bare_bytes(tmp_path):
    graph = "(bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }"
    value = npz_set(tmp_path, graph, x=A.astype(ml_dtypes.bfloat16)).inputs["x"]
    assert (value.dtype, value.tolist()) == (ml_dtypes.bfloat16, [5, 7])


def test_a_stack_of_the_wrong_height_is_refused(tmp_path):
    with pytest.raises(FormatError, match=r"test_data_0\.npz: 'inputs' has shape \[3, 2\]"):
        npz_set(tmp_path, SUB, inputs=[A, A, A])


class LeavesATrace:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    with pytest.raises(FormatError, match=r"test_data_0\.npz: array 'inputs': .*pickled"):
        npz_set(tmp_path, NEG, inputs=np.array([LeavesATrace(tmp_path / "trace")]))
    assert not (tmp_path / "trace").exists()


def npy_header(shape):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return stream.getvalue()


@pytest.mark.parametrize(
    ("member", "message"),
    [
        (npy_header((2**40,)) + bytes(4), "but 4 bytes follow"),
        (npy_header((-1,)) + bytes(4), "but 4 bytes follow"),
        (npy_header((0, 2**70)), "but 0 bytes follow"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{", "no valid .npy header"),
        (b"text", "no valid .npy header"),
    ],
)
def test_the_sizes_in_a_header_are_checked_first(tmp_path, member, message):
    with zipfile.ZipFile(write_case(tmp_path, NEG) / "test_data_0.npz", "w") as archive:
        archive.writestr("inputs.npy", member)
    with pytest.raises(FormatError, match=message):
        load_case(tmp_path).data_sets[0]


def field(number, payload):
    tag = number << 3 | 2
    return bytes([tag] if tag < 128 else [tag & 127 | 128, tag >> 7]) + delimited(payload)


def delimited(payload):
    assert len(payload) < 128
    return bytes([len(payload)]) + payload


def tensor_item(array, name=b""):
    return delimited(field(16, numpy_helper.from_array(array).SerializeToString()) + field(15, name))


def bundled_set(folder, graph, inputs, outputs=None):
    (write_case(folder, graph) / "set").mkdir()
    (folder / "set" / "inputs.pb").write_bytes(inputs)
    if outputs is not None:
        (folder / "set" / "outputs.pb").write_bytes(outputs)
    return load_case(folder).data_sets[0]


@pytest.mark.parametrize(
    "inputs", [tensor_item(A) + tensor_item(B), tensor_item(B, b"b") + tensor_item(A, b"a")]
)
def test_tensors_in_one_file(tmp_path, inputs):
    assert_sound(bundled_set(tmp_path, SUB, inputs, tensor_item(DIFFERENCE)))


def test_maps_and_sequences_of_maps_in_one_file(tmp_path):
    graph = "(map(string, double) x) => (seq(map(int64, float)) y) { y = Unused(x) }"
    entry = field(1, field(1, "é".encode()) + b"\x11" + struct.pack("<d", 0.1))
    row = field(1, b"\x08\x07\x15" + struct.pack("<f", 0.5)) + field(1, b"")  # Zeros are not written.
    data_set = bundled_set(
        tmp_path,
        graph,
        delimited(field(4, entry) + field(17, b"debug info")),
        delimited(field(14, field(1, row) + field(1, b""))),
    )
    assert (data_set.inputs["x"], data_set.outputs["y"]) == ({"é": 0.1}, [{7: 0.5, 0: 0.0}, {}])


@pytest.mark.parametrize(
    "content",
    [tensor_item(A)[:-3], b"\xff" * 12, delimited(b""), numpy_helper.from_array(A).SerializeToString()],
)
def test_a_broken_bundle_is_named(tmp_path, content):
    with pytest.raises(FormatError, match=r"inputs\.pb: item 0 is cut short"):
        bundled_set(tmp_path, NEG, content)
