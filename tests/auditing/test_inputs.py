"""What the audit finds of a model's inputs: pinned, untied, overtied and unused, and what is only a note."""

import pytest

from tests.auditing.models import audited, findings, observed, problems


def reshaping(declared, sizes):
    target = f"int64[{len(sizes)}] sizes = {{{', '.join(map(str, sizes))}}}"
    return f"g({declared} x) => (float[] y) <{target}> {{ [view] y = Reshape(x, sizes) }}"


def test_a_true_signature_has_no_finding():
    result = audited(
        "g(float[n,m] x, float[n,m] w, float[?,2] z) => (float[n,m] y, float[?,2] v) {"
        "y = Add(x, w) v = Neg(z) }"
    )
    assert findings(result) == []
    assert result.working_calls == result.calls
    assert result.calls > 3


def test_a_model_with_no_free_size_is_called_once():
    result = audited("g(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert findings(result) == []
    assert result.working_calls == 1


@pytest.mark.parametrize("size", [1, 2, 5, 37])
def test_a_pinned_size_is_found_with_its_node(size):
    result = audited(reshaping("float[batch,6]", [size, 2, 3]))
    (problem,) = result.problems
    assert (problem.kind, problem.path, problem.node) == ("pinned", "batch", "view")
    assert (problem.expected, problem.actual) == ("any size", f"only {size}")
    assert "the Reshape node 'view' fails" in problem.note
    assert problem.note.startswith("with batch = ")
    assert observed(result)["x"] == f"float[{size},6]"
    assert result.notes == []


def test_a_size_that_a_reshape_leaves_open_is_free():
    assert findings(audited(reshaping("float[batch,6]", [-1, 2, 3]))) == []


def test_an_anonymous_size_goes_by_its_axis():
    assert problems(audited(reshaping("float[6,?]", [6, 5]))) == [("pinned", "x[1]")]


def test_a_node_without_a_name_goes_by_its_output():
    result = audited(reshaping("float[n]", [5]).replace("[view]", ""))
    assert result.problems[0].node == "y"


def test_two_pinned_sizes_are_found_together():
    result = audited("""g(float[batch,seq,6] x) => (float[batch,?] y) <int64[3] shape = {5, 37, 6}> {
        h = Reshape(x, shape) s = Add(h, x) y = Flatten(s) }""")
    assert problems(result) == [("pinned", "batch"), ("pinned", "seq")]
    assert observed(result)["x"] == "float[5,37,6]"


def test_a_size_that_a_weight_pins_is_read_from_the_failure():
    result = audited("""g(float[n,width] x) => (float[n,1] y) <int64[2] sizes = {77, 1}> {
        w = ConstantOfShape(sizes) y = Gemm(x, w) }""")
    assert problems(result) == [("pinned", "width")]
    assert observed(result)["x"] == "float[n,77]"


def test_the_node_is_named_as_it_is_before_fusion():
    result = audited("""g(float[n,2] x) => (float[n,1] y)
        <float[2,1] w = {1, 2}, float[5,1] b = {1, 2, 3, 4, 5}> {
        [product] h = MatMul(x, w) [bias] y = Add(h, b) }""")
    assert "the Add node 'bias' fails" in str(findings(result))


def test_a_node_in_a_subgraph_is_reported_as_the_outer_node():
    branch = "b() => (float[] {0}) <int64[1] sizes = {{5}}> {{ {0} = Reshape(x, sizes) }}"
    result = audited(f"""g(float[n] x) => (float[] y) <int64 zero = {{0}}> {{
        size = Size(x) c = Greater(size, zero)
        [choice] y = If(c) <then_branch = {branch.format("p")}, else_branch = {branch.format("q")}> }}""")
    assert [(problem.kind, problem.node) for problem in result.problems] == [("pinned", "choice")]


def test_sizes_that_must_be_equal_are_untied_though_one_broadcasts():
    result = audited("g(float[a,3] x, float[b,3] w) => (float[?,3] y) { [sum] y = Add(x, w) }")
    (problem,) = result.problems
    assert (problem.kind, problem.path, problem.node) == ("untied", "a", "sum")
    assert problem.actual == "one that must equal b"
    assert observed(result) == {"x": "float[b,3]", "w": "float[b,3]", "y": "float[b,3]"}
    assert result.notes == []


def test_sizes_that_need_not_be_equal_are_not_untied():
    assert (
        findings(audited("g(float[a,3] x, float[b,3] w) => (float[?,3] y) { y = Concat<axis=0>(x, w) }"))
        == []
    )


def test_an_anonymous_size_is_tied_to_a_named_one():
    result = audited("g(float[n,1] x, float[?,1] w) => (float[n,2] y) { y = Concat<axis=1>(x, w) }")
    assert problems(result) == [("untied", "w[0]")]
    assert observed(result)["w"] == "float[n,1]"


@pytest.mark.parametrize("count", [3, 8, 20])
def test_many_columns_are_all_tied_to_one(count):
    names = [f"c{place}" for place in range(count)]
    inputs = ", ".join(f"float[?,1] {name}" for name in names)
    result = audited(f"g({inputs}) => (float[?,{count}] y) {{ y = Concat<axis=1>({', '.join(names)}) }}")
    assert {problem.kind for problem in result.problems} == {"untied"}
    assert sum(1 + len(problem.others) for problem in result.problems) == count - 1
    assert len({observed(result)[name] for name in names}) == 1
    assert "?" not in observed(result)["y"]
    assert result.calls < 200


def test_two_pairs_of_equal_sizes_are_kept_apart():
    result = audited("""g(float[a,1] p, float[b,1] q, float[c,1] r, float[d,1] s) => (float[?,2] y) {
        first = Concat<axis=1>(p, q) second = Concat<axis=1>(r, s) y = Concat<axis=0>(first, second) }""")
    types = observed(result)
    assert types["p"] == types["q"]
    assert types["r"] == types["s"]
    assert types["p"] != types["r"]


def test_one_name_for_sizes_that_must_differ_is_overtied():
    result = audited("""g(float[1,n] past, float[1,n] new, float[1,n] mask) => (float[?,?] y) {
        all = Concat<axis=1>(past, new) y = Concat<axis=0>(all, mask) }""")
    assert problems(result) == [("overtied", "n")]
    assert "n" not in [dim for info in result.observed.inputs.values() for dim in info.shape]
    assert result.working_calls > 1


def test_a_name_that_works_only_by_broadcasting_is_overtied():
    result = audited("""g(float[n] past, float[n] new, float[n] mask) => (float[?] y) {
        all = Concat<axis=0>(past, new) y = Mul(all, mask) }""")
    assert problems(result) == [("overtied", "n")]


@pytest.mark.parametrize("size", [1, 5])
def test_a_shared_name_that_is_pinned_is_not_overtied(size):
    result = audited(f"""g(float[n,1] x, float[n,1] w) => (float[?,?] y) <int64[2] sizes = {{{size}, 2}}> {{
        both = Concat<axis=1>(x, w) y = Reshape(both, sizes) }}""")
    assert problems(result) == [("pinned", "n")]


def test_an_input_that_no_output_depends_on_is_unused():
    result = audited(
        "g(float[2] x, float[2] idle, float[2] lost) => (float[2] y) { y = Neg(x) z = Neg(lost) }"
    )
    assert problems(result) == [("unused", "idle"), ("unused", "lost")]


def test_an_input_is_used_if_it_is_returned_or_read_by_a_subgraph():
    result = audited("""g(bool c, float[2] x, float[2] z) => (float[2] y, float[2] z) {
        y = If(c) <then_branch = a() => (float[2] p) { p = Neg(x) },
                   else_branch = b() => (float[2] q) { q = Abs(x) }> }""")
    assert result.problems == []


def test_a_size_that_must_be_a_multiple_is_a_note():
    result = audited(reshaping("float[n]", [-1, 2]))
    assert result.problems == []
    assert result.undecided == []
    (note,) = result.notes
    assert note.startswith("n ")
    assert observed(result)["x"] == "float[n]"


def test_a_size_that_must_be_a_sum_is_a_note():
    result = audited("""g(float[batch,past] old, float[batch,new] fresh, float[batch,total] mask)
        => (float[?,?] y) { all = Concat<axis=1>(old, fresh) y = Mul(all, mask) }""")
    assert findings(result) == ["total must be new + past"]
    assert observed(result)["mask"] == 'float[batch,"new + past"]'
    assert observed(result)["old"] == "float[batch,past]"


def test_a_size_that_must_be_one_more_than_another_is_a_note():
    result = audited("""g(float[1,n] x, float[1,m] w) => (float[2,?] y) <float[1,1] start = {0}> {
        longer = Concat<axis=1>(start, x) y = Concat<axis=0>(longer, w) }""")
    assert result.problems == []
    assert result.notes == ["m must be n + 1"]
    assert observed(result)["x"] == "float[1,n]"


def test_a_size_that_must_be_twice_another_is_a_note():
    result = audited("""g(float[1,n] x, float[1,m] w) => (float[2,?] y) {
        twice = Concat<axis=1>(x, x) y = Concat<axis=0>(twice, w) }""")
    assert findings(result) == ["m must be 2*n"]
    assert observed(result)["w"] == 'float[1,"2*n"]'


@pytest.mark.parametrize(
    ("state", "result", "ok"), [("h0", "hn", True), ("h0", "y", False), ("w", "w_out", False)]
)
def test_the_unnamed_batch_of_a_state_that_is_fed_back_is_no_problem(state, result, ok):
    graph = f"g(float[?,1] x, float[?,1] {state}) => (float[?,2] {result})"
    graph += f"{{ {result} = Concat<axis=1>(x, {state}) }}"
    assert audited(graph).ok == ok


def test_a_named_batch_must_be_shared_by_a_state():
    result = audited("g(float[n,1] x, float[?,1] h0) => (float[?,2] hn) { hn = Concat<axis=1>(x, h0) }")
    assert problems(result) == [("untied", "h0[0]")]


def test_a_tie_is_found_behind_an_encoder_that_refuses_unknown_text():
    result = audited("""g(float[?,1] age, string[?,1] city) => (float[?,3] y) <int64[2] rows = {-1, 2}> {
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = ["Oslo", "Rome"], zeros = 0>(city)
        flat = Reshape(hot, rows) y = Concat<axis=1>(age, flat) }""")
    assert problems(result) == [("untied", "age[0]")]
    assert result.undecided == []


def test_a_total_that_only_an_output_shows_is_a_note():
    result = audited("""g(float[past] old, float[new] fresh, float[total] mask)
        => (float[total] all, float[] s) { all = Concat<axis=0>(old, fresh) s = ReduceSum(mask) }""")
    assert findings(result) == ["total must be past + new"]
    assert observed(result)["mask"] == 'float["past + new"]'


def test_declared_arithmetic_is_kept_to():
    result = audited("""g(float[1,past] old, float[1,new] fresh, float[1,"past + new"] mask)
        => (float[2,?] y) { all = Concat<axis=1>(old, fresh) y = Concat<axis=0>(all, mask) }""")
    assert findings(result) == []
    assert result.working_calls == result.calls


@pytest.mark.parametrize(
    ("declared", "nodes", "true_type"),
    [
        ("optional(float[n])", "t = OptionalGetElement(x)", "optional(float[5])"),
        ("seq(float[n])", "t = SequenceAt(x, first)", "seq(float[5])"),
    ],
)
def test_a_pinned_size_inside_a_container(declared, nodes, true_type):
    result = audited(f"""g({declared} x) => (float[5] y) <int64[1] sizes = {{5}}, int64 first = {{0}}> {{
        {nodes} y = Reshape(t, sizes) }}""")
    assert problems(result) == [("pinned", "n")]
    assert observed(result)["x"] == true_type


def test_a_stated_range_bounds_the_sizes_that_must_work():
    table = """g(float[n] x) => (float[n] y) <float[4] table = {1, 2, 3, 4}, int64[1] zero = {0}> {
        size = Shape(x) positions = Slice(table, zero, size) y = Add(x, positions) }"""
    assert findings(audited(table)) != []
    assert findings(audited(table, ranges={"n": (1, 4)})) == []


def test_a_tie_is_found_beside_a_size_that_is_pinned_to_one():
    result = audited("""g(float[batch] x, float[a] p, float[b] q) => (float[1] y, float[?] z)
        <int64[1] one = {1}> { y = Reshape(x, one) z = Add(p, q) }""")
    assert problems(result) == [("pinned", "batch"), ("untied", "a")]


def test_pinned_sizes_that_happen_to_add_up_are_no_sum():
    result = audited(
        """g(float[a] p, float[b] q, float[c] r) => (float[4] u, float[1] v, float[3] w)
        <int64[1] four = {4}, int64[1] one = {1}, int64[1] three = {3}> {
        u = Reshape(p, four) v = Reshape(q, one) w = Reshape(r, three) }""",
        dims={"a": 4, "b": 1, "c": 3},
    )
    assert problems(result) == [("pinned", "a"), ("pinned", "b"), ("pinned", "c")]


def test_outputs_follow_the_new_tokens_though_the_first_call_has_only_one():
    graph = """g(float[1,past] old, float[1,new] fresh, float[1,total] mask) => (float[2,?] y, float[1,?] z) {
        all = Concat<axis=1>(old, fresh) y = Concat<axis=0>(all, mask) z = Neg(fresh) }"""
    assert observed(audited(graph, dims={"past": 3, "new": 1, "total": 4}))["z"] == "float[1,new]"


def test_a_total_that_is_taken_on_trust_has_its_terms_followed_to_a_bound():
    result = audited("""g(float[past] old, float[new] fresh, float[total] mask)
        => (float[total] y, float[1] s) <float[9] table = {1,1,1,1,1,1,1,1,1}, int64[1] zero = {0}> {
        all = Concat<axis=0>(old, fresh) size = Shape(all) part = Slice(table, zero, size) same = Neg(part)
        y = Add(all, same) s = ReduceSum(mask) }""")
    assert [(problem.path, problem.actual) for problem in result.problems] == [
        ("past", "at most 8"),
        ("new", "at most 9"),
    ]


def test_the_parts_of_a_split_name_are_not_untied_again():
    graph = """g(float[n,1] a, float[n,1] b, float[n] c) => (float[?,2] y, float[?] z) {
        y = Concat<axis=1>(a, b) z = Neg(c) }"""
    result = audited(graph, inputs={"a": [[1], [2]], "b": [[1], [2]], "c": [1, 2, 3]})
    assert problems(result) == [("overtied", "n")]


def test_a_size_that_fails_only_beside_a_larger_one_is_not_passed_as_free():
    """Beside one element of `x`, which is broadcast, `w` takes any size."""
    result = audited("""g(float[n] x, float[m] w) => (float[?] y) <int64[1] zero = {0}> {
        size = Shape(w) part = Slice(x, zero, size) y = Add(part, w) }""")
    assert findings(result) != []


def test_an_anonymous_axis_is_not_named_in_a_sum():
    result = audited("""g(float[1,?] old, float[1,new] fresh, float[1,total] mask) => (float[2,?] y) {
        all = Concat<axis=1>(old, fresh) y = Concat<axis=0>(all, mask) }""")
    assert observed(result)["mask"] == "float[1,total]"


def test_two_groups_of_three_equal_sizes_are_kept_apart():
    inputs = ", ".join(f"float[?,1] {name}" for name in "pqrstu")
    result = audited(f"""g({inputs}) => (float[?,3] y, float[?,3] z) {{
        y = Concat<axis=1>(p, q, r) z = Concat<axis=1>(s, t, u) }}""")
    types = observed(result)
    assert types["p"] == types["q"] == types["r"]
    assert types["s"] == types["t"] == types["u"]
    assert types["p"] != types["s"]


def test_sizes_that_must_be_equal_and_even_are_untied():
    result = audited("""g(float[a] p, float[b] q) => (float[?,4] y) <int64[2] pairs = {-1, 2}> {
        u = Reshape(p, pairs) v = Reshape(q, pairs) y = Concat<axis=1>(u, v) }""")
    assert problems(result) == [("untied", "a")]


def test_a_tie_takes_few_calls():
    result = audited("g(float[a,1] x, float[b,1] w) => (float[?,2] y) { y = Concat<axis=1>(x, w) }")
    assert problems(result) == [("untied", "a")]
    assert result.calls <= 16
