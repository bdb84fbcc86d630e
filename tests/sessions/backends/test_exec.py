import json
import shlex
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from onnxbind import Cancelled, ExecutionError, UnsupportedError, ValidationError
from onnxbind.sessions._backends import _exec
from onnxbind.sessions._backends._registry import resolve
from onnxbind.sessions._engine import BackendDied, MalformedOutputs
from tests.paths import ROOT
from tests.sessions.models import AFFINE, assert_same, floats, passing_through, session, strings

NEGATE = "g(float[2] x) => (float[2] y) { y = Neg(x) }"
EXAMPLE = ROOT / "examples" / "exec-backend"


def command(*words):
    return "exec:" + shlex.join(str(word) for word in words)


PROGRAM = command(sys.executable, "-S", Path(__file__).with_name("program.py"), 1)


def negate(act=None, **control):
    with session(NEGATE, PROGRAM, options={"act": act}) as negating:
        return negating.run([[1, -2]], **control)["y"]


def request_seen():
    with pytest.raises(ExecutionError) as raised:
        negate("tell")
    return json.loads(str(raised.value).removeprefix(f"{PROGRAM}: "))


@pytest.mark.parametrize("act", [None, "chatter"])
def test_a_program_runs_a_model_whatever_it_logs(act):
    assert_same(negate(act), floats(-1, 2))
    assert resolve(PROGRAM).name == "negator"
    assert resolve(PROGRAM).version == "1.2"


def test_one_process_serves_many_sessions_and_their_files_are_removed():
    first, second = request_seen(), request_seen()
    assert first["pid"] == second["pid"]
    assert first["model_id"] != second["model_id"]
    (given,), (wanted,) = first["inputs"], first["outputs"]
    assert (given["name"], given["type"], wanted["name"]) == ("x", "float[2]", "y")
    assert (first["request"], first["device"], first["threads"]) == ("run", "CPU", 1)
    assert not any(Path(path).parent.exists() for path in (first["model"], given["file"]))


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        ("unsupported", UnsupportedError, r"it said \\x1b\[31mno"),
        ("error", ExecutionError, r"it said \\x1b\[31mno"),
        ("baffled", ExecutionError, "the status 'baffled' is not known"),
        ("forget", MalformedOutputs, "output 'y': it wrote no file"),
        ("garble", MalformedOutputs, "output 'y': not a valid TensorProto"),
        ("retype", MalformedOutputs, "output 'y': .*int32"),
        ("die", BackendDied, "(?s)exited with status 1 before it answered\n.*last words"),
    ],
)
def test_each_failure_has_its_error_and_costs_one_call(act, error, message):
    with pytest.raises(error, match=message) as raised:
        negate(act)
    assert type(raised.value) is error
    assert_same(negate(), floats(-1, 2))


def test_a_program_that_hangs_is_replaced():
    before = request_seen()["pid"]
    with pytest.raises(Cancelled):
        negate("hang", timeout=0.1)
    assert request_seen()["pid"] != before


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        ("exec:", UnsupportedError, "needs a command"),
        ("exec:'open", UnsupportedError, "cannot be split"),
        ("exec:onnxbind-no-such-program", UnsupportedError, "cannot be started"),
        (PROGRAM[:-1] + "2", UnsupportedError, "speaks protocol 2"),
        (command(sys.executable, "-S", "-c", "pass"), BackendDied, "exited with status 0"),
    ],
)
def test_an_unusable_command_is_refused_at_once(spec, error, message):
    with pytest.raises(error, match=message):
        resolve(spec)


def test_options_must_be_json():
    with pytest.raises(ValidationError, match="options: expected JSON data"):
        negate(object())


@pytest.mark.skipif(
    not (shutil.which("node") and (EXAMPLE / "node_modules").is_dir()),
    reason="needs Node.js, and npm install in examples/exec-backend",
)
def test_the_javascript_example():
    backend = command("node", EXAMPLE / "backend.mjs")
    assert resolve(backend).name == "onnxruntime-web"
    assert_same(session(AFFINE, backend).run([[[1, 1, 1]]])["y"], floats([2, 3, 4]))
    values = {"text": strings("é", ""), "big": np.array(2**63 - 1), "none": floats()}
    through = session(passing_through(text="string[2]", big="int64", none="float[0]"), backend)
    assert_same(list(through.run(values).values()), list(values.values()))
    with pytest.raises(UnsupportedError, match="no seq values"):
        session(passing_through(x="seq(float)"), backend).run([[]])
    with pytest.raises(UnsupportedError, match="Nonesuch"):
        session("g(float x) => (float y) { y = com.microsoft.Nonesuch(x) }", backend).run([1])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (r'run.exe --dir="C:\Program Files\x"', ["run.exe", r"--dir=C:\Program Files\x"]),
        (r"C:\O'Neil\run.exe -v", [r"C:\O'Neil\run.exe", "-v"]),
    ],
)
def test_a_command_is_split_as_windows_splits_it(command, words, monkeypatch):
    monkeypatch.setattr(_exec, "os", SimpleNamespace(name="nt"))
    assert _exec._split(command) == words
