"""From the start of Python to a first result, beside onnxruntime: `python -m tools.bench.startup [COMMIT]`.

Each contender is a whole process, timed from start to exit, and the best of several interleaved rounds.
Memory is its peak resident size. The small model is a scikit-learn classifier, and the others are chains of
matrices with their weights in the model's file. The commands are timed beside those of an earlier commit,
which by default is the last release.
"""

import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools.bench import timing

ROOT = Path(__file__).parents[2]
SMALL = ROOT / "tests/data/exported-models/sklearn_zipmap_string_labels/model.onnx"
LAST_RELEASE = "2e5e25f"
WIDTH = 1024

START = "import sys, numpy as np; model = sys.argv[1]; feeds = {'X': np.ones((1, int(sys.argv[2])), 'f')}; "
PROGRAMS = {
    "onnxruntime": "import onnxruntime; onnxruntime.InferenceSession(model).run(None, feeds)",
    "`InferenceSession`": "import onnxbind; onnxbind.InferenceSession(model).run(None, feeds)",
    "`Session`": "import onnxbind; onnxbind.Session(model).run(feeds)",
}
WRITE = """
import sys, numpy as np, onnx
path, width, layers = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
names = ["X", *(f"h{layer}" for layer in range(layers))]
nodes = " ".join(f"{after} = MatMul({before}, w{after})" for before, after in zip(names, names[1:]))
graph = f"g(float[n,{width}] X) => (float[n,{width}] {names[-1]}) {{ {nodes} }}"
model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
for seed, name in enumerate(names[1:]):
    weights = np.random.default_rng(seed).random((width, width), np.float32) / width
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{name}"))
onnx.save(model, path)
"""
COMMAND = "import sys; sys.path.insert(0, sys.argv.pop(1)); from onnxbind.cli import main; main()"


def best_costs(commands: Mapping[str, Sequence[object]], rounds: int) -> dict[str, tuple[float, float]]:
    costs = [{who: timing.process_cost(words) for who, words in commands.items()} for _ in range(rounds)]
    return {
        who: (min(each[who][0] for each in costs), min(each[who][1] for each in costs)) for who in commands
    }


def first_result(title: str, model: Path, width: int, rounds: int) -> None:
    costs = best_costs({who: ["-c", START + code, model, width] for who, code in PROGRAMS.items()}, rounds)
    their_seconds, their_peak = costs.pop("onnxruntime")
    for who, (seconds, peak) in costs.items():
        work = f"First result of {title}, through {who}"
        timing.print_speed(work, {"onnxbind": seconds, "onnxruntime": their_seconds}, 1 / 1.4)
        sizes = f"{peak:.0f} MB", f"{their_peak:.0f} MB", f"{peak - their_peak:+.1f} MB"
        timing.print_row(f"{work}: memory", *sizes, "within 15 MB", peak <= their_peak + 15)


def commands(folder: Path, commit: str) -> None:
    archive = folder / "earlier.tar"
    subprocess.run(["git", "archive", "-o", archive, commit, "src"], cwd=ROOT, check=True)
    with tarfile.open(archive) as earlier:
        earlier.extractall(folder, filter="data")
    inputs = folder / "inputs.json"
    inputs.write_text(json.dumps({"X": [[5.1, 3.5, 1.4, 0.2]]}))
    sources = {"onnxbind": ROOT / "src", commit: folder / "src"}
    for words in (["inspect", SMALL], ["run", SMALL, inputs]):
        costs = best_costs({who: ["-c", COMMAND, source, *words] for who, source in sources.items()}, 10)
        timing.print_speed(f"`onnxbind {words[0]}`", {who: seconds for who, (seconds, _) in costs.items()}, 3)


if __name__ == "__main__":
    timing.print_header()
    first_result("a small model", SMALL, 4, rounds=25)
    with tempfile.TemporaryDirectory() as scratch:
        for megabytes in (50, 500):
            path = Path(scratch, f"{megabytes}.onnx")
            layers = round(megabytes * 1e6 / (4 * WIDTH**2))
            subprocess.run([sys.executable, "-c", WRITE, path, str(WIDTH), str(layers)], check=True)
            first_result(f"{megabytes} MB of weights", path, WIDTH, rounds=5)
        commands(Path(scratch), sys.argv[1] if sys.argv[1:] else LAST_RELEASE)
