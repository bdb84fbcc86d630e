"""The two ways in which a file reaches a model, with one interface: whole, and in batches."""

import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest

from onnxbind import Session
from onnxbind.graphs import state_constraints
from onnxbind.testdata_loader import read_feeds
from onnxbind.typeinfo import Constraints
from tests.notation import signature
from tests.sessions.models import model, passing_through, session


@cache
def echo(declared):
    """A session whose outputs are its inputs, which are written as in the manual."""
    types = {name: str(info) for name, info in signature(declared).inputs.items()}
    return Session(passing_through(**types), threads=1)


def constrained(graph, **constraints):
    stated = model(graph)
    state_constraints(stated, Constraints(**constraints))
    return session(stated)


@contextmanager
def in_small_blocks(size, opening_rows=1000):
    """Files are read `size` bytes at a time, and their layout is found on so many rows."""
    with (
        mock.patch("onnxbind.tables._source._CHUNK", max(size, 8)),
        mock.patch("onnxbind.tables._csv._blocks._BLOCK", size),
        mock.patch("onnxbind.tables._csv._layout._STEP", size),
        mock.patch("onnxbind.tables._csv._layout._OPENING_ROWS", opening_rows),
    ):
        yield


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
