"""Merging shards and comparing runs, from Python."""

import pytest

from onnxbind import FormatError, OnnxBindError, ValidationError
from onnxbind.conformance import compare_reports, merge_reports, write_html, write_junit
from tests.conformance.reports.runs import case, report, varied


def names(pairs):
    return [(before and before.name, after and after.name) for before, after in pairs]


def test_shards_merge_from_objects_and_files_alike(tmp_path):
    report(case("a"), shard=(2, 2), seconds=2).save(tmp_path / "two.json")
    merged = merge_reports(report(case("b"), shard=(1, 2), seconds=1), tmp_path / "two.json")
    assert merged == report(case("a"), case("b"), seconds=3)


def test_a_merged_run_that_lacks_a_shard_is_not_ok():
    assert not merge_reports(report(case("a"), shard=(1, 3)), report(case("b"), shard=(3, 3))).ok


@pytest.mark.parametrize(
    "other",
    [
        report(case("a"), settings={"rtol": 1}),
        report(case("b"), settings={"rtol": 2}),
        report(case("b"), backend="beta"),
        report(case("b"), shard=(1, 1)),
    ],
)
def test_reports_of_different_runs_are_not_merged(other):
    first = report(case("a"), settings={"rtol": 1}, versions={"python": "3.11"})
    with pytest.raises(FormatError, match="report 1 and report 2 are not shards of one run"):
        merge_reports(first, other)
    assert len(merge_reports(first, report(case("b"), versions={"python": "3.12"})).cases) == 2


def test_shards_with_other_settings_are_refused_by_the_setting():
    shards = [report(case(f"c{index}"), shard=(index, 2), settings={"rtol": index}) for index in (1, 2)]
    with pytest.raises(FormatError, match="rtol is 1 in one and 2 in the other"):
        merge_reports(*shards)


def test_two_runs_of_one_backend_are_told_apart_on_a_page(tmp_path):
    write_html([report(case("a")), report(case("a"))], tmp_path / "page.html")
    assert "From alpha 1.0 (run 1) to alpha 1.0 (run 2)" in (tmp_path / "page.html").read_text("utf-8")


def test_nothing_cannot_be_merged():
    with pytest.raises(ValidationError, match="one or more"):
        merge_reports()


def test_each_case_is_listed_under_its_change(tmp_path):
    before = report(
        *(case("same"), case("worse"), case("better", "wrong"), case("other", "error"), case("gone")),
        versions={"onnx": "1", "numpy": "2"},
        settings={"rtol": 1},
    )
    after = report(
        *(case("same"), case("worse", "wrong"), case("better"), case("other", "wrong")),
        *(case("new"), case("bad", "error")),
        versions={"onnx": "3", "numpy": "2", "tract": "4"},
        settings={"rtol": 2},
    )
    before.save(tmp_path / "before.json")
    changes = compare_reports(tmp_path / "before.json", after)
    assert changes.regressed == [(case("worse"), case("worse", "wrong"))]
    assert names(changes.fixed) == [("better", "better")]
    assert names(changes.changed) == [("other", "other")]
    assert names(changes.added) == [(None, "new"), (None, "bad")]
    assert names(changes.added_failing) == [(None, "bad")]
    assert names(changes.removed) == [("gone", None)]
    assert changes.versions == {"onnx": ("1", "3")}
    assert changes.settings == ["rtol is 1 in one and 2 in the other"]


@pytest.mark.parametrize(
    ("after", "ok"),
    [
        (report(case("a"), case("b"), case("bad", "wrong")), True),
        (report(case("a"), case("b", "unsupported")), False),
        (report(case("a"), case("new", "wrong")), False),
        (report(case("a"), case("new", "wrong", known="why")), True),
        (report(case("a"), interrupted=True), False),
        (report(case("a"), shard=(1, 2)), False),
        (report(case("a"), shard=(1, 1)), True),
        (report(case("bad", "wrong")), False),
    ],
)
def test_the_verdict_is_that_of_the_command(cli, tmp_path, after, ok):
    before = report(case("a"), case("b"), case("bad", "wrong"))
    assert compare_reports(before, after).ok is ok
    before.save(tmp_path / "before.json")
    after.save(tmp_path / "after.json")
    result = cli("report", tmp_path / "after.json", "--baseline", tmp_path / "before.json")
    assert result.exit_code == (0 if ok else 1)


@pytest.mark.parametrize("write", [write_html, write_junit])
def test_a_report_is_written_from_its_file_but_not_over_it(tmp_path, write):
    stored = tmp_path / "run.json"
    varied().save(stored)
    before = stored.read_bytes()
    write(varied(), tmp_path / "from-object")
    write(str(stored), tmp_path / "from-file")
    assert (tmp_path / "from-file").read_bytes() == (tmp_path / "from-object").read_bytes()
    with pytest.raises(OnnxBindError, match="would overwrite the input"):
        write(stored, stored)
    assert stored.read_bytes() == before


def test_a_page_needs_a_report(tmp_path):
    with pytest.raises(ValidationError, match="one or more, got none"):
        write_html([], tmp_path / "page.html")


def test_a_page_shows_one_report_and_compares_only_two(tmp_path):
    path = tmp_path / "page.html"
    write_html(varied(), path)
    page = path.read_text("utf-8")
    assert "Unexpected failures: 5" in page
    assert "Known failures: 1" in page
    assert "Stale entries" not in page
    write_html([report(case("a")), report(case("a", "wrong"), backend="beta")], path, compare=True)
    assert "1 regressed" in path.read_text("utf-8")
    with pytest.raises(ValidationError, match="two, to compare, got 1"):
        write_html(varied(), path, compare=True)
