import numpy as np
import pytest
from onnx import MapProto, OptionalProto, SequenceProto, SparseTensorProto, TensorProto, numpy_helper

from onnxbind import FormatError, values
from onnxbind.typeinfo import parse
from tests.encodings import delimited

ONE = numpy_helper.from_array(np.ones(1, np.float32))
SCALAR = numpy_helper.from_array(np.array(1, np.float32))


def tensor(dims, data_type, **fields):
    return TensorProto(dims=dims, data_type=data_type, **fields)


def sequence(*items, tag=SequenceProto.TENSOR):
    return SequenceProto(elem_type=tag, tensor_values=items)


def sparse(indices, dims=(3,)):
    items = numpy_helper.from_array(np.ones(len(indices), np.float32))
    return SparseTensorProto(values=items, indices=numpy_helper.from_array(np.array(indices)), dims=dims)


def nested(depth):
    data = b""
    for _ in range(depth):
        data = b"\x10\x03" + delimited(5, data)
    return data


CASES = {
    "cut short": (ONE.SerializeToString()[:-1], "float[]", "cut short"),
    "large and cut short": (values.dumps(np.ones(50_000, np.float32))[:-1], "float[]", "cut short"),
    "lfs pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "float[]", "Git LFS"),
    "no bytes": (b"", "float[]", "empty"),
    "no bytes for a sequence": (b"", "seq(float[])", "empty"),
    "short payload": (tensor([3], 1, raw_data=bytes(8)), "float[]", "12 bytes.*has 8"),
    "long payload": (tensor([1], 1, raw_data=bytes(8)), "float[]", "4 bytes.*has 8"),
    "odd payload": (tensor([1], 1, raw_data=bytes(5)), "float[]", "4 bytes.*has 5"),
    "no payload": (tensor([2], 1), "float[]", "no payload"),
    "negative dim": (tensor([-1], 1, raw_data=bytes(8)), "float[]", "negative"),
    "two negative dims": (tensor([-1, -2], 1, raw_data=bytes(8)), "float[]", "negative"),
    "huge claim": (tensor([2**40], 1, raw_data=bytes(4)), "float[]", "has 4"),
    "wrapping claim": (tensor([2**62 + 1, 4], 2, raw_data=bytes(4)), "uint8[]", "has 4"),
    "huge and empty": (tensor([0, 2**62, 2**62], 1), "float[]", "cannot hold"),
    "huge int4 claim": (tensor([2**36], 22, raw_data=b"1"), "int4[]", "has 1"),
    "short int4": (tensor([4], 22, raw_data=b"1"), "int4[]", "2 bytes"),
    "unpacked int4": (tensor([4], 22, int32_data=[1, 2, 3, 4]), "int4[]", "2 items"),
    "rank": (tensor([1] * 65, 1, raw_data=bytes(4)), "float[]", "rank limit"),
    "unknown data type": (tensor([1], 99, raw_data=b"1"), "float[]", "99"),
    "other data type": (ONE, "double[]", "declared element type is double"),
    "wrong field": (tensor([1], 7, int32_data=[1]), "int64[]", "belongs in int64_data"),
    "raw strings": (tensor([1], 8, raw_data=b"a"), "string[]", "belongs in string_data"),
    "two payloads": (tensor([1], 1, raw_data=bytes(4), float_data=[1]), "float[]", "more than one"),
    "uint8 300": (tensor([1], 2, int32_data=[300]), "uint8[]", "300"),
    "uint32 too large": (tensor([1], 12, uint64_data=[2**32]), "uint32[]", "out of range"),
    "float16 17 bits": (tensor([1], 10, int32_data=[0x13C00]), "float16[]", "out of range"),
    "float6 7 bits": (tensor([1], 27, int32_data=[64]), "float6e2m3[]", "out of range"),
    "bool 2": (tensor([1], 9, raw_data=b"\x02"), "bool[]", "0 or 1"),
    "segment": (tensor([1], 1, raw_data=bytes(4), segment={"begin": 0}), "float[]", "segment"),
    "sequence for tensor": (sequence(ONE), "float[]", "sequence"),
    "tensor for sequence": (ONE, "seq(float[])", "not a sequence"),
    "scalar for sequence": (SCALAR, "seq(float[])", "not a sequence"),
    "tensor for optional": (ONE, "optional(float[])", "not an optional"),
    "tensor for map": (ONE, "map(int64, float)", "not a map"),
    "two items for optional": (sequence(SCALAR, SCALAR), "optional(float[])", "2 values"),
    "untagged optional": (OptionalProto(tensor_value=ONE), "optional(float[])", "tagged UNDEFINED"),
    "mistagged sequence": (sequence(ONE, tag=SequenceProto.MAP), "seq(float[])", "tagged map"),
    "mistagged empty sequence": (sequence(tag=SequenceProto.MAP), "seq(float[])", "tagged map"),
    "other items": (sequence(ONE), "seq(seq(float[]))", "holds tensor"),
    "bad second item": (sequence(ONE, tensor([2], 1)), "seq(float[])", "item 1: .*no payload"),
    "deep": (nested(5000), "seq(seq(float))", "depth limit"),
    "repeated key": (
        MapProto(key_type=7, keys=[1, 1], values=sequence(ONE, ONE)),
        "map(int64, float)",
        "key 1",
    ),
    "float keys": (MapProto(key_type=1, keys=[1], values=sequence(ONE)), "map(int64, float)", "key type"),
    "keys in the wrong field": (
        MapProto(key_type=8, keys=[1], values=sequence(ONE)),
        "map(string, float)",
        "integer",
    ),
    "key too large": (MapProto(key_type=3, keys=[200], values=sequence(ONE)), "map(int8, float)", "200"),
    "fewer values": (
        MapProto(key_type=7, keys=[1, 2], values=sequence(ONE)),
        "map(int64, float)",
        "2 keys and 1",
    ),
    "sparse out of range": (sparse([3]), "sparse_tensor(float[])", "out of range"),
    "sparse coordinate out of range": (sparse([[0, 2]], (3, 2)), "sparse_tensor(float[])", "out of range"),
    "sparse repeated": (sparse([1, 1]), "sparse_tensor(float[])", "repeated"),
}


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("content", "text", "cause"), CASES.values(), ids=CASES)
def test_a_malformed_file_is_refused_by_name(tmp_path, content, text, cause, mmap):
    data = content if isinstance(content, bytes) else content.SerializeToString()
    (tmp_path / "bad.pb").write_bytes(data)
    with pytest.raises(FormatError, match=rf"bad\.pb: .*{cause}"):
        values.load(tmp_path / "bad.pb", parse(text), mmap=mmap)
    with pytest.raises(FormatError, match=cause):
        values.loads(data, parse(text), copy=not mmap)


def test_a_message_of_another_kind_is_refused():
    with pytest.raises(FormatError, match="declared type is float, but the message is a SequenceProto"):
        values.from_proto(sequence(ONE), parse("float"))


def test_bytes_of_no_kind_are_refused():
    with pytest.raises(FormatError, match="not an ONNX value of any kind"):
        values.loads(b"hello, world")


def test_without_a_type_the_fault_of_a_sequence_is_told_too():
    damaged = SequenceProto(
        elem_type=SequenceProto.TENSOR, tensor_values=[TensorProto(dims=[2], data_type=1)]
    )
    with pytest.raises(FormatError, match=r"as a sequence: item 0: float\[2\] has no payload"):
        values.loads(damaged.SerializeToString())
