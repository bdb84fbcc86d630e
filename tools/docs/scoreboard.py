"""Runs four backends on a group of suites, and writes that group's tables in docs/scoreboard.md.

    python tools/docs/scoreboard.py build/scoreboard official    # node and containers
    python tools/docs/scoreboard.py build/scoreboard variants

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
GROUPS = {
    "official": ["--suite", "node", "--suite", "containers"],
    "variants": ["--suite", "variants", "--shard", "1/19"],
}
PAGE = Path(__file__).parents[2] / "docs" / "scoreboard.md"
ONNXBIND = [sys.executable, "-m", "onnxbind"]


def report_of(backend: str, group: str, folder: Path) -> Report:
    path = folder / f"{backend}.json"
    if not path.exists():
        command = [*ONNXBIND, "test", *GROUPS[group], "--backend", backend, "--json", path]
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
    for suite in dict.fromkeys(case.suite for case in reports[0].cases):
        counts = [Counter(case.outcome for case in report.cases if case.suite == suite) for report in reports]
        outcomes = [outcome for outcome in Outcome if outcome is not Outcome.SKIPPED]
        yield f"\n## `{suite}`: {counts[0].total()} cases\n"
        yield row("Backend", "Version", "Pass rate", *(f"`{outcome}`" for outcome in outcomes))
        yield row("---", "---", *["---:"] * (len(outcomes) + 1))
        for report, count in zip(reports, counts, strict=True):
            rate = f"{count[Outcome.PASSED] / count.total():.1%}"
            yield row(report.backend, report.backend_version, rate, *(count[outcome] for outcome in outcomes))


def main(folder: Path, group: str) -> None:
    reports = [report_of(backend, group, folder) for backend in BACKENDS]
    text = "\n".join(tables(reports))
    marked = re.compile(rf"(?<=<!-- {group} -->\n).*(?=<!-- end of {group} -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda _: f"{text}\n", PAGE.read_text("utf-8")), "utf-8")
    paths = [folder / f"{backend}.json" for backend in BACKENDS]
    subprocess.run([*ONNXBIND, "report", *paths, "--html", folder / "index.html"], stdout=subprocess.DEVNULL)
    print(text)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[2] not in GROUPS:
        sys.exit(__doc__)
    main(Path(sys.argv[1], sys.argv[2]), sys.argv[2])
