import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def cli():
    """Runs the command line in this process: `cli("inspect", path)` gives click's result."""
    from click.testing import CliRunner

    from onnxbind.cli._app import app

    def invoke(*arguments, **options):
        arguments = [str(argument) for argument in arguments]
        return CliRunner().invoke(app, arguments, prog_name="onnxbind", catch_exceptions=False, **options)

    return invoke


@pytest.fixture(scope="session")
def suite_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("suite-cache")


@pytest.fixture(autouse=True)
def _private_cache(suite_cache, monkeypatch):
    """One cache for all tests, as generating the node suite takes seconds, and never the user's."""
    monkeypatch.setenv("ONNXBIND_CACHE_DIR", str(suite_cache))


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        pytest.skip("no Chromium on PATH")
    with api.sync_playwright() as playwright:
        running = playwright.chromium.launch(
            executable_path=program, args=["--disable-gpu", "--disable-quic"]
        )
        yield running
        running.close()
