"""Install the wheel, the sdist and the git URL into empty venvs, and run `onnxbind test` from each.

Each runs outside the checkout: first without the `cpu` extra, on the reference evaluator, then with it.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from environments import ROOT, create


def check(programs: Path, folder: Path, backend: str) -> None:
    command = [
        programs / "onnxbind",
        "test",
        "-k",
        "test_add*",
        "-k",
        "test_sequence_insert*",
        "--json",
        "report.json",
    ]
    environment = os.environ | {"ONNXBIND_CACHE_DIR": str(folder / "cache")}
    subprocess.run([*command, "--html", "report.html"], cwd=folder, env=environment, check=True)
    used = json.loads((folder / "report.json").read_bytes())["backend"]["name"]
    if used != backend:
        raise SystemExit(f"the default backend was {used}, not {backend}")


def main(scratch: Path) -> None:
    subprocess.run(
        [create(scratch / "build", "build") / "python", "-m", "build", "-o", scratch, ROOT], check=True
    )
    repository = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # Older pips insist on a host.
    urls = [next(scratch.glob(pattern)).as_uri() for pattern in ("*.whl", "*.tar.gz")] + [repository]
    for index, url in enumerate(urls):
        folder = scratch / str(index)
        for extra, backend in (("", "reference"), ("[cpu]", "onnxruntime")):
            check(create(folder / "venv", f"onnxbind{extra} @ {url}"), folder, backend)
            print(f"onnxbind{extra} from {url}: passed on {backend}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
