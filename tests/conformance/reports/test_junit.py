from xml.etree import ElementTree

import pytest

from onnxbind.conformance import write_junit
from tests.conformance.reports.runs import case, hostile, report, varied


@pytest.fixture
def written(tmp_path):
    def written(run):
        write_junit(run, tmp_path / "junit.xml")
        return ElementTree.parse(tmp_path / "junit.xml").getroot()

    return written


def test_only_a_pass_looks_like_one_and_only_a_finding_fails_the_job(written):
    root = written(varied())
    marks = {
        each.get("name"): [(mark.tag, mark.get("type")) for mark in each] for each in root.iter("testcase")
    }
    assert marks == {
        "test_abs": [],
        "test_add": [("system-out", None)],
        "test_add_bcast": [("failure", "wrong")],
        "test_add_int4": [("skipped", "unsupported")],
        "test_dft": [("skipped", "wrong")],
        "test_skipped": [("skipped", "skipped")],
        **{f"test_{outcome}": [("error", outcome)] for outcome in ("error", "crashed", "timeout", "invalid")},
    }
    counts = [[each.get(key) for key in ("tests", "failures", "errors", "skipped")] for each in (root, *root)]
    assert counts == [["10", "1", "4", None], ["5", "1", "0", "2"], ["5", "0", "4", "1"]]
    assert root.get("time") == "0.250"


def test_a_failure_has_its_detail_and_command_and_the_suite_its_versions(written):
    root = written(varied())
    failure = root.find(".//failure")
    assert failure.get("message") == "wrong: output 'sum': 3 of 60 elements differ"
    assert failure.text.splitlines()[1:] == ["worst at [0, 1]", "Repeat: onnxbind test -k test_add_bcast"]
    assert root.find(".//*[@name='test_dft']/skipped").get("message") == "wrong: known failure: precision"
    assert root.find(".//property[@name='onnx']").get("value") == "1.24.0"


def test_namesakes_are_told_apart(written):
    root = written(report(*(case("net", location=f"opset{opset}/net") for opset in (7, 8))))
    assert [each.get("classname") for each in root.iter("testcase")] == [
        "alpha.cases.opset7",
        "alpha.cases.opset8",
    ]


def test_any_text_leaves_the_xml_well_formed(written):
    (only,) = written(hostile()).iter("testcase")
    assert only.get("name").startswith("</script></pre><img")
    assert only.get("name").endswith(r"]]> &amp; \x1b[31m\x00\ud800")


def test_an_empty_run_still_has_a_suite(written):
    (suite,) = written(report(interrupted=True))
    assert suite.get("tests") == "0"
    assert suite.find(".//property[@name='interrupted']") is not None
