"""The manual, as a reader meets it: each page's examples pasted in order at the root of a clone."""

import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import click
import pytest

from onnxbind.cli._app import app
from tests.paths import ROOT
from tools.docs import api_reference

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("examples/*/README.md"))]
GUIDE = ROOT / "docs" / "other-languages.md"  # tests/bindings/test_guide.py runs it with its other tools.
CLONED = ("tests/data", "examples", "known-failures")
FILE_COMMANDS = ("mkdir", "cp", "rm")
SETUP_COMMANDS = ("pip", "python")


class Block(NamedTuple):
    language: str
    text: str
    is_slow: bool
    needs_shell: bool = False


def blocks(page):
    fence = r"^(?:<!-- (slow|shell) -->\n)?```(\w*)\n(.*?)^```"
    found = re.findall(fence, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [Block(language, text, mark == "slow", mark == "shell") for mark, language, text in found]


def lines_of(block):
    return block.text.replace("\\\n", " ").splitlines()


def is_pattern(words):
    """Whether a command has a word such as MODEL, which stands for a file of the reader's."""
    return any(re.fullmatch(r"[A-Z][A-Z_]{2,}", word) for word in words)


def flags_of(name):
    context = click.Context(app, help_option_names=["-h", "--help"])
    options = app.get_command(context, name).get_params(context)
    return {flag for option in options for flag in [*option.opts, *option.secondary_opts]}


def paste_python(block, namespace, capsys):
    if "onnxbind.federated" in block.text and importlib.util.find_spec("flwr") is None:
        return  # Flower has an environment of its own, in which `make test-federated` runs this block.
    exec(compile(block.text, "<example>", "exec", dont_inherit=True), namespace)
    printed = capsys.readouterr().out
    for promised in re.findall(r"^\s*# -> (.*)$", block.text, re.MULTILINE):
        assert promised in printed


def paste_command(line, cli):
    command, _, target = line.partition(" > ")
    program, *arguments = shlex.split(command, comments=True)
    if program in SETUP_COMMANDS:
        return
    if program in FILE_COMMANDS:
        subprocess.run([program, *arguments], check=True)
        return
    assert program == "onnxbind", f"the tests cannot run: {line}"
    if is_pattern(arguments):
        return
    result = cli(*arguments)
    status = 1 if line.endswith("# exits with 1") else 0
    assert result.exit_code == status, f"{line}\n{result.output}"
    if target:
        Path(target).write_text(result.stdout, "utf-8")


@pytest.fixture
def paste(tmp_path, monkeypatch, capsys, cli):
    """Runs blocks in a folder that has only what a clone has."""
    for folder in CLONED:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("node_modules"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(examples):
        namespace = {"__name__": "__main__"}
        for block in examples:
            importlib.invalidate_caches()
            if block.language == "python":
                paste_python(block, namespace, capsys)
            if block.language == "sh" and not block.needs_shell:
                for line in lines_of(block):
                    paste_command(line, cli)

    yield run
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


WITH_EXAMPLES = [page for page in MANUAL if any(block.language in ("python", "sh") for block in blocks(page))]


@each(WITH_EXAMPLES)
def test_quick_examples_do_what_they_say(page, paste):
    paste([block for block in blocks(page) if not block.is_slow])


@pytest.mark.slow
@each(WITH_EXAMPLES)
def test_all_examples_can_be_pasted_twice(page, paste):
    paste(blocks(page))
    paste(blocks(page))


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("python", "open('models/sklearn_text_pipeline/model.onnx')", FileNotFoundError),
        ("python", "print(1)\n# -> 2", AssertionError),
        ("sh", "onnxbind inspect model.onnx", AssertionError),
        ("sh", "onnxbind inspect tests/data/digits-untrained.onnx    # exits with 1", AssertionError),
        ("sh", "cat tests/data/public-api.txt", AssertionError),
    ],
)
def test_a_broken_example_is_caught(paste, language, text, error):
    with pytest.raises(error):
        paste([Block(language, text, is_slow=False)])


@each(PAGES)
def test_no_code_is_fenced_out_of_the_tests(page):
    languages = {"shell" if block.needs_shell else block.language for block in blocks(page)}
    if page == GUIDE:
        languages -= {"shell", "ts", "cpp"}
    assert languages <= {"python", "sh", "text", "json", "toml", "pycon"}


@each(PAGES)
def test_commands_have_the_flags_that_are_shown(page):
    lines = [line for block in blocks(page) if block.language == "sh" for line in lines_of(block)]
    lines += re.findall(r"`([^`\n]+)`", page.read_text("utf-8"))
    for line in lines:
        command = re.match(r"onnxbind ([a-z]+) ", line)
        if command:
            assert set(re.findall(r" (--[a-z-]+)", line)) <= flags_of(command[1]), line


def without_code_blocks(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the headings of a page."""
    headings = re.findall(r"^#+ (.*)$", without_code_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_lead_somewhere(page):
    text = re.sub(r"`[^`\n]*`", "code", without_code_blocks(page))
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            assert anchor in anchors(target), link


def test_pages_that_the_code_names_exist():
    files = [file for folder in ("src", "tests", "tools") for file in ROOT.glob(f"{folder}/**/*.py")]
    for file in [*files, *ROOT.glob("examples/*.py"), *ROOT.glob("known-failures/*")]:
        for name in re.findall(r"\bdocs/[\w-]+\.md", file.read_text("utf-8")):
            assert (ROOT / name).exists(), file


def test_files_that_the_architecture_page_names_exist():
    text = (ROOT / "docs/architecture.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text)
    assert "typeinfo/_elements.py" in paths
    for path in paths:
        if "NAME" not in path:
            assert (ROOT / path).exists() or (ROOT / "src/onnxbind" / path).exists(), path


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="inherited docstrings differ between Pythons")
def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), "run `make docs`"
