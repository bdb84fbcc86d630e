"""Runs four backends on the node and containers suites, and writes the tables of docs/scoreboard.md.

    python tools/scoreboard.py build/scoreboard

A backend whose JSON report is already in the folder is not run again. It needs the `cpu`, `openvino` and
`tract` extras, and takes several minutes. The folder also gets an HTML page with all four side by side.
"""

import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from onnxbind.conformance import Outcome, Report

BACKENDS = ("onnxruntime", "reference", "openvino", "tract")
SUITES = ("node", "containers")
PAGE = Path(__file__).parent.parent / "docs" / "scoreboard.md"
ONNXBIND = [sys.executable, "-m", "onnxbind"]


def report_of(backend: str, folder: Path) -> Report:
    path = folder / f"{backend}.json"
    if not path.exists():
        suites = [word for suite in SUITES for word in ("--suite", suite)]
        command = [*ONNXBIND, "test", *suites, "--backend", backend, "--json", path]
        # tract would otherwise spend most of its time making a backtrace for each model that it declines.
        subprocess.run(command, stdout=subprocess.DEVNULL, env=os.environ | {"RUST_BACKTRACE": "0"})
    if not path.exists() or (report := Report.load(path)).interrupted:
        sys.exit(f"{backend} has no whole report in {folder}")
    return report


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def tables(reports: list[Report]) -> Iterator[str]:
    if any(report.versions != reports[0].versions for report in reports):
        sys.exit("the reports were made with different versions; remove them and run again")
    versions = ", ".join(f"{package} {version}" for package, version in reports[0].versions.items())
    yield f"Measured with {versions}."
    for suite in SUITES:
        counts = [Counter(case.outcome for case in report.cases if case.suite == suite) for report in reports]
        outcomes = [outcome for outcome in Outcome if outcome is not Outcome.SKIPPED]
        yield f"\n## `{suite}`: {counts[0].total()} cases\n"
        yield row("Backend", "Version", "Pass rate", *(f"`{outcome}`" for outcome in outcomes))
        yield row("---", "---", *["---:"] * (len(outcomes) + 1))
        for report, count in zip(reports, counts, strict=True):
            rate = f"{count[Outcome.PASSED] / count.total():.1%}"
            yield row(report.backend, report.backend_version, rate, *(count[outcome] for outcome in outcomes))
    yield "\n## Cases that end the process\n"
    yield row("Backend", "Case", "Cause")
    yield row("---", "---", "---")
    for report in reports:
        for case in report.cases:
            if case.outcome is Outcome.CRASHED:
                yield row(report.backend, f"`{case.name}`", case.detail.partition("\n")[0])


def main(folder: Path) -> None:
    reports = [report_of(backend, folder) for backend in BACKENDS]
    text = "\n".join(tables(reports))
    marked = re.compile(r"(?<=<!-- tables -->\n).*(?=<!-- end of tables -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda _: f"{text}\n", PAGE.read_text("utf-8")), "utf-8")
    paths = [folder / f"{backend}.json" for backend in BACKENDS]
    subprocess.run([*ONNXBIND, "report", *paths, "--html", folder / "index.html"], stdout=subprocess.DEVNULL)
    print(text)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
