"""Timing and table helpers that the benchmarks share."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Processes start from cached bytecode, as installed ones do.


def best_times(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int = 7, calls: int = 1
) -> dict[str, float]:
    """Seconds per call of each contender: the best of `rounds`, interleaved so that noise hits all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, work in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                work()
            best[name] = min(best[name], (time.perf_counter() - start) / calls)
    return best


def process_cost(arguments: Sequence[object]) -> tuple[float, float]:
    """The seconds and the peak megabytes of a new Python process. Call it from a small one."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"this failed: {arguments}")
    return time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def print_header() -> None:
    print("| Work | onnxbind | Peer | Ratio | Target | Met |\n| --- | --- | --- | --- | --- | --- |")


def print_row(work: str, ours: str, peer: str, ratio: str, target: str, met: bool) -> None:
    print(f"| {work} | {ours} | {peer} | {ratio} | {target} | {'yes' if met else 'NO'} |", flush=True)


def print_speed(work: str, times: Mapping[str, float], speedup: float) -> None:
    """One row: `times["onnxbind"]` against the fastest other entry. A `speedup` below 1 allows a slowdown."""
    ours = times["onnxbind"]
    peer = min((name for name in times if name != "onnxbind"), key=times.__getitem__)
    gain = times[peer] / ours
    ratio = f"{gain:.3g}x faster" if gain >= 1 else f"{1 / gain:.3g}x its time"
    target = "no slower" if speedup == 1 else f"{speedup:g}x" if speedup > 1 else f"within {1 / speedup:.3g}x"
    print_row(work, duration(ours), f"{duration(times[peer])} ({peer})", ratio, target, gain >= speedup)
