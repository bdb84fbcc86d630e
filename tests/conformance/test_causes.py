"""From a failure to its cause, and faults that leave a right answer."""

import subprocess
import sys

import pytest

from onnxbind.conformance import Outcome, Selection, Settings, run
from tests.conformance.tiny_cases import BACKENDS, judged, save_negation


@pytest.fixture
def negation(tmp_path):
    return save_negation(tmp_path / "test_neg")


@pytest.mark.parametrize(("backend", "cause"), [("WritesToItsInput", "input 'x'"), ("Remembers", "stale")])
def test_a_right_answer_by_wrong_means_does_not_pass(negation, backend, cause):
    outcome, detail = judged(negation, backend=f"{BACKENDS}:{backend}")
    assert outcome is Outcome.WRONG
    assert cause in detail


def test_an_explanation_has_the_node_and_the_values(negation):
    _, detail = judged(negation, backend=f"{BACKENDS}:Drifts", explain=True)
    assert all(part in detail for part in ("Neg", "input x", "actual y", "expected y", "-6.06"))


def test_an_exception_keeps_its_traceback(negation):
    _, detail = judged(negation, backend=f"{BACKENDS}:Raises")
    assert "faulty_backends.py" in detail
    assert "in _raise" in detail


def test_a_crash_that_an_earlier_case_caused_is_not_blamed_on_the_later(tmp_path):
    save_negation(tmp_path / "test_a")
    save_negation(tmp_path / "test_b")
    report = run(Selection(paths=[tmp_path]), Settings(backend=f"{BACKENDS}:DamagesTheNextCase", jobs=1))
    assert [case.outcome for case in report.cases] == [Outcome.PASSED] * 2
    assert "after test_a" in report.cases[1].detail


def test_the_debugger_stops_in_the_backend(negation):
    command = [sys.executable, "-m", "onnxbind", "test", negation, "--backend", f"{BACKENDS}:Raises", "--pdb"]
    done = subprocess.run(command, input="p error.args\nc\n", capture_output=True, text=True)
    assert "('the kernel failed',)" in done.stdout
