"""Flower clients. `make test-federated` runs these in an environment of their own."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from onnxbind import ValidationError
from onnxbind.training import SGD, LoRA
from tests.paths import ROOT
from tests.training.models import batch, linear, regularized
from tests.training.tuning.exports import TEXT, opened, path_of, steps

os.environ.update(FLWR_TELEMETRY_ENABLED="0", RAY_USAGE_STATS_ENABLED="0")
aggregate = pytest.importorskip("flwr.server.strategy.aggregate").aggregate
federated = pytest.importorskip("onnxbind.federated")


def test_a_round_of_full_batch_sgd_is_the_central_step(tmp_path):
    central, data = opened(linear(), tmp_path, optimizer=SGD(learning_rate=0.5)), batch(size=12)
    shares = [{name: array[rows] for name, array in data.items()} for rows in np.split(np.arange(12), [2, 9])]
    clients = [federated.FlowerClient(tmp_path, share) for share in shares]
    shared = federated.get_parameters(central)
    for _ in range(2):
        results = [client.fit(shared, {}) for client in clients]
        assert [samples for _, samples, _ in results] == [2, 7, 3]
        shared, [loss] = aggregate([result[:2] for result in results]), steps(central, data, 1)
        assert federated.average_metrics([result[1:] for result in results])["loss"] == pytest.approx(loss)
        for ours, expected in zip(shared, federated.get_parameters(central), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-6)


def test_only_adapters_and_running_statistics_are_sent(tmp_path):
    lora = LoRA(2, targets=["q_proj"])
    client = federated.FlowerClient(path_of("llama_genai_int4"), TEXT, loss="causal_lm", lora=lora)
    assert [array.shape for array in client.get_parameters({})] == [(2, 64), (64, 2)] * 2
    opened(regularized(), tmp_path, requires_grad=["w2"], frozen=["w1"])
    assert [a.shape for a in federated.FlowerClient(tmp_path, batch()).get_parameters({})] == [
        (8,),
        (8,),
        (8, 3),
    ]


def test_the_optimizer_can_start_afresh_in_each_round(tmp_path):
    opened(linear(), tmp_path)
    client = federated.FlowerClient(tmp_path, batch(), batch(), reset_optimizer=True, steps=3, shuffle=False)
    start = client.get_parameters({})
    first, second = (client.fit(start, {})[0][0] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first, client.fit(start, {"reset_optimizer": False})[0][0])
    assert client.evaluate(start, {})[1] == 5


@pytest.mark.parametrize("bias", [np.zeros(4), np.full(3, np.nan), np.full(3, 1e300)])
def test_a_bad_update_is_refused_whole(bias, tmp_path):
    session = opened(linear(), tmp_path)
    before = session.to_buffer()
    with pytest.raises(ValidationError, match="'b'"):
        federated.set_parameters(session, [np.zeros((4, 3)), bias])
    np.testing.assert_array_equal(session.to_buffer(), before)


def test_the_example_learns_though_a_client_is_killed(tmp_path):
    command = [sys.executable, ROOT / "examples" / "federated.py", "--kill-one"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=300)
    assert "4 results" in done.stderr.partition("[ROUND 11]")[0]
    assert "3 results" in done.stderr.partition("[ROUND 20]")[2]
    assert float(re.findall(r"round 20: .* (\S+)%", done.stdout)[0]) >= 95
