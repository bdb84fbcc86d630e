"""Scoring a CSV file into Parquet, beside pandas with onnxruntime.

There are two scikit-learn models: a classifier of four columns as skl2onnx exports it by default, with a
ZipMap, and a pipeline with five input columns, one of them text, that gives a matrix. Each contender is a
whole process, timed from start to exit, and the best of seven interleaved rounds. Memory is its peak resident
size. The peer is at its best: the faster of pandas's C and pyarrow readers counts, and the smaller.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tools.bench import timing

MODELS = Path(__file__).parents[2] / "tests/data/exported-models"
WRITE = """
import sys, numpy as np, pandas as pd
random, rows = np.random.default_rng(0), 1_000_000
for part in range(int(sys.argv[2])):
    if sys.argv[3] == "sklearn_column_transformer":
        columns = {
            "age": random.integers(1, 90, rows), "fare (EUR)": random.integers(0, 9000, rows) / 100,
            "weight": random.integers(400, 999, rows) / 10,
            "home.city": random.choice(["Oslo", "Lima"], rows), "class": random.integers(1, 4, rows),
        }
    else:
        columns = {name: random.integers(1, 80, rows) / 10 for name in "abcd"}
    table = pd.DataFrame({"id": np.arange(rows) + part * rows, **columns})
    table.to_csv(sys.argv[1], mode="a" if part else "w", header=not part, index=False)
"""
PEER = """
import sys, onnxruntime, pandas as pd
model, source, target, engine = sys.argv[1:]
table, session = pd.read_csv(source, engine=engine), onnxruntime.InferenceSession(model)
ids, types = table.pop("id"), {"tensor(int64)": "int64", "tensor(float)": "float32", "tensor(string)": object}
inputs = session.get_inputs()
parts = [table] if len(inputs) == 1 else [table[[column]] for column in table]
feeds = {value.name: part.to_numpy(types[value.type]) for value, part in zip(inputs, parts)}
label, scores = session.run([value.name for value in session.get_outputs()], feeds, onnxruntime.RunOptions())
pd.DataFrame(scores).rename(columns=str).assign(id=ids, label=label).to_parquet(target)
"""


def measure(folder: Path, name: str, title: str, speedup: float) -> None:
    model, source, target = MODELS / name / "model.onnx", folder / "table.csv", folder / "scores.parquet"
    ours = ["-m", "onnxbind", "run", model, source, "--to", target, "--keep", "id"]

    def write(millions: int) -> None:
        subprocess.run([sys.executable, "-c", WRITE, source, str(millions), name], check=True)

    write(1)
    commands = {"onnxbind": ours}
    for engine in ("c", "pyarrow"):
        commands[f"pandas, {engine} reader"] = ["-c", PEER, model, source, target, engine]
    rounds = [{who: timing.process_cost(words) for who, words in commands.items()} for _ in range(7)]
    costs = {who: min(each[who] for each in rounds) for who in commands}
    work = f"A million rows, {title}"
    timing.print_speed(work, {who: seconds for who, (seconds, _) in costs.items()}, speedup)
    seconds, peak = costs.pop("onnxbind")
    least = min(megabytes for _, megabytes in costs.values())
    sizes = f"{peak:.0f} MB", f"{least:.0f} MB", f"{peak / least:.2f}x its memory"
    timing.print_row(f"{work}: memory", *sizes, "a quarter", peak < least / 4)
    write(10)
    long, high = timing.process_cost(ours)
    cost, growth = (
        f"{long:.1f} s, {high:.0f} MB",
        f"{long / seconds:.1f}x the time, {high / peak:.2f}x the memory",
    )
    timing.print_row(f"Ten million rows, {title}", cost, "a million", growth, "flat", high < 1.25 * peak)


if __name__ == "__main__":
    timing.print_header()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), "sklearn_zipmap_string_labels", "a classifier with ZipMap", 1.4)
        measure(Path(scratch), "sklearn_column_transformer", "a pipeline without it", 1)
