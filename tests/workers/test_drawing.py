"""Made-up calls from what graphs know. onnxruntime tells what the calls do to a model."""

import copy

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from onnxbind import Signature
from onnxbind.typeinfo import Constraints
from onnxbind.values import sample
from onnxbind.workers import KnownValues
from tests.paths import PIPELINES
from tests.small_graphs import model, runs, runtime

NAMES = sorted(path.stem for path in PIPELINES.glob("*.onnx"))


def pipeline(name):
    return onnx.load(PIPELINES / f"{name}.onnx")


def sampled(made, rows):
    call = sample(Signature.from_model(made))
    rng = np.random.default_rng(5)
    for name, value in call.items():
        if isinstance(value, dict):
            call[name] = {key: np.asarray(item).item() for key, item in value.items()}
            continue
        call[name] = np.resize(value, (rows, *value.shape[1:]))
        if value.dtype.kind == "f":
            call[name] = rng.uniform(-1, 1, call[name].shape).astype(value.dtype)
    return call


def drawn(*models, rows=300, constraints=None, seed=0, **options):
    known = KnownValues([each.graph for each in models])
    call = sampled(models[0], rows)
    return known.drawn(call, constraints or Constraints(), np.random.default_rng(seed), **options)


def result(made, call):
    return runtime(made).run(None, call)[-1]


def scores(made, calls):
    session = runtime(made)
    results = [session.run(None, call)[-1] for call in calls]
    return np.array(
        [[list(row.values()) for row in each] if isinstance(each, list) else each for each in results]
    )


def attribute(made, name):
    return next(each for node in made.graph.node for each in node.attribute if each.name == name)


# Real pipelines


@pytest.mark.parametrize("strangers", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_pipeline_runs_a_drawn_call_and_gives_numbers(name, strangers):
    made = pipeline(name)
    call = drawn(made, strangers=strangers)
    assert np.isfinite(scores(made, [call])).all()
    for key, before in sampled(made, 300).items():
        assert np.shape(call[key]) == np.shape(before)
        assert np.asarray(call[key]).dtype == np.asarray(before).dtype
    np.testing.assert_equal(drawn(made, strangers=strangers), call)


@pytest.mark.parametrize(
    ("name", "changed", "step"),
    [
        ("columns_logistic", "coefficients", 3),
        ("matrix_mixed_ridge", "coefficients", 1),
        ("matrix_strings_logistic", "coefficients", 3),
        ("tfidf_logistic", "coefficients", 7),
        ("binned_logistic", "coefficients", 3),
        ("divided_svm", "coefficients", 20),
        ("columns_forest", "class_weights", 9),
        ("dictionary_trees", "target_weights", 5),
        ("lightgbm_categories", "target_weights", 3),
        ("xgboost_gaps", "target_weights", 3),
    ],
)
def test_one_changed_weight_shows(name, changed, step):
    old = pipeline(name)
    for place in range(0, len(attribute(old, changed).floats), step):
        new = copy.deepcopy(old)
        attribute(new, changed).floats[place] += 0.05 + attribute(old, changed).floats[place] / 10
        calls = [drawn(old, new, rows=40, seed=seed) for seed in range(3 if "dictionary" in name else 1)]
        assert not np.allclose(scores(old, calls), scores(new, calls), rtol=1e-5), place


def test_a_threshold_that_moved_by_one_float_shows():
    old = pipeline("xgboost_gaps")
    splits = [place for place, mode in enumerate(attribute(old, "nodes_modes").strings) if mode != b"LEAF"]
    for place in splits[::3]:
        new = copy.deepcopy(old)
        values = attribute(new, "nodes_values").floats
        values[place] = np.nextafter(np.float32(values[place]), np.float32("inf"))
        call = drawn(old, new, rows=64)
        assert not np.array_equal(result(old, call), result(new, call)), place


def test_numbers_lie_around_a_scalers_centre():
    for name, key, column in [("columns_logistic", "income", 0), ("divided_svm", "X", 0)]:
        incomes = drawn(pipeline(name), rows=2000)[key][:, column]
        assert incomes.mean() == pytest.approx(52_000, rel=0.05)
        assert incomes.std() == pytest.approx(21_000, rel=0.1)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = LinearRegressor<coefficients = [0.0001, 1000.0]>(x)",
        "y = LinearRegressor<coefficients = [0.1, 1000000.0], intercepts = [1000.0]>(x)",
        "y = SVMRegressor<coefficients = [0.0001, 1000.0], rho = [0.0]>(x)",
        "y = SVMRegressor<n_supports = 2, support_vectors = [10000.0, 0.001, -10000.0, -0.001]>(x)",
        "a = Unsqueeze(x, second); y = Sub(a, examples)",
        "a = Mul(x, factors); y = Softmax(a)",
    ],
)
def test_a_column_gets_the_spread_that_its_weights_expect(nodes):
    stored = (
        "int64[1] second = {1}, float[2,2] examples = {1e4, 1e-3, -1e4, -1e-3}, "
        "float[2] factors = {1e-4, 1e3}"
    )
    spreads = drawn(model("float[n,2] x", nodes, stored), rows=2000)["x"].std(axis=0)
    assert spreads == pytest.approx([10_000, 0.001], rel=0.1)


@pytest.mark.parametrize(
    "nodes",
    ["a = Sub(one, x); b = Mul(a, large); y = Softmax(b)", "y = Mul(x, large)", "a = Exp(x); y = Cos(a)"],
)
def test_other_arithmetic_tells_no_spread(nodes):
    made = model("float[n,2] x", nodes, "float one = {1}, float large = {-1e9}")
    np.testing.assert_array_equal(drawn(made)["x"], sampled(made, 300)["x"])


# Landmarks

STORED = """
    int64[1] first = {0}, int64[1] second = {1}, int64[1] third = {2}, int64[1] end = {99}, int64 one = {1},
    int64[3] reversed = {2, 1, 0}, int64[2] sizes = {1, 2}, int64[3] deeper = {-1, 1, 3},
    int64[2] flat = {0, -1}, float fifty = {50}, float[3] each = {1000, -2, 0.5}, float limit = {700},
    float[3] limits = {700, 80, -9000}, float[3,2] weights = {1, 2, 3, 4, 5, 6}, float small = {0.25},
    float zero = {0}, float[2,1] tall = {700, 9000}
"""


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Greater(x, limit)",
        "y = Less(limits, x)",
        "a = Unsqueeze(x, second); y = LessOrEqual(a, tall)",
        "a = Gather<axis = 1>(x, reversed); y = Greater(a, limits)",
        "a = Gather<axis = 1>(x, one); y = Greater(a, limit)",
        "a = Gather<axis = 1>(x, one); b = Unsqueeze(a, second); c = Concat<axis = 1>(b, b, b); "
        "y = Less(c, limits)",
        "a = Slice(x, second, end, second); b = Slice(x, first, second, second); "
        "c = Concat<axis = 1>(a, b); y = Less(c, limits)",
        "a = Slice(x, first, end); y = Less(a, limits)",
        "a, b = Split<axis = 1>(x, sizes); c = Concat<axis = -1>(b, a); y = Less(c, limits)",
        "a, b = Split(x); y = Less(b, limits)",
        "a, b = Split<axis = 1>(x, sizes); c = FeatureVectorizer<inputdimensions = [2, 1]>(b, a); "
        "y = Less(c, limits)",
        "a = Mul(x, each); b = Reshape(a, deeper); c = Squeeze(b, second); y = Less(c, limits)",
        "a = Mul(x, each); b = Unsqueeze(a, second); c = Flatten(b); y = Less(c, limits)",
        "a = Mul(x, each); b = Unsqueeze(a, second); c = Reshape(b, flat); y = Less(c, limits)",
        "a = MatMul(x, weights); b = Concat<axis = 1>(a, x); c = Gather<axis = 1>(b, third); "
        "y = Less(c, limit)",
        'a = Normalizer<norm = "L1">(x); b = Concat<axis = 1>(a, x); c, d = Split<axis = 1>(b); '
        "y = Less(d, limits)",
        "a = Transpose(x); b = Greater(a, limit); y = Transpose(b)",
        "a = Sub(x, fifty); b = Div(a, each); y = Greater(b, limit)",
        "a = Sub(each, x); b = Neg(a); c = Add(fifty, b); y = Greater(c, limits)",
        "a = Scaler<offset = [9.0, 8.0, -700.0], scale = [0.01, -2.0, 3.0]>(x); y = Greater(a, limits)",
        "a = Imputer<imputed_value_floats = [0.0], replaced_value_float = nan>(x); y = Less(a, limits)",
        "a = IsNaN(x); b = Where(a, zero, x); y = Less(b, limits)",
        "a = Cast<to = 11>(x); k = Cast<to = 11>(limits); y = Less(a, k)",
        "k = Constant<value_float = 700.0>(); j = Identity(k); i = CastLike(j, x); y = Less(x, i)",
        "k = Constant<value = float[3] {5, 60, 700}>(); y = Less(x, k)",
        "a = Div(x, limit); b = Log(a); y = Greater(b, small)",
        "a = Sqrt(x); y = Greater(a, fifty)",
        "a = Div(x, limit); b = Sigmoid(a); y = Greater(b, small)",
        "a = Div(x, limit); b = Tanh(a); y = Greater(b, small)",
        "a = Relu(x); y = Greater(a, limit)",
        "y = Binarizer<threshold = 700.0>(x)",
        "a = ThresholdedRelu<alpha = 700.0>(x); y = Sign(a)",
        "a = Shrink<lambd = 700.0>(x); y = Sign(a)",
        "a = Sub(x, limit); y = Sign(a)",
        "a = Clip(x, , limit); y = Equal(a, x)",
        "a = Max(limit, x); y = Equal(a, x)",
        "a = HardSigmoid<alpha = 0.001>(x); y = Floor(a)",
    ],
)
def test_values_fall_just_on_both_sides_of_where_the_result_changes(nodes):
    made = model("float[n,3] x", nodes, STORED)
    session = runtime(made)
    values = drawn(made, rows=400)["x"]
    lower, middle, higher = (
        session.run(None, {"x": values * np.float32(factor)})[0] for factor in (0.9999, 1, 1.0001)
    )
    assert (lower != middle).any(axis=0).all()
    assert (higher != middle).any(axis=0).all()


def test_a_quantisers_limits_are_passed():
    made = model("float[n] x", "y = QuantizeLinear(x, step, zero)", "float step = {3}, int8 zero = {-100}")
    values = drawn(made)["x"]
    assert values.min() < -84
    assert values.max() > 681
    assert {-128, 127} < set(result(made, {"x": values}).tolist())


def test_rows_wanted_visit_every_interval_and_category():
    marks = np.arange(20, dtype=np.float32) ** 3
    nodes = "y = Less(x, marks); y2 = OneHotEncoder<cats_int64s = [5, 6, 7]>(k)"
    made = model("float[n,1] x, int64[n,1] k", nodes, f"float[20] marks = {{{', '.join(map(str, marks))}}}")
    assert KnownValues([made.graph]).rows_wanted == 21
    assert sorted(np.searchsorted(marks, drawn(made, rows=21)["x"].ravel())) == list(range(21))
    assert sorted(drawn(made, rows=3)["k"].ravel()) == [5, 6, 7]
    assert KnownValues([model("float[n] x", "y = Cos(x)").graph]).rows_wanted == 0


def test_a_value_lies_on_a_landmark_only_where_rounding_does_not_decide():
    stored = "float limit = {700}, float three = {3}, float divided = {233.33333}"
    direct = model("float[n] x", "y = Less(x, limit)", stored)
    assert 700 in drawn(direct)["x"]
    computed = model("float[n] x", "a = Div(x, three); y = Less(a, divided)", stored)
    assert np.abs(drawn(direct, computed, rows=3000)["x"] - 700).min() > 0.003


def test_scale_still_counts_beside_a_few_landmarks():
    values = drawn(model("float[n] x", "y = Relu(x)"), scale=1000)["x"]
    assert 0.3 < np.mean(np.abs(values) > 10) < 0.8


def test_limits_that_stand_for_none_are_no_landmarks():
    made = model("float[n] x", "y = Clip<min = -3.4e38, max = 3.4e38>(x)", opset=10)
    assert np.abs(drawn(made)["x"]).max() <= 1


# Domains and ranges


@pytest.mark.parametrize("scale", [1e-9, 1, 1e4])
@pytest.mark.parametrize(
    "nodes",
    [
        "y = Log(x)",
        "a = Sub(x, fifty); y = Log(a)",
        "a = Sub(limits, x); y = Sqrt(a)",
        "a = Mul(x, each); y = Acos(a)",
        "a = Add(x, fifty); y = Atanh(a)",
        "a = Log(x); y = Acosh(a)",
        "a = Log(x); b = Cos(a); y = Cos(b)",
        "a = Sub(x, fifty); y = Pow(a, small)",
        "a = Min(x, fifty); y = Log(a)",
        "a = Relu(x); y = Log(a)",
        "a = Transpose(x); y = Log(a)",
    ],
)
def test_a_function_gets_values_in_its_domain(nodes, scale):
    made = model("float[n,3] x", nodes, STORED)
    assert np.isfinite(result(made, drawn(made, scale=scale))).all()


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Relu(x); y = Sqrt(a)",
        "a = Max(x, small); y = Log(a)",
        "y = Pow(x, fifty)",
        "a = Log(x); b = Greater(x, small); y = Where(b, a, x)",
        "a = Log(x); y = Imputer<imputed_value_floats = [0.0], replaced_value_float = nan>(a)",
        "a = Gather(x, first); y = Log(a); y2 = Relu(x)",
    ],
)
def test_a_guarded_function_leaves_the_other_values_to_try(nodes):
    assert (drawn(model("float[n,3] x", nodes, STORED))["x"] < 0).any(axis=0).all()


@pytest.mark.parametrize("limits", [(0.1, 0.3), (699.5, None), (None, -3)])
def test_a_stated_range_holds(limits):
    made = model("float[n,3] x", "y = Less(x, limits); y2 = Log(x); y3 = IsNaN(x)", STORED)
    values = drawn(made, constraints=Constraints(ranges={"x": limits}), scale=100, strangers=True)["x"]
    assert values.astype(float).min() >= (limits[0] or -np.inf)
    assert values.astype(float).max() <= (limits[1] or np.inf)
    assert len(np.unique(values)) > 100


def test_a_domain_holds_after_rounding_to_the_inputs_type():
    made = model("float16[n] x", "a = Cast<to = 1>(x); b = Sub(a, limit); y = Atanh(b)", STORED)
    assert set(drawn(made)["x"].tolist()) == {699.5, 700, 700.5}


def test_a_maximum_of_three_is_no_guard_that_can_be_read():
    made = model("float[n,3] x", "a = Max(x, zero, fifty); b = Sub(a, small); y = Log(b)", STORED)
    assert (drawn(made)["x"] < 0).any()


def test_some_entries_of_a_batch_keep_away_from_far_limits():
    made = model("float[n,4,5] x", "y = Min(x, limit)", STORED)
    assert 0.1 < (np.abs(drawn(made)["x"]) <= 1).all(axis=(1, 2)).mean() < 0.4


def test_a_constant_that_varies_along_another_axis_tells_no_columns_apart():
    made = model("float[n,3,2] x", "a = Mul(x, weights); y = Less(a, limit)", STORED)
    np.testing.assert_array_equal(drawn(made)["x"], sampled(made, 300)["x"])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.complex64])
def test_scaled_floats_stay_finite_in_their_type(dtype):
    call = {"x": np.linspace(-1, 1, 50).astype(dtype)}
    values = KnownValues([]).drawn(call, Constraints(), np.random.default_rng(0), scale=1e6)["x"]
    assert values.dtype == dtype
    assert np.isfinite(values).all()
    assert np.abs(values.astype(np.complex128)).max() > 100


def test_unknown_floats_are_scaled_in_containers_too_and_the_rest_stays():
    rest = {"i": np.array([0, 1]), "t": np.array(["a"], object), "b": np.array([True]), "none": None}
    call = {"x": np.array(0.5), "list": [np.array([0.5])], "map": {1: 0.5}, "empty": np.zeros((0, 2)), **rest}
    found = KnownValues([]).drawn(call, Constraints(), np.random.default_rng(0), scale=8)
    np.testing.assert_equal(found, call | {"x": np.array(4.0), "list": [np.array([4.0])], "map": {1: 4.0}})
    assert call["x"] == 0.5


# Integers

INTEGERS = (
    "int64 one = {1}, int64 zero = {0}, int64 pad = {77}, float hop = {160}, float[1,1] w = {2}, "
    "float[2] t = {1, 2}"
)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Greater(x, zero)",
        "y = Equal(x, zero)",
        "a = Less(x, pad); b = Equal(x, pad); y = And(a, b); y2 = Gather(t, x)",
        "a = Cast<to = 1>(x); b = Div(a, hop); y = MatMul(b, w); y2 = Ceil(b)",
    ],
)
def test_masks_indices_and_lengths_stay_as_sampled(nodes):
    made = model("int64[n,1] x", nodes, INTEGERS)
    np.testing.assert_array_equal(drawn(made, scale=10)["x"], sampled(made, 300)["x"])


def test_integers_that_measure_something_are_drawn():
    assert {76, 77, 78} < set(drawn(model("int64[n,1] x", "y = Less(x, pad)", INTEGERS))["x"].ravel())
    pixels = drawn(model("uint8[n,1] x", "a = Cast<to = 1>(x); b = Div(a, hop); y = MatMul(b, w)", INTEGERS))
    assert len(np.unique(pixels["x"])) > 100


@pytest.mark.parametrize(("highest", "is_tried"), [(99, True), (50, False)])
def test_a_padding_id_is_tried_if_the_range_has_it(highest, is_tried):
    made = model("int64[n,1] x", "y = Equal(x, pad); y2 = Gather(t, x)", INTEGERS)
    values = drawn(made, constraints=Constraints(ranges={"x": (0, highest)}))["x"]
    assert (77 in values) == is_tried
    assert np.mean(values == 77) < 0.25


# Categories, keys and words


def encoder(categories, zeros, name="x"):
    return model(
        f"string[n] {name}", f"y = OneHotEncoder<cats_strings = [{categories}], zeros = {zeros}>({name})"
    )


def test_categories_of_renamed_inputs_are_joined():
    graphs = [encoder('"a", "b"', 0).graph, encoder('"a", "b", "c"', 0, "other").graph]
    known = KnownValues(graphs, [{}, {"other": "x"}])
    for seed in range(8):
        call = known.drawn({"x": np.full(3, "?", object)}, Constraints(), np.random.default_rng(seed))
        assert sorted(call["x"]) == ["a", "b", "c"]


def test_one_model_runs_the_call_when_each_refuses_a_category_of_the_other():
    models = encoder('"a", "b"', 0), encoder('"a", "c"', 0)
    outcomes = {tuple(runs(runtime(each), drawn(*models, seed=seed)) for each in models) for seed in range(8)}
    assert outcomes == {(True, False), (False, True)}


def test_categories_come_back_through_arithmetic():
    nodes = "a = Sub(x, pad); y = OneHotEncoder<cats_int64s = [0, 5], zeros = 0>(a)"
    assert set(drawn(model("int64[n] x", nodes, INTEGERS))["x"]) == {77, 82}


def test_categories_that_one_graph_proves_do_not_hide_the_others():
    old = encoder('"a", "b"', 0)
    constraints = Signature.from_model(old, derive=True).constraints
    assert set(drawn(old, encoder('"a", "b", "c"', 0), constraints=constraints)["x"]) == {"a", "b", "c"}


@pytest.mark.parametrize("derived", [False, True])
def test_stated_categories_hold(derived):
    stated = Constraints(categories={"x": ["a", "b"]}, derived=derived)
    assert set(drawn(encoder('"a", "b", "c"', 0), constraints=stated)["x"]) == {"a", "b"}
    assert set(drawn(encoder('"a", "b", "c"', 1), constraints=stated, strangers=True)["x"]) == {"a", "b"}
    made = model("int64[n,1] x", "y = Less(x, pad)", INTEGERS)
    assert set(drawn(made, constraints=Constraints(categories={"x": [0, 1]}))["x"].ravel()) == {0, 1}


def test_strangers_come_only_when_asked_and_where_they_are_ignored():
    made = pipeline("columns_logistic")
    usual = drawn(made)
    assert set(usual["branch"].ravel()) == {101, 205, 310, 999}
    assert not np.isnan(usual["income"]).any()
    strange = drawn(made, strangers=True)
    assert len(set(strange["branch"].ravel())) == 5
    assert 0 < np.isnan(strange["income"]).mean() < 0.2
    assert set(strange["plan"].ravel()) == {"basic", "plus", "pro"}
    assert np.isnan(drawn(pipeline("xgboost_gaps"), strangers=True)["X"]).any()
    assert len(set(drawn(encoder('"unseen0"', 1), strangers=True)["x"])) == 2


@pytest.mark.parametrize("other", ["Cos(x)", "OneHotEncoder<cats_int64s = [1], zeros = 0>(x)"])
def test_nan_stays_away_if_another_node_does_not_expect_it(other):
    assert not np.isnan(drawn(model("float[n] x", f"y = IsNaN(x); y2 = {other}"), strangers=True)["x"]).any()


def test_nan_is_tried_for_an_imputer_after_arithmetic():
    nodes = "a = Mul(x, fifty); y = Imputer<imputed_value_floats = [0.0], replaced_value_float = nan>(a)"
    assert np.isnan(drawn(model("float[n] x", nodes, STORED), strangers=True)["x"]).any()


def test_a_map_holds_most_of_the_known_keys():
    made = pipeline("dictionary_trees")
    known = {key.decode() for key in attribute(made, "string_vocabulary").strings}
    maps = [drawn(made, seed=seed)["X"] for seed in range(10)]
    assert set().union(*maps) == known
    assert 5 < np.mean([len(each) for each in maps]) < len(known)
    assert drawn(made, strangers=True)["X"].keys() - known == {"unseen0"}


def test_a_map_of_integers_keeps_its_types():
    made = model("map(int64, float) x", "y = DictVectorizer<int64_vocabulary = [0, 40, 50]>(x)")
    assert KnownValues([made.graph]).rows_wanted == 1
    call = drawn(made, strangers=True)
    assert call["x"].keys() - {0, 40, 50} == {1}
    assert result(made, call).any()


def counting(tokenizer, pool, before="Identity(x)"):
    counter = (
        'TfIdfVectorizer<mode = "TF", min_gram_length = 1, max_gram_length = 3, max_skip_count = 0, '
        f"ngram_counts = [0, 2, 4], ngram_indexes = [0, 1, 2, 3], {pool}>"
    )
    if tokenizer is None:
        return model(f"{'int64' if 'int64' in pool else 'string'}[n,9] x", f"y = {counter}(x)")
    settings = f'mark = 0, mincharnum = 1, pad_value = "#", {tokenizer}'
    return model("string[n] x", f"a = {before}; b = com.microsoft.Tokenizer<{settings}>(a); y = {counter}(b)")


POOL = 'pool_strings = ["a", "b", "c", "d", "e", "f", "g"]'


@pytest.mark.parametrize(
    ("tokenizer", "pool"),
    [
        ('tokenexp = "[a-z]+"', POOL),
        ('tokenexp = "."', POOL),
        ('separators = [""]', POOL),
        ('separators = [","]', POOL),
        (None, POOL),
        (None, "pool_int64s = [10, 20, 30, 40, 50, 60, 70]"),
    ],
)
def test_each_word_and_n_gram_is_counted(tokenizer, pool):
    made = counting(tokenizer, pool)
    assert result(made, drawn(made, rows=KnownValues([made.graph]).rows_wanted)).any(axis=0).all()


@pytest.mark.parametrize("setting", ['case_change_action = "LOWER"', 'stopwords = ["the"]'])
def test_texts_show_what_a_normalizer_does(setting):
    old = counting('tokenexp = "[a-z]+"', POOL, f'StringNormalizer<locale = "C", {setting}>(x)')
    words = set(" ".join(drawn(old)["x"]).split()) - set("abcdefg")
    assert words & {"A", "the"}
    assert words <= ({"the"} if "stop" in setting else set("ABCDEFG"))
    assert "unseen0" in " ".join(drawn(old, strangers=True)["x"])


# Trees


def chain(tests, newest):
    """One tree in which only a row that passes every test, each a feature, a mode and a value, gives 1."""
    features, modes, values = zip(*tests, strict=True)
    count = len(tests)
    if newest:
        codes = [("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER").index(mode) for mode in modes]
        members = [each for value in values if isinstance(value, list) for each in (*value, np.nan)]
        splits = [0 if isinstance(value, list) else value for value in values]
        return helper.make_node(
            *("TreeEnsemble", ["features"], ["y"]),
            domain="ai.onnx.ml",
            n_targets=1,
            tree_roots=[0],
            nodes_featureids=features,
            nodes_modes=onnx.numpy_helper.from_array(np.array(codes, np.uint8)),
            nodes_splits=onnx.numpy_helper.from_array(np.array(splits, np.float32)),
            membership_values=onnx.numpy_helper.from_array(np.array(members, np.float32))
            if members
            else None,
            nodes_truenodeids=[*range(1, count), 1],
            nodes_trueleafs=[0] * (count - 1) + [1],
            nodes_falsenodeids=[0] * count,
            nodes_falseleafs=[1] * count,
            leaf_targetids=[0, 0],
            leaf_weights=onnx.numpy_helper.from_array(np.array([0, 1], np.float32)),
        )
    return helper.make_node(
        *("TreeEnsembleRegressor", ["features"], ["y"]),
        domain="ai.onnx.ml",
        n_targets=1,
        nodes_treeids=[0] * (2 * count + 1),
        nodes_nodeids=range(2 * count + 1),
        nodes_featureids=[*features, *[0] * (count + 1)],
        nodes_modes=[f"BRANCH_{mode}" for mode in modes] + ["LEAF"] * (count + 1),
        nodes_values=[*map(float, values), *[0.0] * (count + 1)],
        nodes_truenodeids=[*range(1, count + 1), *[0] * (count + 1)],
        nodes_falsenodeids=[*range(count + 1, 2 * count + 1), *[0] * (count + 1)],
        target_treeids=[0],
        target_nodeids=[count],
        target_ids=[0],
        target_weights=[1.0],
    )


def with_tree(inputs, nodes, tests, *, newest=False):
    made = model(inputs, f"{nodes}; y = Identity(features)", STORED, classical=5 if newest else 3)
    made.graph.node[-1].CopyFrom(chain(tests, newest))
    return made


NARROW = [(column, mode, value) for column in range(3) for mode, value in (("GT", 5), ("LEQ", 5.01))]
DEEP = [
    *NARROW,
    *((column, ("LT", "GTE")[column % 2], 100) for column in range(3, 20)),
    (20, "EQ", 7),
    (21, "NEQ", 0),
]


@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize("before", ["Identity(x)", "Scaler<offset = [900.0], scale = [-0.5]>(x)"])
def test_a_deep_leaf_is_reached(before, newest):
    made = with_tree("float[n,22] x", f"features = {before}", DEEP, newest=newest)
    assert result(made, drawn(made, rows=2 * (len(DEEP) + 1))).any()


def test_a_leaf_behind_a_function_and_a_set_is_reached():
    tests = [*NARROW, (3, "MEMBER", [3, 4]), (4, "MEMBER", [9])]
    made = with_tree("float[n,5] x", "features = Sqrt(x)", tests, newest=True)
    assert result(made, drawn(made, rows=20)).any()


@pytest.mark.parametrize("count", [100, 10_000])
def test_a_leaf_behind_encoders_is_reached(count):
    counted = ", ".join(map(str, range(count)))
    nodes = f"""a = OneHotEncoder<cats_int64s = [{counted}]>(x); b = Flatten(a); c = Mul(v, fifty);
        d = LabelEncoder<keys_int64s = [{counted}], values_int64s = [{counted}]>(k); e = Cast<to = 1>(d);
        features = Concat<axis = 1>(e, c, b)"""
    tests = [(0, "GT", 0.4 * count), (0, "LT", 0.44 * count), (1, "GT", 3), (70, "GT", 0.5)]
    made = with_tree("int64[n,1] x, int64[n,1] k, float[n,1] v", nodes, tests)
    assert result(made, drawn(made, rows=20)).any()


@pytest.mark.parametrize("newest", [False, True])
def test_the_branch_that_differs_comes_first(newest):
    old = with_tree("float[n,22] x", "features = Identity(x)", DEEP, newest=newest)
    new = copy.deepcopy(old)
    if newest:
        attribute(new, "leaf_weights").t.CopyFrom(onnx.numpy_helper.from_array(np.array([0, 2], np.float32)))
    else:
        attribute(new, "target_weights").floats[0] = 2
    call = drawn(old, new, rows=1)
    assert result(old, call) != result(new, call)


def test_a_tree_moves_no_integer_that_is_also_an_index():
    nodes = "y2 = Gather(each, x); features = Cast<to = 1>(x)"
    assert set(drawn(with_tree("int64[n,1] x", nodes, [(0, "GT", 50)]))["x"].ravel()) <= {0, 1}


def test_rows_wanted_visit_every_interval_although_some_rows_are_aimed():
    made = with_tree("float[n,1] x", "features = Identity(x)", [(0, "GT", mark) for mark in range(30)])
    values = drawn(made, made, rows=KnownValues([made.graph]).rows_wanted)["x"].ravel()
    between = values[np.abs(values - np.rint(values)) > 0.01]
    assert set(np.searchsorted(np.arange(30), between)) == set(range(31))


def test_a_column_after_a_very_wide_input_keeps_its_place():
    made = with_tree(
        "float[n,20000] x, float[n,1] k", "features = Concat<axis = 1>(x, k)", [(20_000, "GT", 700)]
    )
    assert result(made, drawn(made, rows=8)).any()


def test_a_trees_categories_include_one_that_no_split_names():
    made = with_tree("float[n,1] x", "features = Identity(x)", [(0, "NEQ", 0), (0, "NEQ", 12)])
    assert set(drawn(made)["x"].ravel()) == {0, 1, 12}


# Odd graphs


def damage(graph, rng):
    node = graph.node[rng.integers(len(graph.node))]
    other = graph.node[rng.integers(len(graph.node))]
    lists = [items for each in node.attribute for items in (each.ints, each.floats, each.strings) if items]
    items = lists[rng.integers(len(lists))] if lists else []
    match rng.integers(7):
        case 0:
            node.op_type = other.op_type
        case 1 if node.input:
            node.input[rng.integers(len(node.input))] = other.output[0]
        case 2:
            del node.input[rng.integers(3) :]
        case 3:
            del items[rng.integers(3) :]
        case 4 if items:
            odd = {bytes: [b"\xff", b""], int: [-1, 2**62, 0], float: [np.nan, np.inf, 0.0, 3e38]}[
                type(items[0])
            ]
            items[rng.integers(len(items))] = odd[rng.integers(len(odd))]
        case 5 if graph.initializer:
            graph.initializer[rng.integers(len(graph.initializer))].data_type = rng.integers(30)
        case 6 if node.attribute:
            del node.attribute[rng.integers(len(node.attribute))]


@settings(max_examples=200)
@given(st.sampled_from(NAMES), st.integers(0, 2**32))
def test_a_damaged_graph_still_gives_a_call_of_the_same_form(name, seed):
    made = pipeline(name)
    before = sampled(made, 6)
    rng = np.random.default_rng(seed)
    for _ in range(3):
        damage(made.graph, rng)
    constraints = Signature.from_model(made, derive=True).constraints
    call = KnownValues([made.graph, pipeline(name).graph]).drawn(before, constraints, rng, strangers=True)
    assert {key: np.shape(call[key]) for key in call} == {key: np.shape(before[key]) for key in before}


def test_widths_that_double_or_are_only_declared_cost_no_memory():
    doubling = ";".join(f"x{step + 1} = Concat<axis = 1>(x{step}, x{step})" for step in range(60))
    for width in (20_000, 10**12):
        made = model(f"float[n,{width}] x0, float[n] k", f"{doubling}; y = Cos(x60); y2 = Relu(k)")
        assert KnownValues([made.graph]).rows_wanted > 0
