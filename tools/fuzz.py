"""Feed damaged input to each of our own parsers: `python -m tools.fuzz [--inputs N] [--seed S] [TARGET...]`.

Valid samples are mutated, and mutants that a parser accepts become samples in turn. A fault is an exception
that is not ours, a warning, a result that protobuf or a round trip contradicts, or a second's work.
"""

import argparse
import json
import random
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxbind import OnnxBindError, Signature, TensorInfo, ValidationError, values
from onnxbind.conformance import Report
from onnxbind.conformance._known._files import parse_jsonc, parse_toml
from onnxbind.tables import CsvChoices, TableRequest, TableSource
from onnxbind.training import Checkpoint
from onnxbind.typeinfo import from_proto, parse
from onnxbind.typeinfo._dims import parse_expression
from onnxbind.typeinfo._types import from_serialized
from onnxbind.values import open_inference
from onnxbind.values._proto._decode import kind_of

DATA = Path(__file__).parent.parent / "tests" / "data"
TYPES = [
    parse(text)
    for text in (
        *("float[2,3]", "int64[4]", "uint64", "bool[3]", "string[2]", "int4[3]", "float6e2m3[5]"),
        *("bfloat16[2]", "complex64[2]", "double[0,2]", "sparse_tensor(float[3,4])", "seq(float[2])"),
        *("seq(map(string, float))", "map(uint8, seq(int2[2]))", "optional(seq(optional(string[1])))"),
    )
]
TABLE = Signature(
    {"a": parse("float[n,1]"), "b": parse("int64[n]"), "c": parse("string[n]")}, {"y": parse("float")}
)
ODD_BYTES = [
    b"\x00",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\xff" * 9 + b"\x01",
    b"\xff\xff\xff\x7f",
    b"\x0b",
    b"\x0c",
    bytes(8),
]
ODD_TEXT = [
    *"\"'\\()[]{},;:=*/%^+-.?#\n\r\t \0é²٣",
    "**",
    "//",
    "9" * 5000,
    "(" * 3000,
    "[" * 3000,
    "1e999",
    "nan",
    "true",
]
ODD_JSON = [
    None,
    True,
    -1,
    0,
    2**63,
    2**64,
    10**400,
    1.5,
    1e308,
    float("nan"),
    "",
    "NaN",
    "7",
    "\ud800",
    [],
    {},
    [[]],
]


def mutated(chance: random.Random, sample: Any, other: Any, odd: list[Any]) -> Any:
    """One to three edits of bytes or text."""
    for _ in range(chance.choice([1, 1, 2, 3])):
        start = chance.randint(0, len(sample))
        end = start + chance.choice([0, 1, 1, 1, 2, 4, 8, chance.randint(0, len(sample))])
        place = chance.randint(0, len(other))
        byte = bytes([chance.randrange(256)])
        single = byte if isinstance(sample, bytes) else byte.decode("latin-1")
        patch = chance.choice([sample[:0], single, single, chance.choice(odd), other[place : place + 12]])
        if isinstance(sample, bytes) and chance.random() < 0.6:  # Keeps lengths and offsets valid.
            end = start + len(patch)
        sample = sample[:start] + patch + sample[end:]
    return sample


def mutate_bytes(chance: random.Random, sample: bytes, other: bytes) -> bytes:
    return mutated(chance, sample, other, ODD_BYTES)


def mutate_text(chance: random.Random, sample: str, other: str) -> str:
    return mutated(chance, sample, other, ODD_TEXT)


def mutate_json(chance: random.Random, data: Any, other: Any) -> Any:
    if not data or not isinstance(data, list | dict) or chance.random() < 0.15:
        return chance.choice([*ODD_JSON, [data], [data, data], other])
    copy = data.copy()
    key = chance.choice(list(copy)) if isinstance(copy, dict) else chance.randrange(len(copy))
    if chance.random() < 0.15:
        removed = copy.pop(key)
        if isinstance(copy, dict) and chance.random() < 0.5:
            copy[mutate_text(chance, key, key)] = removed
    else:
        copy[key] = mutate_json(chance, copy[key], other)
    return copy


def require(holds: bool, claim: str) -> None:
    if not holds:
        raise AssertionError(claim)


def agree_with_protobuf(
    data: bytes, message: Any, ours: Callable[[Any], Any], theirs: Callable[[Any], Any]
) -> None:
    """Where protobuf parses `data`, both ways must read the same, or both refuse it."""
    try:
        expected = theirs(message.FromString(data))
    except DecodeError:  # We may accept it, as we step over most of it.
        ours(data)
        return
    except OnnxBindError:
        expected = None
    try:
        found = ours(data)
    except OnnxBindError:
        require(expected is None, "what protobuf reads is read")
        raise
    require(found == expected, "the scan agrees with protobuf")


def check_model(data: bytes, _: Any) -> None:
    def read(model: Any) -> object:
        return Signature.from_model(model).to_json()

    agree_with_protobuf(data, onnx.ModelProto, read, read)


def check_type_bytes(data: bytes, _: Any) -> None:
    # As messages, types compare with their denotations.
    agree_with_protobuf(
        data,
        onnx.TypeProto,
        lambda data: from_serialized(data).to_proto(),
        lambda proto: from_proto(proto).to_proto(),
    )


def type_samples() -> list[bytes]:
    denoted = TensorInfo("float", [-1, "n", None], denotation="IMAGE", dim_denotations=("DATA_BATCH",))
    singles = [info.to_proto().SerializeToString() for info in (*TYPES, denoted, parse("opaque(a.b,c)"))]
    return [*singles, *map(b"".join, pairwise(singles))]  # Joined messages merge.


def check_value(data: bytes, info: Any) -> None:
    with suppress(OnnxBindError):
        values.loads(data)
    outlined = values.dumps(values.loads(data, info, copy=False), info)
    with suppress(DecodeError):
        parsed = values.from_proto(kind_of(info).message_type.FromString(data), info)
        require(values.dumps(parsed, info) == outlined, "the outline reader agrees with protobuf")


def check_type(text: str, _: Any) -> None:
    info = parse(text)
    require(parse(str(info)) == info, "the text round-trips")
    info.to_proto()


def check_dimension(text: str, _: Any) -> None:
    if expression := parse_expression(text):
        for size in (0, 3, 2**40):
            expression.evaluate(dict.fromkeys(expression.names, size))
    values.validate(
        {"x": np.zeros((2, 3), np.float32)}, Signature({"x": TensorInfo("float", ["seq", text])}, {})
    )


def check_json_value(data: Any, info: Any) -> None:
    with suppress(ValidationError):
        values.from_json(data)
    value = values.from_json(data, info)
    again = values.from_json(json.loads(json.dumps(values.to_json(value, info), allow_nan=False)), info)
    require(not values.compare(again, value, info, rtol=0, atol=0), "the value round-trips")


def files(pattern: str) -> list[Path]:
    found = sorted(DATA.glob(pattern))
    require(bool(found), f"there are samples at {pattern}")
    return found


def value_samples() -> Iterator[tuple[bytes, Any]]:
    for info in TYPES:
        for seed in range(3):
            yield values.dumps(values.sample(info, seed=seed), info, name="v"), info
    for text, items in (("float", [1, 2]), ("int64", [1, -2]), ("int4", [1, -2]), ("float16", [1, 2])):
        info = parse(text)
        yield onnx.helper.make_tensor("t", info.element_type.code, [2], items).SerializeToString(), info


class Target(NamedTuple):
    samples: Callable[[], Any]  # Pairs of an input and what `check` needs beside it.
    mutate: Callable[[random.Random, Any, Any], Any]
    check: Callable[[Any, Any], object]


def alone(*samples: Any) -> list[tuple[Any, None]]:
    return [(sample, None) for sample in samples]


TARGETS = {
    "model": Target(
        lambda: alone(*(path.read_bytes() for path in files("*/*/model.onnx") if path.stat().st_size < 6000)),
        mutate_bytes,
        check_model,
    ),
    "type-bytes": Target(lambda: alone(*type_samples()), mutate_bytes, check_type_bytes),
    "value": Target(value_samples, mutate_bytes, check_value),
    "type": Target(
        lambda: alone(*map(str, TYPES), 'float[?,-1,batch,"past \\" seq"]', "opaque(a.b,c)"),
        mutate_text,
        check_type,
    ),
    "dimension": Target(
        lambda: alone(
            "seq + 1", "2*seq - 1", "Min(4, seq)", "floor(seq/2)**2", "(seq//2) % 3", "Max(1, -seq)"
        ),
        mutate_text,
        check_dimension,
    ),
    "json": Target(
        lambda: [
            (values.to_json(values.sample(info, seed=seed), info), info)
            for info in TYPES
            for seed in range(3)
        ],
        mutate_json,
        check_json_value,
    ),
    "request": Target(
        lambda: alone(open_inference.request_to_json(values.sample(TABLE), TABLE, outputs=["y"], id="1")),
        mutate_json,
        lambda body, _: open_inference.request_from_json(body, TABLE),
    ),
    "signature": Target(
        lambda: alone(TABLE.to_json()), mutate_json, lambda data, _: Signature.from_json(data)
    ),
    "report": Target(
        lambda: alone(*(json.loads(path.read_bytes()) for path in files("formats/report-*.json"))),
        mutate_json,
        lambda data, _: Report.from_json(data),
    ),
    "csv": Target(
        lambda: alone("a,b,c\n1.5,2,x\n3,4,y\n", 'Title\r\n\r\nA;B;C\r\n"1,5";2;"x;y"\r\n'),
        mutate_text,
        lambda text, _: list(
            TableSource(
                "t.csv", TableRequest(TABLE), CsvChoices(), 64, str, text.encode(errors="replace")
            ).blocks()
        ),
    ),
    "checkpoint": Target(
        lambda: alone(*(path.read_bytes() for path in files("ort-training-1.19/mlp_sgd/checkpoint*"))),
        mutate_bytes,
        lambda data, _: Checkpoint.load(data),
    ),
    "known-failures": Target(
        lambda: alone(*(path.read_text("utf-8") for path in files("formats/known-failures-*.toml"))),
        mutate_text,
        lambda text, _: parse_toml(text),
    ),
    "jsonc": Target(
        lambda: alone(
            '// why\n{"current_failing_tests": ["^test_a.*_cpu", ["^1[0-9]$", "test_b"]],'
            ' /* and */ "failing_permanently": []}',
            '{"rtol_default": 1e-3, "atol_default": 1e-7,'
            ' "atol_overrides": {"test_a": 1e-3}, "rtol_overrides": {}}',
        ),
        mutate_text,
        lambda text, _: parse_jsonc(text),
    ),
}


class Tally(NamedTuple):
    accepted: int
    faults: dict[str, str]  # The first input for each place that failed.


def fuzz(target: Target, inputs: int, seed: int = 0, slow: float = float("inf")) -> Tally:
    chance = random.Random(seed)
    originals = list(target.samples())
    grown = originals.copy()
    accepted, faults = 0, {}
    for _ in range(inputs):
        sample, context = chance.choice(chance.choice([originals, grown]))
        mutant = target.mutate(chance, sample, chance.choice(originals)[0])
        start = time.process_time()
        try:
            with warnings.catch_warnings(action="error"):
                target.check(mutant, context)
        except OnnxBindError:
            pass
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
            faults.setdefault(where, f"{error!s:.200} on {mutant!r:.500} ({context})")
        else:
            accepted += 1
            if len(repr(mutant)) < 4 * len(repr(sample)) < 100_000:
                grown[chance.randrange(len(grown))] = mutant, context
        if time.process_time() - start > slow:
            faults.setdefault("too slow", f"{mutant!r:.500}")
    return Tally(accepted, faults)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--inputs", type=int, default=100_000, help="for each target")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    failed = False
    for name in arguments.targets or TARGETS:
        accepted, faults = fuzz(TARGETS[name], arguments.inputs, arguments.seed, slow=1)
        print(f"{name}: {arguments.inputs} inputs, {accepted} accepted, {len(faults)} faults", flush=True)
        for where, example in faults.items():
            print(f"  {where}: {example!a}", flush=True)
        failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
