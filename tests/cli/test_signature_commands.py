"""`inspect`, `check`, `run` and `diff`."""

import json
import sys

import numpy as np
import onnx
import pytest

from onnxbind import Signature, testing, values
from onnxbind.testdata_loader import load_case
from onnxbind.typeinfo import parse
from tests.paths import EXPORTED_MODELS, ORT_TRAINING

CASES = sorted(path.name for path in EXPORTED_MODELS.iterdir() if path.is_dir())
UNTRUE = ("sklearn_untrue_output_shape", "torchscript_kv_reused_symbol")
PASSENGERS = EXPORTED_MODELS / "sklearn_column_transformer" / "model.onnx"
PASSENGER = {"age": [[31]], "fare__EUR_": [[7.5]], "weight": [[70]], "home_city": [["Köln"]], "class": [[2]]}
PASSENGER_CSV = "age;fare (EUR);weight;home.city;class\r\n31;7,5;70;Köln;2\r\n"
HOSTILE = "a\x1b[2J\n[red]"


def write(path, data):
    path.write_bytes(
        data if isinstance(data, bytes) else (data if isinstance(data, str) else json.dumps(data)).encode()
    )
    return path


def identity_model(path, declared, name="x"):
    x, y = (onnx.helper.make_value_info(each, parse(declared).to_proto()) for each in (name, "y"))
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", [name], ["y"])], name, [x], [y])
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9), path
    )
    return path


@pytest.fixture
def runtime():
    pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name", CASES)
def test_every_exported_model_goes_through_each_command(cli, runtime, tmp_path, name):
    case = load_case(EXPORTED_MODELS / name)
    model, expected = case.model_path, case.data_sets[0]
    inputs = write(tmp_path / "inputs.json", values.to_json(expected.inputs, case.signature))

    assert all(
        each in cli("inspect", model).stdout for each in (*case.signature.inputs, *case.signature.outputs)
    )
    committed = write(tmp_path / "signature.json", cli("inspect", model, "--json").stdout.encode("utf-16"))
    assert cli("diff", committed, model).stdout == "no changes\n"
    for source in (inputs, model.parent / "test_data_set_0"):
        assert cli("check", committed, source).exit_code == (name == "torchscript_kv_reused_symbol")
        assert cli("check", model, source, "--dims", "warn").exit_code == 0
        result = cli("run", model, source, "--record", tmp_path / name)
        assert (result.exit_code, result.stderr.count("warning")) == (0, name in UNTRUE)
        for output, data in json.loads(result.stdout).items():
            info = case.signature.outputs[output]
            testing.assert_close(values.from_json(data, info), expected.outputs[output], info)
    recorded = load_case(tmp_path / name).data_sets
    assert len(recorded) == 2
    for data_set in recorded:
        testing.assert_close(data_set.inputs, expected.inputs, rtol=0, atol=0)


def test_recorded_cases_pass(cli, runtime, tmp_path):
    for name in CASES:
        folder = EXPORTED_MODELS / name
        cli("run", folder / "model.onnx", folder / "test_data_set_0", "--record", tmp_path / "cases" / name)
    result = cli("test", tmp_path / "cases", "-j", 1, "--json", tmp_path / "report.json")
    assert result.exit_code == 0, result.output
    assert json.loads((tmp_path / "report.json").read_text())["summary"]["passed"] == len(CASES)


def test_a_recording_never_replaces_another_models_case(cli, tmp_path):
    inputs, case = write(tmp_path / "in.json", {"x": [1]}), tmp_path / "case"
    assert (
        cli("run", identity_model(tmp_path / "a.onnx", "float[1]"), inputs, "--record", case).exit_code == 0
    )
    result = cli("run", identity_model(tmp_path / "b.onnx", "int64[1]"), inputs, "--record", case)
    assert (result.exit_code, "holds another model" in result.stderr) == (2, True)
    assert (case / "model.onnx").read_bytes() == (tmp_path / "a.onnx").read_bytes()


def test_every_form_of_input_gives_the_same_outputs(cli, runtime, tmp_path):
    text = json.dumps(PASSENGER, ensure_ascii=False, indent=1).replace("\n", "\r\n")
    expected = cli("run", PASSENGERS, write(tmp_path / "clean.json", PASSENGER)).stdout
    assert list(json.loads(expected)) == ["label", "probabilities"]
    np.savez(tmp_path / "named.npz", **PASSENGER)
    np.savez(tmp_path / "unnamed.npz", *PASSENGER.values())
    write(tmp_path / "records.json", [{name: value[0][0] for name, value in PASSENGER.items()}])
    write(tmp_path / "fenced.csv", f"```csv\n{PASSENGER_CSV}```\n")
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        write(tmp_path / f"{encoding}.CSV", PASSENGER_CSV.encode(encoding))
        write(tmp_path / f"{encoding}.txt", text.encode(encoding))
    for path in tmp_path.iterdir():
        result = cli("run", PASSENGERS, path)
        assert result.stdout == expected, path
    assert cli("run", PASSENGERS, "-", input=PASSENGER_CSV).stdout == expected
    assert list(json.loads(cli("run", PASSENGERS, "-", "--output", "label", input=text).stdout)) == ["label"]


def test_inputs_that_do_not_fit_are_findings(cli, tmp_path):
    inputs = write(
        tmp_path / "in.json", PASSENGER | {"age": [[1.9]], "class": [["7"]], "home_city": [[None]]}
    )
    report = json.loads(cli("check", PASSENGERS, inputs, "--json").stdout)
    assert (report["ok"], [problem["path"] for problem in report["problems"]]) == (
        False,
        ["age", "home_city", "class"],
    )
    checked, ran = (
        cli("check", PASSENGERS, inputs),
        cli("run", PASSENGERS, inputs, "--record", tmp_path / "case"),
    )
    assert (checked.exit_code, ran.exit_code, ran.stdout, ran.stderr) == (1, 1, "", checked.stdout)
    assert not (tmp_path / "case").exists()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.json", "", "empty"),
        ("a.json", '{"x": [1,]}', "no comma before a closing bracket"),
        ("a.json", '{"x": [1', "cut short"),
        ("a.json", "{'x': [1]}", "double quotes"),
        ("a.json", '{\n// x\n"x": [1]}', "line 2, column 1: JSON has no comments"),
        ("a.json", '{"x": [1], "x": [2]}', "'x' is given twice"),
        ("a.json", '{"x": [1e999]}', "too large"),
        ("a.json", "[" * 200_000, "nested too deeply"),
        ("a.json", "1" * 5000, "thousands of digits"),
        ("a.json", "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("a.csv", "\n\n", "empty"),
        ("a.xlsx", b"PK\3\4", "workbook"),
        ("a.pb", b"\x08\x01\x10\x01", "not text"),
        ("a.npz", b"nothing", "zip"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_input_is_one_line_that_names_it(cli, tmp_path, name, data, cause):
    result = cli("check", identity_model(tmp_path / "m.onnx", "float[?]"), write(tmp_path / name, data))
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert name in result.stderr
    assert cause in result.stderr.split(name)[-1]


def test_diff_exits_by_the_breaking_changes_that_are_not_ignored(cli, tmp_path):
    old, new = (
        identity_model(tmp_path / "old.onnx", "float[n]"),
        identity_model(tmp_path / "new.onnx", "float[2]"),
    )
    result = cli("diff", old, new, "--json")
    (change,) = json.loads(result.stdout)["changes"]
    assert (result.exit_code, change["rule"], change["path"], change["breaking"]) == (
        1,
        "input-size-fixed",
        "x",
        True,
    )
    assert cli("diff", new, old).exit_code == 0
    assert cli("diff", old, new, "--ignore", "input-size-fixed").stdout == "1 ignored\n"
    misspelt = cli("diff", old, new, "--ignore", "input-size-fix")
    assert (misspelt.exit_code, "did you mean 'input-size-fixed'" in misspelt.stderr) == (2, True)


def test_names_from_a_model_cannot_act_on_the_terminal(cli, tmp_path):
    model = identity_model(tmp_path / "m.onnx", f'float["{HOSTILE}"]', HOSTILE)
    values.save(tmp_path / "v.pb", {HOSTILE: HOSTILE}, parse("map(string, string)"), name=HOSTILE)
    good, bad = write(tmp_path / "good.json", {HOSTILE: [1]}), write(tmp_path / "bad.json", {})
    for call in (
        ("inspect", model),
        ("inspect", tmp_path / "v.pb"),
        ("check", model, good),
        ("check", model, bad),
        ("diff", model, identity_model(tmp_path / "other.onnx", "float[1]")),
    ):
        output = cli(*call, color=True).output
        assert "\x1b[2J" not in output
        assert r"a\x1b[2J\n[red]" in output
    assert Signature.from_json(json.loads(cli("inspect", model, "--json").stdout)) == Signature.from_model(
        model
    )


@pytest.mark.parametrize(
    "declared",
    [
        "bfloat16[2,3]",
        "string",
        "int4[3]",
        "seq(float[2])",
        "seq(map(int64, float))",
        "sparse_tensor(float[3,4])",
    ],
)
def test_inspect_shows_a_value_with_its_name_and_type(cli, tmp_path, declared):
    info = parse(declared)
    value = values.sample(info)
    values.save(tmp_path / "v.pb", value, info, name="v")
    for options in ((), ("--type", declared)):
        assert cli("inspect", tmp_path / "v.pb", *options).stdout.startswith(f"v: {declared}\n  ")
        shown = json.loads(cli("inspect", tmp_path / "v.pb", "--json", *options).stdout)
        testing.assert_close(
            values.from_json(shown["value"], parse(shown["type"])), value, info, rtol=0, atol=0
        )


def test_inspect_goes_by_content_and_keeps_large_values_short(cli, tmp_path):
    assert cli("inspect", identity_model(tmp_path / "model.pb", "float[n]")).stdout.startswith(
        "inputs\n  x  float[n]"
    )
    values.save(tmp_path / "value", np.zeros((4,) * 9, np.float32))
    assert cli("inspect", tmp_path / "value").stdout.count("\n") == 2
    values.save(tmp_path / "empty.pb", [], parse("seq(float)"))
    assert json.loads(cli("inspect", tmp_path / "empty.pb", "--json").stdout)["value"] == []
    for path in (tmp_path, tmp_path / "absent", write(tmp_path / "cut.onnx", PASSENGERS.read_bytes()[:700])):
        result = cli("inspect", path)
        assert (result.exit_code, path.name in result.stderr) == (2, True)


def test_inspect_shows_a_checkpoint(cli):
    path = ORT_TRAINING / "cnn" / "checkpoint_after"
    shown = json.loads(cli("inspect", path, "--json").stdout)
    assert {"name": "bn1.running_mean", "type": "float[6]", "trainable": False} in shown["parameters"]
    assert (shown["optimizer_steps"], shown["properties"]["epoch"]) == (12, 3)
    assert "  fc.weight     float[4,72]\n" in cli("inspect", path).stdout


def test_schema_and_bind_take_a_committed_signature(cli, tmp_path):
    committed = write(tmp_path / "signature.json", cli("inspect", PASSENGERS, "--json").stdout)
    for command in ("schema", "bind"):
        result = cli(command, committed)
        assert (result.exit_code, result.stdout) == (0, cli(command, PASSENGERS).stdout)


def test_schema_and_bind_allow_the_scalars_of_a_map_declared_as_skl2onnx_does(cli, tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    model = identity_model(tmp_path / "model.onnx", "map(string, float[1])")
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema", model).stdout))
    assert [validator.is_valid({"x": {"a": item}}) for item in (1, [1], "one")] == [True, True, False]
    assert "x: Mapping[str, float | " in cli("bind", model).stdout


def test_run_prints_an_empty_output_of_no_declared_type(cli, tmp_path):
    model = onnx.load(identity_model(tmp_path / "model.onnx", "seq(float[])"))
    model.graph.output[0].ClearField("type")
    onnx.save(model, tmp_path / "model.onnx")
    result = cli("run", tmp_path / "model.onnx", write(tmp_path / "inputs.json", {"x": []}))
    assert json.loads(result.stdout) == {"y": []}


def test_run_blames_the_backend_for_an_output_of_another_type(cli, tmp_path):
    model = onnx.load(identity_model(tmp_path / "model.onnx", "float[1]"))
    model.graph.output[0].type.CopyFrom(parse("int64[1]").to_proto())
    onnx.save(model, tmp_path / "model.onnx")
    result = cli("run", tmp_path / "model.onnx", write(tmp_path / "x.json", [1]), "--backend", "reference")
    assert result.exit_code == 2
    assert "reference: output y is declared int64[1], but came as float[1]" in result.stderr


def test_an_unknown_option_and_a_lack_of_memory_take_one_line(cli, monkeypatch):
    monkeypatch.setattr(Signature, "from_model", lambda *_, **__: np.empty(2**62, np.uint8))
    for arguments, cause in ((["--frobnicate"], "--frobnicate"), (["schema", PASSENGERS], "out of memory")):
        result = cli(*arguments)
        [line] = result.stderr.splitlines()
        assert (result.exit_code, cause in line) == (2, True)


def test_run_finds_a_backend_in_the_working_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    write(tmp_path / "doubling_backend.py", "def run_model(model, inputs, device): return [inputs[0] * 2]")
    model, inputs = identity_model(tmp_path / "model.onnx", "float[1]"), write(tmp_path / "x.json", [2])
    assert json.loads(cli("run", model, inputs, "--backend", "doubling_backend").stdout) == {"y": [4]}
