import json

import attrs
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxbind import ExecutionError, Session, Signature, ValidationError, testing
from onnxbind.editing import edit
from onnxbind.typeinfo import Constraints
from onnxbind.values import sample, validate
from tests.notation import signature
from tests.paths import ARCHITECTURES, DATA, EXPORTED_MODELS
from tests.sessions.models import AFFINE, model

IRIS = EXPORTED_MODELS / "sklearn_zipmap_string_labels" / "model.onnx"


def constrained(text, **constraints):
    return attrs.evolve(signature(text), constraints=Constraints(**constraints))


@pytest.mark.parametrize("name", ["bert_ts", "bert_ts_fused", "bert_ts_qdq", "gpt2_ts", "llama_dynamo"])
def test_derived_ranges_end_where_the_runtime_stops(name):
    path = ARCHITECTURES / name / "model.onnx"
    ranges, session = Signature.from_model(path, derive=True).constraints.ranges, Session(path)
    assert not session.signature.constraints
    assert ("seq" in ranges) == (name != "llama_dynamo")

    def run(token, length):
        session.run({"input_ids": np.full((1, length), token), "attention_mask": np.ones((1, length), int)})

    token, length = ranges["input_ids"][1], ranges.get("seq", (0, 5))[1]
    run(token, length)
    for past_the_end in [(token + 1, length), *[(token, length + 1)] * ("seq" in ranges)]:
        with pytest.raises(ExecutionError):
            run(*past_the_end)


def test_a_classifiers_labels_are_derived():
    labels = Signature.from_model(IRIS, derive=True).constraints.labels
    assert labels["output_probability"] == ("setosa", "versicolor", "virginica")


def test_a_session_enforces_stated_ranges_and_names_the_element():
    session = Session(edit(model(AFFINE), ranges={"x": (0, 1), "n": (1, 2)}))
    good = np.float32([[0, 1, 0.5]])
    for call in (lambda x: session.run([x]), session.plan()):
        call(good)
        with pytest.raises(ValidationError, match=r"x\[0, 1\]: expected values of 0 to 1, got 255"):
            call(good * [1, 255, 1])
        with pytest.raises(ValidationError, match="1 to 2 for n"):
            call(np.repeat(good, 3, axis=0))


def test_a_table_is_matched_to_stated_columns_by_name():
    session = Session(edit(model(AFFINE), columns={"x": ["a", "b", "c"]}))
    table = pd.DataFrame({"c": [3], "id": ["p"], "a": [1], "b": [2]})
    assert (
        session.run(table)["y"].tolist()
        == session.run_table(table).read_all()["y"].to_pylist()
        == [[2, 5, 10]]
    )
    with pytest.raises(ValidationError, match="'b'"):
        session.run(table.drop(columns="b"))


LIMITED = constrained(
    "ids: int64[n,m]; speed: float16[n]; low: int8[m]; items: seq(float[m])",
    ranges={"ids": (0, 30_000), "speed": (0.1, None), "low": (None, -100), "items": (5, 6), "m": (7, 9)},
)


@given(st.integers(0, 99), testing.feeds(LIMITED))
def test_made_up_calls_stay_inside(seed, drawn):
    assert 7 <= validate(sample(LIMITED, seed=seed), LIMITED)["m"] <= 9
    assert 7 <= validate(drawn, LIMITED)["m"] <= 9


def test_samples_use_the_whole_vocabulary():
    assert sample(LIMITED, dims={"n": 100})["ids"].max() > 29_000


def test_without_a_range_a_name_keeps_values_plausible():
    feeds = sample(signature("ids: int64[2,5]; ids_lengths: int64[2]; mask: bool[2,5]; speed: float[9]"))
    assert (feeds["ids_lengths"].min() > 0, feeds["mask"].all(), feeds["speed"].min() > 0) == (True,) * 3


@pytest.mark.parametrize("make", [sample, testing.feeds])
@pytest.mark.parametrize(("dims", "cause"), [({"N": 1}, "did you mean 'n'"), ({"m": 2}, "7 to 9")])
def test_a_bad_dimension_is_refused(make, dims, cause):
    with pytest.raises(ValidationError, match=cause):
        make(LIMITED, dims=dims)


def test_a_signature_file_without_constraints_raises_no_alarm(cli, tmp_path):
    for path in (IRIS, ARCHITECTURES / "bert_ts" / "model.onnx"):
        (tmp_path / "old.json").write_text(json.dumps(Signature.from_model(path).to_json()))
        assert cli("diff", tmp_path / "old.json", path).stdout == "no changes\n"


def test_commands_show_them(cli):
    for command in ("inspect", "schema", "bind"):
        assert "0 to 63" in cli(command, ARCHITECTURES / "bert_ts" / "model.onnx").stdout


def test_constraints_that_a_release_stored_are_read():
    constraints = Signature.from_model(DATA / "formats" / "constraints-1.onnx").constraints
    assert constraints.ranges == {"X": (0, None)}
    assert constraints.columns == {"X": ("a", "b", "c", "d")}
    assert constraints.labels == {"output_label": ("setosa", "versicolor", "virginica")}
