"""Small cases, and ways to watch the processes that run them."""

import os
import time
from functools import partial
from pathlib import Path

import numpy as np
from onnx import parser

from onnxbind.conformance import Settings
from onnxbind.conformance._judge import judge
from onnxbind.testdata_loader import load_case, save_case

X = np.array([[1, -2, 3], [-4, 5, 6]], np.float32)
BACKENDS = "tests.conformance.faulty_backends"


def model(graph, opset=18):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]> {graph}')


def save_negation(folder, *, graph_name="honest", expected=-X, **tolerances):
    """`faulty_backends.ByGraphName` misbehaves as the graph's name says."""
    negation = model(f"{graph_name} (float[2,3] x) => (float[2,3] y) {{ y = Neg(x) }}")
    save_case(folder, negation, [([X], [expected])], **tolerances)
    return folder


def judged(folder, **settings):
    """The outcome and detail of the case in `folder`, found in this process."""
    outcome, detail, *_ = judge(partial(load_case, folder), Settings(**settings))
    return outcome, detail


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def has_ended(pid):
    try:
        os.kill(pid, 0)
        # In a container with no init process, an orphan that has ended stays listed as a zombie.
        status = Path(f"/proc/{pid}/stat")
        return status.exists() and status.read_text().rpartition(")")[2].split()[0] == "Z"
    except (ProcessLookupError, FileNotFoundError):
        return True
