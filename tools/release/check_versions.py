"""Run the tests on each supported Python, and on the lowest versions that pyproject.toml declares.

Arguments choose among `3.11`, `3.12`, `3.13`, `3.14` and `lowest`. Each `python3.X` must be on the PATH.
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from environments import ROOT, create

PYTHONS = ("3.11", "3.12", "3.13", "3.14")


def lowest_versions() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    return [line.replace(">=", "==") for line in project["dependencies"] + extras["cpu"] + extras["test"]]


def passes(choice: str) -> bool:
    versions = lowest_versions() if choice == "lowest" else ["-c", ROOT / "constraints.txt"]
    python = f"python{PYTHONS[0] if choice == 'lowest' else choice}"
    with tempfile.TemporaryDirectory() as scratch:
        programs = create(Path(scratch), *versions, "-e", f"{ROOT}[cpu,test]", python=python)
        return (
            subprocess.run([programs / "python", "-m", "pytest", "-q", "-n", "auto"], cwd=ROOT).returncode
            == 0
        )


if __name__ == "__main__":
    results = {choice: passes(choice) for choice in sys.argv[1:] or (*PYTHONS, "lowest")}
    for choice, passed in results.items():
        print(f"{choice}: {'passed' if passed else 'FAILED'}")
    sys.exit(not all(results.values()))
