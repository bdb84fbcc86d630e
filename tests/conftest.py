import os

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
