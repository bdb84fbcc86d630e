from ._files import is_jsonc as is_jsonc
from ._files import read_rules as read_rules
from ._rules import KnownFailures as KnownFailures
from ._update import KnownFailuresEditor as KnownFailuresEditor
