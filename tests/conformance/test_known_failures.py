"""Reading known-failures files, matching them with results, and updating them."""

import json
import tomllib

import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxbind.conformance import CaseResult, Outcome, Report
from onnxbind.conformance._entry import Entry, Facts
from onnxbind.conformance._known._files import parse_jsonc, parse_toml, read_rules
from onnxbind.conformance._known._rules import KnownFailures
from onnxbind.conformance._known._update import KnownFailuresEditor
from onnxbind.conformance._versions import satisfies
from onnxbind.errors import FormatError
from tests.paths import DATA, ROOT

STORED = DATA / "formats" / "known-failures-1.toml"


def entry(name, suite="node", location="", opset=13):
    return Entry(name, object, suite=suite, location=location, facts=Facts(opset=opset))


def result(name, outcome, suite="node", **more):
    return CaseResult(name, Outcome(outcome), suite=suite, **more)


def marks(known, *arguments, **more):
    marked = known.marked(result(*arguments, **more))
    return marked.known, marked.surprise, marked.is_finding


@pytest.fixture
def known():
    return KnownFailures([read_rules(STORED)])


def test_only_the_listed_outcome_is_known(known):
    assert marks(known, "test_dft_axis", "wrong") == ("Noise of 1e-4, café.", None, False)
    assert marks(known, "test_dft_axis", "crashed") == (None, "listed as wrong: Noise of 1e-4, café.", True)
    assert marks(known, "test_dft_axis", "passed") == (None, "listed as wrong: Noise of 1e-4, café.", False)
    assert marks(known, "test_dft_axis", "wrong", suite="simple") == (None, None, True)
    assert marks(known, "test_dft_axis", "wrong", suite="") == ("Noise of 1e-4, café.", None, False)
    assert marks(known, "test_stft_with_window", "wrong") == (None, None, True)


def test_a_case_that_may_pass_is_no_surprise(known):
    assert marks(known, "test_bernoulli", "passed") == (None, None, False)
    assert marks(known, "test_bernoulli", "wrong") == ("Random.", None, False)


def test_an_entry_for_other_versions_does_not_hold(known):
    assert marks(known, "test_ancient", "error") == (None, None, True)
    assert "test_ancient" not in list(known.stale(["node"]))


def test_skips_and_tolerances(known):
    assert known.skip_reason(entry("test_vgg19")) == "Too large."
    assert known.skip_reason(entry("test_vgg")) is None
    assert known.tolerance(entry("test_sce_mean")) == (0.01, 1e-5)
    assert known.tolerance(entry("test_sce_sum")) == (None, 1e-5)
    assert known.tolerance(entry("test_abs")) == (None, None)


def test_stale_patterns_are_those_of_listed_suites_that_match_nothing(known):
    for name in ("test_dft", "test_vgg19", "test_sce_mean", "test_bernoulli"):
        known.count(entry(name))
    assert list(known.stale(["node"])) == ["test_stft"]
    assert list(known.stale(["simple"])) == []
    misspelt = KnownFailures([parse_toml("[[skip]]\nsuite = 'Node'\ncases = 'test_abs'")])
    misspelt.count(entry("test_abs"))
    assert list(misspelt.stale(["node"])) == ["test_abs"]


@pytest.mark.parametrize(
    ("version", "requirement", "met"),
    [
        ("1.24.1", "1.24", True),
        ("1.24.1", "==1.24.0", False),
        ("1.9.0", ">=1.10", False),
        ("1.22.0rc1", ">=1.22, <1.24", True),
        ("1.24.0.dev20260101", ">=1.22, <1.24", False),
        ("2", "!=2.0.0", False),
        (None, "<9", False),
        (None, "absent", True),
        ("1", "present", True),
    ],
)
def test_version_conditions(version, requirement, met):
    assert satisfies(version, requirement) is met


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("format = 2", "format 2"),
        ("[[failure]\n", "line 1"),
        ("format = '1'", "without quotes"),
        ("# Pasted.\nformat =\xa01", r"'format =\xa01'"),
        ("[[failures]]", "did you mean 'failure'"),
        ("[failure]\ncases = 'a'", "double brackets"),
        ("[[failure]]\ncases = 'a'", "[[failure]] number 1: 'outcome' is missing"),
        ("[[failure]]\ncases = 'a'\noutcome = 'failed'", "'failed' is not an outcome"),
        ("[[failure]]\ncase = 'a'", "did you mean 'cases'"),
        ("[[skip]]\ncases = [1]", "list of strings"),
        ("[[skip]]\ncases = 'a'\nwhen = { onnx = '~1' }", "'~1' is not"),
        ("[[skip]]\ncases = 'a'\nwhen = { onnx = 1.2 }", "table of strings"),
        ("[[tolerance]]\ncases = 'a'", "neither"),
        ("[[tolerance]]\ncases = 'a'\nrtol = nan", "not negative"),
        ("[[tolerance]]\ncases = 'a'\natol = 0x" + "f" * 9000, "a huge number"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_toml_file_is_refused_with_its_name_and_the_cause(tmp_path, text, words):
    (tmp_path / "known.toml").write_text(text, "utf-8")
    with pytest.raises(FormatError, match="known.toml") as raised:
        read_rules(tmp_path / "known.toml")
    assert words in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "k.toml").write_bytes(STORED.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    assert read_rules(tmp_path / "k.toml").failures[0].reason == "Noise of 1e-4, café."


@pytest.mark.parametrize("path", sorted((ROOT / "known-failures").glob("*.toml")), ids=lambda path: path.name)
def test_each_of_our_own_entries_has_a_reason_and_none_loosens_a_tolerance(path):
    document = tomllib.loads(path.read_text("utf-8"))
    assert all(len(table["reason"]) > 20 for table in document["failure"])
    assert "tolerance" not in document
    assert read_rules(path).recorded_with.keys() >= {"backend", "onnx", "ml_dtypes"}


FILTERS = f"""
// Lists of tests to skip; see https://example.com/notes
{{
    "current_failing_tests": [
        "^test_adagrad",  // a "prefix", with a comma,
        "^test_abs_cpu", "^test_neg_cuda", "^test_exact$", "slash//name",
        ["opset{onnx.defs.onnx_opset_version()}", "^test_newest"], /* pairs */ ["opset7", "^test_mod"],
    ],
    "current_failing_tests_MIGRAPHX": ["^test_round"],
    "failing_permanently_nodejs_binding": ["^test_unique"],
    "unsupported_usages": ["convtranspose_1d"]
}}
"""


@pytest.mark.parametrize(
    ("providers", "skipped"),
    [
        ([], {"test_abs"}),
        (["CUDAExecutionProvider:device_id=1"], {"test_neg"}),
        (["migraphx"], {"test_abs", "test_round"}),
    ],
)
def test_the_filters_of_onnxruntime(providers, skipped):
    always = {"test_adagrad_multiple", "test_exact", "test_newest", "test_convtranspose_1d", "slash//name"}
    others = {"test_abs", "test_abs_2", "test_neg", "test_exactly", "test_round", "test_unique", "test_mod"}
    known = KnownFailures([parse_jsonc(FILTERS, providers)])
    assert {name for name in always | others if known.skip_reason(entry(name))} == always | skipped
    assert known.skip_reason(entry("test_mod", opset=7)) == "listed in current_failing_tests"


def test_the_overrides_of_onnxruntime_put_any_named_case_before_the_defaults():
    text = '{"rtol_default": 1e-3, "atol_default": 1e-5, "atol_overrides": {"test_dft": 1e-4}, // why\n}'
    known = KnownFailures([parse_jsonc(text), parse_toml("[[tolerance]]\ncases = 'test_stft'\nrtol = 0")])
    assert known.tolerance(entry("test_dft")) == (1e-3, 1e-4)
    assert known.tolerance(entry("test_dft_axis")) == (1e-3, 1e-5)
    assert known.tolerance(entry("test_stft")) == (0, 1e-5)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it is empty"),
        ("[]", "expected an object"),
        ('// one\n/* two\n*/ {"a": [}', "line 3 column 11"),
        ('{"a": []} /* never closed', "not valid JSON"),
        ('{"a": ["("]}', "'(' is not a regex"),
        ('{"a": [["x"]]}', "a pair"),
        ('{"rtol_default": "big"}', "must be a number"),
        ('{"atol_overrides": ["test_a"]}', "neither"),
    ],
)
def test_a_bad_jsonc_file_is_refused_with_its_name_and_the_cause(tmp_path, text, words):
    (tmp_path / "filters.jsonc").write_text(text)
    with pytest.raises(FormatError, match="filters.jsonc") as raised:
        read_rules(tmp_path / "filters.jsonc")
    assert words in str(raised.value)


def update(path, ran, *, left_out=(), suites=("node",)):
    editor = KnownFailuresEditor(path)
    known = KnownFailures([editor.rules])
    for case in [*ran, *(result(name, "passed") for name in left_out)]:
        known.count(entry(case.name, case.suite, case.location))
    before = Report("rt", "1.0", map(known.marked, ran), versions={"onnx": "1.24.0"})
    return editor.update(known, before, suites)[0]


BEFORE = '''\
# Our runtime's failures.
format = 1
recorded_with = { backend = "rt 0.9" }  # Kept by the tool.

# Pooling
[[failure]]
suite = "node"
cases = [
    "test_pool_a",  # Still bad.
    "test_pool_b",
    "test_removed",
]
outcome = "wrong"
reason = """Two lines, the second like a header:
[[failure]]"""

[[skip]]
cases = "test_slow"

[[failure]]
cases = "test_fixed"
outcome = "crashed"

# Transforms
[[failure]]
cases = "test_dft*"  # A glob.
outcome = "wrong"

[[failure]]
cases = ["test_old"]
outcome = "error"
[failure.when]
onnx = "<1"
'''
RUN = [
    result("test_pool_a", "wrong"),
    result("test_pool_b", "passed"),
    result("test_slow", "skipped"),
    result("test_fixed", "passed"),
    result("test_dft", "passed"),
    result("test_dft_axis", "wrong"),
    result("test_new", "error", detail="it broke\nbadly"),
]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_an_update_keeps_comments_and_order(tmp_path, newline):
    path = tmp_path / "known.toml"
    path.write_bytes(BEFORE.replace("\n", newline).encode())
    report = update(path, RUN)
    after = (
        BEFORE.replace('{ backend = "rt 0.9" }', '{backend = "rt 1.0", onnx = "1.24.0"}')
        .replace('    "test_pool_b",\n    "test_removed",\n', "")
        .replace('[[failure]]\ncases = "test_fixed"\noutcome = "crashed"\n\n', "")
        .replace('"test_dft*"', '["test_dft_axis"]')
    )
    after += '\n[[failure]]\nsuite = "node"\ncases = ["test_new"]\noutcome = "error"\nreason = "it broke"\n'
    assert path.read_bytes().decode() == after.replace("\n", newline)
    assert report.ok
    assert not any(case.surprise for case in report.cases)
    update(path, RUN)
    assert path.read_bytes().decode() == after.replace("\n", newline)


def test_an_update_from_part_of_a_suite_drops_nothing_else(tmp_path):
    path = tmp_path / "known.toml"
    path.write_text(BEFORE)
    update(path, [result("test_dft", "passed")], left_out=["test_dft_axis", "test_pool_b"], suites=())
    assert tomllib.loads(path.read_text())["failure"] == tomllib.loads(BEFORE)["failure"]


def test_an_update_from_an_exported_part_keeps_the_globs_of_its_suite(tmp_path):
    path = tmp_path / "known.toml"
    path.write_text('[[failure]]\nsuite = "node"\ncases = ["test_dft*", "test_stft"]\noutcome = "wrong"\n')
    update(path, [result(name, "passed", suite="") for name in ("test_dft", "test_stft")], suites=())
    assert read_rules(path).failures[0].patterns == ("test_dft*",)


def test_an_update_tells_namesakes_apart(tmp_path):
    outcomes = {"test_x": "wrong", "a/test_x": "passed", "b/test_x": "error"}
    ran = [result("test_x", outcome, "", location=place) for place, outcome in outcomes.items()]
    report = update(tmp_path / "new" / "known.toml", ran)
    assert [(case.known, case.surprise) for case in report.cases] == [("", None), (None, None), ("", None)]


def test_an_update_does_not_overwrite_an_edit_made_during_the_run(tmp_path):
    path = tmp_path / "known.toml"
    editor = KnownFailuresEditor(path)
    path.write_text("# Mine.\n")
    with pytest.raises(FormatError, match="changed during the run"):
        editor.update(KnownFailures([editor.rules]), Report("rt", "1", []), ())
    assert path.read_text() == "# Mine.\n"


@given(name=st.text(st.characters(exclude_characters="/"), min_size=1), detail=st.text())
def test_any_name_and_detail_survive_an_update(tmp_path_factory, name, detail):
    path = tmp_path_factory.mktemp("known") / "known.toml"
    ran = [result(name, "wrong", detail=detail), result(f"{name}2", "passed")]
    update(path, ran)
    assert [marks(KnownFailures([read_rules(path)]), case.name, case.outcome)[1:] for case in ran] == [
        (None, False)
    ] * 2


@pytest.mark.parametrize("ending", ["CPU_FP32", "CPU_FP16", "opset18"])
def test_onnxruntimes_lists_for_openvino_apply_to_that_provider_only(ending):
    text = json.dumps({f"current_failing_tests_OPENVINO_{ending}": ["^test_abs"]})
    assert parse_jsonc(text, ["OpenVINOExecutionProvider"]).filters
    assert not parse_jsonc(text, []).filters
