import onnx
import pytest

from tests.sessions.models import model


@pytest.fixture
def saved(tmp_path):
    """Writes text or bytes as they are, and gives the path."""

    def save(content, name="t.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def model_file(tmp_path):
    """Saves a graph in ONNX's text syntax, and gives the path."""

    def save(graph):
        onnx.save(model(graph), tmp_path / "m.onnx")
        return tmp_path / "m.onnx"

    return save
