"""No command drops a row, a recording or its own input."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnxbind.cli._app import app, with_files_expanded
from onnxbind.testdata_loader import load_case
from tests.sessions.models import model


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def identity(declared):
    onnx.save(model(f"g({declared} text) => ({declared} y) {{ y = Identity(text) }}"), "m.onnx")
    return "m.onnx"


@pytest.mark.parametrize("flags", [[], ["--header"]])
@pytest.mark.parametrize("odd", ["10", "Text!"])
def test_no_cell_of_a_text_column_is_taken_for_the_header(cli, odd, flags):
    rows = ["good film", "too long", odd, "awful"]
    result = cli("run", identity("string[n]"), "-", *flags, input="\n".join(["review", *rows]))
    assert json.loads(result.stdout)["y"] == rows


@pytest.mark.parametrize("text", ["a,b\n1,2\n,\n3,4\n", "a\r\n1\r\n\r\n3\r\n"])
def test_a_row_of_missing_values_is_never_dropped_in_silence(cli, text):
    def run(*flags):
        return cli("run", identity("float[n,k]"), "-", *flags, input=text)

    assert "--blank-rows" in run().stderr
    assert json.loads(run("--blank-rows", "keep").stdout)["y"][1][0] == "NaN"
    assert len(json.loads(run("--blank-rows", "skip").stdout)["y"]) == 2


@pytest.mark.parametrize(
    ("declared", "number", "expected"),
    [
        ("float", "30000000000", float(np.float32(3e10))),
        ("double", "1152921504606847000", 2.0**60),
        ("int64", "9007199254740993.0", 2**53 + 1),
        ("int64", "1e3", 1000),
    ],
)
@pytest.mark.parametrize("form", ["[%s]", '[{"text": %s}]'])
def test_json_has_one_number_type(cli, declared, number, expected, form):
    result = cli("run", identity(f"{declared}[n]"), "-", input=form % number)
    (found,) = np.array(json.loads(result.stdout)["y"]).astype("float32" if declared == "float" else declared)
    assert found == expected


@pytest.mark.parametrize(
    "arguments",
    [
        ["bind", "m.onnx", "-o", "m.onnx"],
        ["run", "m.onnx", "x.json", "--profile", "./m.onnx"],
        ["test", "m.onnx", "--json", "m.onnx"],
        ["report", "m.onnx", "--html", "m.onnx"],
    ],
)
def test_no_command_overwrites_its_input(cli, tmp_path, arguments):
    before = (tmp_path / identity("float[n]")).read_bytes()
    (tmp_path / "x.json").write_text("[1]")
    assert cli(*arguments).exit_code == 2
    assert (tmp_path / "m.onnx").read_bytes() == before


def test_parallel_recordings_are_all_kept(tmp_path):
    identity("float[n]")
    for number in range(4):
        (tmp_path / f"{number}.json").write_text(f"[{number}]")
    commands = [["run", "m.onnx", f"{number}.json", "--record", "case"] for number in range(4)]
    running = [subprocess.Popen([sys.executable, "-m", "onnxbind", *words]) for words in commands]
    assert [process.wait() for process in running] == [0] * 4
    assert sorted(each.inputs["text"].item() for each in load_case("case").data_sets) == [0, 1, 2, 3]


def test_tracts_io_npz_is_a_data_set(tmp_path):
    identity("float[n]")
    (tmp_path / "m.onnx").rename("model.onnx")
    np.savez("io.npz", text=np.float32([1]), y=np.float32([2]))
    (data_set,) = load_case(tmp_path).data_sets
    assert (data_set.inputs["text"], data_set.outputs["y"]) == (1, 2)


def test_on_windows_an_options_pattern_is_not_expanded(tmp_path):
    (tmp_path / "test_mine").touch()
    words = with_files_expanded(app.get_command(None, "test"), ["test_*", "-k", "test_*"])
    assert words == ["test_mine", "-k", "test_*"]
