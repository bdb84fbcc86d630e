from ._files import open_known_failures as open_known_failures
from ._files import read_rules as read_rules
from ._rules import KnownFailures as KnownFailures
