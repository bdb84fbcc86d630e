"""Workers that die or hang. No onnx is imported in them here, so each starts in a moment."""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from onnxbind import limits
from onnxbind.errors import ExecutionError
from onnxbind.workers._pool import Pool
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


def test_calls_sent_early_keep_their_own_output_and_survive_the_one_before_them():
    scripts = [f"print({number})" + "; raise SystemExit" * (number == 5) for number in range(12)]
    with Pool(os.getpid) as pool:
        endings = dict(pool.map(enumerate(partial(exec, script) for script in scripts), None))
    assert {number: ending.output for number, ending in endings.items()} == {n: str(n) for n in range(12)}
    assert [number for number, ending in endings.items() if ending.fault] == [5]


def test_a_large_call_does_not_block_behind_one_that_hangs():
    calls = [os.getpid, partial(time.sleep, 600), partial(len, b"x" * 1_000_000)]
    with Pool(os.getpid) as pool:
        endings = dict(pool.map(enumerate(calls), timeout=1))
    assert (endings[1].timed_out, endings[2].value) == (True, 1_000_000)


@posix_only
def test_a_crash_is_seen_though_a_forked_child_holds_the_pipe():
    with Pool(os.getpid) as pool:
        ending = pool.call(
            partial(exec, "import os, time; os._exit(3) if os.fork() else time.sleep(600)"), 60
        )
    assert ending.fault == "the process exited with status 3"


def test_only_its_own_time_counts_against_a_call():
    def slowly_listed():
        yield from enumerate([os.getpid] * 2)
        time.sleep(1.1)
        yield 2, partial(time.sleep, 0.2)

    with Pool(partial(time.sleep, 1.1)) as pool:
        assert [ending.fault for _, ending in pool.map(slowly_listed(), timeout=1)] == [""] * 3


@posix_only
def test_a_worker_that_dies_while_idle_costs_no_call():
    with Pool(os.getpid, size=2) as pool:
        both = dict(pool.map(enumerate([os.getpid] * 2), None))
        os.kill(both[1].value, signal.SIGKILL)
        assert pool.call(partial(time.sleep, 0.3), None).fault == ""


def test_an_idle_worker_may_clean_up_before_it_goes(tmp_path):
    with Pool(os.getpid) as pool:
        pool.call(partial(atexit.register, os.mkdir, str(tmp_path / "farewell")), None)
    assert (tmp_path / "farewell").exists()


def test_workers_have_the_limits_of_their_parent():
    with limits.override(rank=5) as chosen, Pool(limits.current) as pool:
        assert pool.wait_until_started() == chosen


def test_calls_are_read_only_as_workers_come_free():
    read = []
    calls = ((read.append(number), os.getpid) for number in range(10_000))
    with Pool(os.getpid, size=2) as pool:
        next(pool.map(calls, None))
    assert len(read) < 10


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
from onnxbind import limits
from onnxbind.workers import Pool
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
