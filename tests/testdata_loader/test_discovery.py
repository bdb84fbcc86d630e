import pickle
import subprocess
import sys
import tracemalloc

import pytest

from onnxbind import FormatError, UnsupportedError
from onnxbind.testdata_loader import Case, discover, load_case
from tests.paths import DATA, EXPORTED_MODELS
from tests.testdata_loader.folders import (
    DIFFERENCE,
    NEG,
    SUB,
    A,
    B,
    assert_sound,
    model_of,
    plain,
    sound_case,
    write_case,
    write_tensors,
)


def names(path):
    return [case.name for case in discover(path)]


def test_cases_are_found_at_any_depth_in_natural_order_whatever_the_model_is_called(tmp_path):
    sound_case(tmp_path / "opset9" / "test_10", model="resnet.onnx")
    sound_case(tmp_path / "opset9" / "test_9", model="NET.ONNX")
    sound_case(tmp_path / "opset10" / "deep" / "test_9")
    cases = list(discover(tmp_path))
    assert [(case.location, case.name) for case in cases] == [
        ("opset9/test_9", "test_9"),
        ("opset9/test_10", "test_10"),
        ("opset10/deep/test_9", "test_9"),
    ]
    for case in cases:
        assert_sound(case.data_sets[0])


def test_a_case_is_loaded_by_folder_model_file_or_working_directory(tmp_path, monkeypatch):
    folder = sound_case(tmp_path / "sub")
    monkeypatch.chdir(folder / "test_data_set_0")
    cases = [load_case(path) for path in (folder, str(folder / "model.onnx"), "..", tmp_path)]
    monkeypatch.chdir(tmp_path)
    for case in cases:
        assert (case.name, case.rtol, case.atol, case.notes) == ("sub", 1e-3, 1e-7, ())
        assert case.model == model_of(SUB)
        assert case.model_path.samefile(folder / "model.onnx")
        assert list(case.signature.inputs) == ["a", "b"]


def test_names_with_a_dot_are_ignored_everywhere(tmp_path):
    folder = sound_case(tmp_path / "case")
    sound_case(tmp_path / ".hidden")
    write_tensors(folder / ".ipynb_checkpoints", input_0=B)
    for name in ("._model.onnx", "test_data_set_0/._input_0.pb", ".DS_Store"):
        (folder / name).write_bytes(b"\0\5\26\7")
    (case,) = discover(tmp_path)
    (data_set,) = case.data_sets
    assert_sound(data_set)
    assert case.notes == data_set.notes == ()


def test_any_subfolder_with_value_files_is_a_data_set(tmp_path):
    for name in ("seq_lens_10", "seq_lens_9", "test_data_set_0"):
        sound_case(tmp_path, data_set=name)
    data_sets = load_case(tmp_path).data_sets
    assert [each.name for each in data_sets] == ["seq_lens_9", "seq_lens_10", "test_data_set_0"]
    assert [data_sets[-1].name, data_sets[:2][1].name] == ["test_data_set_0", "seq_lens_10"]
    with pytest.raises(IndexError):
        data_sets[3]


def test_value_files_beside_the_model_count_only_when_there_is_no_other_set(tmp_path):
    sound_case(tmp_path, data_set=".")
    assert_sound(load_case(tmp_path).data_sets[0])
    assert load_case(tmp_path).notes == ()
    sound_case(tmp_path)
    case = load_case(tmp_path)
    assert len(case.data_sets) == 1
    assert case.notes == ("ignored beside the model: input_0.pb, input_1.pb, output_0.pb",)


def test_stray_files_are_reported_and_do_no_harm(tmp_path):
    sound_case(tmp_path)
    (tmp_path / "logs").mkdir()
    for name in (
        "README.md",
        "old.zip",
        "model.ort",
        "logs/output_graph.pb",
        "test_data_set_0/input_0.pb.bak",
    ):
        (tmp_path / name).write_text("stray")
    (case,) = discover(tmp_path)
    (data_set,) = case.data_sets
    assert_sound(data_set)
    assert case.notes == ("ignored beside the model: README.md, model.ort, old.zip, logs",)
    assert data_set.notes == ("ignored input_0.pb.bak",)


def test_several_models_in_a_folder_are_each_a_case_unless_one_is_model_onnx(tmp_path):
    folder = sound_case(tmp_path / "net", model="fp32.onnx")
    write_case(folder, model="int8.onnx")
    assert names(folder) == ["net.fp32", "net.int8"]
    with pytest.raises(FormatError, match="more than one case, such as 'net.fp32' and 'net.int8'"):
        load_case(folder)
    assert_sound(load_case(folder / "int8.onnx").data_sets[0])
    write_case(folder)
    assert load_case(folder).notes == ("ignored beside the model: fp32.onnx, int8.onnx",)


def test_an_ort_model_is_found_and_called_unsupported(tmp_path):
    case = load_case(sound_case(tmp_path / "mobile", model="model.ort"))
    for attribute in ("model", "signature", "data_sets"):
        with pytest.raises(UnsupportedError, match=r"\.ort format"):
            getattr(case, attribute)


def test_a_light_model_gets_the_inputs_that_onnx_gives_it(tmp_path):
    write_case(tmp_path, "(float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }", model="light_net.onnx")
    write_tensors(tmp_path, light_net_output_0=A)
    case = load_case(tmp_path)
    assert (case.name, case.notes) == ("light_net", ())
    assert plain(case.data_sets[0].inputs) == {"x": [[0, 0.25, 0.5, 0.75]]}
    assert plain(case.data_sets[0].outputs) == {"y": [5, 7]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "not an ONNX model"), (b"\x3a\x7f\0", "cut short"), (b"version https://git-lfs.x", "LFS")],
)
def test_a_broken_model_fails_when_it_is_read_and_hides_no_other_case(tmp_path, content, cause):
    (sound_case(tmp_path / "bad") / "model.onnx").write_bytes(content)
    sound_case(tmp_path / "good")
    bad, good = discover(tmp_path)
    for read in (lambda: bad.model, lambda: bad.signature, lambda: bad.data_sets[0]):
        with pytest.raises(FormatError, match=rf"bad.model\.onnx: .*{cause}"):
            read()
    assert_sound(good.data_sets[0])


def test_unusable_paths_fail_at_the_call(tmp_path):
    with pytest.raises(FileNotFoundError):
        discover(tmp_path / "nowhere")
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(FormatError, match="notes.txt: not a folder"):
        discover(tmp_path / "notes.txt")
    assert names(tmp_path) == []
    with pytest.raises(FormatError, match="no test case"):
        load_case(tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_links_are_followed_but_not_in_circles_and_a_dangling_one_is_named(tmp_path):
    tree = tmp_path / "tree"
    broken = sound_case(tree / "broken")
    (tree / "linked").symlink_to(sound_case(tmp_path / "elsewhere"))
    (tree / "loop").symlink_to(tree)
    (broken / "test_data_set_0" / "input_1.pb").unlink()
    (broken / "test_data_set_0" / "input_1.pb").symlink_to("gone")
    first, second = discover(tree)
    with pytest.raises(FormatError, match=r"input_1\.pb: No such file"):
        first.data_sets[0]
    assert_sound(second.data_sets[0])


def test_a_pickled_case_carries_nothing_that_was_read(tmp_path):
    case = load_case(sound_case(tmp_path))
    before = pickle.dumps(case)
    assert case.model.graph.node
    assert_sound(case.data_sets[0])
    assert pickle.dumps(case) == before
    assert_sound(pickle.loads(before).data_sets[0])


def test_discovery_keeps_only_the_names_in_the_open_folders(tmp_path):
    for index in range(1000):
        folder = tmp_path / f"group_{index // 50}" / f"case_{index}"
        folder.mkdir(parents=True)
        (folder / "model.onnx").touch()
    held = []
    tracemalloc.start()
    try:
        for index, _ in enumerate(discover(tmp_path)):
            if index in (110, 960):
                held.append(len(tracemalloc.take_snapshot().traces))
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 400  # Blocks; keeping anything of the 850 cases between would take more.


def test_discovery_loads_neither_numpy_nor_onnx():
    script = (
        "import sys; from onnxbind.testdata_loader import discover;"
        "print(len(list(discover(sys.argv[1]))), {'numpy', 'onnx'} & set(sys.modules))"
    )
    result = subprocess.run([sys.executable, "-c", script, EXPORTED_MODELS], capture_output=True, text=True)
    assert result.stdout.strip() == "9 set()", result.stderr


def test_a_case_in_memory_names_its_values():
    case = Case.in_memory(
        "sub", model_of(SUB), [([A, B], [DIFFERENCE]), ({"b": B, "a": A}, [DIFFERENCE])], atol=0
    )
    assert (case.model_path, case.rtol, case.atol, case.states_rtol) == (None, 1e-3, 0, False)
    for data_set in pickle.loads(pickle.dumps(case)).data_sets:
        assert_sound(data_set)
    assert case.data_sets[1].name == "test_data_set_1"
    assert case.data_sets[1].inputs["a"] is A


def test_exported_models_load_by_their_declared_types():
    cases = {case.name: case for case in discover(EXPORTED_MODELS)}
    for case in cases.values():
        for data_set in case.data_sets:
            assert list(data_set.outputs) == list(case.signature.outputs)
            assert data_set.notes == case.notes == ()
    absent = cases["torchscript_optional_to_list"].data_sets[2]
    assert (absent.inputs["bias"], absent.outputs["ys"], absent.outputs["doubled"]) == (None, [], None)


@pytest.mark.parametrize(
    ("files", "cause"),
    [({}, "no data set"), ({"input_0": A}, "no expected output")],
)
def test_a_case_with_nothing_to_compare_is_readable_and_no_pass(tmp_path, cli, files, cause):
    case = load_case(write_case(tmp_path, NEG, **files))
    assert [dict(each.outputs) for each in case.data_sets] == [{}] * len(files)
    result = cli("test", tmp_path, "--backend", "reference", "-j", "1")
    assert result.exit_code == 1
    assert cause in result.output


def test_cases_of_onnx_1_16_give_their_expected_outputs():
    from onnxbind import Session, values

    cases = {case.name: case for case in discover(DATA / "onnx-1.16.2")}
    assert len(cases) == 7
    for name, case in cases.items():
        (data_set,) = case.data_sets
        if name == "test_cast_FLOAT_to_BFLOAT16":
            assert data_set.outputs.at(0).dtype.name == "bfloat16"
        actual = Session(case.model_path, backend="reference").run(data_set.inputs)
        for output, expected in data_set.outputs.items():
            assert values.compare(actual[output], expected, rtol=2**-6) == [], name
    assert len(cases["test_Embedding"].data_sets[0].inputs) == 1
