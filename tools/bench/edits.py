"""Freeing the batch of a large model: the command's peak memory, beside that of loading and saving with onnx.

The model is a chain of 64 MB matrices that was traced at one row, once with external data and once as one
file. Each contender is a whole process. The command's two workers are listed apart, as onnxruntime loads the
model there to verify it. The peer only changes the declaration, and verifies nothing.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

WRITE = """
import sys, numpy as np, onnx
path, layers, is_external = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
nodes = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers))
model = onnx.parser.parse_model(f'''<ir_version: 9, opset_import: ["": 18]>
    g (float[1,64,64] x) => (float[1,4096] y) <int64[2] flat = {{1, -1}}> {{
        h0 = Reshape(x, flat) {nodes} y = Relu(h{layers}) }}''')
random = np.random.default_rng(0)
for i in range(layers):
    weights = random.standard_normal((4096, 4096), np.float32) / 64
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{i}"))
onnx.save(model, path, save_as_external_data=is_external, location="weights.data")
"""
PEAKS = """
import resource
from tools.bench.processes import peak_megabytes
print(peak_megabytes(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6)
"""
OURS = """
import sys
from onnxbind.cli._app import app
app(["edit", *sys.argv[1:2], "-o", *sys.argv[2:3], "--dim", "x[0]=batch"], standalone_mode=False)
"""
PEER = """
import sys, onnx
model = onnx.load(sys.argv[1])
model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
onnx.save(model, sys.argv[2], save_as_external_data=sys.argv[3] == "True")
"""
LAYERS = {"2.1 GB, external data": (32, True), "1.6 GB, one file": (24, False)}


def measured(program: str, *words: object) -> tuple[float, float, float]:
    """The seconds, the process's own peak, and that of its largest child."""
    start = time.perf_counter()
    command = [sys.executable, "-c", program + PEAKS, *map(str, words)]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    own, child = map(float, printed.splitlines()[-1].split())
    return time.perf_counter() - start, own, child


def main() -> None:
    for title, (layers, is_external) in LAYERS.items():
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "model.onnx")
            subprocess.run([sys.executable, "-c", WRITE, source, str(layers), str(is_external)], check=True)
            seconds, ours, worker = measured(OURS, source, Path(folder, "ours.onnx"))
            _, theirs, _ = measured(PEER, source, Path(folder, "peer.onnx"), is_external)
        print(f"{title}: {ours:.0f} MB against {theirs:.0f} MB, or {ours / theirs:.1%}")
        print(f"  in {seconds:.0f} s, with {worker:.0f} MB in a worker")


if __name__ == "__main__":
    main()
