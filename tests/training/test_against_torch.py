"""A model exported from PyTorch follows PyTorch's own training."""

import warnings

import pytest
from numpy.testing import assert_allclose

from onnxbind.training import SGD, AdamW, TrainingSession, generate_artifacts
from tests.training.models import normal

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            AdamW(eps=1e-5, weight_decay=0.1, mode=0),
            lambda p: torch.optim.AdamW(p, eps=1e-5, weight_decay=0.1),
        ),
        (SGD(learning_rate=0.1, momentum=0.9), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
    ],
)
def test_an_untrained_cnn_with_batch_norm(ours, theirs, tmp_path):
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(2, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 2, bias=False), nn.BatchNorm2d(16), nn.GELU(), nn.Flatten(), nn.Linear(64, 3)),
    )
    with warnings.catch_warnings(action="ignore"):
        # In eval mode this exporter merges the equal initializers of the two normalisations.
        settings = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "do_constant_folding": False}
        torch.onnx.export(module, (torch.ones(2, 2, 9, 9),), tmp_path / "m.onnx", dynamo=False, **settings)
    names = [name for name, _ in module.named_parameters()]
    generate_artifacts(tmp_path / "m.onnx", tmp_path, requires_grad=names, optimizer=ours)
    session, optimizer = (
        TrainingSession.from_directory(tmp_path, threads=1),
        theirs(module.train().parameters()),
    )
    for step in range(4):
        x, labels = normal(6, 2, 9, 9, seed=step), torch.arange(step, step + 6) % 3
        loss = nn.functional.cross_entropy(module(torch.from_numpy(x)), labels)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        assert_allclose(session.train_step([x, labels]).at(0), loss.item(), rtol=1e-4)
        session.optimizer_step(), session.lazy_reset_grad()
    for name in [*names, "1.running_mean", "5.running_mean"]:
        assert_allclose(
            session.checkpoint.parameters[name], module.state_dict()[name], atol=1e-4, err_msg=name
        )
