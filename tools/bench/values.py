"""The codecs, signatures and `--help`, each beside its peers in one run.

A time is the best of several interleaved rounds with a warm file cache; the ratio is against the fastest
peer. Every contender's result is checked against the source array before it is timed. Memory is the growth
of a fresh process's peak resident size over the one operation (read from /proc, so Linux only).
"""

import argparse
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx_ir
from onnx import TensorProto, helper, numpy_helper

from onnxbind import Signature, values
from onnxbind.typeinfo import parse
from tools.bench.timing import best_times, duration, print_header, print_row, print_speed

MEGABYTE = 1 << 20
FLOATS = parse("float[]")
RANDOM = np.random.default_rng(0)

_MEMORY_PROBE = """
import re, numpy as np, onnx
from onnxbind import Signature
from onnxbind.values import load, save
{setup}
def status(key):
    return int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
result = {work}
print(status("VmHWM") - before)
"""


def peak_growth(work: str, setup: str = "") -> float:
    probe = _MEMORY_PROBE.format(setup=setup, work=work)
    return int(subprocess.check_output([sys.executable, "-c", probe])) / MEGABYTE


def print_memory(work: str, ours: str, peer: str, bound: float, target: str, setup: str = "") -> None:
    if sys.platform == "linux":
        used, peers = peak_growth(ours, setup), peak_growth(peer, setup)
        ratio = f"{used / peers:.2f}x its memory"
        print_row(f"{work}: memory", f"{used:.1f} MB", f"{peers:.0f} MB (onnx)", ratio, target, used <= bound)


def checked(contenders: dict[str, Callable[[], object]], expected: np.ndarray) -> dict:
    for name, work in contenders.items():
        result = work()
        array = numpy_helper.to_array(result) if isinstance(result, TensorProto) else np.asarray(result)
        if array.dtype.kind == "S":
            array = array.astype(str)
        if not np.array_equal(array, expected):
            raise SystemExit(f"{name} gave a wrong result")
    return contenders


def ir_array(message: TensorProto) -> np.ndarray:
    return onnx_ir.serde.deserialize_tensor(message).numpy()


def ir_message(array: np.ndarray) -> TensorProto:
    return onnx_ir.serde.serialize_tensor(onnx_ir.tensor(array))


def large_tensor(folder: Path) -> None:
    array = RANDOM.random(64 * MEGABYTE, np.float32)
    path, copy = folder / "large.pb", folder / "copy.pb"
    values.save(path, array)
    loaders = {
        "onnxbind": lambda: values.load(path, FLOATS),
        "onnx": lambda: numpy_helper.to_array(onnx.load_tensor(path)),
        "onnx-ir": lambda: ir_array(onnx.load_tensor(path)),
    }
    work = "Load a 256 MB tensor into an owned array"
    print_speed(work, best_times(checked(loaders, array), rounds=5), 4)
    peer = f"onnx.numpy_helper.to_array(onnx.load_tensor({str(path)!r}))"
    print_memory(work, f"load({str(path)!r})", peer, 256 * 1.1, "1.1x the payload")

    loaders["onnxbind"] = lambda: values.load(path, FLOATS, mmap=True)
    readers = {name: lambda load=load: load().max() for name, load in checked(loaders, array).items()}
    print_speed("Map it and read every element (`max`)", best_times(readers, rounds=5), 25)

    def fresh(write: Callable[[], object]) -> Callable[[], None]:
        def write_and_remove() -> None:
            write()
            copy.unlink()

        return write_and_remove

    writers = {
        "onnxbind": lambda: values.save(copy, array, FLOATS),
        "onnx": lambda: onnx.save_tensor(numpy_helper.from_array(array), copy),
        "onnx-ir": lambda: onnx.save_tensor(ir_message(array), copy),
        "bare write": lambda: copy.write_bytes(array.data),
    }
    times = best_times({name: fresh(write) for name, write in writers.items()}, rounds=5)
    bare = times.pop("bare write")
    print_speed("Save it to a new file (either row meets the target)", times, 8)
    print_speed("The same, beside a bare write", {"onnxbind": times["onnxbind"], "write": bare}, 1 / 1.1)
    peer = f"onnx.save_tensor(onnx.numpy_helper.from_array(array), {str(copy)!r})"
    setup = "array = np.ones(64 << 20, np.float32)"
    print_memory("Save it", f"save({str(copy)!r}, array)", peer, 16, "no second copy", setup)


def typed_fields(_: Path) -> None:
    for field, array, target in (
        ("float_data", RANDOM.random(1_000_000, np.float32), 3),
        ("int64_data", RANDOM.integers(-(2**40), 2**40, 1_000_000), 1),
    ):
        info = values.infer(array)
        message = TensorProto(dims=array.shape, data_type=info.element_type.code, **{field: array.tolist()})
        data = message.SerializeToString()
        decoders = {
            "onnxbind": lambda data=data, info=info: values.loads(data, info),
            "onnx": lambda data=data: numpy_helper.to_array(TensorProto.FromString(data)),
            "onnx-ir": lambda data=data: ir_array(TensorProto.FromString(data)),
        }
        work = f"`{field}`, 1M items, from bytes"
        print_speed(work, best_times(checked(decoders, array), rounds=25), target)
        if field == "float_data":
            decoders["onnxbind"] = lambda data=data, info=info: values.loads(data, info, copy=False)
            print_speed(f"{work}, `copy=False`", best_times(checked(decoders, array), rounds=25), target)


def message_codec(work: str, array: np.ndarray, targets: tuple[float, float], calls: int = 1) -> None:
    info, message = values.infer(array), numpy_helper.from_array(array)
    encoders = {
        "onnxbind": lambda: values.to_proto(array, info),
        "onnx": lambda: numpy_helper.from_array(array),
        "onnx-ir": lambda: ir_message(array),
    }
    decoders = {
        "onnxbind": lambda: values.from_proto(message, info),
        "onnx": lambda: numpy_helper.to_array(message),
        "onnx-ir": lambda: ir_array(message),
    }
    if array.dtype == object:  # onnx-ir takes and gives bytes, so the step to and from text is added.
        encoders["onnx-ir"] = lambda: onnx_ir.serde.serialize_tensor(
            onnx_ir.StringTensor([item.encode() for item in array], shape=onnx_ir.Shape(array.shape))
        )
        decoders["onnx-ir"] = lambda: np.array([item.decode() for item in ir_array(message)], object)
    for step, contenders, target in zip(("encode", "decode"), (encoders, decoders), targets, strict=True):
        times = best_times(checked(contenders, array), rounds=15, calls=calls)
        if array.dtype == object:
            assisted = {"onnxbind": times["onnxbind"], "onnx-ir, plus UTF-8": times.pop("onnx-ir")}
            print_speed(f"{work}: {step}", assisted, target)
        print_speed(f"{work}: {step}", times, target)


def messages(_: Path) -> None:
    nibbles = RANDOM.integers(-8, 8, 16 * MEGABYTE, np.int8).astype(ml_dtypes.int4)
    message_codec("4-bit, 16M items", nibbles, (2, 1.2))
    words = np.array([f"word-{number}" for number in RANDOM.integers(0, 10**9, 200_000)], object)
    message_codec("200,000 strings", words, (2, 1.5))
    message_codec("A `[2,3]` tensor", RANDOM.random((2, 3), np.float32), (1.5, 1.5), calls=5000)


def containers(_: Path) -> None:
    """onnx-ir has no codec for these."""
    items, entries = [np.ones(3, np.float32)] * 1000, {number: number / 2 for number in range(1000)}
    for work, value, write, read in (
        ("A sequence of 1,000 small tensors", items, numpy_helper.from_list, numpy_helper.to_list),
        ("A map of 1,000 numbers", entries, numpy_helper.from_dict, numpy_helper.to_dict),
    ):
        info, message = values.infer(value), values.to_proto(value)
        theirs = value if value is items else {key: np.array(item) for key, item in entries.items()}
        for step, ours, peer in (
            ("encode", partial(values.to_proto, value, info), partial(write, theirs)),
            ("decode", partial(values.from_proto, message, info), partial(read, message)),
        ):
            print_speed(f"{work}: {step}", best_times({"onnxbind": ours, "onnx": peer}, rounds=25), 1)


def write_chain(path: Path, nodes: int, weights: int = 0) -> None:
    chain = [helper.make_node("Relu", [f"v{index}"], [f"v{index + 1}"]) for index in range(nodes)]
    ends = [helper.make_tensor_value_info(f"v{index}", TensorProto.FLOAT, ["n", 4]) for index in (0, nodes)]
    weight = np.ones(MEGABYTE // 2, np.float32)
    initializers = [numpy_helper.from_array(weight, f"w{index}") for index in range(weights)]
    onnx.save(helper.make_model(helper.make_graph(chain, "chain", ends[:1], ends[1:], initializers)), path)


def signatures(folder: Path) -> None:
    path = folder / "model.onnx"
    readers = {
        "onnxbind": lambda: Signature.from_model(path),
        "onnx": lambda: onnx.load(path, load_external_data=False),
    }
    write_chain(path, 2000, weights=250)
    work = "Signature of a 500 MB model"
    print_speed(work, best_times(readers, rounds=5), 100)
    print_memory(work, f"Signature.from_model({str(path)!r})", f"onnx.load({str(path)!r})", 16, "under 16 MB")
    write_chain(path, 50_000)
    print_speed("Signature of 50,000 nodes, no weights", best_times(readers, rounds=25), 1 / 1.25)


def start_up(_folder: Path) -> None:
    def python(*arguments: str) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

    contenders = {
        "onnxbind": python("-m", "onnxbind", "--help"),
        "import numpy": python("-c", "import numpy"),
    }
    print_speed("`onnxbind --help`", best_times(contenders, rounds=15), 1)


def scaling(folder: Path) -> None:
    """Ten times the size. The slack over 10x is for caches and fresh pages, which cost a large size more."""

    def round_trip(value: object) -> Callable[[], object]:
        info = values.infer(value)
        return lambda: values.loads(values.dumps(value, info), info)

    def bare_copies(count: int) -> Callable[[], object]:
        array = np.ones(count, np.float32)
        return lambda: np.frombuffer(array.tobytes(), np.float32).copy()

    def signature(nodes: int) -> Callable[[], object]:
        write_chain(folder / f"{nodes}.onnx", nodes)
        return lambda: Signature.from_model(folder / f"{nodes}.onnx")

    for work, size, make in (
        ("a 64 MB tensor", 16 * MEGABYTE, lambda n: round_trip(np.ones(n, np.float32))),
        ("the same two copies in bare numpy", 16 * MEGABYTE, bare_copies),
        ("200,000 strings", 200_000, lambda n: round_trip(np.array([f"w{i}" for i in range(n)], object))),
        ("a sequence of 5,000 tensors", 5000, lambda n: round_trip([np.ones(3, np.float32)] * n)),
        ("a map of 5,000 entries", 5000, lambda n: round_trip({i: i / 2 for i in range(n)})),
        ("the signature of 50,000 nodes", 50_000, signature),
    ):
        runs = {"small": make(size), "large": make(size * 10)}
        times, peaks = best_times(runs, rounds=5), {key: traced_peak(run) for key, run in runs.items()}
        growth = times["large"] / times["small"], peaks["large"] / peaks["small"]
        ratio = "{:.1f}x the time, {:.1f}x the memory".format(*growth)
        peer = f"{duration(times['small'])} (a tenth)"
        print_row(f"Ten times {work}", duration(times["large"]), peer, ratio, "linear", max(growth) < 15)


def traced_peak(work: Callable[[], object]) -> int:
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


GROUPS = {
    group.__name__: group
    for group in (large_tensor, typed_fields, messages, containers, signatures, start_up, scaling)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; all by default")
    chosen = parser.parse_args().groups or GROUPS
    print_header()
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen:
            GROUPS[name](Path(scratch))
