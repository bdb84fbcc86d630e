"""A Flower SuperLink, and four SuperNodes that each have mostly two or three digits. For Linux and macOS.

pip install ".[cpu,federated]" "flwr>=1.42" scikit-learn
python examples/federated.py [--kill-one]    # writes federated.onnx

The app that they run is in federated_app/. This file only deals out the data, and starts Flower's programs.
"""

import os

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", ORT_DISABLE_TELEMETRY="1")

import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from digits import network, training_and_held_out

from onnxbind.training import generate_artifacts

APP = Path(__file__).resolve().with_name("federated_app")
HOST = "127.0.0.1"
NODES = 4


def write_files(folder: Path) -> None:
    generate_artifacts(network(), folder / "artifacts", outputs=["logits"])
    training, held_out = training_and_held_out()
    np.savez(folder / "held-out.npz", **held_out)
    random = np.random.default_rng(0)
    labels = training["labels"]
    owners = np.where(random.random(len(labels)) < 0.6, labels, random.permutation(labels)) % NODES
    for number in range(NODES):
        own = {name: array[owners == number] for name, array in training.items()}
        np.savez(folder / f"part-{number}.npz", **own)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(folder: Path, command: list[str], output: object = None) -> Iterator[subprocess.Popen]:
    # Flower's programs start one another by name.
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = {**os.environ, "PATH": path, "FLWR_HOME": str(folder), "PYTHONUNBUFFERED": "1"}
    options = {"cwd": folder, "env": environment, "text": True, "start_new_session": True}
    with subprocess.Popen(command, stdout=output, **options) as process:
        try:
            yield process
        finally:
            kill(process)


def kill(process: subprocess.Popen) -> None:
    """End a program together with those that it has started."""
    with suppress(ProcessLookupError, PermissionError):  # It has ended already.
        os.killpg(process.pid, signal.SIGKILL)


def wait_for(server: subprocess.Popen, port: int) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return
        time.sleep(0.2)
    sys.exit("the SuperLink did not start")


def main(folder: Path, stack: ExitStack) -> None:
    write_files(folder)
    port, *node_ports = free_ports(1 + NODES)
    address = f"{HOST}:{port}"
    (folder / "config.toml").write_text(f'[superlink.here]\naddress = "{address}"\ninsecure = true\n')

    def start(program: str, port: int, *arguments: str) -> subprocess.Popen:
        command = [program, "--insecure", "--host", HOST, "--port", str(port), *arguments]
        return stack.enter_context(running(folder, command, subprocess.DEVNULL))

    wait_for(start("flower-superlink", port, "--disable-runtime-dependency-installation"), port)
    nodes = [
        start("flower-supernode", own, "--superlink", address, "--node-config", f"partition-id={number}")
        for number, own in enumerate(node_ports)
    ]
    with running(folder, ["flwr", "run", str(APP), "here", "--stream"], subprocess.PIPE) as run:
        for line in run.stdout:
            print(line, end="", flush=True)
            if line.startswith("round 3:") and "--kill-one" in sys.argv:
                kill(nodes[-1])
    if not (folder / "federated.onnx").exists():
        sys.exit("the run failed")
    shutil.copy(folder / "federated.onnx", "federated.onnx")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The programs must end with this one.
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as programs:
        main(Path(temporary), programs)
