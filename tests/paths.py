"""Where the tests find their data."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
EXPORTED_MODELS = DATA / "exported-models"
ORT_TRAINING = DATA / "ort-training-1.19"
ARCHITECTURES = DATA / "architectures"
PIPELINES = DATA / "pipelines"
