import json

import pytest

from onnxbind.conformance import Report
from onnxbind.conformance._reports._runs import pass_rate
from tests.conformance.reports.runs import case, hostile, report, varied
from tests.paths import DATA


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def saved(**runs):
        for name, run in runs.items():
            run.save(f"{name}.json")
        return [f"{name}.json" for name in runs]

    return saved


def test_shards_merge_into_one_report(cli, saved, tmp_path):
    files = saved(
        two=report(case("b"), shard=(2, 2), seconds=2, stale=("gone", "a")),
        one=report(case("c"), case("a", "wrong", known="why"), shard=(1, 2), seconds=1, stale=("gone", "b")),
    )
    result = cli("report", *files, "--json", "all.json", "--junit", "all.xml", "--html", "all.html")
    assert result.exit_code == 0
    assert "alpha 1.0: 2 of 3 passed (66.6%), 1 wrong" in result.output
    merged = Report.load("all.json")
    assert [each.name for each in merged.cases] == ["a", "b", "c"]
    assert (merged.shard, merged.seconds, merged.stale, merged.ok) == (None, 3, ("gone",), True)
    assert 'tests="3"' in (tmp_path / "all.xml").read_text()
    assert "2 of 3 passed" in (tmp_path / "all.html").read_text(encoding="utf-8")


def test_real_shards_merge_into_the_whole_run(cli, saved):
    folder = DATA / "onnx-1.16.2"
    for index in (1, 2):
        cli(
            "test",
            folder,
            "--backend",
            "reference",
            "-j",
            "1",
            "--shard",
            f"{index}/2",
            "--json",
            f"{index}.json",
        )
    assert cli("report", "1.json", "2.json", "--json", "all.json").exit_code == 0
    assert {each.name for each in Report.load("all.json").cases} == {
        path.name for path in folder.glob("test_*")
    }


def test_a_missing_shard_is_a_finding_that_the_merged_file_keeps(cli, saved):
    files = saved(one=report(case("a"), shard=(1, 3)), three=report(case("c"), shard=(3, 3)))
    result = cli("report", *files, "--json", "all.json")
    assert (result.exit_code, "no report of shard 2/3" in result.output) == (1, True)
    assert cli("report", "all.json").exit_code == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (report(case("a"), shard=(1, 2)), "both hold a"),
        (report(case("b"), shard=(2, 3)), "shard counts differ"),
        (report(case("b"), shard=(2, 2), version="2.0"), "differ in backend, versions or settings"),
        (
            report(case("b"), shard=(2, 2), versions={"onnx": "1.19"}),
            "differ in backend, versions or settings",
        ),
    ],
)
def test_what_is_not_one_run_is_not_merged(cli, saved, tmp_path, other, message):
    result = cli("report", *saved(one=report(case("a"), shard=(1, 2)), other=other), "--json", "all.json")
    assert (result.exit_code, message in result.output) == (2, True)
    assert not (tmp_path / "all.json").exists()


@pytest.mark.parametrize(
    ("before", "after", "change", "status"),
    [
        ("passed", "wrong", "regressed", 1),
        ("passed", "unsupported", "regressed", 1),
        ("unsupported", "crashed", "regressed", 1),
        ("wrong", "passed", "fixed", 0),
        ("crashed", "unsupported", "changed", 0),
        (None, "passed", "added", 0),
        (None, "error", "added", 1),
        ("passed", None, "removed", 0),
    ],
)
def test_two_runs_of_a_backend_are_compared(cli, saved, before, after, change, status):
    steady = [case("ok"), case("always_bad", "wrong")]
    old, new = (
        report(*steady, *([case("test_x", outcome)] if outcome else [])) for outcome in (before, after)
    )
    saved(old=old, new=new)
    for arguments in (["old.json", "new.json"], ["new.json", "--baseline", "old.json"]):
        result = cli("report", *arguments)
        assert result.exit_code == status
        assert (
            f"{change.capitalize()} (1)\n  test_x: {' -> '.join(filter(None, [before, after]))}\n"
            in result.output
        )
        assert "always_bad" not in result.output


def test_a_regression_shows_its_detail_its_command_and_the_versions_that_moved(cli, saved):
    old = report(case("test_add_bcast", location="exported/test_add_bcast"), versions={"onnx": "1.19.0"})
    output = cli("report", *saved(old=old, new=varied())).output
    assert "onnx went from 1.19.0 to 1.24.0" in output
    assert "passed -> wrong\n    output 'sum': 3 of 60" in output
    assert "repeat: onnxbind test -k test_add_bcast" in output


def test_namesakes_are_compared_by_their_folders(cli, saved):
    old = report(case("net", location="a/net"), case("net", "wrong", location="b/net"))
    new = report(case("net", location="b/net"), case("net", "error", location="a/net"))
    output = cli("report", *saved(old=old, new=new)).output
    assert "net (a/net): passed -> error" in output
    assert "net (b/net): wrong -> passed" in output


def test_an_interrupted_run_is_no_proof_that_nothing_regressed(cli, saved):
    files = saved(old=report(case("a"), case("b")), new=report(case("a"), interrupted=True))
    assert cli("report", *files).exit_code == 1


def test_backends_stand_side_by_side(cli, saved):
    result = cli("report", *saved(a=report(case("x")), b=varied("beta")))
    assert result.exit_code == 1
    assert [line.partition(" (")[0] for line in result.output.splitlines() if "passed" in line] == [
        "alpha 1.0: 1 of 1 passed",
        "beta 1.0: 2 of 10 passed",
    ]


def test_no_control_character_reaches_the_terminal(cli, saved):
    files = saved(old=report(case(hostile().cases[0].name)), new=hostile())
    output = cli("report", files[1], "--baseline", files[0], color=False).output
    assert r"\x1b[31m\x00" in output
    assert all(line.isprintable() for line in output.split("\n"))


def test_unusable_calls_end_in_one_line(cli, saved, tmp_path):
    saved(a=report(case("x")), b=report(case("y")))
    (tmp_path / "other.json").write_text(json.dumps({"name": "package"}))
    for arguments in (["missing.json"], ["other.json"], ["a.json", "a.json"], ["--html", "a.json", "b.json"]):
        result = cli("report", *arguments)
        assert (result.exit_code, len(result.output.splitlines())) == (2, 1)
        assert ".json" in result.output
    assert Report.load("a.json").ok


def test_only_a_full_pass_reads_as_100_percent():
    assert [pass_rate(*counts) for counts in ((9999, 10000), (3, 3), (0, 3))] == ["99.9%", "100%", "0%"]
