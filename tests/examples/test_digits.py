"""digits.py loses no training, and the browser example's README does what it says."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

from tests.examples import bundles
from tests.examples.bundles import BROWSER, DIGITS, STATE, change, needs_packages
from tests.paths import ROOT

README = (BROWSER / "README.md").read_text("utf-8")
STEPS = {"optimizer/step": np.array(320)}


@pytest.fixture
def run_digits(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["digits.py", *map(str, arguments)])
        runpy.run_path(str(DIGITS), run_name="__main__")

    return run


def files_in(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_a_second_run_writes_the_same_files(run_digits, tmp_path):
    run_digits(tmp_path)
    before = files_in(tmp_path)
    run_digits(tmp_path)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("name", ["manifest.json", "step.onnx", "eval.onnx", "data.safetensors"])
def test_a_trained_state_stays_while_another_file_is_mended(run_digits, name, tmp_path, capsys):
    run_digits(tmp_path)
    change(tmp_path / STATE, **STEPS)
    before = files_in(tmp_path)
    bundles.damage(tmp_path / name, "halved")
    run_digits(tmp_path)
    assert files_in(tmp_path) == before
    assert "keeps its state of 320 steps" in capsys.readouterr().out


def test_each_damaged_state_is_moved_aside(run_digits, tmp_path, capsys):
    run_digits(tmp_path)
    untrained = (tmp_path / STATE).read_bytes()
    damaged = {}
    for number, how in enumerate(["shortened", "halved"], 1):
        change(tmp_path / STATE, **STEPS)
        bundles.damage(tmp_path / STATE, how)
        aside = tmp_path / f"{STATE}.damaged-{number}"
        damaged[aside] = (tmp_path / STATE).read_bytes()
        run_digits(tmp_path)
        assert f"cannot be read, and is now {aside}" in capsys.readouterr().out
        assert (tmp_path / STATE).read_bytes() == untrained
    assert {path: path.read_bytes() for path in damaged} == damaged


def test_another_networks_training_is_left_alone(run_digits, tmp_path):
    bundles.line(tmp_path)
    change(tmp_path / STATE, **STEPS)
    before = files_in(tmp_path)
    with pytest.raises(SystemExit, match=f"{STATE} holds training that this network cannot take"):
        run_digits(tmp_path)
    assert files_in(tmp_path) == before


def test_a_file_is_no_folder(run_digits, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match="File exists.*notes"):
        run_digits(tmp_path / "notes")


def test_no_folder_gives_the_usage(run_digits, capsys):
    with pytest.raises(SystemExit):
        run_digits()
    assert "usage: digits.py" in capsys.readouterr().err


def blocks(language):
    return re.findall(f"^```{language}\n(.*?)^```", README, re.DOTALL | re.MULTILINE)


def commands():
    return [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]


def test_the_readme_installs_what_its_python_imports():
    (install,) = [words[2:] for words in commands() if words[:2] == ["pip", "install"]]
    assert ".[cpu]" in install
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    installed = {re.match(r"[\w-]+", each)[0] for each in [*dependencies, *install] if each != ".[cpu]"}
    imported = re.findall(r"^(?:from|import) (\w+)", DIGITS.read_text("utf-8") + README, re.MULTILINE)
    needed = {name.replace("sklearn", "scikit-learn") for name in set(imported) - sys.stdlib_module_names}
    assert needed - installed == {"onnxbind", "digits"}


@pytest.mark.slow
@needs_packages
def test_the_readme_can_be_pasted_twice(tmp_path):
    shutil.copytree(
        ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("node_modules", "bundle")
    )
    (tmp_path / "examples" / "browser" / "node_modules").symlink_to(BROWSER / "node_modules")
    for count in (200, 400):
        folder = tmp_path
        for program, *arguments in commands():
            if program == "cd":
                folder = folder / arguments[0]
            elif program == "node":
                subprocess.run([program, *arguments], cwd=folder, check=True, capture_output=True)
            elif program == "python" and arguments[0] != "-m":
                subprocess.run([sys.executable, *arguments], cwd=folder, check=True)
        (code,) = blocks("python")
        printed = subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True)
        assert printed.startswith(f"{count} steps, loss 0.")
        assert (folder / "bundle" / "digits.onnx").exists()
