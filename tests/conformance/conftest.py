import pytest


@pytest.fixture(scope="session")
def suite_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("suite-cache")


@pytest.fixture(autouse=True)
def _private_cache(suite_cache, monkeypatch):
    """One cache for all these tests, as generating the node suite takes seconds, and never the user's."""
    monkeypatch.setenv("ONNXBIND_CACHE_DIR", str(suite_cache))
