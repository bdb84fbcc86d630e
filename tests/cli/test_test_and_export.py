"""`onnxbind test` from end to end, with real worker processes."""

import json
import os
import shlex
import signal
import subprocess
import sys
import tomllib
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from onnxbind.conformance import Outcome, Report, Selection, Settings, run
from onnxbind.conformance._settings import as_flags
from onnxbind.workers import provider_choices
from tests.conformance.tiny_cases import BACKENDS, X, has_ended, save_negation, wait_for
from tests.paths import ROOT

BY_NAME = f"{BACKENDS}:ByGraphName"
COMMAND = [sys.executable, "-m", "onnxbind", "test"]
HOSTILE = "test_odd name" if sys.platform == "win32" else "test_\x1b[2J\x9b[bold]$(odd) name"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends signals and opens a terminal")


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """One run over a tree that has every outcome."""
    folder = tmp_path_factory.mktemp("troubled")
    tree = folder / "tree"
    for name in ("aborts", "chatters", "declines", "exits", "hangs", "raises", "skip_me", "zealous"):
        save_negation(tree / f"test_{name}", graph_name=name)
    save_negation(tree / "nested" / HOSTILE, expected=X)
    save_negation(tree / "test_loose", expected=-X + 1)
    (save_negation(tree / "test_cut") / "test_data_set_0" / "input_0.pb").write_bytes(b"\x08")
    (folder / "known.toml").write_text(
        '[[failure]]\ncases = ["test_raises", "test_zealous", "test_gone"]\n'
        'outcome = "error"\nreason = "Bug 7."\n'
        '[[tolerance]]\ncases = "test_loose"\natol = 1.5\n'
    )
    (folder / "filters.jsonc").write_text('{"current_failing_tests": ["^test_skip_me_cpu"]} // Later.')
    options = {
        "--known-failures": "known.toml",
        "--json": "out/report.json",
        "--junit": "report.xml",
        "--html": "report.html",
    }
    done = subprocess.run(
        [
            *COMMAND,
            tree,
            "--backend",
            BY_NAME,
            "-j2",
            "--timeout=3",
            f"--known-failures={folder}/filters.jsonc",
        ]
        + [f"{flag}={folder / name}" for flag, name in options.items()],
        cwd=ROOT,
        env=os.environ | {"HANGING_PIDS": str(folder / "pids")},
        capture_output=True,
        text=True,
    )
    report = json.loads((folder / "out/report.json").read_text())
    cases = {case["name"]: case for case in report["cases"]}
    return SimpleNamespace(folder=folder, done=done, report=report, cases=cases)


def test_each_fault_costs_its_own_case_alone(troubled):
    assert troubled.done.returncode == 1
    assert [(name, case["outcome"]) for name, case in troubled.cases.items()] == [
        (HOSTILE, "wrong"),
        ("test_aborts", "crashed"),
        ("test_chatters", "passed"),
        ("test_cut", "invalid"),
        ("test_declines", "unsupported"),
        ("test_exits", "crashed"),
        ("test_hangs", "timeout"),
        ("test_loose", "passed"),
        ("test_raises", "error"),
        ("test_skip_me", "skipped"),
        ("test_zealous", "passed"),
    ]
    assert list(troubled.report["summary"].values()) == [3, 1, 1, 1, 2, 1, 1, 1]
    assert troubled.report["backend"]["name"] == BY_NAME
    assert troubled.report["versions"].keys() >= {"onnx", "numpy", "ml_dtypes"}


def test_a_crash_keeps_its_last_words_and_the_facts_of_its_model(troubled):
    case = troubled.cases["test_aborts"]
    assert "assertion failed" in case["detail"]
    assert (case["operators"], case["element_types"], case["opset"]) == (["Neg"], ["float"], 18)


def test_the_summary(troubled):
    printed = troubled.done.stdout
    assert "no kernel for Neg (test_declines)" in printed
    assert "test_zealous passed, but is listed as error: Bug 7." in printed
    assert "match no case:\n  test_gone\n" in printed
    assert f"11 cases on {BY_NAME}" in printed
    assert "1 error (1 known)" in printed
    assert "ERROR test_raises" not in printed
    assert printed.endswith("FAILED: 5 unexpected failures\n")


def test_no_control_character_reaches_the_terminal(troubled):
    assert troubled.done.stderr == ""
    assert troubled.done.stdout.replace("\n", "").isprintable()
    assert r"\x1b[2Jkernel.c" in troubled.done.stdout


def test_the_other_report_forms_are_written(troubled):
    assert len(ElementTree.parse(troubled.folder / "report.xml").findall(".//testcase")) == 11
    assert "test_aborts" in (troubled.folder / "report.html").read_text("utf-8")


@posix_only
def test_the_child_of_a_hung_backend_is_gone(troubled):
    wait_for(lambda: all(has_ended(int(pid)) for pid in (troubled.folder / "pids").read_text().split()))


@posix_only
def test_the_repeat_command_repeats_that_case_alone_and_can_be_recorded(troubled, cli, tmp_path):
    words = shlex.split(troubled.cases[HOSTILE]["repeat"])
    assert words[0] == "onnxbind"
    known, report = tmp_path / "known.toml", tmp_path / "again.json"
    result = cli(*words[1:], "--json", report, "--known-failures", known, "--update-known-failures")
    [case] = Report.load(report).cases
    assert (case.name, case.detail) == (HOSTILE, troubled.cases[HOSTILE]["detail"])
    assert [table["outcome"] for table in tomllib.loads(known.read_text("utf-8"))["failure"]] == ["wrong"]
    assert (result.exit_code, case.is_finding) == (1, False)
    assert "FAILED: nothing passed" in result.output


def test_a_backend_that_declines_everything_is_not_ok(tmp_path):
    seen = []
    selection = Selection(paths=[save_negation(tmp_path / name / "test_x") for name in "ab"])
    report = run(selection, Settings(backend=f"{BACKENDS}:Incompatible", jobs=1), on_result=seen.append)
    assert [case.outcome for case in report.cases] == [Outcome.UNSUPPORTED] * 2
    assert (report.ok, report.findings, seen) == (False, [], list(report.cases))
    assert report.cases[0].key != report.cases[1].key


@posix_only
def test_ctrl_c_on_a_terminal_leaves_a_partial_report_and_no_process(tmp_path):
    for name, graph_name in (("test_a", "honest"), ("test_b", "hangs"), ("test_c", "honest")):
        save_negation(tmp_path / "tree" / name, graph_name=graph_name)
    (tmp_path / "tmp").mkdir()
    pids = tmp_path / "pids"
    screen, terminal = os.openpty()
    with subprocess.Popen(
        [*COMMAND, tmp_path / "tree", "--backend", BY_NAME, "-j1", "--json", tmp_path / "report.json"],
        cwd=ROOT,
        env=os.environ | {"HANGING_PIDS": str(pids), "TERM": "xterm", "TMPDIR": str(tmp_path / "tmp")},
        stdout=subprocess.PIPE,
        stderr=terminal,
        # A process started in the background of a shell inherits SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        shown = b""
        while b"1 passed, 0 failed" not in shown:
            shown += os.read(screen, 4096)
        wait_for(pids.exists)
        process.send_signal(signal.SIGINT)
        printed = process.communicate()[0]
    os.close(screen)
    os.close(terminal)
    report = Report.load(tmp_path / "report.json")
    assert (process.returncode, report.interrupted) == (130, True)
    assert [case.name for case in report.cases] == ["test_a"]
    assert b"INTERRUPTED" in printed
    wait_for(lambda: all(has_ended(int(pid)) for pid in pids.read_text().split()))
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--suite", "nope"], "there is no suite 'nope'"),
        (["missing"], "missing: No such file"),
        (["."], "no test case here"),
        (["--shard", "0/2"], "count from 1"),
        (["--shard", "3/2"], "count from 1"),
        (["--shard", "half"], "not I/N"),
        (["--opset", "9-3"], "not an opset"),
        (["--rtol", "nan"], "finite"),
        (["--dim", "batch"], "NAME=SIZE"),
        (["--dim", "batch=2", "--dim", "batch=2"], "need --against"),
        (["--dim", "batch=2", "--dim", "batch=3"], "'batch' is given twice"),
        (["--provider", "cuda:fast"], "key=value"),
        (["--known-failures", "missing.toml"], "missing.toml: No such file"),
        (["--update-known-failures"], "needs --known-failures"),
        (["--session", "training", "--repeat", "2"], "--repeat does not apply"),
        (["--suite", "simple", "-j1", "--backend", "nope"], "there is no backend 'nope'"),
    ],
)
def test_an_unusable_call_is_one_line_and_status_2(cli, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    result = cli("test", *arguments)
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert words in result.output


def test_every_setting_survives_the_trip_through_its_flags():
    from onnxbind.cli._test._command import command

    chosen = {
        "backend": "exec:run 'me'",
        "timeout": 2.5,
        "rtol": 0.0,
        "atol": 1e-9,
        "repeat": 2,
        "concurrent": 3,
        "providers": ("cuda:device_id=1", "cpu"),
        "threads": 4,
        "optimization": "basic",
        "parallel_executor": True,
        "against": "reference",
        "samples": 5,
        "seed": 6,
        "dims": {"a=b": 7},
    }
    parsed = command.make_context("test", list(as_flags(Settings(**chosen)))).params
    assert {name: parsed[name] for name in chosen} == chosen
    assert provider_choices(Settings(**chosen).providers) == [("cuda", {"device_id": "1"}), "cpu"]


def test_run_updates_the_known_failures_as_the_command_does(tmp_path):
    save_negation(tmp_path / "tree" / "test_right")
    save_negation(tmp_path / "tree" / "test_wrong", expected=X)
    (tmp_path / "filters.jsonc").write_text("{}")
    report = run(
        Selection(paths=tmp_path / "tree"),
        Settings(backend=BY_NAME, jobs=1),
        known_failures=[tmp_path / "filters.jsonc", tmp_path / "known.toml"],
        update_known_failures=True,
    )
    [failure] = tomllib.loads((tmp_path / "known.toml").read_text("utf-8"))["failure"]
    assert failure["cases"] == ["test_wrong"]
    assert report.ok
