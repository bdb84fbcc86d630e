"""The versions of installed packages, found without importing them."""

import platform
import re
from functools import cache
from importlib import metadata

from onnxbind import __version__
from onnxbind.conformance._reports import Report
from onnxbind.errors import FormatError

# Expected values depend on these: ml_dtypes 0.7 changed casts to int4, and Pillow encodes the test images.
DATA_PACKAGES = ("onnx", "numpy", "ml_dtypes", "pillow")

# Distributions that install the same module under another name.
_BUILDS = ("", "-weekly", "-gpu", "-directml", "-openvino", "-qnn")
_CLAUSE = re.compile(r"\s*(<=|>=|==|!=|<|>|)\s*([0-9]{1,9}(?:\.[0-9]{1,9})*)\s*")
_ACCEPTED_ORDERS = {"<": {-1}, "<=": {-1, 0}, "": {0}, "==": {0}, "!=": {-1, 1}, ">=": {0, 1}, ">": {1}}


@cache
def installed_version(package: str) -> str | None:
    for build in _BUILDS:
        try:
            return metadata.version(package + build)
        except metadata.PackageNotFoundError:
            continue
    return None


def data_versions() -> dict[str, str]:
    """The versions that decide what the generated cases hold."""
    return {package: version for package in DATA_PACKAGES if (version := installed_version(package))}


def report_versions() -> dict[str, str]:
    return {"onnxbind": __version__, **data_versions(), "python": platform.python_version()}


def recorded_versions(report: Report) -> dict[str, str]:
    """The versions that a list of known failures is true for."""
    data = {package: report.versions[package] for package in DATA_PACKAGES if package in report.versions}
    return {"backend": f"{report.backend} {report.backend_version}".strip(), **data}


def satisfies(version: str | None, requirement: str) -> bool:
    """Whether `version` meets `"present"`, `"absent"` or clauses such as `">=1.22, <1.24"`.

    Only as many parts are compared as a clause gives, so 1.24.1 is `"1.24"`.
    """
    if requirement in ("present", "absent"):
        return (version is None) == (requirement == "absent")
    numbers = [int(part) for part in re.findall(r"[0-9]+", version or "")]
    met = version is not None
    for text in requirement.split(","):
        if not (clause := _CLAUSE.fullmatch(text)):
            raise FormatError(f'{requirement!r} is not "present", "absent" or a range like ">=1.22, <1.24"')
        bound = [int(part) for part in clause[2].split(".")]
        head = (numbers + [0] * len(bound))[: len(bound)]
        met &= (head > bound) - (head < bound) in _ACCEPTED_ORDERS[clause[1]]
    return met
