"""The `onnxbind` command group, and the exit status of each kind of failure."""

import atexit
import gc
import glob
import os
import sys
from importlib import import_module
from typing import Any

import click

from onnxbind import __version__
from onnxbind._util import printable

# Each lives in `_<name>.py` as `command`, and imports what is heavy only when it runs.
_COMMANDS = (
    "test",
    "export",
    "report",
    "inspect",
    "check",
    "run",
    "diff",
    "edit",
    "compare",
    "schema",
    "bind",
    "train",
)


class _Unusable(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(printable(" ".join(line.strip() for line in message.splitlines())))


def _in_one_line(error: click.UsageError) -> _Unusable:
    hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
    return _Unusable(error.format_message() + hint)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"onnxbind.cli._{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            raise _in_one_line(error) from None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if os.name == "nt" and command is not None:
            rest = with_files_expanded(command, rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        from onnxbind.errors import OnnxBindError

        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise _in_one_line(error) from None
        except OnnxBindError as error:
            raise _Unusable(str(error)) from None
        except MemoryError as error:  # A traceback would exit with 1, which stands for findings.
            raise _Unusable(f"out of memory: {error}".removesuffix(": ")) from None
        except BrokenPipeError:
            raise  # click ends quietly when the reader of a pipe has gone.
        except OSError as error:
            named = error.filename is not None and error.strerror
            raise _Unusable(f"{error.filename}: {error.strerror}" if named else str(error)) from None


def with_files_expanded(command: click.Command, words: list[str]) -> list[str]:
    """Expand patterns of file names, which Windows's shell leaves to the program.

    An option's value is spared.
    """
    takes_value = {
        flag
        for each in command.params
        if isinstance(each, click.Option) and not each.is_flag
        for flag in each.opts
    }
    expanded = []
    for before, word in zip(["", *words], words, strict=False):
        is_argument = before not in takes_value and not word.startswith("-")
        matches = sorted(glob.glob(os.path.expanduser(word), recursive=True)) if is_argument else []
        expanded += matches or [word]
    return expanded


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="onnxbind", message="%(prog)s %(version)s")
def app() -> None:
    """The typed boundary between Python and ONNX.

    Exit status: 0 all is well, 1 there are findings, 2 the call or an input is unusable.

    \b
    Example:
      onnxbind test -k test_abs
    """


def main() -> None:
    """Run the command line with `sys.argv`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    atexit.register(gc.freeze)  # Python would search all objects for cycles, just before it ends.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A name must not crash a terminal that cannot show it.
            stream.reconfigure(errors="backslashreplace")
    app(prog_name="onnxbind", windows_expand_args=False)
