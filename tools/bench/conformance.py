"""`onnxbind test` against onnx's own runner, and its memory on a large tree.

Speed: the whole node suite on onnxruntime, each contender as a whole process from start to exit, the best of
three interleaved rounds. The peer is `onnx.backend.test.BackendTest` over `onnxruntime.backend`, run by
unittest with its output thrown away. onnxbind has its default settings: a worker process for each core.
"Cold" starts with an empty cache folder. One row also holds onnxbind to one worker.

Memory: the peak resident size of the command and of a worker, on trees of 2,000 and 20,000 copies of a small
case. The command keeps a result for each case, for the report.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.bench.timing import best_times, duration, print_header, print_row, print_speed

PEER = """
import os, unittest, onnx.backend.test, onnxruntime.backend
cases = onnx.backend.test.BackendTest(onnxruntime.backend).test_cases["OnnxBackendNodeModelTest"]
suite = unittest.TestSuite(test for test in unittest.TestLoader().loadTestsFromTestCase(cases)
                           if test.id().endswith("_cpu"))
result = unittest.TextTestRunner(open(os.devnull, "w")).run(suite)
print(result.testsRun, result.testsRun - len(result.failures + result.errors + result.skipped))
"""
MEASURED = """
import atexit, resource, onnxbind.cli
whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
atexit.register(lambda: print(*(resource.getrusage(who).ru_maxrss for who in whose)))
onnxbind.cli.main()
"""
ONNXBIND = [sys.executable, "-m", "onnxbind"]


def onnxbind(cache: Path, *arguments: object) -> None:
    environment = os.environ | {"ONNXBIND_CACHE_DIR": str(cache)}
    done = subprocess.run([*ONNXBIND, *map(str, arguments)], env=environment, stdout=subprocess.DEVNULL)
    if done.returncode not in (0, 1):
        sys.exit(f"onnxbind ended with status {done.returncode}")


def speed(scratch: Path) -> None:
    report, peer_counts = scratch / "report.json", []
    node = ["test", "--suite", "node", "--backend", "onnxruntime"]

    def peer() -> None:
        done = subprocess.run([sys.executable, "-c", PEER], capture_output=True, check=True)
        peer_counts[:] = map(int, done.stdout.split()[-2:])

    onnxbind(scratch / "warm", *node, "--json", report)
    times = best_times(
        {
            "peer": peer,
            "warm": lambda: onnxbind(scratch / "warm", *node),
            "warm, -j 1": lambda: onnxbind(scratch / "warm", *node, "-j", 1),
            "cold": lambda: onnxbind(Path(tempfile.mkdtemp(dir=scratch)), *node),
            "one": lambda: onnxbind(scratch / "warm", *node, "--case", "test_abs"),
        },
        rounds=3,
    )
    for state, target in (("warm", 3), ("warm, -j 1", 1), ("cold", 1)):
        print_speed(f"Node suite, cache {state}", {"onnxbind": times[state], "onnx": times["peer"]}, target)
    summary = json.loads(report.read_text())["summary"]
    ours, (total, theirs) = summary["passed"], peer_counts
    assert sum(summary.values()) == total, "the two ran different suites"
    print_row(
        f"Passes, of {total}", str(ours), f"{theirs} (onnx)", f"{ours - theirs:+}", "more", ours > theirs
    )
    share = times["one"] / times["cold"]
    cold = f"{duration(times['cold'])} (all, cold)"
    print_row("One case again", duration(times["one"]), cold, f"{share:.2f}x", "under 0.25x", share < 0.25)


def peak_megabytes(tree: Path, count: int) -> tuple[float, float]:
    report = tree.with_suffix(".json")
    command = [sys.executable, "-c", MEASURED, "test", tree, "--backend", "onnxruntime", "--json", report]
    command_peak, worker_peak = subprocess.run(command, capture_output=True, check=True).stdout.split()[-2:]
    assert json.loads(report.read_text())["summary"]["passed"] == count
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return int(command_peak) / unit, int(worker_peak) / unit


def memory(scratch: Path) -> None:
    onnxbind(scratch / "warm", "export", scratch / "seed", "--case", "test_add")
    tree, peaks = scratch / "tree", []
    for number in range(1, 20_001):
        shutil.copytree(scratch / "seed" / "test_add", tree / f"group_{number // 100}" / f"test_{number}")
        if number in (2_000, 20_000):
            peaks.append(peak_megabytes(tree, number))
    for process, few, many in zip(("the command", "a worker"), *peaks, strict=True):
        per_case = (many - few) * 1024 / 18_000
        print_row(
            f"Peak memory of {process}, 20,000 cases",
            f"{many:.0f} MB",
            f"{few:.0f} MB (2,000 cases)",
            f"{per_case:+.2f} kB a case",
            "flat: under 1 kB a case",
            per_case < 1,
        )


if __name__ == "__main__":
    print_header()
    with tempfile.TemporaryDirectory() as folder:
        # Both sides get cached bytecode, as installed packages have, from the rounds that come first.
        os.environ["PYTHONPYCACHEPREFIX"] = os.path.join(folder, "bytecode")
        for part in (speed, memory):
            if part.__name__ in (sys.argv[1:] or ["speed", "memory"]):
                part(Path(folder))
