"""A Flower server and four client processes, each of which sees mostly two or three of the ten digits.

pip install ".[cpu,federated]" scikit-learn
python examples/federated.py [--kill-one]
"""

import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", RAY_USAGE_STATS_ENABLED="0", ORT_DISABLE_TELEMETRY="1")

import multiprocessing
import socket
import sys
import tempfile

import flwr
import numpy as np
from digits import network, training_and_held_out

from onnxbind.federated import FlowerClient, average_metrics, get_parameters
from onnxbind.training import generate_artifacts

CLIENTS, ROUNDS = 4, 20


def client_of(artifacts: str, number: int) -> FlowerClient:
    training, held_out = training_and_held_out()
    random, labels = np.random.default_rng(0), training["labels"]
    owners = np.where(random.random(len(labels)) < 0.6, labels, random.permutation(labels)) % CLIENTS
    own = {name: array[owners == number] for name, array in training.items()}
    return FlowerClient(artifacts, own, held_out, epochs=2, learning_rate=0.005, seed=number, threads=1)


def take_part(artifacts: str, number: int, address: str) -> None:
    flwr.client.start_client(server_address=address, client=client_of(artifacts, number).to_client())


def main(artifacts: str) -> None:
    generate_artifacts(network(), artifacts)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    start = multiprocessing.get_context("spawn").Process
    clients = [start(target=take_part, args=(artifacts, at, address), daemon=True) for at in range(CLIENTS)]
    judge = client_of(artifacts, 0)  # The server uses only its held-out images.

    def evaluate(round_number: int, parameters: list[np.ndarray], config: dict) -> tuple[float, dict]:
        loss, _, metrics = judge.evaluate(parameters, config)
        print(f"round {round_number}: held-out accuracy {metrics['accuracy']:.1%}", flush=True)
        if round_number == 0:  # The server is listening by now.
            for client in clients:
                client.start()
        if round_number == 1:  # From here on, a round does not wait for a client that is lost.
            strategy.min_available_clients = strategy.min_fit_clients = CLIENTS - 1
        if round_number == ROUNDS // 2 and "--kill-one" in sys.argv:
            clients[-1].kill()
        return loss, metrics

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        evaluate_fn=evaluate,
        fit_metrics_aggregation_fn=average_metrics,
        initial_parameters=flwr.common.ndarrays_to_parameters(get_parameters(judge.session)),
    )
    config = flwr.server.ServerConfig(num_rounds=ROUNDS, round_timeout=60)
    flwr.server.start_server(server_address=address, config=config, strategy=strategy)
    judge.session.export_for_inference("federated.onnx")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
