"""A full training step, and peak memory, beside onnxruntime-training 1.19.2 and PyTorch.

Method. A step is forward, backward and AdamW on the CPU, over 64 different batches in turn. Both ONNX
trainers start from the same file, with a dynamic batch, and must report the same losses. PyTorch runs the
same architecture eagerly, with its fused AdamW. Each contender has a process of its own and the same number
of threads. They take turns, and each one's best round counts: in processor time with one thread, else by
the clock. Memory is the peak resident size of the whole process; 1.19.2 is kept from importing PyTorch,
which it does by default.

  mlp     784-512-256-10 at batch 64
  cnn     two 3x3 convolutions (16 and 32 channels), each with Relu and MaxPool, on 28x28 at batch 32
  minilm  Xenova/all-MiniLM-L6-v2 (downloaded), all layers, under a linear head, at batch 8 by 64 tokens

It needs torch and huggingface_hub. onnxruntime-training 1.19.2 needs Python 3.11 or older, and an environment
of its own: name its interpreter in ONNXBIND_ORT_TRAINING_PYTHON, or one is made in build/.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import onnx

from onnxbind.training import generate_artifacts
from tools.bench.timing import duration, print_header, print_row, print_speed
from tools.bench.training.peer import peer_python
from tools.bench.training.workloads import prepare

CONTENDER = Path(__file__).parent / "contenders.py"
ROUNDS = {"mlp": (40, 16), "cnn": (30, 4), "minilm": (12, 1)}  # How many, and the steps in each.
LONG_RUN = 10_000


class Contender(subprocess.Popen):
    def __init__(self, python: str, name: str, folder: Path, threads: int) -> None:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        command = [python, CONTENDER, name, folder, str(threads)]
        super().__init__(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | limits
        )

    def take(self, steps: int) -> dict[str, float]:
        time.sleep(0.03)  # The last contender's threads spin for a while before they sleep.
        print(steps, file=self.stdin, flush=True)
        if not (answer := self.stdout.readline()):
            sys.exit(f"the contender {self.args[2]} failed")
        return json.loads(answer)


def make_artifacts(workload: str, folder: Path, peer: str) -> None:
    folder.mkdir()
    prepare(workload, folder)
    weights = onnx.load(folder / "model.onnx").graph.initializer
    names = [tensor.name for tensor in weights if tensor.data_type == onnx.TensorProto.FLOAT]
    generate_artifacts(folder / "model.onnx", folder / "onnxbind", requires_grad=names)
    done = subprocess.run([peer, CONTENDER, "generate", folder], capture_output=True, text=True, cwd=folder)
    if done.returncode:
        sys.exit(done.stderr)


def megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def compare(workload: str, folder: Path, peer: str, threads: int) -> None:
    pythons = {
        "onnxbind": sys.executable,
        "legacy": sys.executable,
        "1.19.2": peer,
        "PyTorch": sys.executable,
    }
    with ExitStack() as stack:
        running = {
            n: stack.enter_context(Contender(python, n, folder, threads)) for n, python in pythons.items()
        }
        losses = {name: contender.take(3)["loss"] for name, contender in running.items()}
        for name in ("onnxbind", "legacy"):
            if not math.isclose(losses[name], losses["1.19.2"], rel_tol=1e-3):
                sys.exit(f"{workload}: the losses at the third step differ: {losses}")
        rounds, steps = ROUNDS[workload]
        turns = [{name: contender.take(steps) for name, contender in running.items()} for _ in range(rounds)]
    best = {name: min(turn[name]["seconds"] for turn in turns) for name in pythons}
    peak = {name: turns[-1][name]["peak"] for name in pythons}
    work = f"{workload}, {threads} thread{'s' * (threads > 1)}"
    print_speed(f"{work}: step", {name: best[name] for name in ("onnxbind", "1.19.2")}, 1)
    ours, theirs = duration(best["onnxbind"]), f"{duration(best['PyTorch'])} (PyTorch)"
    print(f"| {work}: step | {ours} | {theirs} | {best['onnxbind'] / best['PyTorch']:.3g}x its time | | |")
    ratio, peer_time = best["legacy"] / best["onnxbind"], f"{ours} (on our artifacts)"
    row = duration(best["legacy"]), peer_time, f"{ratio:.3g}x its time", "within 1.1x", ratio <= 1.1
    print_row(f"{work}: step on 1.19's artifacts", *row)
    ratio = peak["onnxbind"] / peak["1.19.2"]
    peers = f"{megabytes(peak['1.19.2'])} (1.19.2); {megabytes(peak['PyTorch'])} (PyTorch)"
    row = megabytes(peak["onnxbind"]), peers, f"{ratio:.3g}x of 1.19.2", "within 1.25x", ratio <= 1.25
    print_row(f"{work}: peak memory", *row)


def long_run(workload: str, folder: Path) -> None:
    with Contender(sys.executable, "onnxbind", folder, 1) as contender:
        early, late = contender.take(200)["now"], contender.take(LONG_RUN)["now"]
    row = megabytes(late), f"{megabytes(early)} (before them)", f"{(late - early) / 1e6:+.2f} MB"
    print_row(f"{workload}: memory after {LONG_RUN:,} more steps", *row, "under +1 MB", late - early < 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--long-run", nargs="*", choices=ROUNDS, default=["mlp"], metavar="WORKLOAD")
    arguments = parser.parse_args()
    peer = os.environ.get("ONNXBIND_ORT_TRAINING_PYTHON") or str(peer_python())
    print_header()
    with tempfile.TemporaryDirectory() as scratch:
        for workload in arguments.workloads:
            folder = Path(scratch) / workload
            make_artifacts(workload, folder, peer)
            for threads in arguments.threads:
                compare(workload, folder, peer, threads)
            if workload in arguments.long_run:
                long_run(workload, folder)


if __name__ == "__main__":
    main()
