import errno
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from onnxbind import FormatError, ValidationError, values
from onnxbind.typeinfo import parse
from onnxbind.values._proto import _io
from tests.values.oracles import arrays_in, fingerprint

PAYLOAD = np.float32([1.5, 2.5]).tobytes()


def external(folder, **entries):
    message = TensorProto(dims=[2], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        message.external_data.add(key=key, value=str(value))
    (folder / "value.pb").write_bytes(message.SerializeToString())
    return folder / "value.pb"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "secret.bin").write_bytes(PAYLOAD)
    (tmp_path / "case").mkdir()
    (tmp_path / "case" / "data.bin").write_bytes(b"1234" + PAYLOAD)
    return tmp_path / "case"


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("length", [{}, {"length": 8}, {"length": 0}])
def test_external_data_is_found_beside_its_file(folder, length, mmap):
    assert values.load(external(folder, location="data.bin", offset=4, **length), mmap=mmap).tolist() == [
        1.5,
        2.5,
    ]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "../secret.bin"}, "inside its folder"),
        ({"location": "..\\secret.bin"}, "inside its folder"),
        ({"location": "C:secret.bin"}, "absolute"),
        ({"location": "absent.bin"}, "absent.bin"),
        ({"location": "."}, "not a regular file"),
        ({"location": "x" * 5000}, "external data"),
        ({}, "no location"),
        ({"location": "data.bin", "offset": -4}, "not a number"),
        ({"location": "data.bin", "offset": "four"}, "not a number"),
        ({"location": "data.bin", "offset": 8}, "past its end"),
        ({"location": "data.bin", "length": 2**40}, "external length"),
    ],
)
def test_bad_external_data_is_refused(folder, entries, cause):
    with pytest.raises(FormatError, match=rf"value\.pb: .*{cause}"):
        values.load(external(folder, **entries), parse("float[2]"))


def test_external_data_cannot_leave_by_an_absolute_path_or_a_link(folder):
    with pytest.raises(FormatError, match="absolute"):
        values.load(external(folder, location=folder.parent / "secret.bin"), parse("float[2]"))
    try:
        (folder / "link").symlink_to(folder.parent)
    except OSError:
        pytest.skip("links are not allowed here")
    with pytest.raises(FormatError, match="leads out"):
        values.load(external(folder, location="link/secret.bin"), parse("float[2]"))


def test_a_message_needs_to_be_told_its_folder(folder):
    message = onnx.load_tensor(external(folder, location="data.bin", offset=4))
    assert values.from_proto(message, base_dir=folder).tolist() == [1.5, 2.5]
    with pytest.raises(FormatError, match="base_dir"):
        values.from_proto(message)


@pytest.mark.parametrize("external_data", [False, True])
def test_mapped_arrays_are_views_of_the_file_at_any_depth(tmp_path, external_data):
    info = parse("optional(seq(map(string, uint8[])))")
    value = [{"a": np.full(2000, 7, np.uint8)}, {"b": np.full(3000, 7, np.uint8)}]
    values.save(tmp_path / "value.pb", value, info, external_data=external_data)
    mapped, owned = (values.load(tmp_path / "value.pb", info, mmap=mmap) for mmap in (True, False))
    holder = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    changed = holder.read_bytes().replace(b"\7" * 1000, b"\5" * 1000)
    with holder.open("r+b") as file:
        file.write(changed)
    assert [(set(array), array.flags.writeable) for array in arrays_in(mapped)] == [({5}, False)] * 2
    assert fingerprint(owned) == fingerprint(value)


def test_saving_and_loading_make_no_second_copy(tmp_path):
    value, info = [np.ones(4_000_000, np.float32)], parse("seq(float[])")
    values.loads(values.dumps([], info), info)
    tracemalloc.start()
    values.save(tmp_path / "value.pb", value, info)
    saving = tracemalloc.get_traced_memory()[1]
    values.load(tmp_path / "value.pb", info)
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < value[0].nbytes * 0.1
    assert value[0].nbytes < loading < value[0].nbytes * 1.1


def test_past_the_message_limit_a_value_goes_to_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(_io, "MESSAGE_LIMIT", 50_000)
    for fill in (1, 2):
        array = np.full(20_000, fill, np.float32)
        values.save(tmp_path / "value.pb", array)
        assert len(list(tmp_path.iterdir())) == 2
        assert np.array_equal(values.load(tmp_path / "value.pb"), array)
        assert np.array_equal(
            numpy_helper.to_array(onnx.load_tensor(tmp_path / "value.pb"), str(tmp_path)), array
        )
    with pytest.raises(FormatError, match="strings cannot be stored as external"):
        values.save(tmp_path / "value.pb", np.array(["x" * 60_000], object))
    assert np.array_equal(values.load(tmp_path / "value.pb"), array)
    values.save(tmp_path / "value.pb", array[:5])
    assert os.listdir(tmp_path) == ["value.pb"]


def test_a_message_past_two_gibibytes_names_the_limit():
    with pytest.raises(FormatError, match="2 GiB"):
        values.dumps(np.zeros(2**31, np.uint8))  # Never touched, so it takes no memory.


def test_a_refused_value_leaves_the_old_file(tmp_path):
    values.save(tmp_path / "value.pb", np.arange(3))
    with pytest.raises(ValidationError):
        values.save(tmp_path / "value.pb", [np.zeros(500), None], parse("seq(double[])"), external_data=True)
    assert values.load(tmp_path / "value.pb").tolist() == [0, 1, 2]
    assert os.listdir(tmp_path) == ["value.pb"]


_INTERRUPTED_SAVE = """
import resource, signal, sys, numpy as np
from onnxbind.values import save
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    save(sys.argv[1], np.ones(1_000_000))
except OSError as error:
    print(error.errno, error.filename)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk full"])
def test_an_interrupted_save_leaves_the_old_file(tmp_path, handler):
    path = tmp_path / "value.pb"
    values.save(path, np.arange(3))
    child = subprocess.run(
        [sys.executable, "-Bc", _INTERRUPTED_SAVE, path, handler], capture_output=True, text=True
    )
    if handler == "SIG_DFL":
        assert child.returncode < 0
    else:
        assert child.stdout.split(maxsplit=1) == [str(errno.EFBIG), f"{path}\n"]
        assert os.listdir(tmp_path) == ["value.pb"]
    assert values.load(path).tolist() == [0, 1, 2]
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["value.pb"]
