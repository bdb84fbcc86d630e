import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.paths import EXPORTED_MODELS, ROOT
from tools.docs import api_reference

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    shutil.copytree(EXPORTED_MODELS, tmp_path / "models")
    shutil.copytree(EXPORTED_MODELS, tmp_path / EXPORTED_MODELS.relative_to(ROOT))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ONNXBIND_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run_and_print_what_they_say(page, workspace, capsys):
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
        printed = capsys.readouterr().out
        for promised in re.findall(r"^\s*# -> (.*)$", block, re.MULTILINE):
            assert promised in printed


@pytest.mark.parametrize("page", ["README.md", "docs/shipping.md", "docs/compare.md"])
def test_commands_end_as_the_page_says(page, workspace, cli):
    lines = [line for block in blocks(ROOT / page, "sh") for line in block.splitlines()]
    commands = [line for line in lines if line.startswith("onnxbind ")]
    assert commands
    for line in commands:
        command, _, target = line.partition(" > ")
        result = cli(*shlex.split(command, comments=True)[1:])
        assert result.exit_code == line.endswith("# exits with 1"), result.output
        if target:
            Path(target).write_text(result.stdout)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "code", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="inherited docstrings differ between Pythons")
def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), "run `make docs`"
