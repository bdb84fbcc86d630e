"""The JSON report."""

import json

import pytest

from onnxbind.conformance import CaseResult, Outcome, Report
from onnxbind.errors import FormatError
from tests.paths import DATA

STORED = DATA / "formats" / "report-1.json"
LEAST = {"format": 1, "backend": {"name": "rt"}, "cases": [{"name": "test_abs", "outcome": "passed"}]}


def test_a_stored_report_of_format_1_is_read_and_written_back(tmp_path):
    report = Report.load(STORED)
    assert (report.backend, report.shard, report.stale) == ("onnxruntime", (1, 2), ("test_gone",))
    assert [case.key for case in report.findings] == [("", "a/test_x", "test_x")]
    report.save(tmp_path / "again.json")
    stored, again = (json.loads(path.read_text()) for path in (STORED, tmp_path / "again.json"))
    assert again == report.to_json()
    for old, new in zip(stored.pop("cases"), again["cases"], strict=True):
        assert old.items() <= new.items()
    assert stored.items() <= again.items()


def test_a_report_from_another_program_needs_few_keys():
    assert Report.from_json(LEAST) == Report("rt", "", [CaseResult("test_abs", Outcome.PASSED)])


@pytest.mark.parametrize("outcome", list(Outcome))
def test_which_outcomes_fail_a_run(outcome):
    passed, other = CaseResult("a", Outcome.PASSED), CaseResult("b", outcome)
    assert Report("rt", "1", [passed, other]).ok == (outcome in ("passed", "unsupported", "skipped"))
    assert Report("rt", "1", [passed, CaseResult("b", outcome, known="")]).ok
    assert Report("rt", "1", [CaseResult("b", outcome, known="")]).ok == (outcome == "passed")
    assert not Report("rt", "1", [passed], interrupted=True).ok


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 2}, "upgrade onnxbind"),
        ({"backend": "rt"}, "'backend' must be an object"),
        ({"cases": [{"name": "a", "outcome": "fine"}]}, "cases[0]: 'fine' is not an outcome"),
        ({"cases": [{"outcome": "passed"}]}, "cases[0]: 'name' is missing"),
        ({"shard": [3, 2]}, "'shard' must be"),
        ({"seconds": float("nan")}, "'seconds' must be"),
    ],
)
def test_a_bad_report_is_refused_with_its_name_and_the_cause(tmp_path, change, words):
    (tmp_path / "bad.json").write_text(json.dumps(LEAST | change))
    with pytest.raises(FormatError, match="bad.json") as raised:
        Report.load(tmp_path / "bad.json")
    assert words in str(raised.value)
