"""Worker sessions without their processes, each of which takes a second to start.

A folder of tests imports both fixtures in its conftest.py. A test of a crash, of a hang or of a whole
command asks for `real_workers`.
"""

import pickle

import pytest

from onnxbind.workers import Ending, Pool, _session


class InProcessPool:
    """A `Pool` that does its tasks here. Tasks and results are still pickled, so neither is shared."""

    def __init__(self, setup):
        self._setup = setup
        self._greeting = None

    def start(self):
        pass

    def close(self):
        _session._loaded.clear()  # A worker's session ends with it, and the pools of one job close together.

    def wait_until_started(self):
        if self._greeting is None:
            self._greeting = _done(self._setup)
        return self._greeting

    def call(self, task, timeout):
        self.wait_until_started()
        return Ending(_done(task))


def _done(task):
    return _copied(_copied(task)())


def _copied(item):
    return pickle.loads(pickle.dumps(item))


@pytest.fixture(scope="module", autouse=True)
def workers_in_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_session, "Pool", InProcessPool)
        yield


@pytest.fixture
def real_workers(monkeypatch):
    monkeypatch.setattr(_session, "Pool", Pool)
