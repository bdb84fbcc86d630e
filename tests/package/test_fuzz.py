import pytest

from tools.fuzz import TARGETS, fuzz


@pytest.mark.parametrize("name", TARGETS)
def test_only_our_errors_come_out(name):
    accepted, faults = fuzz(TARGETS[name], 600)
    assert faults == {}
    assert 0 < accepted < 600


def test_a_foreign_error_is_a_fault():
    assert fuzz(TARGETS["type"]._replace(check=lambda text, _: text[5]), 200).faults
