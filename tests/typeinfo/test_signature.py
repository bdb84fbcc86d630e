import json
import pickle
import random
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from onnxbind import FormatError, Signature, testing
from onnxbind.typeinfo import parse
from tests.encodings import delimited, encodings
from tests.paths import DATA, EXPORTED_MODELS


def value(name, text):
    return helper.make_value_info(name, parse(text).to_proto())


def model_of(inputs, outputs, nodes=(), **more):
    return helper.make_model(helper.make_graph(nodes, "graph", inputs, outputs, **more))


@st.composite
def models(draw):
    signature = draw(testing.signatures())
    dense, sparse = [], []
    for name in [*signature.inputs, "weight"]:
        tensor = numpy_helper.from_array(np.ones(draw(st.sampled_from([1, 100, 700])), np.float32), name)
        match draw(st.integers(0, 3)):
            case 0:
                dense.append(tensor)
            case 1:
                dense.append(helper.make_tensor(name, TensorProto.INT64, [200], range(200)))
            case 2:
                sparse.append(
                    helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(90)), [9000])
                )
    sizes = draw(st.lists(st.sampled_from([0, 110, 300, 17000]), max_size=4))
    model = model_of(
        *(
            [value(name, str(info)) for name, info in side.items()]
            for side in (signature.inputs, signature.outputs)
        ),
        [helper.make_node("Relu", ["a"], ["b"], doc_string="\n" * size) for size in sizes],
        initializer=dense,
        sparse_initializer=sparse,
        value_info=[value("inner", "float[2]")],
    )
    helper.set_model_props(model, {"licence": draw(st.text(max_size=5))})
    return model


@given(st.data())
def test_the_wire_scan_equals_a_full_parse_on_any_encoding(tmp_path, data):
    model = data.draw(models())
    encoded = data.draw(encodings(model))
    (tmp_path / "model.onnx").write_bytes(encoded)
    expected = Signature.from_model(onnx.ModelProto.FromString(encoded)).to_json()
    assert expected == Signature.from_model(model).to_json()
    assert Signature.from_model(encoded).to_json() == expected
    assert Signature.from_model(tmp_path / "model.onnx").to_json() == expected


@pytest.mark.parametrize("seed", range(8))
def test_inputs_are_found_among_long_runs_of_nodes_that_mimic_other_fields(seed):
    chance = random.Random(seed)
    decoy = delimited(11, value("decoy", "float").SerializeToString())
    fillers = [b"", b"\x0a\x00" * 40, b"\x0a\x02\x0a\x00" * 90, decoy]
    parts = [delimited(1, delimited(1, chance.choice(fillers[: seed % 4 + 1]))) for _ in range(20_000)]
    for index in range(seed):
        parts.insert(
            chance.randrange(len(parts)), delimited(11, value(f"x{index}", "float").SerializeToString())
        )
    encoded = delimited(7, b"".join(parts))
    expected = [entry.name for entry in onnx.ModelProto.FromString(encoded).graph.input]
    assert list(Signature.from_model(encoded).inputs) == expected
    assert len(expected) == seed


def test_order_overridables_and_metadata():
    model = model_of(
        [value("b", "float[n]"), value("w", "float[1]"), value("a", "seq(int64[])")],
        [value("y", "float"), helper.make_empty_tensor_value_info("untyped")],
        initializer=[numpy_helper.from_array(np.ones(1, np.float32), "w")],
    )
    model.producer_name, model.model_version = "maker", 3
    helper.set_model_props(model, {"labels": "cat,dog"})
    signature = Signature.from_model(model.SerializeToString())
    assert list(signature.inputs.items()) == [("b", parse("float[n]")), ("a", parse("seq(int64[])"))]
    assert signature.overridable == {"w": parse("float[1]")}
    assert signature.outputs == {"y": parse("float"), "untyped": None}
    metadata = signature.metadata
    assert (metadata.producer_name, metadata.model_version, metadata.properties) == (
        "maker",
        3,
        {"labels": "cat,dog"},
    )
    assert metadata.opsets == {"": onnx.defs.onnx_opset_version()}
    assert pickle.loads(pickle.dumps(signature)) == signature
    assert signature != Signature(
        dict(reversed(signature.inputs.items())), signature.outputs, signature.overridable
    )


def test_weights_are_not_read_even_if_external_and_missing(tmp_path):
    away = TensorProto(name="away", data_type=1, dims=[4], data_location=TensorProto.EXTERNAL)
    away.external_data.add(key="location", value="missing.bin")
    weights = [numpy_helper.from_array(np.zeros(5_000_000, np.float32), "w"), away]
    model = model_of([value("w", "float[]"), value("away", "float[4]")], [], initializer=weights)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    tracemalloc.start()
    signature = Signature.from_model(tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(signature.overridable) == ["w", "away"]
    assert peak < 1_000_000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no graph"),
        ((EXPORTED_MODELS / "torch_dynamo_kv_cache/model.onnx").read_bytes()[:-40], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS"),
        (numpy_helper.from_array(np.ones(2)).SerializeToString(), "no graph"),
        (
            model_of([value("x", "float"), value("x", "float")], []).SerializeToString(),
            "two inputs named 'x'",
        ),
    ],
    ids=["empty", "truncated", "lfs", "tensor", "repeated"],
)
def test_bad_files_are_named(tmp_path, content, cause):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(FormatError, match=rf"bad\.onnx: .*{cause}"):
        Signature.from_model(tmp_path / "bad.onnx")


def test_a_missing_file_stays_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        Signature.from_model(tmp_path / "absent.onnx")


@given(testing.signatures())
def test_json_round_trip(signature):
    assert Signature.from_json(json.loads(json.dumps(signature.to_json()))) == signature


def test_a_stored_signature_opens_and_a_newer_format_is_refused():
    stored = json.loads((DATA / "formats" / "signature-1.json").read_text())
    assert Signature.from_json(stored) == Signature.from_model(
        EXPORTED_MODELS / "torch_dynamo_kv_cache/model.onnx"
    )
    with pytest.raises(FormatError, match="format 2"):
        Signature.from_json(stored | {"format": 2})
