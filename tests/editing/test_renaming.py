"""A renamed model equals the original."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, checker, helper, numpy_helper

from onnxbind import Signature, ValidationError
from onnxbind.conformance import compare_models
from onnxbind.editing import edit
from tests.editing.models import bare, checked_types, edited
from tests.sessions.models import AFFINE, model

# Few enough that new names often meet old ones, and with those that a name which moves aside would take.
NAMES = [f"{letter}{suffix}" for letter in "abcde" for suffix in ("", "_1", "_2", "_uncast", ":0", "/é")]
DIFFERENCE = "g(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"


def vector(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, [2])


def draw_nodes(draw, visible, unused, depth):
    """Nodes that read the `visible` values, and take their outputs' names from `unused`."""
    nodes = []
    visible = list(visible)
    for _ in range(draw(st.integers(1, 3))):
        if not unused:
            break
        name = unused.pop()
        if depth and len(unused) > 12 and draw(st.booleans()):
            branches = {
                key: draw_branch(draw, visible, unused, depth - 1) for key in ("then_branch", "else_branch")
            }
            nodes.append(helper.make_node("If", ["condition"], [name], **branches))
        else:
            operands = [draw(st.sampled_from(visible)), draw(st.sampled_from(visible))]
            nodes.append(helper.make_node(draw(st.sampled_from(["Sub", "Mul"])), operands, [name]))
        visible.append(name)
    return nodes


def draw_branch(draw, visible, unused, depth):
    weight = numpy_helper.from_array(np.float32([3, 7]), unused.pop())
    nodes = draw_nodes(draw, [*visible, weight.name], unused, depth)
    return helper.make_graph(nodes, "branch", [], [vector(nodes[-1].output[0])], [weight])


@st.composite
def models(draw):
    unused = list(draw(st.permutations(NAMES)))
    inputs = [unused.pop() for _ in range(draw(st.integers(1, 3)))]
    weight = numpy_helper.from_array(np.float32([2, 5]), unused.pop())
    nodes = draw_nodes(draw, [*inputs, weight.name], unused, depth=2)
    made = [node.output[0] for node in nodes]
    outputs = {made[-1], *draw(st.sets(st.sampled_from([*made, *inputs]), max_size=2))}
    condition = helper.make_tensor_value_info("condition", TensorProto.BOOL, [])
    declared = [condition, *map(vector, inputs)]
    if draw(st.booleans()):
        declared.append(vector(weight.name))  # A weight that a call may override.
    graph = helper.make_graph(nodes, "g", declared, map(vector, sorted(outputs)), [weight])
    graph.value_info.extend(vector(name) for name in made if name not in outputs)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


@st.composite
def renamings(draw):
    """A model, and new names among which are the boundary's own and those of inner values."""
    original = draw(models())
    graph = original.graph
    boundary = sorted({value.name for value in (*graph.input, *graph.output)})
    old = draw(st.lists(st.sampled_from(boundary), min_size=1, unique=True))
    others = [name for name in NAMES if name not in boundary]
    new = draw(st.permutations(old) | st.permutations([*old, *others]))
    return original, dict(zip(old, new, strict=False))


@given(renamings())
def test_a_renamed_model_equals_the_original(renaming):
    original, names = renaming
    renamed = edit(original, rename=names, verify=False)
    checker.check_model(renamed, full_check=True)
    generator = np.random.default_rng(0)
    feeds = {value.name: generator.normal(size=2).astype(np.float32) for value in original.graph.input}
    for condition in (True, False):
        feeds["condition"] = np.array(condition)
        expected = bare(original, feeds)
        actual = bare(renamed, {names.get(name, name): value for name, value in feeds.items()})
        assert list(actual) == [names.get(name, name) for name in expected]
        np.testing.assert_array_equal(list(actual.values()), list(expected.values()))


@settings(max_examples=10)
@given(renamings())
def test_the_check_of_an_edit_lets_every_renaming_through(renaming):
    original, names = renaming
    assert edit(original, rename=names) == edit(original, rename=names, verify=False)


def test_compare_calls_a_renamed_model_the_same():
    renamed = edited(AFFINE, rename={"x": "scaled", "y": "w"})
    assert compare_models(renamed, model(AFFINE)).verdict == "same"


def test_swapped_names_keep_their_places():
    swapped = edited(DIFFERENCE, rename={"a": "b", "b": "a"})
    assert list(checked_types(swapped)) == ["b", "a", "y"]
    assert bare(swapped, {"b": np.float32([5, 5]), "a": np.float32([1, 2])})["y"].tolist() == [4, 3]


def test_a_weight_that_a_call_may_override_can_be_renamed():
    graph = "g(float[1] x, float[1] w) => (float[1] y) <float[1] w = {2}> { y = Mul(x, w) }"
    assert list(Signature.from_model(edited(graph, rename={"w": "gain"})).overridable) == ["gain"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"A": "c"}, "did you mean 'a'"),
        ({"a": "y"}, "no other input or output has, got 'y'"),
        ({"a": "c", "b": "c"}, "no other input or output has, got 'c'"),
        ({"a": ""}, "no other input or output has, got ''"),
    ],
)
def test_a_bad_renaming_is_refused(names, cause):
    with pytest.raises(ValidationError, match=cause):
        edited(DIFFERENCE, rename=names)


def test_an_inner_value_cannot_be_renamed():
    with pytest.raises(ValidationError, match="an input or output"):
        edited(AFFINE, rename={"scaled": "features"})


@pytest.mark.parametrize(("x", "y"), [("x", "y"), ("pixels", "scores")])
def test_the_other_options_take_either_name(x, y):
    result = edited(
        AFFINE.replace("[n,3]", "[1,3]"),
        rename={"x": "pixels", "y": "scores"},
        outputs=[y],
        types={x: "double"},
        dims={f"{x}[0]": "n"},
        ranges={x: (0, 1)},
        columns={x: ["r", "g", "b"]},
        labels={y: [7, 8, 9]},
    )
    assert checked_types(result) == {"pixels": "double[n,3]", "scores": "float[n,3]"}
    constraints = Signature.from_model(result).constraints
    assert constraints.ranges == {"pixels": (0, 1)}
    assert constraints.columns == {"pixels": ("r", "g", "b")}
    assert constraints.labels == {"scores": (7, 8, 9)}


def test_a_name_that_is_both_old_and_new_means_the_new():
    result = edited(DIFFERENCE, rename={"a": "b", "b": "a"}, types={"a": "double"}, ranges={"a": (0, 1)})
    assert checked_types(result) == {"b": "float[2]", "a": "double[2]", "y": "float[2]"}
    assert Signature.from_model(result).constraints.ranges == {"a": (0, 1)}
