"""How the bytes of a file become text."""

import gzip
import json

import pytest

from onnxbind import FormatError
from onnxbind.typeinfo import read_signature
from tests.tables.reading import both_ways, in_batches

TEXT = "city: string[?]"
ECHO = "g(string[n] city) => (string[n] same) { same = Identity(city) }"
CITIES = ["Zürich", "Москва", "5 €", "\U0001f600"]
FILES = {
    "t.csv": "city\n{}\n".format,
    "t.jsonl": '{{"city": "{}"}}\n'.format,
}
ADVICE = r"--encoding \(encoding= in Python\).*Excel on Windows writes cp1252"


@both_ways
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_is_recognised_with_or_without_a_mark(read, saved, encoding, mark):
    path = saved((mark + "\r\n".join(["city", *CITIES])).encode(encoding))
    assert read(path, TEXT) == {"city": CITIES}


@both_ways
@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("city", "encoding"), [("Москва", "cp1251"), ("Zürich", "cp1252"), ("東京", "cp932")]
)
def test_another_encoding_is_refused_until_it_is_named(read, saved, name, city, encoding):
    path = saved(FILES[name](city).encode(encoding), name)
    with pytest.raises(FormatError, match=f"{name}: line . is not utf-8.*{ADVICE}"):
        read(path, TEXT)
    assert read(path, TEXT, encoding=encoding) == {"city": [city]}


@both_ways
def test_a_mark_is_dropped_also_where_the_encoding_is_named(read, saved):
    path = saved('\ufeff{"city": "Oslo"}', "t.jsonl")
    assert read(path, TEXT, encoding="utf-8") == {"city": ["Oslo"]}


@both_ways
@pytest.mark.parametrize("named", ["utf-8", "cp1252"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_mark_decides_also_where_an_encoding_is_named(read, saved, encoding, named):
    path = saved("\ufeffid,city\n1,Zürich".encode(encoding))
    assert read(path, TEXT, encoding=named) == {"city": ["Zürich"]}


@both_ways
def test_a_few_nuls_in_a_short_file_are_text(read, saved):
    with pytest.warns(UserWarning, match="invisible characters"):
        assert read(saved("city\na\0b\nc\0d\n"), TEXT) == {"city": ["a\0b", "c\0d"]}


@both_ways
def test_utf_16_that_has_no_mark_and_starts_past_latin_is_refused_until_it_is_named(read, saved):
    path = saved("город,city\nОмск,Omsk\n".encode("utf-16-le"))
    with pytest.raises(FormatError, match="--encoding"):
        read(path, TEXT)
    assert read(path, TEXT, encoding="utf-16-le") == {"city": ["Omsk"]}


@both_ways
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_a_file_that_ends_inside_a_character_is_refused(read, saved, encoding):
    with pytest.raises(FormatError, match="line 3 is not utf-"):
        read(saved("city\nOslo\nMalmö".encode(encoding)[:-1]), TEXT)


@both_ways
@pytest.mark.parametrize("encoding", ["nonesuch", "hex", "rot13"])
def test_an_encoding_that_does_not_exist_is_refused(read, saved, encoding):
    with pytest.raises(FormatError, match=f"'{encoding}' is not the name of a text encoding"):
        read(saved("city\nOslo"), TEXT, encoding=encoding)


@both_ways
@pytest.mark.parametrize("encoding", ["ascii", "utf-16"])
def test_a_named_encoding_that_does_not_fit_is_refused(read, saved, encoding):
    with pytest.raises(FormatError, match=f"is not {encoding}"):
        read(saved("city\nMalmö!!"), TEXT, encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_characters_may_straddle_the_parts_in_which_a_file_is_read(saved, encoding, shift):
    cities = ["a" * (shift + 1), *["\U0001f600" * 500] * 1100]
    path = saved("\r".join(["city", *cities]).encode(encoding))
    assert in_batches(path, TEXT) == {"city": cities}


def test_a_line_end_may_straddle_the_parts_in_which_a_file_is_read(saved):
    text = "city\r\n" + "a" * 1017 + "\r\n"
    text += ("a" * 1022 + "\r\n") * 3000  # Each KiB ends between a carriage return and its line feed.
    assert in_batches(saved(text), TEXT) == {"city": text.split()[1:]}


@pytest.mark.parametrize(("name", "pack"), [("t.csv", bytes), ("t.csv.gz", gzip.compress)])
def test_a_bad_byte_far_down_is_named_and_no_file_is_left(cli, saved, model_file, tmp_path, name, pack):
    table = saved(pack(b"city\r\n" + (b"a" * 1000 + b"\r\n") * 7000 + b"Z\xfcrich\r\n"), name)
    command = ["run", model_file(ECHO), table, "--to", tmp_path / "out.jsonl"]
    result = cli(*command)
    assert result.exit_code == 2
    assert f"{name}: line 7002 is not utf-8" in result.stderr
    assert "--encoding" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", name}
    assert cli(*command, "--encoding", "cp1252").exit_code == 0
    assert json.loads((tmp_path / "out.jsonl").read_bytes().splitlines()[-1]) == {"same": "Zürich"}


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_command_takes_the_option_that_its_error_names(cli, saved, model_file, command):
    arguments = [command, model_file(ECHO), saved('{"city": ["Москва"]}'.encode("cp1251"), "t.json")]
    result = cli(*arguments)
    assert result.exit_code == 2
    assert "--encoding" in result.stderr
    assert cli(*arguments, "--encoding", "cp1251").exit_code == 0


def test_a_file_that_has_no_such_option_is_to_be_saved_as_utf_8(saved):
    path = saved('{"inputs": [{"name": "größe"}]}'.encode("cp1252"), "signature.json")
    with pytest.raises(
        FormatError, match="signature.json: line 1 is not utf-8.*save the file as UTF-8"
    ) as caught:
        read_signature(path)
    assert "--encoding" not in str(caught.value)
