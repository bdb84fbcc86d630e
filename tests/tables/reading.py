"""The two ways in which a file reaches a model, with one interface: whole, and in batches."""

import warnings
from functools import cache

import pytest

from onnxbind import Session
from onnxbind.testdata_loader import read_feeds
from tests.notation import signature
from tests.sessions.models import passing_through


@cache
def echo(declared):
    """A session whose outputs are its inputs, which are written as in the manual."""
    types = {name: str(info) for name, info in signature(declared).inputs.items()}
    return Session(passing_through(**types), threads=1)


def whole(path, declared, **choices):
    feeds = read_feeds(path, signature(declared), **choices)
    return {name: value.tolist() for name, value in feeds.items()}


def in_batches(table, declared, **choices):
    return echo(declared).run_table(table, **choices).read_all().to_pydict()


both_ways = pytest.mark.parametrize("read", [whole, in_batches])


def with_notes(read, path, declared, **choices):
    """The values, and each warning without the file's name, with which it must start."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        values = read(path, declared, **choices)
    notes = [str(warning.message) for warning in caught]
    assert all(note.startswith(f"{path}: ") for note in notes)
    return values, [note.removeprefix(f"{path}: ") for note in notes]
