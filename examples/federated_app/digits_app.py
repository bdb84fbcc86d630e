"""A Flower app. `flwr run` sends this file to the server and the nodes, but no model and no data.

Those are in the folder in which the SuperLink or the SuperNode was started, as examples/federated.py shows.
"""

import time

import numpy as np
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from onnxbind.federated import client_app, get_arrays, set_arrays
from onnxbind.training import TrainingSession


def load_data(context: Context) -> dict[str, np.ndarray]:
    return dict(np.load(f"part-{context.node_config['partition-id']}.npz"))


client = client_app("artifacts", load_data, epochs=5, learning_rate=0.005, threads=1)
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    session = TrainingSession.from_directory("artifacts", threads=1)
    held_out = dict(np.load("held-out.npz"))

    def evaluate(number: int, arrays: ArrayRecord) -> MetricRecord:
        set_arrays(session, arrays)
        outputs = session.eval_step(held_out)
        loss = float(outputs["loss"])
        accuracy = float(np.mean(outputs["logits"].argmax(axis=1) == held_out["labels"]))
        print(f"round {number}: held-out loss {loss:.5f}, accuracy {accuracy:.1%}", flush=True)
        return MetricRecord({"loss": loss, "accuracy": accuracy})

    # FedAvg takes the nodes that are there. Waiting here, and not by its minimum, lets it go on without one.
    while len(list(grid.get_node_ids())) < context.run_config["nodes"]:
        time.sleep(1)
    strategy = FedAvg(fraction_evaluate=0)
    result = strategy.start(grid, get_arrays(session), context.run_config["rounds"], evaluate_fn=evaluate)
    set_arrays(session, result.arrays)
    session.export_for_inference("federated.onnx")
