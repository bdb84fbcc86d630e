"""What a stream reads from its session's model: the graph, the defaults, and parts that it can run."""

import weakref
from contextlib import closing
from typing import Any

from onnxbind._protos import GraphProto
from onnxbind.graphs import StateAxes, outline, prune
from onnxbind.sessions._call import Call
from onnxbind.sessions._engines import Engines

_GRAPHS: weakref.WeakKeyDictionary[Engines, StateAxes] = weakref.WeakKeyDictionary()
_DEFAULTS: weakref.WeakKeyDictionary[Engines, dict[str, Any]] = weakref.WeakKeyDictionary()


def graph_of(engines: Engines) -> StateAxes:
    """What a session's graph says about its inputs. It is read once, as a service opens many streams."""
    if engines not in _GRAPHS:
        stored = engines.loaded()[0]
        graph = GraphProto() if stored.is_ort_format else outline(stored.parse())
        _GRAPHS[engines] = StateAxes(graph, engines.signature.inputs | engines.signature.overridable)
    return _GRAPHS[engines]


def default_of(engines: Engines, name: str) -> Any:
    """The value of an initializer, such as a first state that was learnt."""
    defaults = _DEFAULTS.setdefault(engines, {})
    if name not in defaults:
        with closing(part_of(engines, name)) as part:
            (defaults[name],) = Call(part, (), (name,), ()).run({})
    return defaults[name]


def part_of(engines: Engines, value: str) -> Engines:
    """The part of the model that computes one value."""
    return engines.for_part(prune(engines.loaded()[0].parse(), [value]))
