"""An `exec:` backend that negates a float[2], or misbehaves as its options say."""

import json
import os
import sys
import time

# TensorProto{dims: [2], data_type: FLOAT}, before its raw_data; importing onnx would take a second.
HEADER = bytes([0x08, 2, 0x10, 1, 0x4A, 8])


def run(request):
    act = request["options"].get("act")
    (source, *_), (target, *_) = request["inputs"], request["outputs"]
    if act in ("unsupported", "error", "baffled"):
        return {"status": act, "message": "it said \x1b[31mno"}
    if act == "die":
        sys.exit("last words")
    if act == "hang":
        time.sleep(600)
    if act == "tell":
        return {"status": "error", "message": json.dumps({"pid": os.getpid(), **request})}
    if act == "chatter":
        sys.stdout.write("a log line\n[1, 2]\n{}\n")
        sys.stderr.write("x" * 300_000 + "\n")
    with open(source["file"], "rb") as file:
        data = bytearray(file.read()[-8:])
    data[3] ^= 0x80
    data[7] ^= 0x80
    as_int32 = HEADER.replace(b"\x10\x01", b"\x10\x06")
    if act != "forget":
        with open(target["file"], "wb") as file:
            file.write({"garble": b"\xff", "retype": as_int32 + data}.get(act, HEADER + data))
    return {"status": "ok"}


for line in sys.stdin:
    request = json.loads(line)
    greeting = {"status": "ok", "name": "negator", "version": "1.2", "protocol": int(sys.argv[1])}
    answer = greeting if request["request"] == "hello" else run(request)
    sys.stdout.write(f"{json.dumps(answer)}\n")
    sys.stdout.flush()
