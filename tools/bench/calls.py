"""The cost of one call of a tiny model, and whether calls leak.

The model is one node on a float32 [2,3] tensor: Relu, or Identity where bfloat16 is compared with float32,
because onnxruntime has few bfloat16 kernels. Every session has one thread, and ours have all checks on.
The peer is at its best: it is given the output names and a `RunOptions`.
A time is the best of 100 interleaved rounds of 300 calls.

The leak check warms each kind of call up, makes 100,000 more, and reads the growth of the process's peak
resident memory and of Python's allocated blocks. A leak of one small object a call would show as 100,000
blocks, or as megabytes.
"""

import gc
import sys
from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import parser

from onnxbind import InferenceSession, Session
from tools.bench import timing

CALLS = 100_000


def model(graph: str) -> bytes:
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
    return parser.parse_model(f"{header} {graph}").SerializeToString()


def unary(operator: str, element: str) -> bytes:
    return model(f"g({element}[n,3] x) => ({element}[n,3] y) {{ y = {operator}(x) }}")


def speed() -> None:
    x = np.ones((2, 3), np.float32)
    half = x.astype(ml_dtypes.bfloat16)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    peer = onnxruntime.InferenceSession(unary("Relu", "float"), options, ["CPUExecutionProvider"])
    names, run_options, buffer = ["y"], onnxruntime.RunOptions(), np.empty_like(x)
    session = Session(unary("Relu", "float"), threads=1)
    plan = session.plan()
    drop_in = InferenceSession(unary("Relu", "float"), options, ["CPUExecutionProvider"])
    in_float, in_half = (Session(unary("Identity", name), threads=1) for name in ("float", "bfloat16"))
    plan_float, plan_half = in_float.plan(), in_half.plan()
    times = timing.best_times(
        {
            "peer": lambda: peer.run(names, {"x": x}, run_options),
            "drop-in": lambda: drop_in.run(names, {"x": x}, run_options),
            "out": lambda: session.run({"x": x}, out={"y": buffer}),
            "timeout": lambda: session.run({"x": x}, timeout=60),
            "plan": lambda: plan(x),
            "run": lambda: session.run({"x": x}),
            "plan float": lambda: plan_float(x),
            "plan half": lambda: plan_half(half),
            "run float": lambda: in_float.run({"x": x}),
            "run half": lambda: in_half.run({"x": half}),
        },
        rounds=100,
        calls=300,
    )
    for work, ours, peer_name, theirs, speedup in (
        ("through our `InferenceSession`", "drop-in", "InferenceSession.run", "peer", 1 / 1.2),
        ("through a plan", "plan", "InferenceSession.run", "peer", 1),
        ("through `run`", "run", "InferenceSession.run", "peer", 1 / 1.5),
        ("with `out=`", "out", "an ordinary call", "run", 1 / 2),
        ("with `timeout=`", "timeout", "an ordinary call", "run", 1 / 2),
        ("in bfloat16, through a plan", "plan half", "the same in float32", "plan float", 1 / 2),
        ("in bfloat16, through `run`", "run half", "the same in float32", "run float", 1 / 2),
    ):
        row = {"onnxbind": times[ours], peer_name: times[theirs]}
        timing.print_speed(f"One call of a tiny model {work}", row, speedup)


def kinds_of_call() -> dict[str, Callable[[], object]]:
    x = np.ones((2, 3), np.float32)
    half, buffer, words = x.astype(ml_dtypes.bfloat16), np.empty_like(x), np.array(["a", "é"], object)
    relu, in_half = (
        Session(unary("Relu", "float"), threads=1),
        Session(unary("Identity", "bfloat16"), threads=1),
    )
    mixed = Session(
        model(
            "g(seq(float[2,3]) items, optional(float[3]) bias, string[2] words, float[2,3] x)"
            " => (int64 count, bool given, string[2] same, seq(map(int64, float)) scores) {"
            " count = SequenceLength(items) given = OptionalHasElement(bias) same = Identity(words)"
            " scores = ai.onnx.ml.ZipMap<classlabels_int64s = [1, 2, 3]>(x) }"
        ),
        threads=1,
    )
    drop_in = InferenceSession(unary("Identity", "bfloat16"))
    counts = Session(
        model(
            "g(map(string, int64) counts) => (int64[1,2] y)"
            ' { y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(counts) }'
        ),
        threads=1,
    )
    return {
        "float32": lambda: relu.run({"x": x}),
        "bfloat16": lambda: in_half.run({"x": half}),
        "bfloat16, through `InferenceSession`": lambda: drop_in.run(None, {"x": half}),
        "`out=`": lambda: relu.run({"x": x}, out={"y": buffer}),
        "containers": lambda: mixed.run({"items": [x, x], "words": words, "x": x}),
        "a map of integers": lambda: counts.run({"counts": {"a": 1}}),
    }


def usage() -> tuple[int, int]:
    """Peak resident bytes, and the blocks that Python has allocated."""
    import resource  # Windows lacks it, and can still run the timings.

    gc.collect()
    sys._clear_type_cache()  # It holds on to a few thousand of the attribute names that extensions make.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024), sys.getallocatedblocks()


def leaks() -> None:
    for name, call in kinds_of_call().items():
        for _ in range(2):  # The first reading clears a cache, which the second round fills again.
            for _ in range(CALLS // 5):
                call()
            peak, blocks = usage()
        for _ in range(CALLS):
            call()
        peak_after, blocks_after = usage()
        grown, more_blocks = peak_after - peak, blocks_after - blocks
        ours = f"{grown / 1e6:+.1f} MB, {more_blocks:+d} blocks"
        timing.print_row(
            f"{CALLS:,} calls: {name}", ours, "", "", "no leak", grown < 1e6 and more_blocks < 100
        )


if __name__ == "__main__":
    timing.print_header()
    speed()
    if sys.platform != "win32":
        leaks()
