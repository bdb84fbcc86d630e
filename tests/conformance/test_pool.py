"""Workers that die or hang. No onnx is imported in them here, so each starts in a moment."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from onnxbind.conformance._pool import Pool
from onnxbind.errors import ExecutionError
from tests.conformance.tiny_cases import has_ended, wait_for

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="watches processes by signal")
START_A_CHILD = "__import__('subprocess').Popen(['sleep', '600']).pid"


@pytest.mark.parametrize("size", [1, 3])
def test_a_lost_worker_costs_its_own_call_alone(size):
    faults = {
        2: partial(os._exit, 0),
        3: partial(sys.exit, 7),
        5: os.abort,
        7: partial(eval, "__import__('re').match('(a+)+$', 'a' * 99 + '!')"),  # Never lets go of the GIL.
    }
    calls = [(number, faults.get(number, partial(pow, number, 2))) for number in range(10)]
    with Pool(os.getpid, size=size) as pool:
        endings = dict(pool.map(calls, timeout=1.5))
    assert {n: ending.value for n, ending in endings.items() if not ending.fault} == {
        n: n * n for n in range(10) if n not in faults
    }
    assert [n for n, ending in endings.items() if ending.timed_out] == [7]
    assert endings[2].fault == "the process exited with status 0"
    assert endings[3].fault == "the process exited with status 7"
    assert sys.platform == "win32" or endings[5].fault == "the process was killed by SIGABRT"


def test_what_a_worker_prints_stays_with_its_call(capfd):
    with Pool(partial(print, "starting")) as pool:
        first = pool.call(partial(os.write, 1, b"to the descriptor\n"), None)
        second = pool.call(partial(exec, "print('last words'); raise SystemExit(1)"), None)
    assert (first.output, second.output) == ("to the descriptor", "last words")
    assert capfd.readouterr() == ("", "")


def test_neither_starting_nor_a_slow_consumer_counts_against_the_timeout():
    with Pool(partial(time.sleep, 1.2)) as pool:
        faults = []
        for _, ending in pool.map([(0, os.getpid), (1, os.getpid)], timeout=1):
            faults.append(ending.fault)
            time.sleep(1.1 if len(faults) == 1 else 0)
    assert faults == ["", ""]


def test_calls_are_read_only_as_workers_come_free():
    read = []
    calls = ((read.append(number), os.getpid) for number in range(10_000))
    with Pool(os.getpid, size=2) as pool:
        next(pool.map(calls, None))
    assert len(read) <= 4


def test_a_worker_that_cannot_start_is_an_error_and_no_endless_loop():
    with Pool(partial(sys.exit, "no licence")) as pool, pytest.raises(ExecutionError, match="no licence"):
        pool.call(os.getpid, None)


@posix_only
@pytest.mark.parametrize("last_call", [os.getpid, os.abort, partial(time.sleep, 600)])
def test_children_and_temporary_files_go_with_their_worker(last_call):
    with Pool(os.getpid) as pool:
        child = pool.call(partial(eval, START_A_CHILD), None).value
        folder = Path(pool.call(tempfile.mkdtemp, None).value)
        assert folder.exists()
        assert not has_ended(child)
        pool.call(last_call, timeout=0.3)
    wait_for(lambda: has_ended(child) and has_ended(pool.greeting))
    assert not folder.exists()


@posix_only
def test_a_busy_worker_and_its_children_follow_a_parent_that_is_killed(tmp_path):
    script = f"""
import os, time
from functools import partial
from onnxbind.conformance._pool import Pool
pool = Pool(os.getpid)
child = pool.call(partial(eval, {START_A_CHILD!r}), None).value
for _ in pool.map([(0, os.getpid), (1, partial(time.sleep, 600))], None):
    print(pool.greeting, child, flush=True)
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as parent:
        worker, child = map(int, parent.stdout.readline().split())
        parent.kill()
    wait_for(lambda: has_ended(worker) and has_ended(child))
