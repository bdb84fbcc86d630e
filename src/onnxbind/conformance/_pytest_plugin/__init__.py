"""The pytest plugin: a test that is marked `onnx_cases` and takes `onnx_case` runs once for each case.

pytest loads this module in every project, so it imports nothing more until it meets such a test.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from onnxbind.conformance._pytest_plugin._cases import OnnxCase, Workers

_MARKER = "onnx_cases"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("onnxbind").addoption(
        "--onnx-backend", metavar="BACKEND", help="Run the tests that are marked onnx_cases on this backend."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(suites=, paths=, backend=, known_failures=, ...): run the test once for each ONNX "
        "test case, which it takes as onnx_case; the arguments are the fields of Selection and Settings",
    )
    config.pluginmanager.register(_SomethingMustPass())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker := metafunc.definition.get_closest_marker(_MARKER):
        from onnxbind.conformance._pytest_plugin._cases import parametrize

        parametrize(metafunc, marker)


@pytest.fixture(scope="session")
def _onnx_workers() -> Iterator["Workers"]:
    from onnxbind.conformance._pytest_plugin._cases import Workers

    with Workers() as workers:
        yield workers


@pytest.fixture
def onnx_case(request: pytest.FixtureRequest, _onnx_workers: "Workers") -> "OnnxCase":
    """One ONNX test case of a test that is marked onnx_cases: `.check()` runs it, `.load()` reads it."""
    from onnxbind.conformance._pytest_plugin._cases import OnnxCase

    if not hasattr(request, "param"):
        pytest.fail(f"a test that takes onnx_case must be marked {_MARKER}", pytrace=False)
    entry, plan = request.param
    return OnnxCase(entry.name, entry, plan, _onnx_workers)


class _SomethingMustPass:
    """Unsupported cases are skips, and a backend that declines every case must not look green."""

    def __init__(self) -> None:
        self.declined = self.passed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and _MARKER in report.keywords:
            self.passed |= report.passed
            self.declined |= report.skipped and not hasattr(report, "wasxfail")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.declined and not self.passed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self.declined and not self.passed:
            terminalreporter.write_line("onnxbind: no case passed, which fails the run", red=True)
