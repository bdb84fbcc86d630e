"""The generated text: what it refuses, what it leaves out, how it is laid out, and that names stay text."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

from onnxbind import Session, Signature, UnsupportedError, ValidationError
from onnxbind.bindings import generate, write_binding
from onnxbind.bindings._cpp._spelling import identifiers
from onnxbind.editing import edit
from onnxbind.typeinfo import Constraints, parse
from tests.bindings.programs import (
    PACKAGES,
    SANITISERS,
    Job,
    compile_cpp,
    in_each_language,
    node_folder,
    outcome,
    through,
    tsc,
)
from tests.bindings.test_checks import AS_IN_A_SESSION, DEFAULTED, classifier, ones, stating
from tests.bindings.test_python import AWKWARD
from tests.bindings.test_streams import STREAMS
from tests.c_programs import header_folder
from tests.paths import ARCHITECTURES, EXPORTED_MODELS, PIPELINES, ROOT
from tests.sessions.models import built, model, passing_through

IRIS = EXPORTED_MODELS / "sklearn_zipmap_string_labels" / "model.onnx"
PLAIN = model("g(float[n,2] x) => (float[n,2] y) { y = Relu(x) }")


@pytest.mark.parametrize(
    ("language", "text", "cause"),
    [
        ("typescript", "bfloat16[2]", "no bfloat16 tensors"),
        ("typescript", "seq(int4[2])", "no int4 tensors"),
        ("typescript", "sparse_tensor(float[2])", "only dense tensors"),
        ("typescript", "opaque(a)", "only dense tensors"),
        ("typescript", "seq(seq(float))", "this nesting has none"),
        ("typescript", "map(string, bool)", "single numbers or texts"),
        ("typescript", "map(string, float[2])", "single numbers or texts"),
        ("cpp", "complex64[2]", "cannot carry complex64"),
        ("cpp", "opaque(a)", "an opaque value"),
        ("cpp", "map(string, float[2])", "scalars only"),
        ("cpp", "map(string, seq(float))", "scalars only"),
        *(
            ("cpp", text, "such a container")
            for text in (
                *("seq(seq(float))", "map(int32, float)", "map(string, int32)", "seq(map(string, double))"),
                *(
                    "seq(map(int8, float))",
                    "optional(map(string, float))",
                    "seq(int2)",
                    "sparse_tensor(bool[2])",
                ),
            )
        ),
    ],
)
def test_a_type_that_the_runtime_cannot_carry_is_refused_by_name(language, text, cause):
    start = re.escape(f"the input 'odd one' of type {text} cannot be bound: ")
    with pytest.raises(UnsupportedError, match=f"^{start}.*{cause}"):
        generate(passing_through(**{"odd one": text}), language=language)


@pytest.mark.parametrize(
    ("language", "signature", "cause"),
    [
        ("typescript", Signature({}, {"__proto__": parse("float")}), "output '__proto__'.*edit --rename"),
        ("typescript", Signature({"a\0": parse("float")}, {}), "edit --rename"),
        ("cpp", Signature({"a\0": parse("float")}, {}), "edit --rename"),
        ("typescript", Signature({}, {"y": None}), "output 'y' of type unknown.*edit --type"),
        ("cpp", Signature({}, {"y": None}), "output 'y' of type unknown.*edit --type"),
        ("typescript", Signature.from_model(IRIS), "output 'output_probability'.*give the .onnx file"),
        *(
            (
                "cpp",
                Signature({"x": parse(text)}, {}, constraints=Constraints(ranges={"x": (0, 1)})),
                "constraints",
            )
            for text in ("int4[2]", "sparse_tensor(float[2])")
        ),
    ],
)
def test_what_else_cannot_be_bound_is_refused(language, signature, cause):
    with pytest.raises(UnsupportedError, match=cause):
        generate(signature, language=language)


def test_typescript_refuses_a_key_that_is_no_text():
    graph = classifier("a", "b")
    graph.graph.node[-1].attribute[0].strings[0] = b"\xff"
    with pytest.raises(UnsupportedError, match="output 'y'.*not UTF-8"):
        generate(graph, language="typescript")


def test_pydantic_is_for_python_only():
    with pytest.raises(ValidationError, match="expected 'python', since pydantic is asked for, got 'cpp'"):
        generate(PLAIN, language="cpp", pydantic=True)


@in_each_language
def test_an_output_without_a_type_gets_the_inferred_one(language):
    untyped = model("g(float[n,2] x) => (float[n,2] y) { y = Relu(x) }")
    untyped.graph.output[0].ClearField("type")
    assert generate(untyped, language=language) == generate(PLAIN, language=language)


@in_each_language
def test_a_map_operator_shows_that_a_maps_values_are_scalars(language):
    graph = """g(map(string, float[?]) x) => (float[1,1] y) {
        y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a"]>(x)
    }"""
    assert re.search(
        r"Map<string, number>|std::map<std::string, float>", generate(model(graph), language=language)
    )


def test_cpp_leaves_out_a_default_that_no_call_can_override():
    assert "std::optional<Tensor<float>> w" in generate(model(DEFAULTED), language="cpp")
    assert "w{}" not in generate(model(DEFAULTED, opset=8, ir_version=3), language="cpp")
    optional = Signature({}, {"y": parse("float")}, {"w": parse("optional(float)")})
    assert " std::optional<Tensor<float>> w" in generate(optional, language="cpp")
    odd = Signature({}, {"y": parse("float")}, {"w": parse("complex64")})
    assert "w{}" not in generate(odd, language="cpp")


def test_a_lowered_model_is_bound_by_its_original_types_in_typescript(tmp_path):
    lowered = edit(IRIS, tensors_only=True, verify=False)
    assert write_binding(lowered, tmp_path / "iris.ts") == [tmp_path / "iris.ts"]
    assert "output_probability: Map<string, number>[];" in (tmp_path / "iris.ts").read_text()
    assert (
        generate(Signature.from_model(lowered, derive=True), language="typescript")
        == (tmp_path / "iris.ts").read_text()
    )
    assert "Tensor<float> output_probability" in generate(lowered, language="cpp")


@pytest.mark.parametrize(
    ("language", "most_lines", "absent"),
    [
        ("typescript", 280, ["Map<string", "Float16", "float16", "bigint", "Stream", "optional(", "fetch("]),
        (
            "cpp",
            320,
            ["std::map", "Float16", "std::optional", "Sequence", "Stream", "std::set", "<charconv>"],
        ),
        ("python", 110, ["Stream", "Constraints", "pydantic", "_Ints"]),
    ],
)
def test_a_plain_model_gets_only_the_helpers_that_it_needs(language, most_lines, absent):
    source = generate(PLAIN, language=language)
    assert [word for word in absent if word in source] == []
    assert source.count("\n") <= most_lines


def test_typescript_reads_as_a_person_would_write_it():
    source = generate(IRIS, language="typescript")
    assert "output_label: results.output_label," in source
    assert "LABELS.output_probability," in source
    assert "Loads the .tensors.onnx file" in source
    assert "Loads the model" in generate(PLAIN, language="typescript")


def test_a_zipmaps_keys_are_its_own_whatever_labels_are_stated():
    graph = stating(classifier("a", "b"), {"labels": {"y": ["p", "q"]}})
    assert 'const KEYS_1 = ["a", "b"];' in generate(graph, language="typescript")


def test_the_layers_of_a_cache_share_their_constants():
    path = ARCHITECTURES / "llama_kv_ts" / "model.onnx"
    assert re.findall(r"const (TYPE|LAYOUT)_", generate(path, language="typescript")) == [
        "TYPE",
        "TYPE",
        "LAYOUT",
    ]
    assert generate(path, language="cpp").count("const Layout layout_") == 1


def test_another_process_writes_the_same_code():
    path = PIPELINES / "columns_forest.onnx"
    script = f"""from onnxbind.bindings import generate
print([generate({str(path)!r}, language=each) for each in ("python", "typescript", "cpp")])"""
    seeded = [os.environ | {"PYTHONHASHSEED": seed} for seed in ("1", "2")]
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=each) for each in seeded)
    assert first == second


def usual_models():
    exported = [path for path in EXPORTED_MODELS.glob("*/model.onnx") if "bfloat16" not in str(path)]
    stated = [AS_IN_A_SESSION[name].model for name in ("sizes", "texts", "float16", "in a map", "double")]
    return [
        *exported,
        model("g(float __proto__) => (float y) { y = Neg(__proto__) }"),
        *PIPELINES.glob("*.onnx"),
        *stated,
        *(source for source, _ in STREAMS.values()),
    ]


@pytest.mark.slow
def test_the_code_is_laid_out_as_formatters_would(tmp_path):
    pytest.importorskip("ruff")
    node_folder(tmp_path)
    for number, source in enumerate(usual_models()):
        for suffix in ("ts", "py", "hpp"):
            write_binding(source, tmp_path / f"m{number}.{suffix}")
        write_binding(source, tmp_path / f"api{number}.py", pydantic=True)
    helpers = ROOT / "src" / "onnxbind" / "bindings" / "_typescript" / "helpers.ts"
    commands = [
        [PACKAGES / ".bin" / "prettier", "--check", "*.ts", helpers],
        [sys.executable, "-m", "ruff", "format", "--isolated", "--diff", "."],
        [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", "."],
    ]
    for command in commands:
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert [
        line for path in tmp_path.glob("*.hpp") for line in path.read_text().splitlines() if len(line) > 100
    ] == []


HOSTILE = [
    *AWKWARD,
    *("*/ int main() { /*", "a??/", "end\\", "${x}`", "\u2028\u202e", "\U0001f600", "</script>", "//", "?"),
    *(
        "constructor",
        "toString",
        "then",
        "new",
        "delete",
        "inputs",
        "values",
        "NULL",
        "errno",
        "EINVAL",
        "linux",
    ),
    *("Tensor", "std", "Inputs", "Model", "detail", "state", "__LINE__", "value", "int64_t", "M_PI"),
]


def hostile_model():
    """Each input is weighted by its place. Sizes, classes, columns and categories have such names too."""
    inputs = {name: f"float[{json.dumps(name, ensure_ascii=False)}]" for name in [*HOSTILE[6:], "__proto__"]}
    inputs |= dict.fromkeys(HOSTILE[:6], "float[1]")
    nodes = [helper.make_node("Concat", list(inputs), ["row"], axis=0)]
    nodes += [helper.make_node("Neg", [name], [f"{name} "]) for name in inputs]
    keys = [*list(inputs)[1:], "a\0b"]
    nodes.append(
        helper.make_node("ZipMap", ["row"], ["valueOf"], domain="ai.onnx.ml", classlabels_strings=keys)
    )
    outputs = {f"{name} ": "float[1]" for name in inputs} | {"valueOf": "seq(map(string, float))"}
    inputs |= {"texts": "string[1,?]", "hasOwnProperty": "optional(float[1])"}
    stated = {
        "categories": {"texts": HOSTILE},
        "columns": {"texts": HOSTILE},
        "multiples": dict.fromkeys(HOSTILE[6:], 1),
    }
    return stating(built(nodes, inputs, outputs), stated)


@pytest.mark.slow
@in_each_language
def test_any_name_or_text_stays_text(language, tmp_path):
    graph = hostile_model()
    session = Session(graph)
    call = {name: ones(1) * place for place, name in enumerate(list(session.signature.inputs)[:-2])}
    call["texts"] = np.array([HOSTILE], object)
    ((result,),) = through(language, {"hostile": Job(graph, [call])}, tmp_path).values()
    assert outcome(result, session.run(call), session.signature) == "passed"


@given(st.lists(st.text(max_size=4) | st.sampled_from(["a", "a_", "a_2", "a.", "int", "int_"]), unique=True))
def test_cpp_identifiers_are_distinct_and_plain(names):
    found = identifiers(names)
    assert len(set(found.values())) == len(names)
    assert all(re.fullmatch("[A-Za-z][A-Za-z0-9_]*", each) for each in found.values())


def test_cpp_keeps_a_good_name_and_marks_a_reserved_one():
    names = ["X", "AGE", "INPUT_IDS", "EMBEDDING", "past.0.key", "größe", "0", "class", "EOF", "a.b", "a_b"]
    assert (
        " ".join(identifiers(names).values())
        == "X AGE INPUT_IDS EMBEDDING past_0_key gro_e value_0 class_ EOF_ a_b_2 a_b"
    )


@pytest.mark.parametrize(
    ("name", "namespace"),
    [
        (None, "model"),
        ("my-model.v2", "my_model_v2"),
        ("3d", "model_3d"),
        ("class", "class_"),
        ("log", "log_"),
    ],
)
def test_the_namespace_is_made_of_the_name(name, namespace):
    assert f"\nnamespace {namespace} {{\n" in generate(PLAIN, language="cpp", name=name)


@pytest.mark.slow
def test_no_macro_of_the_headers_can_be_a_member(tmp_path):
    include = header_folder("c++")
    write_binding(hostile_model(), tmp_path / "all.hpp")
    write_binding(AS_IN_A_SESSION["float"].model, tmp_path / "ranged.hpp")
    (tmp_path / "main.cpp").write_text('#include "all.hpp"\n#include "ranged.hpp"\n')
    listing = subprocess.check_output(
        ["c++", "-std=gnu++20", "-I", include, "-dM", "-E", tmp_path / "main.cpp"], text=True
    )
    macros = set(re.findall(r"^#define (\w+) ", listing, re.MULTILINE))
    assert len(macros) > 500
    assert macros.intersection(identifiers(macros).values()) == set()


USAGE = """\
import * as ort from "onnxruntime-web";
import { LABELS, Model, type Inputs, type Outputs } from "./iris.js";
const model = await Model.load(ort, new Uint8Array());
const inputs: Inputs = { X: new ort.Tensor("float32", [1, 2, 3, 4], [1, 4]) };
const outputs: Outputs = await model.run(inputs);
export const score: number | undefined = outputs.output_probability[0]?.get(LABELS.output_label[0]);
await model.run({});
await model.run({ ...inputs, Y: inputs.X });
await model.run({ X: { data: Float64Array.of(1), dims: [1] } });
outputs.output_probability[0]?.get(0);
outputs.label;
"""


@pytest.mark.slow
def test_tsc_finds_a_wrong_call_and_needs_no_other_types(tmp_path):
    write_binding(IRIS, node_folder(tmp_path) / "iris.ts")
    assert tsc(tmp_path, "--lib", "es2020", "--skipLibCheck") == ""
    (tmp_path / "usage.ts").write_text(USAGE)
    assert re.findall(r"^usage.ts\((\d+),", tsc(tmp_path), re.MULTILINE) == ["7", "8", "9", "10", "11"]


SECOND_FILE = """
#include "iris.hpp"
#include "other/relu.hpp"
std::string first_label(const iris::Model& model, std::span<const float> row) {
  return model.run({.X = {row, {1, 4}}}).output_label.data[0];
}
std::int64_t other(const Ort::Env& env, const char* path) {
  return relu::Model(env, path).run({.n = {{7}, {}}}).m.data[0];
}
"""
PROGRAM = r"""
#include <cassert>
#include <deque>
#include "relu.hpp"
#include "iris.hpp"
#include "relu.hpp"
std::string first_label(const iris::Model&, std::span<const float>);
std::int64_t other(const Ort::Env&, const char*);

static_assert(!std::is_constructible_v<relu::Tensor<float>, std::vector<double>&, std::vector<std::int64_t>>);

int main(int, char** paths) {
  Ort::Env env;
  const relu::Model model(env, paths[1]);
  std::vector<float> rows = {5.1f, 3.5f, 1.4f, -0.2f};
  relu::Inputs inputs;
  inputs.x = {rows, {2, 2}};
  assert(inputs.x.data.data() == rows.data());
  const relu::Outputs outputs = model.run(inputs);
  const auto* value = static_cast<const Ort::Value*>(outputs.y.owner.get());
  assert(outputs.y.data.data() == value->GetTensorData<float>());
  assert(model.run({outputs.y}).y.data[3] == 0);

  inputs.x = {std::vector<float>{1, 2}, {1, 2}};
  assert(model.run(inputs).y.data[1] == 2);
  inputs.x = {{3, 4}, {1, 2}};
  assert(model.run(inputs).y.data[1] == 4);
  std::deque<float> scattered = {5, 6};
  assert(model.run({.x = {scattered, {1, 2}}}).y.data[1] == 6);

  assert(first_label(iris::Model(env, paths[2]), outputs.y.data) == iris::labels::output_label[0]);
  assert(other(env, paths[3]) == -7);
  assert(relu::columns::x[1] == "r\303\251el");
  static_assert(relu::labels::y[0] == INT64_MIN);
}
"""


@pytest.mark.slow
def test_two_bindings_share_a_program_and_copy_no_tensor(tmp_path):
    stated = edit(PLAIN, columns={"x": ["a", "réel"]}, labels={"y": [-(2**63), 1]}, verify=False)
    onnx.save(stated, tmp_path / "relu.onnx")
    write_binding(stated, tmp_path / "relu.hpp")
    write_binding(IRIS, tmp_path / "iris.hpp")
    (tmp_path / "other").mkdir()
    onnx.save(model("g(int64 n) => (int64 m) { m = Neg(n) }"), tmp_path / "other.onnx")
    write_binding(tmp_path / "other.onnx", tmp_path / "other" / "relu.hpp")
    (tmp_path / "main.cpp").write_text(PROGRAM)
    (tmp_path / "second.cpp").write_text(SECOND_FILE)
    program = compile_cpp(
        [tmp_path / "main.cpp", tmp_path / "second.cpp"], tmp_path / "both", "-O2", "-Wpedantic", *SANITISERS
    )
    assert subprocess.run([program, tmp_path / "relu.onnx", IRIS, tmp_path / "other.onnx"]).returncode == 0
