"""Worker sessions without their processes, each of which takes a second to start.

A folder of tests imports both fixtures in its conftest.py. A test of a crash, of a hang or of a whole
command asks for `real_workers`.
"""

import pickle
import threading

import pytest

from onnxbind.comparing import _sides
from onnxbind.workers import Ending, Pool, _session

_USERS = (_session, _sides)


class InProcessPool:
    """A `Pool` that makes its calls here. Calls and results are still pickled, so neither is shared."""

    _turn = threading.Lock()

    def __init__(self, setup, **_):
        self._setup = setup
        self._greeting = []
        self._loaded = []

    def start(self):
        pass

    def close(self):
        self._loaded.clear()

    def wait_until_started(self):
        if not self._greeting:
            self._greeting.append(self._made(self._setup))
        return self._greeting[0]

    def call(self, call, timeout):
        self.wait_until_started()
        return Ending(self._made(call))

    def _made(self, call):
        # A worker keeps its session in a global, of which each pool must see its own.
        with self._turn:
            _session._loaded = self._loaded
            return _copied(_copied(call)())


def _copied(item):
    return pickle.loads(pickle.dumps(item))


@pytest.fixture(scope="module", autouse=True)
def workers_in_process():
    with pytest.MonkeyPatch.context() as patch:
        for module in _USERS:
            patch.setattr(module, "Pool", InProcessPool)
        yield


@pytest.fixture
def real_workers(monkeypatch):
    for module in _USERS:
        monkeypatch.setattr(module, "Pool", Pool)
