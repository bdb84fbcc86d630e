"""Known-failures files: reading, applying and updating them."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from onnxbind._util import StrPath
from onnxbind.conformance._known._files import is_jsonc, read_rules
from onnxbind.conformance._known._rules import KnownFailures
from onnxbind.conformance._selection import texts
from onnxbind.errors import Problem, ValidationError

if TYPE_CHECKING:
    from onnxbind.conformance._known._update import KnownFailuresEditor

__all__ = ["KnownFailures", "open_known_failures", "read_rules"]


def open_known_failures(
    paths: StrPath | Iterable[StrPath], providers: Collection[str], *, update: bool
) -> tuple[KnownFailures, "KnownFailuresEditor | None"]:
    """The rules of the files. With `update`, also an editor of the first TOML file, which need not exist."""
    files = texts(paths)
    if not update:
        return KnownFailures(read_rules(file, providers) for file in files), None
    from onnxbind.conformance._known._update import KnownFailuresEditor

    target = next((file for file in files if not is_jsonc(file)), None)
    if target is None:
        note = "--update-known-failures needs --known-failures with one"
        raise ValidationError(Problem("known failures", "a TOML file", "none", note))
    editor = KnownFailuresEditor(Path(target))
    rules = (editor.rules if file == target else read_rules(file, providers) for file in files)
    return KnownFailures(rules), editor
