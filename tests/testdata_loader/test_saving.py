import errno
import itertools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxbind import FormatError, ValidationError, values
from onnxbind.testdata_loader import discover, load_case, save_case
from tests.paths import EXPORTED_MODELS
from tests.testdata_loader.folders import (
    DIFFERENCE,
    NEG,
    SUB,
    A,
    B,
    assert_sound,
    contents,
    model_of,
    plain,
    sound_case,
    write_case,
)

CALL = ([A, B], [DIFFERENCE])


def test_onnx_reads_what_is_saved(tmp_path):
    folder = tmp_path / "new" / "case"
    save_case(folder, model_of(SUB), iter([CALL, ({"b": [1, 2], "a": A}, {"y": DIFFERENCE})]), atol=0.5)
    assert onnx.load(folder / "model.onnx") == model_of(SUB)
    tensor = onnx.load_tensor(folder / "test_data_set_1" / "input_1.pb")
    assert (tensor.name, tensor.data_type, numpy_helper.to_array(tensor).tolist()) == ("b", 1, [1, 2])
    assert json.loads((folder / "data.json").read_text()) == {"atol": 0.5}
    assert sorted(os.listdir(folder)) == ["data.json", "model.onnx", "test_data_set_0", "test_data_set_1"]
    assert os.listdir(folder.parent) == ["case"]


@pytest.mark.parametrize("case", list(discover(EXPORTED_MODELS)), ids=lambda case: case.name)
def test_exported_models_survive_saving(tmp_path, case):
    save_case(tmp_path, case.model_path, case.data_sets)
    saved = load_case(tmp_path)
    assert saved.model_path.read_bytes() == case.model_path.read_bytes()
    for before, after in zip(case.data_sets, saved.data_sets, strict=True):
        for ours, theirs in ((after.inputs, before.inputs), (after.outputs, before.outputs)):
            assert values.compare(dict(ours), dict(theirs), rtol=0, atol=0) == []


def test_absent_optionals_overrides_and_some_of_the_outputs(tmp_path):
    graph = (
        "(float[2] w, optional(float[2]) o, float[2] x) => (float[2] y, float[2] z)"
        "<float[2] w = {1, 1}> { y = Mul(w, x) z = Neg(x) }"
    )
    save_case(tmp_path, model_of(graph).SerializeToString(), [({"w": B, "x": A}, {"z": -A}), ({"x": A}, [])])
    first, second = load_case(tmp_path).data_sets
    assert (plain(first.inputs), plain(first.outputs)) == (
        {"o": None, "x": [5, 7], "w": [1, 2]},
        {"z": [-5, -7]},
    )
    assert (list(second.inputs), second.outputs, first.notes) == (["o", "x"], {}, ())


def model_with_weights(path, location="weights/w.bin", scale=1):
    model = model_of("(float[2] x) => (float[2] y) { y = Mul(w, x) }")
    model.graph.initializer.append(numpy_helper.from_array(B * scale, "w"))
    (path.parent / location).parent.mkdir(parents=True, exist_ok=True)
    (path.parent / location).write_bytes(model.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    path.write_bytes(model.SerializeToString())
    return path


def weights_in(folder):
    return numpy_helper.to_array(onnx.load(folder / "model.onnx").graph.initializer[0]).tolist()


def test_external_data_is_carried_and_replaced_with_its_model(tmp_path):
    folder = tmp_path / "case"
    for scale, location in enumerate(["weights/w.bin", "weights/w.bin", "other.bin"], 1):
        save_case(folder, model_with_weights(tmp_path / "source" / "net.onnx", location, scale), [([A], [A])])
        shutil.rmtree(tmp_path / "source")
        assert weights_in(folder) == [scale, 2 * scale]
        assert load_case(folder).notes == ()
    assert sorted(os.listdir(folder)) == ["model.onnx", "other.bin", "test_data_set_0"]
    save_case(tmp_path / "copy", load_case(folder).model, [])
    assert weights_in(tmp_path / "copy") == [3, 6]


def test_external_data_that_cannot_be_carried_is_an_error(tmp_path):
    path = model_with_weights(tmp_path / "source" / "net.onnx", "../outside.bin")
    with pytest.raises(FormatError, match=r"net\.onnx.*must stay inside"):
        save_case(tmp_path / "case", path, [])
    with pytest.raises(FormatError, match="by its path"):
        save_case(tmp_path / "case", path.read_bytes(), [])
    assert sorted(os.listdir(tmp_path)) == ["outside.bin", "source"]


def test_a_case_is_saved_beside_its_own_model_in_the_working_directory(tmp_path, monkeypatch):
    model_with_weights(tmp_path / "model.onnx")
    monkeypatch.chdir(tmp_path)
    save_case(".", "model.onnx", [([A], [A * B])])
    save_case(".", "model.onnx", [*load_case(".").data_sets, ([B], [B * B])])
    assert [plain(each.outputs) for each in load_case(".").data_sets] == [{"y": [5, 14]}, {"y": [1, 4]}]
    assert weights_in(tmp_path) == [1, 2]


UNRELATED = ("notes.txt", ".gitignore", "plots/a.png", "test_data_set_0/a.png", "test_data_set_1/input.jpg")


def old_case(folder):
    for index in range(3):
        write_case(folder, NEG, data_set=f"test_data_set_{index}", input_0=B, output_0=-B)
    (folder / "data.json").write_text('{"rtol": 0.5}')
    (folder / "plots").mkdir()
    for name in UNRELATED:
        (folder / name).write_text(name)
    return folder


def assert_unrelated_kept(folder):
    assert [(folder / name).read_text() for name in UNRELATED] == list(UNRELATED)


def test_an_older_case_is_replaced_whole_and_other_files_are_kept(tmp_path):
    save_case(old_case(tmp_path), model_of(SUB), [CALL])
    case = load_case(tmp_path)
    (data_set,) = case.data_sets
    assert_sound(data_set)
    assert case.rtol == 1e-3
    assert_unrelated_kept(tmp_path)
    assert not list(tmp_path.glob(".onnxbind*"))
    assert not (tmp_path / "test_data_set_2").exists()


@pytest.mark.parametrize(
    "name",
    ["model.onnx", "data.json", "test_data_set_0", "mine/input_0.pb", "test_data_0.npz", "weights/w.bin"],
)
def test_a_file_of_the_user_is_never_written_over(tmp_path, name):
    folder = tmp_path / "project"
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text('{"precious": true}')
    before = contents(folder)
    with pytest.raises(FileExistsError) as caught:
        save_case(folder, model_with_weights(tmp_path / "net.onnx"), [([A], [A])], rtol=0.1)
    assert name.split("/")[0] in caught.value.filename
    assert contents(folder) == before


def test_weights_that_another_model_shares_are_kept(tmp_path):
    save_case(tmp_path, model_with_weights(tmp_path / "net.onnx"), [([A], [A])])
    save_case(tmp_path, model_of(SUB), [CALL])
    assert (tmp_path / "weights" / "w.bin").exists()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (({"a": A}, []), ValidationError, "input 'b': expected float"),
        (({"a": A, "b": B, "c": B}, []), ValidationError, "one of 'a', 'b', got 'c'"),
        (([A], []), ValidationError, "input 'b': expected float.*got nothing"),
        (([A, B], [np.array(["text"])]), ValidationError, "test_data_set_1, output 'y'"),
        ((A, B), TypeError, "a dict or a list"),
        ({"a": A, "b": B}, TypeError, "pair"),
    ],
)
def test_a_refused_value_changes_nothing(tmp_path, call, error, message):
    old_case(tmp_path / "old")
    before = contents(tmp_path)
    for folder in ("old", "new"):
        with pytest.raises(error, match=message):
            save_case(tmp_path / folder, model_of(SUB), [CALL, call])
    assert contents(tmp_path) == before


@pytest.mark.parametrize("existing", [True, False])
def test_a_full_disk_at_any_step_changes_nothing(tmp_path, monkeypatch, existing):
    folder = old_case(tmp_path / "case") if existing else tmp_path / "case"
    before, replace = contents(tmp_path), os.replace
    for failing in itertools.count():
        steps = itertools.count()

        def replace_or_fail(source, destination, steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.ENOSPC, "No space left on device", str(source))
            replace(source, destination)

        monkeypatch.setattr(os, "replace", replace_or_fail)
        try:
            save_case(folder, model_of(SUB), [CALL] * 4)
        except OSError as error:
            assert ".tmp" not in error.filename  # noqa: PT017
            assert contents(tmp_path) == before
        else:
            break
    assert failing > 10
    assert_sound(load_case(folder).data_sets[3])


def test_a_stop_at_any_step_leaves_the_old_case_the_new_one_or_an_error(tmp_path, monkeypatch):
    folder, replace, states = old_case(tmp_path / "case"), os.replace, []

    def replace_and_record(source, destination):
        replace(source, destination)
        states.append(shutil.copytree(folder, tmp_path / f"state_{len(states)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_and_record)
        save_case(folder, model_of(SUB), [CALL, CALL])
    seen = []
    for state in states:
        try:
            seen.append(str([plain(each.outputs) for each in load_case(state).data_sets]))
        except FormatError as error:
            seen.append("stopped halfway" if "stopped halfway" in str(error) else error)
        assert_unrelated_kept(state)
        save_case(state, model_of(SUB), [CALL])
        (data_set,) = load_case(state).data_sets
        assert_sound(data_set)
    old, new = str([{"y": [-1.0, -2.0]}] * 3), str([{"y": [4.0, 5.0]}] * 2)
    assert list(dict.fromkeys(seen)) == [old, "stopped halfway", new]


def test_a_killed_process_leaves_no_case(tmp_path):
    source = sound_case(tmp_path / "source")
    script = (
        "import os, sys; from onnxbind.testdata_loader import load_case, save_case\n"
        "case = load_case(sys.argv[1])\n"
        "def sets(): yield case.data_sets[0]; os._exit(9)\n"
        "save_case(sys.argv[2], case.model_path, sets())"
    )
    assert subprocess.run([sys.executable, "-c", script, source, tmp_path / "out" / "case"]).returncode == 9
    assert list((tmp_path / "out").rglob("output_0.pb"))
    assert list(discover(tmp_path / "out")) == []
