"""Calls that carry state, or whose shapes change, beside a loop on `InferenceSession.run`.

The peer is at its best: it is given the output names and a `RunOptions`. Every session has one thread, and
ours have all checks on. The models do little work, so that the cost of the call shows. A time is that of one
step, from the best of interleaved rounds.

- Fixed state: an LSTM of 64 units, a frame at a time.
- Growing cache: 24 or 48 tensors of [1, 2, past, 8], each extended by a Concat, for 100 steps.
- Beams: a layer of 1024 x 4096 weights and 12 growing tensors, on four rows that change places at each step.
- `on_device`: the peer is a hand-written `IOBinding`, made once.
"""

from typing import Any

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

from onnxbind import Session
from tools.bench import timing

STEPS = 100
RUN_OPTIONS = onnxruntime.RunOptions()


def both(text: str, **weights: Any) -> tuple[Session, Any]:
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return Session(model, threads=1), onnxruntime.InferenceSession(model.SerializeToString(), options)


def report(
    work: str, ours: Any, peer: Any, speedup: float, name: str = "InferenceSession.run", rounds: int = 40
) -> None:
    times = timing.best_times({"onnxbind": ours, name: peer}, rounds=rounds)
    timing.print_speed(work, {who: seconds / STEPS for who, seconds in times.items()}, speedup)


def fixed_state() -> None:
    weights = np.random.default_rng(0).normal(0, 0.1, (1, 256, 64)).astype(np.float32)
    session, peer = both(
        """(float[1,b,64] x, float[1,b,64] h0, float[1,b,64] c0)
        => (float[1,1,b,64] y, float[1,b,64] hn, float[1,b,64] cn)
        { y, hn, cn = LSTM<hidden_size = 64>(x, w, w, "", "", h0, c0) }""",
        w=weights,
    )
    frame, stream, names = np.ones((1, 1, 64), np.float32), session.stream(), ["y", "hn", "cn"]

    def ours() -> None:
        for _ in range(STEPS):
            stream.run({"x": frame})

    def theirs() -> None:
        h = c = 0 * frame
        for _ in range(STEPS):
            _, h, c = peer.run(names, {"x": frame, "h0": h, "c0": c}, RUN_OPTIONS)

    report("A stream with a small fixed state", ours, theirs, 1.25)


def growing_cache(count: int) -> None:
    past, present = ([f"{side}_{index}" for index in range(count)] for side in ("past", "present"))
    inputs = ", ".join(f"float[b,2,past,8] {name}" for name in past)
    outputs = ", ".join(f"float[b,2,total,8] {name}" for name in present)
    nodes = " ".join(f"{new} = Concat<axis = 2>({old}, x)" for old, new in zip(past, present, strict=True))
    session, peer = both(
        f"(float[b,2,1,8] x, {inputs}) => (float[b,2,1,8] y, {outputs}) {{ y = Neg(x) {nodes} }}"
    )
    x, names = np.ones((1, 2, 1, 8), np.float32), ["y", *present]
    empty, stream, plan = [x[:, :, :0].copy()] * count, session.stream(), session.plan()

    def streamed() -> None:
        stream.reset()
        for _ in range(STEPS):
            stream.run({"x": x})

    def planned() -> None:
        cache = empty
        for _ in range(STEPS):
            _, *cache = plan(x, *cache)

    def theirs() -> None:
        cache = empty
        for _ in range(STEPS):
            _, *cache = peer.run(names, dict(zip(past, cache), x=x), RUN_OPTIONS)  # noqa: B905

    report(f"A stream with a growing cache of {count} tensors", streamed, theirs, 1)
    report(f"A plan whose {count} shapes change on each call", planned, theirs, 1 / 1.5)


def beams() -> None:
    past, present = ([f"{side}_{index}" for index in range(12)] for side in ("past", "present"))
    inputs = ", ".join(f"float[b,past,64] {name}" for name in past)
    outputs = ", ".join(f"float[b,total,64] {name}" for name in present)
    nodes = " ".join(f"{new} = Concat<axis = 1>({old}, k)" for old, new in zip(past, present, strict=True))
    session, peer = both(
        f"""(float[b,1,1024] x, {inputs}) => (float[b,1,4096] y, {outputs})
        {{ y = MatMul(x, w) k = MatMul(x, v) {nodes} }}""",
        w=np.ones((1024, 4096), np.float32),
        v=np.ones((1024, 64), np.float32),
    )
    x = np.ones((4, 1, 1024), np.float32)
    order = [2, 0, 0, 1]
    names = ["y", *present]

    def reordered() -> None:
        stream = session.stream()
        for _ in range(STEPS):
            stream.run({"x": x})
            stream.reorder(order)

    def forked() -> None:
        streams = [session.stream()] * 4
        for _ in range(STEPS):
            streams = [streams[row].fork() for row in order]
            for stream in streams:
                stream.run({"x": x[:1]})

    def theirs() -> None:
        cache = [np.zeros((4, 0, 64), np.float32)] * len(past)
        for _ in range(STEPS):
            _, *cache = peer.run(names, dict(zip(past, cache), x=x), RUN_OPTIONS)  # noqa: B905
            cache = [each[order] for each in cache]

    report("A step of four beams with `reorder`", reordered, forked, 2, "four forks", rounds=7)
    report("A step of four beams with `reorder`", reordered, theirs, 1 / 1.15, rounds=7)


def on_device() -> None:
    session, peer = both("(float[n,64] x) => (float[n,64] y) { y = Neg(x) }")
    first = onnxruntime.OrtValue.ortvalue_from_numpy(np.ones((1, 64), np.float32))
    plan, binding = session.plan(on_device=["y"]), peer.io_binding()

    def ours() -> None:
        value = first
        for _ in range(STEPS):
            (value,) = plan(value)

    def theirs() -> None:
        value = first
        for _ in range(STEPS):
            binding.bind_ortvalue_input("x", value)
            binding.bind_output("y")
            peer.run_with_iobinding(binding, RUN_OPTIONS)
            (value,) = binding.get_outputs()

    report("A plan with `on_device`", ours, theirs, 1 / 2, "IOBinding")


def many_outputs(count: int) -> None:
    names = [f"y{index}" for index in range(count)]
    outputs, nodes = ", ".join(f"float[4] {y}" for y in names), " ".join(f"{y} = Neg(x)" for y in names)
    plan, x = both(f"(float[4] x) => ({outputs}) {{ {nodes} }}")[0].plan(), np.ones(4, np.float32)
    out = {name: np.empty_like(x) for name in names}
    calls = {"onnxbind": lambda: plan(x, out=out), "an ordinary call": lambda: plan(x)}
    timing.print_speed(f"`out=` for {count} outputs", timing.best_times(calls, rounds=30, calls=20), 1 / 2)


if __name__ == "__main__":
    timing.print_header()
    fixed_state()
    for tensors in (24, 48):
        growing_cache(tensors)
    beams()
    on_device()
    for arrays in (50, 500):
        many_outputs(arrays)
