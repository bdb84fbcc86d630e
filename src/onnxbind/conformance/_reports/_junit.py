"""A report as JUnit XML, which CI systems show."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from onnxbind._util import StrPath, atomic_write, printable, shortened
from onnxbind.conformance._reports._report import CaseResult, Outcome, Report
from onnxbind.conformance._reports._runs import loaded_reports


def write_junit(report: Report | StrPath, path: StrPath) -> None:
    """Write a report, or the one in a file, as JUnit XML, with one `testsuite` for each suite.

    A known failure is `skipped`, so that it fails no job.
    """
    [report] = loaded_reports([report], path)
    suites: dict[str, list[CaseResult]] = {}
    for case in report.cases:
        suites.setdefault(case.suite or "cases", []).append(case)
    root = Element("testsuites", _counts(f"onnxbind on {report.backend}", report.cases))
    del root.attrib["skipped"]  # Jenkins's schema allows it only on a suite.
    for name, cases in (suites or {"cases": []}).items():
        suite = SubElement(root, "testsuite", _counts(name, cases))
        properties = SubElement(suite, "properties")
        for key, value in _properties(report).items():
            SubElement(properties, "property", name=printable(key), value=printable(value))
        suite.extend(_testcase(case, f"{report.backend}.{name}") for case in cases)
    indent(root)
    with atomic_write(path) as file:
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
        file.write(b"\n")


def _tag(case: CaseResult) -> str | None:
    if case.outcome is Outcome.PASSED:
        return None
    if not case.is_finding:
        return "skipped"
    return "failure" if case.outcome is Outcome.WRONG else "error"


def _counts(name: str, cases: Sequence[CaseResult]) -> dict[str, str]:
    tags = [_tag(case) for case in cases]
    return {
        "name": printable(name),
        "tests": str(len(cases)),
        "failures": str(tags.count("failure")),
        "errors": str(tags.count("error")),
        "skipped": str(tags.count("skipped")),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }


def _properties(report: Report) -> dict[str, str]:
    properties = {"backend": report.backend, "backend_version": report.backend_version}
    properties |= {"session": report.session, **report.versions}
    if report.shard:
        properties["shard"] = "{}/{}".format(*report.shard)
    if report.interrupted:
        properties["interrupted"] = "true"
    return properties


def _testcase(case: CaseResult, group: str) -> Element:
    # CI systems key their history on classname and name, so namesakes need their folders in it.
    folders = case.location.removesuffix(case.name).strip("/").replace("/", ".")
    classname = f"{group}.{folders}" if folders else group
    # printable also escapes the characters that XML 1.0 cannot hold in any form.
    element = Element(
        "testcase", classname=printable(classname), name=printable(case.name), time=f"{case.seconds:.3f}"
    )
    lines = [case.detail]
    if case.surprise is not None:
        lines.append(f"Listed as a known failure: {case.surprise}")
    if case.repeat:
        lines.append(f"Repeat: {case.repeat}")
    text = printable("\n".join(filter(None, lines)), keep_lines=True)
    if (tag := _tag(case)) is not None:
        cause = case.detail.partition("\n")[0] if case.known is None else f"known failure: {case.known}"
        message = shortened(printable(f"{case.outcome}: {cause}" if cause else case.outcome), 300)
        SubElement(element, tag, type=case.outcome.value, message=message).text = text
    elif text:
        SubElement(element, "system-out").text = text
    return element
