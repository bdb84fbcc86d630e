"""Published libraries on their real models, with our class assigned in the place of onnxruntime's."""

import numpy as np
import onnxruntime
import pytest

import onnxbind
from tests.paths import ROOT
from tests.real_models import MINILM, download, minilm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::onnxbind.SignatureWarning")]


@pytest.fixture
def assign(monkeypatch):
    """Makes the assignment, and gives a list that grows with each call of our class."""
    calls = []
    run = onnxbind.InferenceSession.run

    def counted(self, *arguments, **keywords):
        calls.append(self)
        return run(self, *arguments, **keywords)

    def make():
        monkeypatch.setattr(onnxbind.InferenceSession, "run", counted)
        monkeypatch.setattr(onnxruntime, "InferenceSession", onnxbind.InferenceSession)
        return calls

    return make


def test_fastembed(assign, tmp_path):
    fastembed = pytest.importorskip("fastembed")
    from fastembed.common.model_description import ModelSource, PoolingType

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        download(MINILM, name)
    folder = str(minilm().parents[1])
    fastembed.TextEmbedding.add_custom_model("mini", PoolingType.MEAN, True, ModelSource(hf=MINILM), 384)

    def embeddings():
        embedder = fastembed.TextEmbedding("mini", cache_dir=str(tmp_path), specific_model_path=folder)
        return np.stack(list(embedder.embed(["A cat sleeps.", "A kitten naps.", "Zürich is far from 東京."])))

    expected = embeddings()
    calls = assign()
    actual = embeddings()
    assert calls
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual[0] @ actual[1] > actual[0] @ actual[2] + 0.3


def test_magika(assign):
    magika = pytest.importorskip("magika")

    def verdicts():
        results = magika.Magika().identify_paths([ROOT / "README.md", ROOT / "tools" / "fuzz.py"])
        return [(str(result.output.label), result.score) for result in results]

    expected = verdicts()
    calls = assign()
    assert verdicts() == expected
    assert calls
    assert [label for label, _ in expected] == ["markdown", "python"]
