import errno
import itertools
import os
import shutil
import stat
import struct
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import flatbuffers
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxbind import FormatError
from onnxbind.training import Checkpoint
from tests.paths import ORT_TRAINING

THEIRS = (ORT_TRAINING / "mlp_sgd" / "checkpoint_after").read_bytes()
on_posix = pytest.mark.skipif(os.name != "posix", reason="Windows flushes no folder")


def filled(value, size=5000):
    return Checkpoint({"w": np.full(size, value, np.float32)}, properties={"value": value})


def value_of(path):
    """The one value that a whole checkpoint from `filled` holds."""
    checkpoint = Checkpoint.load(path)
    assert (checkpoint.parameters["w"] == checkpoint.properties["value"]).all()
    return checkpoint.properties["value"]


def forged(*, dims=(2,), code=1, raw=bytes(8), version=2, names=("w",), offset=-1):
    """A file built with the flatbuffers package alone. All its tensors share their dims and data."""
    builder = flatbuffers.Builder()
    data, shape = builder.CreateByteVector(raw), builder.CreateNumpyVector(np.array(dims, np.int64))
    tensors = []
    for name in map(builder.CreateString, names):
        builder.StartObject(7)
        for slot, target in ((0, name), (2, shape), (4, data)):
            builder.PrependUOffsetTRelativeSlot(slot, target, 0)
        builder.PrependInt32Slot(3, code, 0)
        builder.PrependInt64Slot(6, offset, -1)
        tensors.append(builder.EndObject())
    builder.StartVector(4, len(tensors), 4)
    for tensor in tensors:
        builder.PrependUOffsetTRelative(tensor)
    vector = builder.EndVector()
    builder.StartObject(4)
    builder.PrependUOffsetTRelativeSlot(0, vector, 0)
    module = builder.EndObject()
    builder.StartObject(4)
    builder.PrependInt32Slot(0, version, 0)
    builder.PrependUOffsetTRelativeSlot(1, module, 0)
    builder.Finish(builder.EndObject(), b"ODTC")
    return bytes(builder.Output())


def test_the_forged_file_is_sound_until_it_is_changed():
    assert Checkpoint.load(forged()).parameters["w"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        ((ORT_TRAINING / "cnn" / "model.onnx").read_bytes(), "not a checkpoint"),
        (forged(version=3), "version 3 .* a newer onnxbind"),
        (forged(version=1), "version 1 is not supported"),
        (forged(dims=(3,)), r"tensor 'w': float\[3\] needs 12 bytes, but there are 8"),
        (forged(dims=(1,)), "needs 4 bytes"),
        (forged(dims=(2**40,)), "needs 4398046511104 bytes"),
        (forged(dims=(-2, -1)), "not a possible shape"),
        (forged(dims=(2**62, 2**62, 0), raw=b""), "not a possible shape"),
        (forged(dims=(1,) * 65), "rank limit"),
        (forged(dims=(2**40,), code=8), "strings"),
        (forged(code=99), "99 is not an element type"),
        (forged(code=0), "0 is not an element type"),
        (forged(names=("w", "w")), "'w' occurs twice"),
        (forged(names=(b"\xff",)), "not UTF-8"),
        (forged(dims=(1 << 16,), raw=bytes(1 << 18), names=map(str, range(100))), "again and again"),
        (forged(raw=b"", offset=0), "'broken.data' is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(data, message, tmp_path):
    (tmp_path / "broken").write_bytes(data)
    with pytest.raises(FormatError, match=f"broken: .*{message}"):
        Checkpoint.load(tmp_path / "broken")


def test_folders_and_missing_files(tmp_path):
    with pytest.raises(FileNotFoundError):
        Checkpoint.load(tmp_path / "absent")
    with pytest.raises(FormatError, match="the file 'checkpoint' in it"):
        Checkpoint.load(ORT_TRAINING / "cnn")
    (tmp_path / "paramtrain_tensors.pbseq").touch()
    with pytest.raises(FormatError, match=r"\.pbseq files"):
        Checkpoint.load(tmp_path)


@pytest.mark.parametrize("writer", ["theirs", "ours"])
def test_no_truncated_file_loads(writer):
    data = THEIRS if writer == "theirs" else Checkpoint.load(THEIRS).to_bytes()
    for size in [*range(0, len(data), 20), *range(len(data) - 64, len(data))]:
        with pytest.raises(FormatError):
            Checkpoint.load(data[:size])


@settings(max_examples=150)
@given(st.integers(0, len(THEIRS) // 4 - 1), st.sampled_from([0, 1, 4, 8, 255, 2**16, 2**31, 2**32 - 4]))
def test_a_damaged_word_gives_only_a_format_error_and_little_memory(word, value):
    data = bytearray(THEIRS)
    struct.pack_into("<I", data, 4 * word, value)
    tracemalloc.start()
    with suppress(FormatError):
        Checkpoint.load(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_external_data_must_be_whole_and_its_own(tmp_path):
    for value, name in enumerate("ab"):
        filled(value).save(tmp_path / name, external_data=True)
    with pytest.raises(FormatError, match="load that by its path"):
        Checkpoint.load((tmp_path / "a").read_bytes())
    shutil.copy(tmp_path / "b.data", tmp_path / "a.data")
    os.truncate(tmp_path / "b.data", 100)
    for name in "ab":
        with pytest.raises(FormatError, match="cut short, or from another save"):
            Checkpoint.load(tmp_path / name)


def test_external_data_without_our_id_is_read_within_its_size(tmp_path):
    (tmp_path / "c").write_bytes(forged(raw=b"", offset=4))
    (tmp_path / "c.data").write_bytes(struct.pack("<3f", 1, 2, 3))
    assert Checkpoint.load(tmp_path / "c").parameters["w"].tolist() == [2, 3]
    os.truncate(tmp_path / "c.data", 11)
    with pytest.raises(FormatError, match="past the end of the external data"):
        Checkpoint.load(tmp_path / "c")


def test_external_data_is_not_followed_out_of_its_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "outside").write_bytes(bytes(8))
    (tmp_path / "inner" / "c").write_bytes(forged(raw=b"", offset=0))
    try:
        (tmp_path / "inner" / "c.data").symlink_to(tmp_path / "outside")
    except OSError:
        pytest.skip("this account cannot make links")
    with pytest.raises(FormatError, match="leads out of its folder"):
        Checkpoint.load(tmp_path / "inner" / "c")


@on_posix
@pytest.mark.parametrize("external_data", [False, True])
def test_the_folder_holds_a_whole_checkpoint_at_every_step_of_a_save(external_data, tmp_path, monkeypatch):
    path, seen = tmp_path / "checkpoint", []
    filled(1).save(path, external_data=external_data)

    def watched(call):
        def wrapper(*arguments):
            seen.append(value_of(path))
            call(*arguments)
            seen.append(value_of(path))

        return wrapper

    monkeypatch.setattr(os, "fsync", watched(os.fsync))
    monkeypatch.setattr(os, "replace", watched(os.replace))
    filled(2).save(path, external_data=external_data)
    assert seen == ([1] * 9 + [2] * 7 if external_data else [1, 1, 1, 2, 2, 2])


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


@on_posix
@pytest.mark.parametrize("external_data", [False, True])
def test_each_rename_of_a_save_reaches_the_disk_before_the_next(external_data, tmp_path, monkeypatch):
    steps, replace = [], os.replace

    def flush(descriptor):
        steps.append("folder" if os.path.samestat(os.fstat(descriptor), tmp_path.stat()) else "file")

    def rename(*paths):
        steps.append("rename")
        replace(*paths)

    monkeypatch.setattr(os, "fsync", flush)
    monkeypatch.setattr(os, "replace", rename)
    filled(1).save(tmp_path / "c", external_data=external_data)
    one_file = ["file", "rename", "folder"]
    assert steps == ([*one_file, *one_file, "rename", "folder"] if external_data else one_file)


@on_posix
@pytest.mark.parametrize(("failing", "kept"), [(1, 1), (2, 2), (3, 2)])
def test_a_folder_that_fails_to_flush_is_an_error_and_loses_no_data(failing, kept, tmp_path, monkeypatch):
    filled(1).save(tmp_path / "c", external_data=True)
    flushes = itertools.count(1)

    def flush(descriptor):
        if is_folder(descriptor) and next(flushes) == failing:
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", flush)
    with pytest.raises(OSError, match="Input/output error"):
        filled(2).save(tmp_path / "c", external_data=True)
    assert value_of(tmp_path / "c") == kept
    if kept == 1:
        assert sorted(os.listdir(tmp_path)) == ["c", "c.data"]


def test_a_file_system_that_flushes_no_folder_still_saves(tmp_path, monkeypatch):
    def flush(descriptor):
        if is_folder(descriptor):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", flush)
    filled(1).save(tmp_path / "c")
    assert value_of(tmp_path / "c") == 1


def test_a_kill_while_saving_leaves_a_whole_checkpoint(tmp_path):
    script = """
import itertools, sys, numpy
from onnxbind.training import Checkpoint
for value in itertools.count():
    Checkpoint({"w": numpy.full(1 << 20, value, "f")}, properties={"value": value}).save(sys.argv[1])
    print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "c"], stdout=subprocess.PIPE) as process:
        for _ in range(3):
            process.stdout.readline()
        while process.poll() is None and not any(tmp_path.glob(".*.tmp")):
            pass
        process.kill()
    assert value_of(tmp_path / "c") >= 2


@pytest.mark.parametrize("external_data", [False, True])
def test_a_full_disk_leaves_the_old_checkpoint_and_nothing_else(external_data, tmp_path):
    resource = pytest.importorskip("resource")
    filled(1).save(tmp_path / "c", external_data=external_data)
    before, limit = set(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limit[1]))
    try:
        with pytest.raises(OSError, match=r"too large: '.*[/\\]c'"):
            filled(2, 1 << 19).save(tmp_path / "c", external_data=external_data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert (value_of(tmp_path / "c"), set(tmp_path.iterdir())) == (1, before)
