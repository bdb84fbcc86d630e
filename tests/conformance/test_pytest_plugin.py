"""The pytest plugin, in a pytest of its own."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.conformance.tiny_cases import BACKENDS, X, save_negation
from tests.paths import ROOT

MARKED = f"""
import pytest

@pytest.mark.onnx_cases(paths="cases", backend="{BACKENDS}:ByGraphName", known_failures="known.toml")
def test_runtime(onnx_case):
    onnx_case.check()

@pytest.mark.onnx_cases(suites="simple", names="test_shrink")
def test_own_way(onnx_case):
    assert onnx_case.load().model.graph.node[0].op_type == "Shrink"
"""
KNOWN = """
[[failure]]
cases = ["known", "fixed", "raises", "gone"]
outcome = "wrong"

[[failure]]
cases = "lucky"
outcome = ["wrong", "passed"]

[[skip]]
cases = "hangs"
"""


def run_pytest(folder, *arguments):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    (folder / "pytest.ini").touch()
    command = [sys.executable, "-m", "pytest", "-p", "onnxbind", "--strict-markers", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture
def project(tmp_path):
    for name in ("fixed", "declines", "hangs", "lucky", "passes", "raises"):
        save_negation(tmp_path / "cases" / name, graph_name=name)
    save_negation(tmp_path / "cases" / "z_exits", graph_name="exits")
    for name in ("known", "new"):
        save_negation(tmp_path / "cases" / name, expected=X)
    (tmp_path / "test_it.py").write_text(MARKED)
    (tmp_path / "known.toml").write_text(KNOWN)
    return tmp_path


@pytest.mark.slow
def test_cases_are_tests_and_known_failures_are_strict_xfails_under_xdist(project):
    pytest.importorskip("xdist")
    done = run_pytest(project, "-p", "xdist", "-n", "2", "--junit-xml=out.xml")
    endings = {
        case.get("name"): [child.get("type") or child.tag for child in case]
        for case in ElementTree.parse(project / "out.xml").iter("testcase")
    }
    assert endings == {
        "test_runtime[passes]": [],
        "test_runtime[lucky]": [],
        "test_runtime[known]": ["pytest.xfail"],
        "test_runtime[fixed]": ["failure"],
        "test_runtime[raises]": ["failure"],
        "test_runtime[new]": ["failure"],
        "test_runtime[z_exits]": ["failure"],
        "test_runtime[declines]": ["pytest.skip"],
        "test_runtime[hangs]": ["pytest.skip"],
        "test_own_way[test_shrink]": [],
    }
    assert "stale known failure: 'gone'" in done.stdout
    assert "repeat: onnxbind test" in done.stdout


def test_a_backend_that_declines_everything_fails_the_session(project):
    done = run_pytest(project, "-k", "test_runtime", "--onnx-backend", f"{BACKENDS}:Incompatible")
    assert done.returncode == 1
    assert "9 skipped" in done.stdout
    assert "no case passed" in done.stdout


def test_the_plugin_loads_nothing_in_a_project_that_does_not_use_it(tmp_path):
    (tmp_path / "test_other.py").write_text("""
import sys

def test_modules():
    assert {name for name in sys.modules if name.startswith(("onnx", "numpy", "click"))} == {
        "onnxbind", "onnxbind.conformance", "onnxbind.conformance._pytest_plugin"
    }
""")
    done = run_pytest(tmp_path)
    assert done.returncode == 0, done.stdout
