"""What a release offers stays on offer. Add a line to public-api.txt for what is new; never take one away."""

import inspect
import subprocess
import sys

import click
import pytest

import onnxbind
from onnxbind.cli._app import app
from tests.paths import DATA
from tools.docs.api_reference import (
    HANDED_OUT,
    MEMBERS_FOR_USERS,
    MODULES,
    RESULTS,
    fields,
    members,
    public_names,
)

COMMANDS = {name: app.get_command(None, name) for name in app.list_commands(None)}


def surface():
    yield from (f"onnxbind.{name}" for name in onnxbind.__all__)
    for module in MODULES:
        for form, item in public_names(module):
            yield f"onnxbind.{module}.{form}"
            if isinstance(item, type):
                parts = [*fields(item), *(member for member, _ in members(item))]
                yield from (f"onnxbind.{module}.{item.__name__}.{part}" for part in parts)
    for name, command in COMMANDS.items():
        for parameter in command.params:
            spelled = " ".join(parameter.opts + parameter.secondary_opts)
            yield f"onnxbind {name} {spelled if isinstance(parameter, click.Option) else spelled.upper()}"


def test_the_public_api_is_the_pinned_one():
    assert list(surface()) == (DATA / "public-api.txt").read_text("utf-8").splitlines()


@pytest.mark.parametrize("module", MODULES)
def test_public_names_are_documented(module):
    assert [form for form, item in public_names(module) if not inspect.getdoc(item)] == []


def test_the_reference_names_only_classes_that_are_public():
    public = {form.partition("(")[0] for module in MODULES for form, _ in public_names(module)}
    assert (HANDED_OUT | RESULTS | MEMBERS_FOR_USERS.keys()) - public == set()


@pytest.mark.parametrize("module", MODULES)
def test_public_methods_are_documented(module):
    classes = [item for _, item in public_names(module) if isinstance(item, type)]
    assert [form for cls in classes for form, member in members(cls) if not inspect.getdoc(member)] == []


@pytest.mark.parametrize("name", ["FlowerClient", "client_app"])
def test_a_flower_client_names_the_extra_that_it_needs(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr", None)
    with pytest.raises(onnxbind.UnsupportedError, match=r"onnxbind\[federated\]"):
        getattr(onnxbind.federated, name)("artifacts", dict)


def test_the_top_level_names_resolve():
    assert [getattr(onnxbind, name).__name__ for name in onnxbind.__all__] == onnxbind.__all__
    with pytest.raises(AttributeError, match="Sesion"):
        onnxbind.Sesion  # noqa: B018


def loaded_by(code):
    program = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in result.stderr.split()}


def test_importing_and_help_load_nothing_heavy():
    heavy = {"numpy", "onnx", "onnxruntime", "ml_dtypes", "rich"}
    assert loaded_by("import onnxbind").isdisjoint({*heavy, "click"})
    assert loaded_by("from onnxbind.cli import main; sys.argv[1:] = ['--help']; main()").isdisjoint(heavy)


def test_values_load_no_runtime_and_no_optional_package():
    code = "import onnxbind as ob; ob.values.dumps(ob.values.coerce([1], ob.typeinfo.parse('float[]')))"
    assert loaded_by(code).isdisjoint({"onnxruntime", "pandas", "scipy", "torch", "pyarrow", "click", "rich"})


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example(cli, name):
    assert f"onnxbind {name} " in cli(name, "--help").stdout.partition("Example")[2]


def test_version(cli):
    assert cli("--version").stdout == f"onnxbind {onnxbind.__version__}\n"
