"""A session in another process is the same model, with the same settings."""

import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import onnxbind
from onnxbind import FormatError, UnsupportedError
from tests.sessions.drop_in.models import ours, serialized
from tests.sessions.models import AFFINE, floats, model
from tests.sessions.test_same_model import export, needs_files_in_memory

ONES = {"x": np.float32([[1, 1, 1]])}


def again(session):
    return pickle.loads(pickle.dumps(session))


class Named(onnxbind.InferenceSession):
    def __init__(self, name):
        self.name = name
        self._sess = None  # onnxruntime uses this name too.
        super().__init__(serialized(AFFINE))


def test_a_fresh_process_needs_no_file(tmp_path):
    session = onnxbind.InferenceSession(export(tmp_path / "m.onnx", 3))
    session.run(None, {"x": np.float64([[1]])})
    data = pickle.dumps(session)
    for file in tmp_path.iterdir():
        file.unlink()
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).run(['y'], {'x': [[2]]})[0])"
    assert subprocess.check_output([sys.executable, "-c", program], input=data).strip() == b"[[6. 6.]]"


def test_a_replaced_data_file_is_not_shipped(tmp_path):
    session = onnxbind.InferenceSession(export(tmp_path / "m.onnx", 1))
    export(tmp_path / "m.onnx", 2)
    with pytest.raises(FormatError, match="m.data: the file has changed"):
        pickle.dumps(session)


def test_a_subclass_keeps_its_class_and_attributes():
    for shipped in (again(Named("first")), copy.deepcopy(Named("first"))):
        assert type(shipped) is Named
        assert shipped.name == "first"
        assert again(shipped).run(None, ONES)[0].tolist() == [[2, 3, 4]]
        assert shipped.run(None, {"x": np.ones((1, 3))})[0].tolist() == [[2, 3, 4]]


def test_the_options_travel_as_they_were_at_the_start(tmp_path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = ours(AFFINE, options)
    options.intra_op_num_threads = 3
    (tmp_path / "optimised.onnx").unlink()
    arrived = again(session).get_session_options()
    assert arrived.intra_op_num_threads == 1
    assert arrived.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert arrived.get_session_config_entry("session.disable_quant_qdq") == "1"
    assert list(tmp_path.iterdir()) == []


def test_the_providers_travel():
    session = ours(AFFINE)
    order = onnxruntime.get_available_providers()
    session.set_providers(order)
    assert again(session).get_providers() == session.get_providers()


def test_weights_that_the_options_replace_travel():
    weight = onnxruntime.OrtValue.ortvalue_from_numpy(floats(5, 5, 5))
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", weight)
    assert again(ours(AFFINE, options)).run(None, ONES)[0].tolist() == [[6, 6, 6]]


def test_external_data_in_a_folder_that_the_options_name_travels(tmp_path):
    data = export(tmp_path / "m.onnx", 3).read_bytes()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert again(onnxbind.InferenceSession(data, options)).run(["y"], {"x": [[1]]})[0].tolist() == [[3, 3]]


FIVES = floats(5, 5)
WEIGHT = onnxruntime.OrtValue.ortvalue_from_numpy(FIVES)


def test_a_replaced_weight_of_a_data_file_travels(tmp_path):
    (tmp_path / "sub").mkdir()
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", WEIGHT)
    session = onnxbind.InferenceSession(export(tmp_path / "m.onnx", 1, "sub/m.data"), options)
    assert again(session).run(["y"], {"x": [[1]]})[0].tolist() == [[5, 5]]


@needs_files_in_memory
@pytest.mark.parametrize("has_file", [True, False])
@pytest.mark.parametrize(
    "supply",
    [
        lambda options: options.add_external_initializers(["w"], [WEIGHT]),
        lambda options: options.add_external_initializers_from_files_in_memory(["m.data"], [FIVES], [8]),
    ],
)
def test_external_data_from_memory_is_refused(supply, has_file, tmp_path):
    path = export(tmp_path / "m.onnx", 1)
    if not has_file:
        (tmp_path / "m.data").unlink()
    options = onnxruntime.SessionOptions()
    supply(options)
    session = onnxbind.InferenceSession(path, options)
    assert session.run(["y"], {"x": [[1]]})[0].tolist() == [[5, 5]]
    with pytest.raises(UnsupportedError, match="supplies external data"):
        pickle.dumps(session)


def test_bytes_whose_external_data_is_only_in_the_options_are_refused(tmp_path):
    options = onnxruntime.SessionOptions()
    options.add_external_initializers(["w"], [WEIGHT])
    session = onnxbind.InferenceSession(export(tmp_path / "m.onnx", 1).read_bytes(), options)
    with pytest.raises(UnsupportedError, match="supplies external data"):
        pickle.dumps(session)


def test_weights_that_the_options_get_later_never_travel(tmp_path):
    options = onnxruntime.SessionOptions()
    inline = ours(AFFINE.replace("[3] w = {1, 2, 3}", "[2] w = {1, 2}").replace("n,3", "n,2"), options)
    external = onnxbind.InferenceSession(export(tmp_path / "m.onnx", 1), options)
    options.add_initializer("w", WEIGHT)
    assert again(inline).run(None, {"x": [[1, 1]]})[0].tolist() == [[2, 3]]
    with pytest.raises(UnsupportedError, match="other weights since"):
        pickle.dumps(external)


def test_quantised_weights_travel_beside_options():
    quantised = model("g(float x) => (float[3] y) { y = DequantizeLinear(w, x) }")
    quantised.graph.initializer.append(
        onnx.numpy_helper.from_array(np.array([1, -2, 3], ml_dtypes.int4), "w")
    )
    shipped = again(ours(quantised, onnxruntime.SessionOptions()))
    assert shipped.run(None, {"x": 2})[0].tolist() == [2, -4, 6]


def test_an_ort_file_travels_only_without_options(tmp_path):
    saving = onnxruntime.SessionOptions()
    saving.optimized_model_filepath = str(tmp_path / "m.ort")
    saving.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ours(AFFINE, saving)
    assert again(onnxbind.InferenceSession(tmp_path / "m.ort")).run(None, ONES)[0].tolist() == [[2, 3, 4]]
    with pytest.raises(UnsupportedError, match=r"SessionOptions.*\.ort"):
        pickle.dumps(onnxbind.InferenceSession(tmp_path / "m.ort", onnxruntime.SessionOptions()))
