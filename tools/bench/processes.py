"""Contenders that each run in a process of their own, and take turns."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path


def peak_megabytes() -> float:
    """On Linux getrusage would report the parent's peak."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def serve(step: Callable[[], float]) -> None:
    """Take one step for each line of standard input."""
    for _ in sys.stdin:
        start = time.perf_counter()
        loss = step()
        print(json.dumps([time.perf_counter() - start, loss, peak_megabytes()]), flush=True)


def race(
    module: str, contenders: Mapping[str, Sequence[object]], rounds: int, threads: int
) -> dict[str, dict]:
    """Each contender's best time for a step, its losses and its peak memory."""
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    turns = {name: [] for name in contenders}
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
        running = {
            name: stack.enter_context(
                subprocess.Popen([sys.executable, "-m", module, *map(str, words)], **pipes)
            )
            for name, words in contenders.items()
        }
        for _ in range(rounds):
            for name, process in running.items():
                time.sleep(0.05)  # The last contender's threads spin for a while before they sleep.
                print(file=process.stdin, flush=True)
                turns[name].append(json.loads(process.stdout.readline() or sys.exit(f"{name} failed")))
    columns = {name: list(zip(*each, strict=True)) for name, each in turns.items()}
    return {
        name: {"seconds": min(s), "losses": losses, "peak": peaks[-1]}
        for name, (s, losses, peaks) in columns.items()
    }


def session_step(artifacts: Path, batch: Mapping[str, object], threads: int, adapter: Path | None = None):
    from onnxbind.training import TrainingSession

    session = TrainingSession.from_directory(artifacts, threads=threads)
    if adapter is not None:
        session.load_adapter(adapter)

    def step() -> float:
        loss = session.train_step(batch).at(0)
        session.optimizer_step()
        session.lazy_reset_grad()
        return float(loss)

    return step


def torch_step(model, loss_of: Callable[[], object], rate: float):
    import torch

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, eps=1e-6, weight_decay=0, fused=True)

    def step() -> float:
        loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
