"""One contender of the training benchmark, in a process of its own, under either Python environment.

Usage: contenders.py CONTENDER FOLDER THREADS. It reads a number of steps from each line of
standard input, takes them, and answers with a line of JSON. With the contender `generate`, it writes
onnxruntime-training's artifacts instead.
"""

import importlib
import json
import resource
import sys
import time
import types
from pathlib import Path

import numpy as np

LEARNING_RATE = 1e-4


def onnxbind_step(artifacts: Path, threads: int):
    from onnxbind.training import TrainingSession

    session = TrainingSession.from_directory(artifacts, threads=threads)
    session.learning_rate = LEARNING_RATE

    def step(batch):
        loss = session.train_step(batch).at(0)
        session.optimizer_step()
        session.lazy_reset_grad()
        return loss

    return step


def ort_step(artifacts: Path, threads: int):
    # The package's __init__ imports PyTorch, which a step does not need and would count against its memory.
    sys.modules["torch"] = None
    import onnxruntime

    package = sys.modules["onnxruntime.training"] = types.ModuleType("onnxruntime.training")
    package.__path__ = [str(Path(onnxruntime.__file__).parent / "training")]
    api = importlib.import_module("onnxruntime.training.api")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    state = api.CheckpointState.load_checkpoint(artifacts / "checkpoint")
    module = api.Module(
        artifacts / "training_model.onnx", state, artifacts / "eval_model.onnx", "cpu", options
    )
    optimizer = api.Optimizer(artifacts / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)

    def step(batch):
        loss = module(*batch)
        optimizer.step()
        module.lazy_reset_grad()
        return loss

    return step


def torch_step(workload: str, threads: int):
    import torch
    from workloads import module

    torch.set_num_threads(threads)
    model = module(workload)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=1e-6, weight_decay=0, fused=True)

    def step(batch):
        *inputs, labels = map(torch.from_numpy, batch)
        loss = torch.nn.functional.cross_entropy(model(*inputs), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def generate(folder: Path) -> None:
    import onnx
    from onnxruntime.training import artifacts

    model = onnx.load(folder / "model.onnx")
    (folder / "1.19").mkdir(exist_ok=True)
    artifacts.generate_artifacts(
        model,
        requires_grad=[t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=folder / "1.19",
    )


def memory() -> dict[str, float]:
    """Resident bytes, now and at their peak. On Linux getrusage would report the parent's peak."""
    if (status := Path("/proc/self/status")).exists():
        fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
        return {
            key: int(fields[name].split()[0]) * 1024 for key, name in (("now", "VmRSS"), ("peak", "VmHWM"))
        }
    return dict.fromkeys(("now", "peak"), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def serve(contender: str, folder: Path, threads: int) -> None:
    step = {
        "onnxbind": lambda: onnxbind_step(folder / "onnxbind", threads),
        "legacy": lambda: onnxbind_step(folder / "1.19", threads),
        "1.19.2": lambda: ort_step(folder / "1.19", threads),
        "PyTorch": lambda: torch_step(folder.name, threads),
    }[contender]()
    batches = [list(batch) for batch in zip(*np.load(folder / "batches.npz").values(), strict=True)]
    taken = 0
    for line in sys.stdin:
        count = int(line)
        # With one thread the processor time is the step's time, whatever else the machine is doing.
        clock = time.process_time if threads == 1 else time.perf_counter
        start = clock()
        for _ in range(count):
            loss = step(batches[taken % len(batches)])
            taken += 1
        print(json.dumps({"seconds": (clock() - start) / count, "loss": float(loss), **memory()}), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "generate":
        generate(Path(sys.argv[2]))
    else:
        serve(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
