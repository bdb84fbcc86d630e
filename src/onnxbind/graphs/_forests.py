"""The splits of a tree ensemble, in one form for all three operators."""

import operator
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from onnxbind._protos import NodeProto
from onnxbind.typeinfo import EncoderTracer, Flow, Unreadable, field

# In the order of TreeEnsemble's codes.
MODES = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER", "LEAF")
FIRST_CATEGORICAL = MODES.index("EQ")
MEMBER = MODES.index("MEMBER")
LEAF = MODES.index("LEAF")

_MODE_CODES = {f"BRANCH_{mode}".encode(): code for code, mode in enumerate(MODES)} | {b"LEAF": LEAF}
_ORDERINGS = {"LEQ": operator.le, "LT": operator.lt, "GTE": operator.ge, "GT": operator.gt}
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@attrs.frozen(eq=False)
class Forest:
    """Arrays with an item for each node. Branch `2 * node` is taken if its test holds, or else the next.

    Attributes:
        flow: The features.
        members: The values of each node that tests for a member of a set.
        reached_by: The branch that leads to the node, or -1.
        prints: For each branch, a hash of its test and of the leaf that it ends in.
        takes_missing: Whether the ensemble says where NaN goes.
    """

    flow: Flow
    features: NDArray[np.int64]
    thresholds: NDArray[np.float64]
    modes: NDArray[np.int64]
    members: dict[int, list[float]]
    reached_by: NDArray[np.int64]
    prints: NDArray[np.uint64]
    takes_missing: bool

    @property
    def branches(self) -> NDArray[np.int64]:
        return np.flatnonzero(np.repeat(self.modes != LEAF, 2))

    @property
    def last_branches(self) -> NDArray[np.int64]:
        """Those that end in a leaf."""
        return np.setdiff1d(self.branches, self.reached_by[self.modes != LEAF], assume_unique=True)

    def values_of(self, node: int) -> list[float]:
        return self.members.get(node, []) if self.modes[node] == MEMBER else [float(self.thresholds[node])]

    def holds(self, node: int, value: float) -> bool:
        """Whether a node's test holds for a feature's value."""
        mode = MODES[self.modes[node]]
        if mode in _ORDERINGS:
            return bool(_ORDERINGS[mode](value, self.thresholds[node]))
        return (value in self.values_of(node)) != (mode == "NEQ")


def read_forest(node: NodeProto, flow: Flow) -> Forest:
    features = _integers(node, "nodes_featureids")
    members: dict[int, list[float]] = {}
    if node.op_type == "TreeEnsemble":
        thresholds = _numbers(node, "nodes_splits")
        modes = _numbers(node, "nodes_modes").astype(np.int64)
        children, leaves = _listed_children(node)
        members = _members(node, modes)
    else:
        thresholds = _numbers(node, "nodes_values")
        modes = np.array([_MODE_CODES[mode] for mode in field(node, "nodes_modes").strings], np.int64)
        children, leaves = _numbered_children(node, modes)
    if not len(features) == len(thresholds) == len(modes) == len(children) // 2 or modes.min() < 0:
        raise Unreadable
    reached_by = np.full(len(modes), -1)
    inner = np.flatnonzero(children >= 0)
    reached_by[children[inner]] = inner
    missing = _integers(node, "nodes_missing_value_tracks_true")
    tests = _hashed(features, thresholds, modes, np.resize(missing, len(modes)))
    for place, values in members.items():
        tests[place] = _hashed(np.array(values)).sum()
    prints = _hashed(np.repeat(tests, 2), np.arange(len(children)) % 2, leaves)
    return Forest(flow, features, thresholds, modes, members, reached_by, prints, len(missing) > 0)


def _integers(node: NodeProto, name: str) -> NDArray[np.int64]:
    return np.array(field(node, name).ints, np.int64)


def _numbers(node: NodeProto, name: str) -> NDArray[np.float64]:
    for found in (field(node, name), field(node, f"{name}_as_tensor")):
        if found.HasField("t"):
            return EncoderTracer.array_of(found.t).astype(np.float64).ravel()
    return np.array(field(node, name).floats, np.float64)


def _both_sides(node: NodeProto, name: str) -> NDArray[np.int64]:
    return np.stack([_integers(node, f"nodes_{side}{name}") for side in ("true", "false")], axis=1).ravel()


def _listed_children(node: NodeProto) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """For each branch of a TreeEnsemble: the node that it leads to or -1, and a hash of its leaf or 0."""
    children = _both_sides(node, "nodeids")
    is_leaf = _both_sides(node, "leafs") != 0
    leaves = np.zeros(len(children), np.uint64)
    weights = _hashed(_numbers(node, "leaf_weights"), _integers(node, "leaf_targetids"))
    leaves[is_leaf] = weights[children[is_leaf]]
    return np.where(is_leaf, -1, children), leaves


def _numbered_children(
    node: NodeProto, modes: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """The same for the older operators, whose nodes have a number within their tree."""
    trees = _integers(node, "nodes_treeids")
    keys = (trees << 32) + _integers(node, "nodes_nodeids")
    order = np.argsort(keys)

    def found(tree: NDArray[np.int64], number: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.take(order, np.searchsorted(keys[order], (tree << 32) + number), mode="clip")

    kind = "class" if node.op_type == "TreeEnsembleClassifier" else "target"
    votes = _hashed(_numbers(node, f"{kind}_weights"), _integers(node, f"{kind}_ids"))
    weights = np.zeros(len(keys), np.uint64)
    np.add.at(weights, found(_integers(node, f"{kind}_treeids"), _integers(node, f"{kind}_nodeids")), votes)
    children = found(np.repeat(trees, 2), _both_sides(node, "nodeids"))
    return np.where(np.repeat(modes == LEAF, 2), -1, children), weights[children]


def _members(node: NodeProto, modes: NDArray[np.int64]) -> dict[int, list[float]]:
    """The sets lie one after another, and a NaN ends each."""
    sets: list[list[float]] = [[]]
    for value in _numbers(node, "membership_values").tolist():
        if np.isnan(value):
            sets.append([])
        else:
            sets[-1].append(value)
    return dict(zip(np.flatnonzero(modes == MEMBER).tolist(), sets, strict=False))


def _hashed(*columns: NDArray[Any]) -> NDArray[np.uint64]:
    mixed = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        bits = column.view(np.uint64) if column.dtype.kind == "f" else column.astype(np.uint64)
        mixed = (mixed ^ bits) * _MIXER
        mixed ^= mixed >> np.uint64(32)
    return mixed
