import pytest

from onnxbind import FormatError
from onnxbind.testdata_loader import load_case
from tests.testdata_loader.folders import sound_case

DATA_JSON = '{\n"model_name": "café",\n"rtol": 0.05,\n"atol": 0\n}\n'
CONFIG = "# café\nper_sample_tolerance: 0\n\nrelative_per_sample_tolerance:5E-2\npost_processing: true\n"


@pytest.fixture
def case_with(tmp_path):
    def case_with(name, content):
        (sound_case(tmp_path) / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_case(tmp_path)

    return case_with


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"), [("data.json", DATA_JSON), ("Config.TXT", CONFIG)], ids=["json", "txt"]
)
def test_a_file_replaces_the_defaults_however_it_was_saved(case_with, name, text, encoding, line_end):
    case = case_with(name, text.replace("\n", line_end).encode(encoding))
    assert (case.rtol, case.atol, case.states_rtol, case.notes) == (0.05, 0, True, ())
    assert case.post_processing is (text is CONFIG)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("text", "rtol"), [("{}", 1e-3), ('{"rtol":1}', 1)])
def test_the_byte_order_of_a_short_file_with_no_mark_is_right(case_with, text, rtol, encoding):
    assert case_with("data.json", text.encode(encoding)).rtol == rtol


def test_what_is_not_stated_keeps_its_default(case_with):
    case = case_with("config.txt", "per_sample_tolerance = 0.5  # pixels")
    assert (case.rtol, case.atol, case.states_rtol, case.post_processing) == (1e-3, 0.5, False, False)


def test_data_json_goes_before_config_txt_and_says_so(case_with):
    case_with("config.txt", "per_sample_tolerance: 0.5\nrelative_per_sample_tolerance: 0.25")
    case = case_with("data.json", '{"atol": 0.125}')
    assert (case.rtol, case.atol) == (0.25, 0.125)
    assert case.notes == ("config.txt: its atol of 0.5 gives way to 0.125 in data.json",)


@pytest.mark.parametrize(
    ("name", "text", "note"),
    [
        ("data.json", '{"r_tol": 1}', "ignored 'r_tol'"),
        ("data.json", '["cat", "dog"]', "not an object"),
        ("config.txt", "\nper_sample_tolerence: 1", "ignored line 2"),
    ],
)
def test_an_unknown_setting_is_reported(case_with, name, text, note):
    case = case_with(name, text)
    assert (case.rtol, case.atol) == (1e-3, 1e-7)
    assert note in case.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        *(
            ("data.json", f'{{"rtol": {value}}}', "rtol must be a finite number")
            for value in ("-1", "NaN", "true", "[]", '"loose"', "9" * 400)
        ),
        ("data.json", '{"rtol": 1, "rtol": 2}', "given twice"),
        ("data.json", '{"rtol": 1e999}', "1e999 is too large"),
        ("data.json", '{"rtol": 0,05}', "not valid JSON.*line 1"),
        ("data.json", "", "is empty"),
        ("data.json", "[" * 100_000, "nested too deeply"),
        ("data.json", "{}".encode("utf-16")[:-1], "line 1 is not utf-16 text"),
        ("config.txt", "\n# café".encode("cp1252"), "line 2 is not utf-8 text; save the file as UTF-8"),
        ("config.txt", "\nper_sample_tolerance: 0,05", "line 2.*'0,05'.*decimal mark as a point"),
        ("config.txt", "per_sample_tolerance:", "must be a finite number"),
        ("config.txt", "post_processing: maybe", "true or false"),
        ("config.txt", "version https://git-lfs.x", "LFS"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_unusable_setting_is_an_error(case_with, name, content, message):
    with pytest.raises(FormatError, match=f"{name}.*{message}"):
        _ = case_with(name, content).atol
