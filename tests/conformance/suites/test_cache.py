"""The cache of generated suites, under damage, races, kills and folders that cannot be written."""

import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from onnxbind import values
from onnxbind.conformance._entry import Facts
from onnxbind.conformance._suites import _cache
from onnxbind.conformance._suites._cache import EncodedCase, cached_suite, write_suite
from tests.conformance.tiny_cases import X, model

NEGATION = model("g (float[2,3] x) => (float[2,3] y) { y = Neg(x) }")


class Filler:
    """Fills a folder with two cases, and counts how often."""

    def __init__(self, scale=1):
        self.calls, self.scale = 0, scale

    def __call__(self, folder):
        self.calls += 1
        write_suite(folder, [self.case("test_a", X * self.scale), self.case("test_b", X + 1)])

    @staticmethod
    def case(name, x):
        data_sets = [([values.dumps(x)], [values.dumps(-x)])]
        return EncodedCase(name, Facts.of(NEGATION), 0.5, None, NEGATION.SerializeToString(), data_sets)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXBIND_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def first_inputs(entries):
    return [entry.open().data_sets[0].inputs["x"][0, 0] for entry in entries]


def test_a_suite_is_generated_once(cache):
    fill = Filler()
    for _ in range(2):
        entries = cached_suite("tiny", [], fill)
    assert (fill.calls, first_inputs(entries)) == (1, [1, 2])
    assert entries[1].facts == Facts(("Neg",), ("float",), 18, "Neg", "float")
    assert (entries[1].open().rtol, entries[1].open().atol) == (0.5, 1e-7)


def test_opening_a_case_reads_no_other(cache):
    entries = cached_suite("tiny", [], Filler())
    [stored] = cache.glob("*/cases.bin")
    half = stored.stat().st_size // 2
    stored.write_bytes(b"\xff" * half + stored.read_bytes()[half:])
    assert first_inputs(entries[1:]) == [2]


@pytest.mark.parametrize("package", ["onnx", "numpy", "ml_dtypes", "pillow", "a source file"])
def test_the_key_covers_all_that_decides_the_values(cache, tmp_path, monkeypatch, package):
    fill, source = Filler(), tmp_path / "cases.py"
    source.write_text("1")
    cached_suite("tiny", [source], fill)
    if package == "a source file":
        source.write_text("2")
    else:
        changed = _cache.data_versions() | {package: "99"}
        monkeypatch.setattr(_cache, "data_versions", lambda: changed)
    cached_suite("tiny", [source], fill)
    assert fill.calls == 2


@pytest.mark.parametrize("file", ["cases.bin", "index.jsonl"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes().replace(b"Neg", b"Abs")),
        lambda path: path.write_bytes(b""),
        Path.unlink,
    ],
)
def test_a_damaged_suite_is_generated_again(cache, file, damage):
    cached_suite("tiny", [], Filler())
    damage(next(cache.glob(f"*/{file}")))
    assert first_inputs(cached_suite("tiny", [], Filler(scale=5))) == [5, 2]


def test_of_two_fills_at_once_the_first_to_finish_serves_both(cache):
    rival = []

    def overtaken(folder):
        rival.extend(cached_suite("tiny", [], Filler(scale=7)))
        Filler()(folder)

    assert first_inputs(cached_suite("tiny", [], overtaken)) == first_inputs(rival) == [7, 2]
    assert len(list(cache.iterdir())) == 1


def test_what_a_killed_fill_leaves_is_never_read_and_is_later_removed(cache):
    script = """
import os
from onnxbind.conformance._suites._cache import cached_suite, write_suite
cached_suite("tiny", [], lambda folder: (write_suite(folder, []), os._exit(9)))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    [leftover] = cache.iterdir()
    os.utime(leftover, (0, 0))
    assert first_inputs(cached_suite("tiny", [], Filler())) == [1, 2]
    assert not leftover.exists()


def test_a_full_cache_disk_costs_only_time(cache):
    def fill(folder):
        Filler()(folder)
        if folder.is_relative_to(cache):
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.warns(RuntimeWarning, match="No space left.*ONNXBIND_CACHE_DIR"):
        assert first_inputs(cached_suite("full", [], fill)) == [1, 2]
    assert not list(cache.iterdir())


def test_with_no_room_anywhere_the_error_names_the_temporary_folder(cache):
    def fill(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.warns(RuntimeWarning), pytest.raises(OSError, match="No space left") as raised:
        cached_suite("no-room", [], fill)
    assert raised.value.filename == tempfile.gettempdir()


def test_a_cache_folder_that_cannot_be_made_costs_only_time(cache):
    cache.write_text("a file in the way")
    with pytest.warns(RuntimeWarning, match="cannot keep the tiny suite"):
        assert first_inputs(cached_suite("tiny", [], Filler())) == [1, 2]
    assert cache.read_text() == "a file in the way"


def test_a_read_only_cache_is_read_but_not_needed(cache, monkeypatch):
    cached_suite("tiny", [], Filler(scale=3))
    make_folder = os.mkdir

    def refusing(path, *arguments):  # Permissions do not stop root, as whom CI often runs.
        if Path(path).is_relative_to(cache):
            raise OSError(errno.EROFS, "Read-only file system", path)
        make_folder(path, *arguments)

    monkeypatch.setattr(os, "mkdir", refusing)
    assert first_inputs(cached_suite("tiny", [], Filler())) == [3, 2]
    with pytest.warns(RuntimeWarning, match="Read-only"):
        assert first_inputs(cached_suite("other", [], Filler())) == [1, 2]
