"""The files that `bind` writes, and `bind --check`."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxbind import FormatError, Session
from onnxbind.bindings import generate, stale_files, write_binding
from onnxbind.editing import edit
from tests.bindings.test_checks import classifier
from tests.bindings.test_source import IRIS, PLAIN
from tests.paths import EXPORTED_MODELS


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(IRIS, "flowers.onnx")
    return tmp_path


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("options", "language"),
    [
        (["-o", "iris.ts"], "typescript"),
        (["-o", "iris.HPP"], "cpp"),
        (["-o", "iris.py"], "python"),
        (["-o", "iris.txt"], "python"),
        (["-o", "iris.ts", "--language", "cpp"], "cpp"),
    ],
)
def test_the_language_is_the_one_asked_for_or_else_that_of_the_suffix(cli, folder, options, language):
    assert cli("bind", "flowers.onnx", *options).exit_code == 0
    assert (folder / options[1]).read_text("utf-8") == generate(IRIS, language=language, name="iris")
    assert (folder / "iris.tensors.onnx").exists() == (language == "typescript")


def test_printed_code_is_named_after_the_model(cli, folder):
    assert "namespace flowers {" in cli("bind", "flowers.onnx", "--language", "cpp").stdout
    assert names_in(folder) == ["flowers.onnx"]


def test_the_tensors_file_is_the_one_that_edit_writes(cli, folder):
    assert (
        cli("bind", "flowers.onnx", "-o", "iris.ts").stdout
        == "wrote iris.tensors.onnx, which iris.ts loads\n"
    )
    assert onnx.load("iris.tensors.onnx") == edit(IRIS, tensors_only=True)


def test_a_model_of_tensors_needs_no_second_file_and_a_proto_is_not_changed(folder):
    assert write_binding(PLAIN, "plain.ts") == [Path("plain.ts")]
    given = classifier("a", "b")
    write_binding(given, "classifier.ts")
    assert given == classifier("a", "b")


@pytest.mark.parametrize(
    "options", [["-o", "a.ts"], ["-o", "a.hpp"], ["-o", "a.py"], ["-o", "a.py", "--pydantic"]]
)
def test_check_fails_on_a_missing_or_stale_file_and_writes_nothing(cli, folder, options):
    missing = cli("bind", "flowers.onnx", *options, "--check")
    assert missing.exit_code == 1
    assert f"{options[1]} is missing" in missing.stdout
    assert names_in(folder) == ["flowers.onnx"]
    cli("bind", "flowers.onnx", *options)
    assert cli("bind", "flowers.onnx", *options, "--check").exit_code == 0
    written = (folder / options[1]).read_bytes()
    onnx.save(edit(IRIS, rename={"X": "rows"}, verify=False), "flowers.onnx")
    stale = cli("bind", "flowers.onnx", *options, "--check")
    assert stale.exit_code == 1
    assert f"{options[1]} is out of date" in stale.stdout
    assert (folder / options[1]).read_bytes() == written


@pytest.mark.parametrize(
    ("saved", "is_stale"),
    [
        (lambda data: data.replace(b"\n", b"\r\n"), False),
        (lambda data: b"\xef\xbb\xbf" + data, False),
        (lambda data: data.decode().encode("utf-16"), False),
        (lambda data: data.replace(b"setosa", b"s\xe9tosa"), True),
        (lambda data: data[:-9], True),
    ],
    ids=["line ends", "mark", "utf-16", "latin-1", "cut"],
)
def test_check_minds_the_text_and_not_how_it_is_saved(folder, saved, is_stale):
    (path,) = write_binding(IRIS, "iris.hpp")
    path.write_bytes(saved(path.read_bytes()))
    assert stale_files(IRIS, path) == [path] * is_stale


def test_check_finds_a_tensors_file_of_older_weights(folder):
    _, tensors = write_binding(classifier("a", "b"), "m.ts")
    retrained = classifier("a", "b", operator="Abs")
    assert stale_files(retrained, "m.ts") == [tensors]
    write_binding(retrained, "m.ts")
    assert stale_files(retrained, "m.ts") == []
    tensors.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert stale_files(retrained, "m.ts") == [tensors]


def with_external_weights(path, scale):
    graph = classifier("a", "b")
    graph.graph.node[0].CopyFrom(onnx.helper.make_node("MatMul", ["x", "w"], ["scores"]))
    graph.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 2000
    weights = {"w": np.full((2000, 2), scale, np.float32), "unused": np.ones(3000, np.float32)}
    graph.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(graph, path, save_as_external_data=True, location="weights", size_threshold=13000)
    return path


def test_external_data_goes_into_the_tensors_file(folder):
    source = with_external_weights(folder / "big.onnx", 1)
    out = folder / "out"
    out.mkdir()
    _, tensors = write_binding(source, out / "big.ts")
    assert names_in(out) == ["big.tensors.onnx", "big.ts"]
    assert stale_files(source, out / "big.ts") == []
    with_external_weights(source, 2)
    assert stale_files(source, out / "big.ts") == [tensors]
    (folder / "weights").unlink()
    assert Session(tensors).run([np.ones((1, 2000))])["y"].tolist() == [[2000, 2000]]
    with pytest.raises(FormatError, match="big.onnx.*weights"):
        write_binding(source, out / "big.ts")


def test_the_tensors_file_does_not_depend_on_the_one_that_it_replaces(folder):
    graph = classifier("a", "b")
    graph.graph.initializer.append(numpy_helper.from_array(np.ones(1, np.float32), "w"))
    graph.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    _, fresh = write_binding(graph, "fresh.ts")
    write_binding(classifier("a", "b", operator="Abs"), "again.ts")
    _, again = write_binding(graph, "again.ts")
    assert again.read_bytes() == fresh.read_bytes()
    assert stale_files(graph, "again.ts") == []
    graph.graph.initializer[0].ClearField("data_location")
    assert stale_files(graph, "again.ts") == []


def test_check_passes_a_model_that_has_nan_in_it(folder):
    graph = classifier("a", "b", operator="LeakyRelu<alpha = nan>")
    write_binding(graph, "m.ts")
    assert stale_files(graph, "m.ts") == []


def test_no_input_is_overwritten(cli, folder):
    os.rename("flowers.onnx", "iris.tensors.onnx")
    result = cli("bind", "iris.tensors.onnx", "-o", "iris.ts")
    assert result.exit_code == 2
    assert "would overwrite the input" in result.stderr
    assert names_in(folder) == ["iris.tensors.onnx"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["flowers.onnx", "--check"], "--check needs the file to check"),
        (["flowers.onnx", "--language", "java"], "one of 'python', 'typescript', 'cpp', got 'java'"),
        (
            [EXPORTED_MODELS / "torch_dynamo_bfloat16" / "model.onnx", "-o", "a.ts"],
            "the input 'x' of type bfloat16",
        ),
        (["flowers.onnx", "-o", "a.js"], "a.js: expected the suffix of a binding, got '.js'"),
        (["absent.onnx", "-o", "a.ts", "--check"], "absent.onnx"),
    ],
)
def test_an_unusable_call_is_status_2_and_writes_nothing(cli, folder, arguments, cause):
    result = cli("bind", *arguments)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert names_in(folder) == ["flowers.onnx"]


@pytest.mark.parametrize("language", ["typescript", "cpp"])
def test_a_signature_file_and_a_pipe_give_a_stream_too(cli, folder, language):
    path = EXPORTED_MODELS / "torch_dynamo_kv_cache" / "model.onnx"
    expected = generate(path, language=language)
    (folder / "model.json").write_text(cli("inspect", path, "--json").stdout)
    assert "class Stream" in generate(folder / "model.json", language=language)
    os.mkfifo("model")
    writer = threading.Thread(target=(folder / "model").write_bytes, args=[path.read_bytes()])
    writer.start()
    assert generate("model", language=language) == expected
    writer.join()
