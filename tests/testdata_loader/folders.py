"""Case folders written with onnx alone, so that the reader is not judged by our own writer."""

import numpy as np
import onnx
from onnx import numpy_helper, parser

SUB = "(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"
NEG = "(float[N] x) => (float[N] y) { y = Neg(x) }"


def floats(*numbers):
    return np.array(numbers, np.float32)


A, B, DIFFERENCE = floats(5, 7), floats(1, 2), floats(4, 5)


def model_of(graph):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18, "ai.onnx.ml" : 1]> g {graph}')


def write_tensors(folder, **files):
    """Each keyword is a file's stem, and its value an array or a (stored name, array) pair."""
    folder.mkdir(parents=True, exist_ok=True)
    for stem, content in files.items():
        name, array = content if isinstance(content, tuple) else ("", content)
        onnx.save_tensor(numpy_helper.from_array(array, name), folder / f"{stem}.pb")


def write_case(folder, graph=SUB, *, model="model.onnx", data_set="test_data_set_0", **files):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / model).write_bytes(model_of(graph).SerializeToString())
    if files:
        write_tensors(folder / data_set, **files)
    return folder


def sound_case(folder, **options):
    return write_case(folder, input_0=A, input_1=B, output_0=DIFFERENCE, **options)


def plain(values):
    return {
        name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in values.items()
    }


def assert_sound(data_set):
    assert list(plain(data_set.inputs).items()) == [("a", [5, 7]), ("b", [1, 2])]
    assert plain(data_set.outputs) == {"y": [4, 5]}


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
