"""Which file is which input or output, on the habits of the model zoo."""

import json

import numpy as np
import pytest

from onnxbind import FormatError
from onnxbind.testdata_loader import load_case
from tests.paths import DATA
from tests.testdata_loader.folders import (
    DIFFERENCE,
    NEG,
    SUB,
    A,
    B,
    assert_sound,
    floats,
    plain,
    write_case,
    write_tensors,
)

IDS = np.array([3, 4], np.int64)
MIXED = "(float[2] a, int64[2] ids) => (float[2] y, int64[2] z) { y = Neg(a) z = Neg(ids) }"
SHAPES = "(float[2] a, float[3] b) => (float[2] y) { y = Neg(a) }"


@pytest.fixture
def read(tmp_path):
    def read(graph=SUB, mapping=None, **files):
        return load_case(write_case(tmp_path, graph, **files), mapping=mapping).data_sets[0]

    return read


@pytest.mark.parametrize(
    "stored_names", [("", ""), ("data_0", "data_1"), ("a", "a"), ("b", ""), ("b", "other"), ("y", "a")]
)
def test_position_decides_unless_all_names_are_distinct_and_declared(read, stored_names):
    first, second = stored_names
    assert_sound(read(input_0=(first, A), input_1=(second, B), output_0=("prob", DIFFERENCE)))


def test_names_decide_over_position(read):
    data_set = read(input_0=("b", B), input_1=("a", A), output_0=("y", DIFFERENCE))
    assert_sound(data_set)
    assert data_set.notes == ()


def test_files_that_were_moved_but_kept_their_old_names_go_by_position(read):
    data_set = read(MIXED, input_0=A, input_1=IDS, output_0=("z", -A), output_1=("y", -IDS))
    assert plain(data_set.outputs) == {"y": [-5, -7], "z": [-3, -4]}
    assert data_set.notes == ("output_0.pb, output_1.pb: taken by position, as the stored names do not fit",)


def test_old_names_are_also_told_by_shape(read):
    data_set = read(SHAPES, input_0=("b", A), input_1=("a", floats(1, 2, 3)))
    assert plain(data_set.inputs) == {"a": [5, 7], "b": [1, 2, 3]}


def test_an_untrue_declared_shape_does_not_overrule_names(read):
    graph = "(float[2] a) => (float[1] y, float[1] z) { y = Neg(a) z = Abs(a) }"
    data_set = read(graph, input_0=A, output_0=("z", A), output_1=("y", -A))
    assert plain(data_set.outputs) == {"y": [-5, -7], "z": [5, 7]}


@pytest.mark.parametrize("extra", [("", A), ("logits", A), ("y", -A), ("z", A)])
def test_named_files_match_by_name_and_an_extra_one_is_reported(read, extra):
    data_set = read(
        MIXED,
        input_0=("ids", IDS),
        input_1=("a", A),
        output_0=("z", -IDS),
        output_1=("y", -A),
        output_2=extra,
    )
    assert plain(data_set.inputs) == {"a": [5, 7], "ids": [3, 4]}
    assert list(plain(data_set.outputs).items()) == [("y", [-5, -7]), ("z", [-3, -4])]
    assert data_set.notes == ("output_2.pb: extra, as every output has its file",)


def test_an_extra_file_that_contradicts_its_namesake_is_ambiguous(read):
    with pytest.raises(FormatError, match="more than one is named 'y'.*--mapping"):
        read(input_0=A, input_1=B, output_0=("y", DIFFERENCE), output_1=("y", A))


def test_an_extra_file_among_unnamed_ones_needs_a_mapping(read):
    files = {"input_0": A, "input_1": B, "output_0": A, "output_1": DIFFERENCE}
    with pytest.raises(FormatError, match=r"output_1\.pb would be extra.*--mapping"):
        read(**files)
    assert_sound(read(mapping={"output_0.pb": None}, **files))


@pytest.mark.parametrize(("graph", "first"), [(MIXED, IDS), (SHAPES, floats(1, 2, 3))])
def test_unnamed_files_out_of_order_are_not_guessed(read, graph, first):
    with pytest.raises(FormatError, match=r"out of order: input_0\.pb is no 'a' \(float\[2\]\).*--mapping"):
        read(graph, input_0=first, input_1=A)
    assert plain(read(graph, {"input_1.pb": "a"}, input_0=first, input_1=A).inputs)["a"] == [5, 7]


@pytest.mark.parametrize(
    "place", ["onnxbind-mapping.json", "test_data_set_0/onnxbind-mapping.json", "argument"]
)
def test_the_stored_mapping_format(read, tmp_path, place):
    sample = DATA / "formats" / "mapping-1.json"
    write_case(tmp_path, input_0=("a", B), input_1=("b", A), output_0=DIFFERENCE, output_1=A)
    if place != "argument":
        (tmp_path / place).write_bytes(sample.read_bytes())
    data_set = read(mapping=sample if place == "argument" else None)
    assert_sound(data_set)
    assert data_set.notes == load_case(tmp_path).notes == ()


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"input_0.pb": "c"}, "gives input_0.pb to 'c', but the model's inputs are 'a', 'b'"),
        ({"input_0.pb": "a", "input_1.pb": "a"}, "both input_0.pb and input_1.pb to 'a'"),
        ({"input_0.pb": "a", "input_1.pb": None}, "no file for input 'b'"),
        ({"input_0.pb": 1}, "must map to the name"),
        ({"format": 2}, "format 2.*upgrade"),
        (["a", "b"], "a mapping is an object"),
    ],
)
def test_a_faulty_mapping_is_refused(read, tmp_path, mapping, message):
    (tmp_path / "onnxbind-mapping.json").write_text(json.dumps(mapping))
    with pytest.raises(FormatError, match=message):
        read(input_0=A, input_1=B)


def test_a_misspelt_file_in_a_mapping_is_reported(read):
    data_set = read(mapping={"input0.pb": "b"}, input_0=A, input_1=B)
    assert data_set.notes == ("the mapping names files that are not here: input0.pb",)


def test_input_10_comes_after_input_9(read):
    graph = f"({', '.join(f'float[1] x{index}' for index in range(12))}) => (float[1] y) {{ y = Neg(x0) }}"
    data_set = read(graph, **{f"input_{index}": floats(index) for index in range(12)})
    assert plain(data_set.inputs) == {f"x{index}": [index] for index in range(12)}


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        (("input_0", "input_2"), "lack number 1: input_0.pb, input_2.pb"),
        (("input_1", "input_2"), "lack number 0"),
        (("input_0", "input_00"), "use a number twice"),
        (("input_0",), "no file for input 'b'"),
        (("output_0",), "no file for input 'a', 'b'"),
    ],
)
def test_gaps_and_missing_files_are_errors(read, stems, message):
    with pytest.raises(FormatError, match=f"test_data_set_0: .*{message}"):
        read(**dict.fromkeys(stems, A))


def test_a_lost_output_file_is_an_error_unless_the_mapping_chooses_the_outputs(read):
    files = {"input_0": A, "input_1": IDS, "output_0": ("z", -IDS)}
    with pytest.raises(FormatError, match="no file for output 'y'"):
        read(MIXED, **files)
    assert list(read(MIXED, {"output_0.pb": "z"}, **files).outputs) == ["z"]


def test_a_lone_file_is_the_lone_input_whatever_it_is_called(tmp_path):
    write_case(tmp_path, NEG)
    for index, stem in enumerate(["input_3", "input", "p_re_lu_3_input", "INPUT_0"]):
        write_tensors(tmp_path / f"set_{index}", **{stem: (f"name_{index}", A)}, output_1=-A)
    assert [plain(each.inputs) for each in load_case(tmp_path).data_sets] == [{"x": [5, 7]}] * 4


def test_files_without_numbers_need_names(read):
    assert_sound(read(input_right=("b", B), input_left=("a", A), output=DIFFERENCE))
    with pytest.raises(FormatError, match="names do not tell which is which"):
        read(input_right=B, input_left=A)


WEIGHTED = "(float[2] w, float[2] x) => (float[2] y) <float[2] w = {1, 1}> { y = Mul(w, x) }"


def test_positions_skip_inputs_that_have_an_initializer(read):
    assert plain(read(WEIGHTED, input_0=A).inputs) == {"x": [5, 7]}
    assert plain(read(WEIGHTED, input_0=("w", A)).inputs) == {"x": [5, 7]}


def test_an_initializer_is_overridden_by_name_only(read):
    assert plain(read(WEIGHTED, input_0=("w", B), input_1=("x", A)).inputs) == {"x": [5, 7], "w": [1, 2]}
    with pytest.raises(FormatError, match="2 input files"):
        read(WEIGHTED, input_0=B, input_1=A)


def test_an_optional_input_without_a_file_is_absent(read):
    graph = "(optional(float[2]) first, float[2] x, optional(float[2]) last) => (float[2] y) { y = Neg(x) }"
    assert plain(read(graph, input_0=("x", A)).inputs) == {"first": None, "x": [5, 7], "last": None}


@pytest.mark.parametrize("content", [b"", b"\x08\x02\x10\x01\x4a\x08\0\0", b"version https://git-lfs.x"])
def test_the_broken_file_is_blamed_and_not_the_ones_it_leaves_out_of_place(read, tmp_path, content):
    write_case(tmp_path, MIXED, input_0=("ids", IDS), input_1=("a", A))
    (tmp_path / "test_data_set_0" / "input_1.pb").write_bytes(content)
    with pytest.raises(FormatError, match=r"test_data_set_0.input_1\.pb: "):
        read(MIXED)


def test_a_file_of_the_wrong_type_is_named(read):
    with pytest.raises(FormatError, match=r"input_1\.pb: .*int64.*read as input 'b'"):
        read(input_0=A, input_1=IDS)
