import gzip
import io
import pickle
import random
import stat
import tarfile
import tempfile
import zipfile

import pytest

from onnxbind import FormatError, limits
from onnxbind.testdata_loader import discover, load_case
from tests.testdata_loader.folders import assert_sound, contents, sound_case, write_case


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The folder that archives are unpacked under."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    sound_case(root / "sub")
    return {name: content for name, content in contents(root).items() if content is not None}


class Link(str):
    kind = tarfile.SYMTYPE


class HardLink(Link):
    kind = tarfile.LNKTYPE


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                member = zipfile.ZipInfo(name)
                member.external_attr = (stat.S_IFLNK if isinstance(content, Link) else stat.S_IFREG) << 16
                archive.writestr(member, content, zipfile.ZIP_DEFLATED)
        return path
    compression = {".tar": "", ".tgz": "gz"}.get(path.suffix, path.suffix[1:])
    with tarfile.open(path, f"w:{compression}", pax_headers={"comment": "made by git"}) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, Link):
                member.type, member.linkname = content.kind, content
                archive.addfile(member)
            else:
                member.size = len(content)
                member.pax_headers = {"SCHILY.dev": "16777220", "LIBARCHIVE.creationtime": "1.5"}
                archive.addfile(member, io.BytesIO(content))
    return path


both_kinds = pytest.mark.parametrize("archive", ["a.tar.gz", "a.zip"])


@pytest.mark.parametrize("archive", ["a.tar", "a.tar.gz", "a.tgz", "a.tar.bz2", "a.tar.xz", "a.zip"])
def test_an_archive_is_read_without_its_extras(tmp_path, files, archive):
    extras = ["sub/._model.onnx", "__MACOSX/sub/model.onnx", "sub/PaxHeaders.12/model.onnx", "._sub"]
    members = {f"./{name}": content for name, content in files.items()} | dict.fromkeys(extras, b"\0\5")
    (case,) = discover(pack(tmp_path / archive, members))
    assert (case.name, case.location, case.notes) == ("sub", "sub", ())
    assert_sound(pickle.loads(pickle.dumps(case)).data_sets[0])


def test_a_case_at_the_top_is_named_after_the_archive_and_backslashes_part_folders(tmp_path, files):
    members = {name.removeprefix("sub/").replace("/", "\\"): content for name, content in files.items()}
    case = load_case(pack(tmp_path / "mnist-8.zip", members))
    assert case.name == "mnist-8"
    assert_sound(case.data_sets[0])


@both_kinds
def test_the_content_tells_the_kind_of_archive(tmp_path, files, archive):
    assert_sound(load_case(pack(tmp_path / archive, files).rename(tmp_path / "download")).data_sets[0])


def test_archives_in_a_tree_are_searched_unless_already_unpacked(tmp_path, files):
    tree = tmp_path / "tree"
    sound_case(tree / "unpacked")
    pack(tree / "unpacked.zip", files)
    inner = pack(tmp_path / "inner.zip", files).read_bytes()
    pack(tree / "zoo.tgz", files | {"inner.zip": inner})
    (tree / "cut.tar.gz").write_bytes(b"\x1f\x8b\x08")
    cut, zoo, unpacked = discover(tree)
    assert [case.location for case in (cut, zoo, unpacked)] == ["cut.tar.gz", "zoo.tgz/sub", "unpacked"]
    with pytest.raises(FormatError, match=r"cut\.tar\.gz: .*cut short"):
        _ = cut.data_sets


def test_an_archive_stands_in_for_its_bare_model_and_is_stray_inside_a_case(tmp_path, files):
    write_case(tmp_path / "tree" / "zoo", model="net.onnx")
    pack(tmp_path / "tree" / "zoo" / "net.tar.gz", files)
    case = sound_case(tmp_path / "tree" / "case")
    for stray in (case / "model.zip", case / "test_data_set_0" / "images.zip"):
        pack(stray, files)
    assert [each.location for each in discover(tmp_path / "tree")] == ["case", "zoo/net.tar.gz/sub"]


@both_kinds
def test_an_error_names_the_archive_and_its_member(tmp_path, files, archive):
    case = load_case(pack(tmp_path / archive, files | {"sub/test_data_set_0/input_1.pb": b"\x4a\x7f"}))
    with pytest.raises(FormatError) as caught:
        case.data_sets[0]
    assert str(caught.value).startswith(str(tmp_path / archive / "sub" / "test_data_set_0" / "input_1.pb"))


@both_kinds
@pytest.mark.parametrize(
    "name", ["../../../escaped", "sub/../../../../escaped", "..\\escaped", "ABSOLUTE", "C:x"]
)
def test_a_member_cannot_leave_the_folder(tmp_path, scratch, files, archive, name):
    name = name.replace("ABSOLUTE", str(tmp_path / "escaped"))
    with pytest.raises(FormatError, match=f"{archive}: .*must stay inside"):
        discover(pack(tmp_path / archive, files | {name: b"out"}))
    assert {path.name for path in tmp_path.rglob("*")} == {archive, scratch.name}


@both_kinds
@pytest.mark.parametrize("target", ["../../../..", "ABSOLUTE"])
def test_a_link_cannot_leave_the_folder(tmp_path, files, archive, target):
    members = {"sub/door": Link(target.replace("ABSOLUTE", str(tmp_path))), "sub/door/escaped": b"out"}
    with pytest.raises(FormatError, match="'sub/door' is a link .* outside the archive"):
        discover(pack(tmp_path / archive, files | members))
    assert not (tmp_path / "escaped").exists()


def test_a_hard_link_cannot_leave_the_folder(tmp_path, files):
    (tmp_path / "private").write_text("private")
    with pytest.raises(FormatError, match="outside the archive"):
        discover(pack(tmp_path / "a.tar", files | {"sub/weights": HardLink("../../../private")}))


def test_links_inside_become_copies(tmp_path, files):
    links = {
        "twin/test_data_set_0": Link("../sub/test_data_set_0"),
        "twin/model.onnx": Link("../blob"),
        "blob": HardLink("sub/model.onnx"),
    }
    _, twin = discover(pack(tmp_path / "a.tar", files | links))
    assert_sound(twin.data_sets[0])
    assert not twin.model_path.is_symlink()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"a": Link("b"), "b": Link("a")}, "in a circle"),
        ({"sub/up": Link("..")}, "in a circle"),
        ({"a": Link("gone")}, "to nothing"),
        ({"sub/model.onnx/child": b""}, "cannot be a file"),
        ({"x" * 300: b""}, "cannot be a file"),
        ({"d/" * 2000 + "x": b""}, "folders deep"),
    ],
)
def test_members_that_cannot_be_files(tmp_path, files, members, message):
    with pytest.raises(FormatError, match=message):
        discover(pack(tmp_path / "a.tar", files | members))


@both_kinds
@pytest.mark.parametrize("limit", ["archive_bytes", "archive_members"])
def test_limits_are_adjustable(tmp_path, scratch, files, archive, limit):
    path = pack(tmp_path / archive, files)
    with limits.override(**{limit: 3}), pytest.raises(FormatError, match=f"ONNXBIND_MAX_{limit.upper()}"):
        discover(path)
    assert list(scratch.iterdir()) == []
    assert_sound(load_case(path).data_sets[0])


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        (tarfile.REGTYPE, 2**40, "archive_bytes limit"),
        (tarfile.REGTYPE, 2**30, "archive_ratio limit"),
        (tarfile.XHDTYPE, 2**27, "header that claims"),
        (tarfile.GNUTYPE_LONGNAME, 2**27, "header that claims"),
    ],
)
def test_a_tar_bomb_is_refused_by_its_header(tmp_path, kind, size, message):
    member = tarfile.TarInfo("model.onnx")
    member.type, member.size = kind, size
    (tmp_path / "a.tgz").write_bytes(gzip.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(4096)))
    with pytest.raises(FormatError, match=message):
        discover(tmp_path / "a.tgz")


def test_a_zip_bomb_is_refused_by_its_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("model.onnx", b"small")
        archive.infolist()[0].file_size = 2**30
    with pytest.raises(FormatError, match="archive_ratio limit"):
        discover(tmp_path / "a.zip")


def test_a_zip_method_without_a_bound_on_memory_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("model.onnx", b"small")
    with pytest.raises(FormatError, match="other than deflate"):
        discover(tmp_path / "a.zip")


@both_kinds
def test_a_small_archive_of_zeros_is_no_bomb(tmp_path, files, archive):
    case = load_case(pack(tmp_path / archive, files | {"sub/weights": bytes(8 << 20)}))
    assert (case.model_path.parent / "weights").stat().st_size == 8 << 20


@pytest.mark.parametrize("archive", ["a.tar", "a.tar.gz", "a.tar.xz", "a.zip"])
def test_an_archive_that_is_cut_short_is_never_taken_for_a_whole_one(tmp_path, files, archive):
    whole = pack(tmp_path / archive, files).read_bytes()
    end = len(whole.rstrip(b"\0")) if archive == "a.tar" else len(whole)
    for length in range(0, end, 256 if archive == "a.tar" else 37):
        (tmp_path / archive).write_bytes(whole[:length])
        with pytest.raises(FormatError, match=archive):
            discover(tmp_path / archive)


@pytest.mark.parametrize("archive", ["a.tar", "a.tar.gz", "a.zip"])
def test_damage_raises_only_our_error(tmp_path, files, archive):
    whole, chance, refused = pack(tmp_path / archive, files).read_bytes(), random.Random(0), 0
    for index in range(80):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole.rstrip(b"\0")))] ^= chance.randrange(1, 256)
        (path := tmp_path / f"{index}{archive}").write_bytes(damaged)
        try:
            for case in discover(path):
                list(case.data_sets)
        except FormatError:
            refused += 1
    assert refused > 10


@both_kinds
def test_a_git_lfs_pointer_is_called_one(tmp_path, archive):
    (tmp_path / archive).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(FormatError, match="Git LFS"):
        discover(tmp_path / archive)


def test_a_flood_of_members_is_refused_before_any_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(tarfile.TarFile, "extractfile", lambda *_: pytest.fail("a member was read"))
    (tmp_path / "a.tgz").write_bytes(gzip.compress(tarfile.TarInfo("empty").tobuf() * 6000, 1))
    with limits.override(archive_members=3000), pytest.raises(FormatError, match="archive_members limit"):
        discover(tmp_path / "a.tgz")
