import importlib.util
import json
import keyword
import os
import subprocess
import sys
import warnings

import attrs
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import validate
from onnx import helper, numpy_helper

from onnxbind import Signature, ValidationError, testing
from onnxbind.bindings import generate
from onnxbind.testdata_loader import load_case
from onnxbind.typeinfo import parse
from onnxbind.values import to_json
from tests.paths import ARCHITECTURES, EXPORTED_MODELS, ROOT

FOLDERS = sorted(path.parent for path in EXPORTED_MODELS.glob("*/model.onnx"))
AWKWARD = [
    "class",
    "class_",
    "past.0.key",
    "past_0_key",
    '"""\nimport os #',
    "'\\",
    "self",
    "np",
    "_x",
    "0",
    "ﬁ",
    "fi",
    "größe",
    "$x",
]


def imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def adder(path, names, text="float[n]", weights=()):
    inputs = [helper.make_value_info(name, parse(text).to_proto()) for name in names]
    output = helper.make_value_info("sum total", parse(text).to_proto())
    initializers = [numpy_helper.from_array(np.float32([100]), name) for name in weights]
    graph = helper.make_graph(
        [helper.make_node("Sum", names, [output.name])], "g", inputs, [output], initializers
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), path)
    return path


def bound(cli, model, path):
    result = cli("bind", model)
    assert result.exit_code == 0
    path.write_bytes(result.stdout_bytes)
    return imported(path)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_exported_models_bind_and_fit_their_schemas(cli, tmp_path, folder):
    pytest.importorskip("onnxruntime")
    case = load_case(folder)
    inputs, expected = case.data_sets[0].inputs, case.data_sets[0].outputs
    validate(to_json(inputs, case.signature), json.loads(cli("schema", case.model_path).stdout))
    module = bound(cli, case.model_path, tmp_path / "bound.py")
    with warnings.catch_warnings(action="ignore"), module.Model(case.model_path) as model:
        outputs = model(**dict(zip(attrs.fields_dict(module.Inputs), inputs.values(), strict=True)))
    testing.assert_close(list(attrs.astuple(outputs, recurse=False)), list(expected.values()))


@pytest.mark.parametrize("pydantic", [False, True])
def test_each_form_of_a_model_gives_what_the_command_writes(cli, tmp_path, pydantic):
    path = ARCHITECTURES / "bert_ts" / "model.onnx"
    written = cli("bind", path, *(["--pydantic"] if pydantic else [])).stdout
    assert "derived=True" in written
    assert ("pydantic_models" in written) is pydantic
    (tmp_path / "signature.json").write_text(cli("inspect", path, "--json").stdout)
    forms = [path, str(path), path.read_bytes(), onnx.load(path), Signature.from_model(path, derive=True)]
    for model in [*forms, tmp_path / "signature.json"]:
        assert generate(model, language="python", pydantic=pydantic) == written


def test_a_value_without_a_type_is_described_so():
    assert '"y: any type"' in generate(Signature({}, {"y": None}))


def test_an_unknown_language_is_refused():
    with pytest.raises(
        ValidationError, match="language: expected one of 'python', 'typescript', 'cpp', got 'cobol'"
    ):
        generate(Signature({}, {}), language="cobol")


@pytest.mark.parametrize(
    ("text", "given", "returned"),
    [
        ("bool", "NDArray[np.bool] | bool", "NDArray[np.bool]"),
        ("complex64", "NDArray[np.complex64] | complex", "NDArray[np.complex64]"),
        ("bfloat16[n]", "NDArray[Any] | _Floats1", "NDArray[Any]"),
        ("int8[1,2]", "NDArray[np.int8] | _Ints2", "NDArray[np.int8]"),
        ("string[]", "NDArray[np.object_] | NDArray[np.str_] | str | Sequence[Any]", "NDArray[np.object_]"),
        ("map(int64,float)", "Mapping[int, NDArray[np.float32] | float]", "dict[int, float]"),
        ("optional(seq(opaque(a)))", "Sequence[Any] | None = None", "list[Any] | None"),
        ("sparse_tensor(float[2])", "SparseTensor", "SparseTensor"),
    ],
)
def test_a_field_is_annotated_with_what_it_takes_or_gives(text, given, returned):
    source = generate(Signature({"x": parse(text)}, {"y": parse(text)}))
    assert f"    x: {given}\n" in source
    assert f"    y: {returned}\n" in source


@pytest.mark.parametrize(("text", "deepest"), [("float[]", 4), ("float[1,1,1,1,1]", 5)])
def test_lists_nest_as_deep_as_the_rank_or_else_four_levels(text, deepest):
    source = generate(Signature({"x": parse(text)}, {}))
    assert f"_Floats{deepest} = Sequence[_Floats{deepest - 1} | NDArray[Any]]" in source
    assert f"_Floats{deepest + 1}" not in source


def test_awkward_names_each_reach_their_own_input(cli, tmp_path):
    path = adder(tmp_path / "model.onnx", AWKWARD)
    module = bound(cli, path, tmp_path / "bound.py")
    fields = list(attrs.fields_dict(module.Inputs))
    assert fields[:4] == ["class_2", "class_", "past_0_key_2", "past_0_key"]
    outputs = module.Model(path)(**{field: [2**index] for index, field in enumerate(fields)})
    assert outputs.sum_total.tolist() == [2 ** len(AWKWARD) - 1]


@given(
    st.dictionaries(st.text(max_size=5) | st.sampled_from(keyword.kwlist), testing.type_infos() | st.none())
)
def test_any_signature_gives_a_module_that_holds_it(types):
    namespace = {"__name__": "bound"}
    exec(generate(Signature(types, types)), namespace)
    assert namespace["SIGNATURE"] == Signature(types, types)
    assert len(attrs.fields(namespace["Inputs"])) == len(types)


def test_an_initializer_is_overridden_only_when_given(cli, tmp_path):
    path = adder(tmp_path / "model.onnx", ["x", "w"], "float[1]", weights=["w"])
    model = bound(cli, path, tmp_path / "bound.py").Model(path)
    assert (model(x=[1]).sum_total.tolist(), model(x=[1], w=[2]).sum_total.tolist()) == ([101], [3])


def test_loading_checks_that_the_model_still_fits(cli, tmp_path):
    module = bound(cli, adder(tmp_path / "old.onnx", ["a", "b"]), tmp_path / "bound.py")
    assert module.Model(adder(tmp_path / "new.onnx", ["b", "a"], "float[m]"))(a=[1], b=[2]).sum_total == 3
    with pytest.raises(ValidationError, match="element-type-changed"):
        module.Model(adder(tmp_path / "new.onnx", ["a", "b"], "double[n]"))


USAGE = """\
import numpy as np
from torchscript_optional_to_list import Model
model = Model("model.onnx")
x, small = np.zeros((2, 3), np.float32), np.zeros(3, np.int8)
print(model(x=x, n=2).ys[0].sum())
model(x=x, m=2, n=2)
model(x=x)
model(x=x, n=2).yss
model(x=small, n=2)
model(x=[["1", "2", "3"]], n=2)
model(x="text", n=2)
model(x=[[1, 2.5, np.float32(3)], x[0]], n=2)
"""


@pytest.mark.slow
def test_mypy_passes_the_modules_and_catches_misuse(cli, tmp_path):
    pytest.importorskip("mypy")
    for folder in FOLDERS:
        assert cli("bind", folder / "model.onnx", "-o", tmp_path / f"{folder.name}.py").exit_code == 0
        cli("bind", folder / "model.onnx", "--pydantic", "-o", tmp_path / f"{folder.name}_api.py")
    kinds = [
        "sparse_tensor(float[2])",
        "map(int64, seq(optional(string)))",
        "optional(complex64[])",
        "opaque(a)",
    ]
    types = {
        name: parse(kinds[index % 4]) for index, name in enumerate([*AWKWARD, "list", "Any", "Sequence"])
    }
    (tmp_path / "awkward.py").write_bytes(generate(Signature(types, types, {"w": None})).encode())
    (tmp_path / "usage.py").write_text(USAGE)
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "mypy",
            "--strict",
            "--follow-imports=silent",
            "--config-file",
            ROOT / "pyproject.toml",
            ".",
        ],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT / "src")},
        capture_output=True,
        text=True,
    )
    errors = {tuple(line.split(":")[:2]) for line in result.stdout.splitlines() if ": error:" in line}
    assert errors == {("usage.py", str(line)) for line in (6, 7, 8, 9, 10, 11)}, result.stdout + result.stderr


def test_an_unreadable_model_is_one_line_and_status_2(cli, tmp_path):
    (tmp_path / "bad.onnx").write_text("not a model")
    for command in ("bind", "schema"):
        result = cli(command, tmp_path / "bad.onnx")
        assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1)
        assert "bad.onnx" in result.stderr
