"""The real suites on the real runtimes: choosing cases, the pass counts, and exporting."""

import subprocess
import sys
from collections import Counter
from importlib.metadata import version

import pytest

from onnxbind.conformance import Outcome, Selection, Settings, export, run, suite_names
from onnxbind.conformance._judge import judge
from onnxbind.conformance._selection import chosen_entries
from onnxbind.conformance._suites import _listing
from onnxbind.conformance._versions import installed_version
from onnxbind.testdata_loader import discover
from onnxbind.values import compare
from tests.conformance.tiny_cases import save_negation
from tests.paths import ROOT

PINNED = {"onnx": "1.24.0", "onnxruntime": "1.32.0", "ml_dtypes": "0.7.0"}


def names(**filters):
    return [entry.name for entry in chosen_entries(Selection(**filters))]


@pytest.mark.slow
@pytest.mark.skipif(
    {package: installed_version(package) for package in PINNED} != PINNED,
    reason="the counts and the known failures are those of the pinned versions",
)
@pytest.mark.parametrize(("backend", "least"), [("onnxruntime", 1747), ("reference", 2187)])
def test_the_pass_counts_and_that_the_known_failures_are_exact(backend, least):
    known = ROOT / "known-failures" / f"{backend}.toml"
    report = run(
        Selection(suites=["node", "simple"]), Settings(backend=backend, jobs=1), known_failures=known
    )
    node = Counter(case.outcome for case in report.cases if case.suite == "node")
    assert (report.backend, report.backend_version) == (
        backend,
        version(backend.replace("reference", "onnx")),
    )
    assert node.total() == 2228
    assert node[Outcome.PASSED] >= least
    assert report.findings == []
    assert [case.name for case in report.cases if case.surprise is not None] == []
    assert report.stale == ()


def test_filters():
    assert names(suites="node", names="test_abs") == ["test_abs"]
    assert names(suites="node", patterns="est_acos") == [
        "test_acos",
        "test_acos_example",
        "test_acosh",
        "test_acosh_example",
    ]
    assert names(suites="node", patterns=["test_acos?", "*_abs"]) == ["test_abs", "test_acosh"]
    assert names(suites="node", operators="acosh") == ["test_acosh", "test_acosh_example"]
    assert names(suites="node", operators="Adagrad") == ["test_adagrad", "test_adagrad_multiple"]
    assert names(suites="node", operators="Scan", opset=(0, 8)) == ["test_scan_sum"]
    assert "test_scan9_sum" in names(suites="node", operators="Add", patterns="scan")


def test_shards_are_disjoint_complete_and_even():
    shards = [names(suites=["node", "simple"], patterns="s", shard=(index, 7)) for index in range(1, 8)]
    whole = names(suites=["node", "simple"], patterns="s")
    assert sorted(name for shard in shards for name in shard) == sorted(whole)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_the_default_is_every_offline_suite_of_onnx():
    suites = {entry.suite for entry in chosen_entries(Selection())}
    assert suites >= {"node", "simple", "light"}
    assert suites == set(suite_names()) - {"containers", "variants"}


def test_a_light_model_has_the_name_and_tolerance_that_onnx_gives_it():
    [case] = Selection(suites="light", patterns="densenet").cases()
    assert (case.name, case.rtol) == ("test_densenet121", 2e-3)
    assert [value.shape for value in case.data_sets[0].inputs.values()] == [(1, 3, 224, 224)]


def test_a_wheel_that_keeps_its_suites_on_disk_is_read_from_there(tmp_path, monkeypatch):
    for place in ("node/test_on_disk", "pytorch-operator/test_operator_x", "real/test_download"):
        save_negation(tmp_path / "data" / place)
    monkeypatch.setattr(_listing, "_onnx_tests", lambda: tmp_path)
    assert suite_names() == ["node", "pytorch-operator", "containers", "variants"]
    assert [case.name for case in Selection().cases()] == ["test_on_disk", "test_operator_x"]


def test_listing_a_cached_suite_imports_neither_onnx_nor_numpy():
    names(suites="node")
    script = """
import sys
from onnxbind.conformance import Selection, run
from onnxbind.conformance._selection import chosen_entries
assert list(chosen_entries(Selection(names="test_abs")))
assert not {"onnx", "numpy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_exported_cases_hold_the_same_values_and_have_the_same_outcomes(tmp_path):
    selection = Selection(suites=["node", "containers", "simple"], shard=(1, 23))
    assert export(tmp_path / "out", selection) > 80
    on_disk = {case.location: case for case in discover(tmp_path / "out")}
    for entry in chosen_entries(selection):
        case, stored = entry.open(), on_disk.pop(f"{entry.suite}/{entry.name}")
        assert (stored.model, stored.rtol, stored.atol) == (case.model, case.rtol, case.atol)
        for ours, theirs in zip(case.data_sets, stored.data_sets, strict=True):
            for name, value in (ours.inputs | ours.outputs).items():
                assert compare((theirs.inputs | theirs.outputs)[name], value, rtol=0, atol=0) == []
        if "bernoulli" not in entry.name:
            assert judge(lambda: stored, Settings())[0] == judge(entry.open, Settings())[0]  # noqa: B023
    assert not on_disk


def test_export_adds_to_a_folder_and_harms_nothing_in_it(cli, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for _ in range(2):
        result = cli("export", tmp_path, "--operator", "Acosh", "--opset", "9-")
        assert (result.exit_code, result.output) == (0, f"wrote 2 cases to {tmp_path}\n")
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"notes.txt"} | {
        f"{case}/{file}"
        for case in ("test_acosh", "test_acosh_example")
        for file in ("model.onnx", "test_data_set_0/input_0.pb", "test_data_set_0/output_0.pb")
    }
    assert cli("export", tmp_path / "none", "-k", "no such case").exit_code == 2
    assert not (tmp_path / "none").exists()


def test_a_killed_export_leaves_no_case_that_could_be_taken_for_whole(tmp_path):
    script = """
import itertools, os, sys
from onnxbind.conformance import Selection, export
opened = itertools.count()
def die(event, arguments):  # At the third output file, when two cases and the third's inputs are written.
    if event == "open" and "output_0" in str(arguments[0]) and sys.argv[1] in str(arguments[0]):
        if next(opened) == 2:
            os._exit(9)
sys.addaudithook(die)
export(sys.argv[1] + "/out", Selection(suites="simple"))
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert len(list(tmp_path.rglob("model.onnx"))) == 3
    assert not (tmp_path / "out").exists()
    assert list(discover(tmp_path)) == []


def test_an_export_to_a_full_disk_fails_in_one_line_and_leaves_only_whole_cases(cli, tmp_path):
    resource = pytest.importorskip("resource")
    arguments = "--case", "test_abs", "--case", "test_maxpool_3d_default"
    names(suites="node")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        results = [cli("export", folder, *arguments) for folder in (tmp_path / "new", tmp_path)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [(result.exit_code, result.output.count("\n")) for result in results] == [(2, 1), (2, 1)]
    assert ".tmp" not in results[0].output + results[1].output
    assert [path.name for path in tmp_path.iterdir()] == ["test_abs"]
