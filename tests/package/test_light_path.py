"""What each kind of work imports, seen in a fresh process."""

import functools
import json
import os
import subprocess
import sys

import pytest

from onnxbind.workers import WorkerSession
from tests.paths import EXPORTED_MODELS, PIPELINES
from tests.sessions.models import AFFINE, model
from tests.sessions.test_same_model import export

IRIS = EXPORTED_MODELS / "sklearn_zipmap_string_labels"
MODEL = IRIS / "model.onnx"
HEAVY = {"onnx", "ml_dtypes"}
START = f"import numpy as np, onnxbind as ob; M = {str(MODEL)!r}; X = np.float32([[1, 2, 3, 4]])\n"

OF_A_DROP_IN = """
    _util _util._held_file _util._paths _util._public errors sessions sessions._backends
    sessions._backends.onnxruntime sessions._backends.onnxruntime._drop_in
    sessions._backends.onnxruntime._drop_in._origin sessions._backends.onnxruntime._drop_in._plain
    sessions._backends.onnxruntime._drop_in._session values values._runtime
"""
MOST_OF_A_SESSION = 48


def modules_after(code, *arguments, **environment):
    program = (
        f"import sys\ntry:\n    exec({START + code!r})\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    )
    command = [sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr[-2000:]
    return set(result.stderr.splitlines()[-1].split())


def packages(modules):
    return {name.partition(".")[0] for name in modules}


def own(modules):
    return {name.removeprefix("onnxbind.") for name in modules if name.startswith("onnxbind.")}


def test_a_plain_call_of_the_drop_in():
    modules = modules_after("""
import onnxruntime
for value in (X, X.tolist(), onnxruntime.OrtValue.ortvalue_from_numpy(X)):
    ob.InferenceSession(M).run(None, {"X": value})
""")
    assert own(modules) == set(OF_A_DROP_IN.split())


def test_a_plain_call_of_a_session():
    modules = modules_after("session = ob.Session(M); session.run({'X': X}); session.plan()(X)")
    assert len(own(modules)) <= MOST_OF_A_SESSION
    assert packages(modules).isdisjoint({*HEAVY, "json", "socket", "tempfile", "decimal", "difflib"})
    assert "google.protobuf" not in modules


def test_signatures_and_conversions_need_no_protobuf():
    modules = modules_after("""
signature = ob.Signature.from_model(M)
assert ob.Signature.from_json(signature.to_json()) == signature
ob.values.validate({"X": [[1, 2, 3, 4]]}, signature)
ob.Session(M).run([X.astype(">f8")], timeout=60)
assert ob.InferenceSession(M).run(None, {"X": X.astype(">f8")})[0] == "virginica"
assert str(ob.typeinfo.parse("seq(bfloat16[n])")) == "seq(bfloat16[n])"
assert ob.ElementType.from_dtype("bfloat16") is ob.ElementType.BFLOAT16
""")
    assert packages(modules).isdisjoint(HEAVY)
    assert "google.protobuf" not in modules


def test_codecs_parts_external_data_and_derived_constraints_need_no_onnx(tmp_path):
    code = """
import pickle
signature = ob.Signature.from_model(M)
assert ob.values.from_json(ob.values.to_json({"X": X}, signature), signature)["X"].tolist() == X.tolist()
maps = [{"a": X}]
assert ob.values.loads(ob.values.dumps(maps), ob.values.infer(maps))[0]["a"].tolist() == X.tolist()
assert ob.values.from_ort(ob.values.to_ort(np.array(["a"], object))) == "a"
session = ob.Session(sys.argv[1])
assert session.plan(outputs=["y"])([[1]])[0].tolist() == [[3, 3]]
pickle.loads(pickle.dumps(session))
assert ob.Signature.from_model(sys.argv[2], derive=True).constraints.categories
"""
    modules = modules_after(code, export(tmp_path / "m.onnx", 3), PIPELINES / "columns_logistic.onnx")
    assert packages(modules).isdisjoint(HEAVY)


def test_a_value_that_needs_ml_dtypes_gets_it():
    code = "assert ob.values.coerce([1], ob.typeinfo.parse('int4[1]')).dtype.name == 'int4'"
    assert packages(modules_after(code)) & HEAVY == {"ml_dtypes"}


@pytest.mark.parametrize("implementation", ["upb", "python"])
def test_the_message_classes_are_those_that_onnx_has_later(implementation):
    code = """
early = [ob.typeinfo.parse("float").to_proto(), ob.values.to_proto(X), ob.values.to_proto([X])]
assert "onnx" not in sys.modules
import onnx
assert list(map(type, early)) == [onnx.TypeProto, onnx.TensorProto, onnx.SequenceProto]
onnx.checker.check_tensor(early[1])
"""
    assert "onnx" in modules_after(code, PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION=implementation)


def test_onnx_is_imported_where_its_files_cannot_be_found():
    code = """
import importlib.abc, importlib.machinery, types
importlib.machinery.PathFinder = types.SimpleNamespace(find_spec=lambda *_: None)
ob.values.to_proto(X)
"""
    assert "onnx" in modules_after(code)


@pytest.mark.parametrize(
    "words",
    [
        "inspect MODEL",
        "diff MODEL MODEL",
        "schema MODEL",
        "check MODEL in.json",
        "run MODEL in.json --output output_label",
        "run MODEL DATA",
        "run MODEL in.csv --to out.parquet",
    ],
)
def test_commands(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.json").write_text(json.dumps({"X": [[1, 2, 3, 4]]}))
    (tmp_path / "in.csv").write_text("a,b,c,d\n1,2,3,4\n")
    arguments = [{"MODEL": MODEL, "DATA": IRIS / "test_data_set_0"}.get(word, word) for word in words.split()]
    assert packages(modules_after("from onnxbind.cli import main; main()", *arguments)).isdisjoint(HEAVY)


def imported_by_worker(element):
    with WorkerSession(timeout=None) as session:
        graph = AFFINE if element == "float" else f"g({element} x) => ({element} y) {{ y = Identity(x) }}"
        session.load(model(graph)).raise_failure()
        question = ["list(__import__('sys').modules)", {}]
        return packages(session._pool.call(functools.partial(eval, *question), None).value)


def test_a_worker_imports_ml_dtypes_while_it_loads_a_model_that_needs_it():
    assert imported_by_worker("float").isdisjoint(HEAVY)
    assert imported_by_worker("bfloat16") & HEAVY == {"ml_dtypes"}
