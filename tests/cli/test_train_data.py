"""`onnxbind train` on tables and texts, and its bundles."""

import json

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from onnxbind import Session, Signature
from onnxbind.editing import edit
from onnxbind.training import Checkpoint
from tests.training.models import linear, normal
from tests.training.tuning.exports import path_of

X = normal(60, 4)
WORDS = ["</s>", "?", "one", "two", "three", "four", "say"]
RECORDS = [{"prompt": "say one ", "completion": "one"}, {"text": "two three four two"}, {"text": "four"}] * 3


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table(cli, tmp_path):
    onnx.save(linear(), tmp_path / "m.onnx")

    def write(title, labels, **options):
        rows = [f"{label},{','.join(map(str, row))}" for label, row in zip(labels, X, strict=True)]
        (tmp_path / "d.csv").write_text("\n".join([f"{title},a,b,c,d", *rows]), **options)
        return "train", "m.onnx", "d.csv", "-o", "run"

    return write


def test_a_table_with_words_for_labels_is_learned(cli, table, tmp_path):
    labels = X[:, :3].argmax(1)
    command = table("kind", np.array(["ash", "elm", "yew"])[labels], encoding="utf-8-sig", newline="\r\n")
    result = cli(*command, "--label", "kind", "--epochs", "60", "--lr", "0.1")
    assert (result.exit_code, "0 ash, 1 elm, 2 yew" in result.output) == (0, True)
    assert (Session(tmp_path / "run/model.onnx").run({"x": X})["y"].argmax(1) == labels).mean() > 0.9


def test_the_trained_model_knows_its_columns_and_classes(cli, table, tmp_path):
    assert cli(*table("label", np.array(["yew", "elm", "ash"] * 20))).exit_code == 0
    session = Session("run/model.onnx")
    assert session.signature.constraints.labels == {"y": ("ash", "elm", "yew")}
    backwards = [dict(zip("dcba", row[::-1], strict=True)) for row in X.tolist()]
    np.testing.assert_array_equal(session.run(backwards)["y"], session.run({"x": X})["y"])


def test_words_are_numbered_as_the_model_states_them(cli, table):
    classes, labels = ["yew", "ash", "elm"], X[:, :3].argmax(1)
    command = table("label", np.array(classes)[labels])
    onnx.save(edit(linear(), labels={"y": classes}), "m.onnx")
    assert cli(*command, "--epochs", "60", "--lr", "0.1").exit_code == 0
    session = Session("run/model.onnx")
    assert session.signature.constraints.labels == {"y": tuple(classes)}
    assert (session.run({"x": X})["y"].argmax(1) == labels).mean() > 0.9


@pytest.mark.parametrize(("labels", "stated"), [(["oak", "fir"], {"y": ("fir", "oak")}), ([0, 1], {})])
def test_a_new_head_does_not_keep_the_old_labels(cli, table, labels, stated):
    command = table("label", labels * 30)
    onnx.save(edit(linear(), labels={"y": ["yew", "ash", "elm"]}, ranges={"x": (-9, 9)}), "m.onnx")
    assert cli(*command, "--new-head", "2").exit_code == 0
    constraints = Signature.from_model("run/model.onnx").constraints
    assert (constraints.labels, constraints.ranges) == (stated, {"x": (-9, 9)})


def test_a_word_that_is_no_class_of_the_model_is_refused(cli, table):
    command = table("label", ["ash", "oak"] * 30)
    onnx.save(edit(linear(), labels={"y": ["yew", "ash", "elm"]}), "m.onnx")
    result = cli(*command)
    assert (result.exit_code, "'oak'" in result.output, "--new-head" in result.output) == (2, True, True)


def test_test_data_is_matched_by_the_names_of_its_columns(cli, table, tmp_path):
    command = table("label", X[:, :3].argmax(1))
    rows = [line.split(",") for line in (tmp_path / "d.csv").read_text().splitlines()]
    (tmp_path / "reversed.csv").write_text("\n".join(",".join(row[::-1]) for row in rows))
    evaluations = []
    for name in ("d.csv", "reversed.csv"):
        assert cli(*command[:3], "--test-data", name, "-o", f"on-{name}").exit_code == 0
        evaluations.append((tmp_path / f"on-{name}" / "metrics.jsonl").read_text().splitlines()[-1])
    assert "evaluation" in evaluations[0]
    assert evaluations[0] == evaluations[1]


@pytest.mark.parametrize(
    ("title", "first", "message"),
    [
        ("kind", "1", "--label"),
        ("labels", "", "row 1"),
        ("label", "0.5", "--loss mse"),
        ("label", "x", "'x'"),
    ],
)
def test_a_label_that_is_missing_or_no_class_is_named(cli, table, title, first, message):
    result = cli(*table(title, [first, *["0"] * 59]))
    assert (result.exit_code, message in result.output) == (2, True)


def test_a_bundle_needs_no_data(cli, table, tmp_path):
    assert cli("train", "m.onnx", "--bundle", "out", "--lr", "0.5").exit_code == 0
    assert json.loads((tmp_path / "out/manifest.json").read_text())["learning_rate"] == 0.5


@pytest.fixture
def texts(cli, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "d.jsonl").write_text("\n\n".join(map(json.dumps, RECORDS)), "utf-8-sig")
    options = [
        "--loss",
        "causal_lm",
        "--lora",
        "2",
        "--lora-dropout",
        "0.1",
        "--tokenizer",
        "tokenizer.json",
        "--batch-size",
        "2",
    ]
    return "train", path_of("llama_genai_int4"), "d.jsonl", *options


@pytest.mark.slow
def test_texts_are_learned_and_resume_exactly(cli, texts, tmp_path):
    printed = cli(*texts, "--steps", "6", "-o", "whole").output
    assert all(words in printed for words in ("perplexity", "tokens a second", "Memory: about"))
    assert (tmp_path / "whole/adapter/adapter_model.safetensors").exists()
    cli(*texts, "--steps", "3", "-o", "parts")
    cli(*texts, "--steps", "6", "-o", "parts", "--resume")
    whole, parts = (Checkpoint.load(tmp_path / name / "checkpoint").parameters for name in ("whole", "parts"))
    for name in whole:
        np.testing.assert_array_equal(whole[name], parts[name])


def test_the_prompt_and_the_padding_are_left_out_of_the_loss(cli, texts, tmp_path):
    cli(*texts, "--steps", "1", "--batch-size", "9", "--holdout", "0", "-o", "run")
    model, losses = Session(path_of("llama_genai_int4")), []
    for tokens, first in ([6, 2, 2, 0], 2), ([3, 4, 5, 3, 0], 1), ([5, 0], 1):
        feeds = {"input_ids": [tokens], "attention_mask": [[1] * len(tokens)]}
        logits = model.stream().run(feeds)["logits"][0]
        losses += [
            np.log(np.exp(logits[at - 1]).sum()) - logits[at - 1, tokens[at]]
            for at in range(first, len(tokens))
        ]
    step = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[1])
    # The file's own kernel rounds its inputs.
    assert step["loss"] == pytest.approx(np.mean(losses), rel=2e-3)


def test_a_record_that_is_no_text_is_named_by_its_line(cli, texts, tmp_path):
    (tmp_path / "d.jsonl").write_text('{"text": "one"}\n{"messages": []}\n')
    result = cli(*texts)
    assert (result.exit_code, "d.jsonl: line 2" in result.output) == (2, True)
