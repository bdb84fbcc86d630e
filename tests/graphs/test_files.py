import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxbind import FormatError
from onnxbind.graphs import (
    Weights,
    _writing,
    is_stub,
    load_model,
    map_model,
    save_model,
    stored_tensors,
    write_model,
)
from tests.sessions.models import model


def weights(number, size=2):
    return numpy_helper.from_array(np.full(size, number, np.float32), f"w{number}")


def model_with_tensors_everywhere(size=2):
    result = model("g() => () {}")
    constant = [helper.make_node("Constant", [], ["c"], value=weights(n, size)) for n in (1, 2)]
    body = helper.make_graph(constant[:1], "body", [], [], [weights(3, size)])
    result.graph.node.append(helper.make_node("If", ["flag"], [], then_branch=body))
    result.graph.initializer.append(weights(4, size))
    result.functions.append(helper.make_function("local", "f", [], ["c"], constant[1:], []))
    return result


def arrays(proto):
    return {tensor.name: numpy_helper.to_array(tensor).tolist() for tensor in stored_tensors(proto)}


def write_external(folder, **entries):
    (folder / "data").write_bytes(np.array([1, 2], np.float32).tobytes())
    proto = model("g() => () {}")
    tensor = proto.graph.initializer.add(
        name="w", data_type=1, dims=entries.pop("dims", [2]), data_location=1
    )
    for key, value in ({"location": "data"} | entries).items():
        tensor.external_data.add(key=key, value=value)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def test_external_data_is_read_at_every_depth_and_only_on_request(tmp_path):
    proto = model_with_tensors_everywhere()
    onnx.save(
        proto, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True
    )
    assert arrays(load_model(tmp_path / "m.onnx", external_data=True)) == {
        f"w{n}": [n, n] for n in (1, 2, 3, 4)
    }
    assert not any(t.raw_data for t in stored_tensors(load_model(tmp_path / "m.onnx", external_data=False)))


def test_the_dims_give_the_size_where_the_length_is_zero(tmp_path):
    assert arrays(load_model(write_external(tmp_path, length="0"), external_data=True)) == {"w": [1, 2]}


@pytest.mark.parametrize(
    "entries",
    [
        {"location": "../data"},
        {"location": "absent"},
        {"offset": "-1"},
        {"offset": "4"},
        {"length": str(2**40)},
        {"dims": [2**40]},
        {"dims": [-1, -2]},
    ],
)
def test_faulty_external_data_names_the_file_and_the_tensor(tmp_path, entries):
    with pytest.raises(FormatError, match="m.onnx: tensor 'w'"):
        load_model(write_external(tmp_path, **entries), external_data=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"\x3a\x7f", "cut short"),
        (b"\x08\x01", "no graph"),
        (b"version https://git-lfs", "LFS"),
    ],
)
def test_what_is_not_a_model_is_refused(data, message):
    with pytest.raises(FormatError, match=message):
        load_model(data, external_data=False)


def test_a_model_past_the_message_limit_gets_one_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(_writing, "MESSAGE_LIMIT", 2000)
    proto = model_with_tensors_everywhere(size=300)
    for _ in range(2):
        save_model(proto, tmp_path / "m.onnx")
        assert sorted(path.suffix for path in tmp_path.iterdir()) == [".data", ".onnx"]
        assert arrays(onnx.load(tmp_path / "m.onnx")) == arrays(proto)
    monkeypatch.setattr(_writing, "MESSAGE_LIMIT", 10)
    with pytest.raises(FormatError, match="2 GiB"):
        save_model(proto, tmp_path / "m.onnx")
    assert arrays(onnx.load(tmp_path / "m.onnx")) == arrays(proto)
    assert len(list(tmp_path.iterdir())) == 2


def with_a_large_weight():
    result = model("g() => () {}")
    result.graph.initializer.extend([weights(1), weights(2, size=1 << 20)])
    return result


@pytest.mark.parametrize("is_external", [False, True])
def test_a_mapped_model_is_read_and_written_without_its_large_weights_in_memory(tmp_path, is_external):
    onnx.save(with_a_large_weight(), tmp_path / "m.onnx", save_as_external_data=is_external, size_threshold=0)
    store = Weights()
    tracemalloc.start()
    mapped = map_model(tmp_path / "m.onnx", store)
    write_model(mapped, store, tmp_path / "copy.onnx")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20
    assert [is_stub(tensor) for tensor in mapped.graph.initializer] == [False, True]
    assert arrays(onnx.load(tmp_path / "copy.onnx")) == arrays(with_a_large_weight())


def test_stubs_past_the_message_limit_go_into_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(_writing, "MESSAGE_LIMIT", 2000)
    store = Weights()
    places = write_model(map_model(with_a_large_weight(), store), store, tmp_path / "m.onnx")
    assert list(places) == ["w2"]
    assert places["w2"].external_data[0].value.endswith(".data")
    assert arrays(onnx.load(tmp_path / "m.onnx")) == arrays(with_a_large_weight())


def test_a_large_weight_whose_name_is_not_utf8_is_mapped_too():
    content = with_a_large_weight().SerializeToString().replace(b"w2", b"w\xff")
    tensor = map_model(content, Weights()).graph.initializer[1]
    assert tensor.name == "w\\xff"
    assert is_stub(tensor)
