"""Throwaway virtual environments, for the checks that need an empty one."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def create(folder: Path, *requirements: str | Path, python: str = sys.executable) -> Path:
    """Make a venv, give `requirements` to its pip, and return the folder of its programs."""
    subprocess.run([python, "-m", "venv", folder], check=True)
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    subprocess.run([programs / "python", "-m", "pip", "install", "-q", *requirements], check=True)
    return programs
