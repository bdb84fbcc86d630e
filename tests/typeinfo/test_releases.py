"""What earlier releases stored for a model, against that model and against changed copies of it."""

import json

import onnx
import pytest

from onnxbind import FormatError, Signature, ValidationError
from onnxbind.bindings import generate
from onnxbind.typeinfo import Constraints, read_signature
from tests.paths import DATA

FORMATS = DATA / "formats"
RELEASES = ["45ffb20", "2e5e25f"]

SOURCE = """<
    ir_version: 9,
    opset_import: ["": 18, "ai.onnx.ml": 2, "": 13],
    metadata_props: [
        "Image.BitmapPixelFormat": "Rgb8",
        "onnxbind.constraints": "{\\"format\\": 1, \\"ranges\\": {\\"image\\": [0, 1]}}"
    ]
>
g (string[n] city, string[n] kind, map(string, float) row, float[n,3,h,w] image, int64[n] id)
    => (float[n,2] hot, int64[n] code, float[1,2] vector, float[n,12,?,?] blocks, float[n] found)
    <float[3] table = {1, 2, 3}>
{
    hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["Oslo", "Rome"], zeros = 0>(city)
    code = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [1, 2]>(kind)
    vector = ai.onnx.ml.DictVectorizer<string_vocabulary = ["age", "fare"]>(row)
    blocks = SpaceToDepth<blocksize = 2>(image)
    found = Gather(table, id)
}"""


def shop(old="", new=""):
    """The model that the stored signatures are of, with one text replaced."""
    model = onnx.parser.parse_model(SOURCE.replace(old, new))
    image = model.graph.input[3].type
    image.denotation = "IMAGE"
    image.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    return model


def rules(signature, model):
    return [change.rule for change in signature.diff(Signature.from_model(model, derive=True))]


def stored(release):
    return read_signature(FORMATS / f"signature-1-{release}.json")


@pytest.mark.parametrize("release", RELEASES)
def test_a_releases_file_differs_in_nothing_from_its_model(release):
    assert rules(stored(release), shop()) == []
    assert Signature.from_model(shop(), derive=True).diff(stored(release)) == []
    assert rules(Signature.from_json(stored(release).to_json()), shop()) == []


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("int64[n] id", "int32[n] id", "element-type-changed"),
        ("[0, 1]", "[0, 0.5]", "range-narrowed"),
        ('"ai.onnx.ml": 2', '"ai.onnx.ml": 3', "opset-raised"),
        ("Rgb8", "Bgr8", "image-metadata-changed"),
        ("1]}}", '1]}, \\"multiples\\": {\\"h\\": 4}}', "multiple-narrowed"),
    ],
)
def test_a_releases_file_raises_the_alarms_that_it_can(release, old, new, rule):
    assert rules(stored(release), shop(old, new)) == [rule]


def test_a_derived_range_in_a_releases_file_still_counts():
    assert rules(stored("2e5e25f"), shop("[3] table = {1, 2, 3}", "[2] table = {1, 2}")) == ["range-narrowed"]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("", "", []),
        ('"Rome"', '"Bern"', ["category-removed", "category-added"]),
        ('"b"]', '"c"]', ["category-removed", "category-added"]),
        ('"fare"', '"Fare"', ["key-removed", "key-added"]),
        ("zeros = 0", "zeros = 1", ["categories-relaxed"]),
        ('"": 18', '"": 19', ["opset-raised"]),
    ],
)
def test_a_file_of_today_records_all_of_it(old, new, expected):
    assert rules(read_signature(FORMATS / "signature-1-constraints-2.json"), shop(old, new)) == expected


def test_a_file_records_that_no_categories_were_found():
    plain = onnx.parser.parse_model(SOURCE.partition("{\n")[0] + "{ }")
    data = Signature.from_model(plain, derive=True).to_json()
    assert data["constraints"]["format"] == 1  # Which the release before reads.
    assert "categories-enforced" in rules(Signature.from_json(data), shop())


def test_constraints_of_format_2_are_read_and_a_newer_format_is_refused():
    constraints = Signature.from_model(FORMATS / "constraints-2.onnx").constraints
    assert constraints == Constraints(
        ranges={"image": (0, 1)},
        categories={"city": ["Oslo"], "id": [0, 2]},
        multiples={"h": 32},
        column_categories={"id": {0: {"categories": [2], "lenient": False}}},
    )
    with pytest.raises(FormatError, match="format 3"):
        Constraints.from_json(constraints.to_json() | {"format": 3})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data["metadata"]["opsets"].update({"": "18"}), "'opsets': the entry '' must be"),
        (lambda data: data["metadata"]["properties"].update(a=None), "'properties': the entry 'a' must be"),
        (lambda data: data["inputs"][3].update(denotations="IMAGE"), r"inputs\[3\]: 'denotations' must be"),
        (lambda data: data["inputs"][3].update(dim_denotations=[1]), "'dim_denotations' must be"),
        (lambda data: data["constraints"].update(category={}), "'category' is none of"),
    ],
)
def test_a_damaged_signature_is_refused(damage, cause):
    data = json.loads((FORMATS / "signature-1-constraints-2.json").read_text())
    damage(data)
    with pytest.raises(FormatError, match=cause):
        Signature.from_json(data)


def test_inspect_shows_what_the_inputs_take(cli, tmp_path):
    many = ", ".join(f'"k{index}"' for index in range(25))
    onnx.save(shop('"age", "fare"', many), tmp_path / "m.onnx")
    shown = cli("inspect", tmp_path / "m.onnx").stdout
    assert "categories\n  city  'Oslo', 'Rome'\n  kind  'a', 'b' (any other is ignored)\n" in shown
    assert "'k19', and 5 more\n" in shown
    assert "denotations\n  image         IMAGE\n  image axis 1  DATA_CHANNEL\n" in shown
    assert "multiples\n  h  32\n" in cli("inspect", FORMATS / "constraints-2.onnx").stdout


@pytest.mark.parametrize("source", [shop(), *(FORMATS / f"signature-1-{each}.json" for each in RELEASES)])
def test_a_generated_module_takes_a_file_of_another_opset(source):
    module = {"__name__": "bound"}
    exec(generate(source), module)
    module["Model"](shop('"ai.onnx.ml": 2', '"ai.onnx.ml": 3')).close()


def test_a_generated_module_refuses_a_file_that_lost_a_category():
    module = {"__name__": "bound"}
    exec(generate(shop()), module)
    with pytest.raises(ValidationError, match="has lost the category 'Rome'"):
        module["Model"](shop('"Rome"', '"Bern"'))
