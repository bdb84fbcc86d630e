"""`onnxbind train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from onnxbind._util import printable, refuse_overwriting
from onnxbind.cli._shared_options import encoding_option, printing_warnings

_COUNT = click.IntRange(min=1)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OF_THE_OPTIMIZER = ("momentum", "weight_decay", "max_grad_norm")
_OF_THE_ADAPTERS = ("lora_alpha", "lora_dropout", "lora_targets")
_OF_THE_DATA = (
    "test_data",
    "holdout",
    "label",
    "encoding",
    "decimal",
    "tokenizer",
    "max_length",
    "end_token",
)


@click.command("train")
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("data", type=_FILE, required=False)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the results.  [default: MODEL's name with -trained]",
)
@click.option(
    "--resume", is_flag=True, help="Continue from the checkpoint in the output folder, if there is one."
)
@click.option("--test-data", type=_FILE, help="Data to evaluate on, in place of a share of DATA.")
@click.option(
    "--holdout",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.1,
    show_default=True,
    help="Share of DATA kept for evaluation.",
)
@click.option(
    "--loss",
    multiple=True,
    metavar="[OUTPUT=]KIND",
    help="cross_entropy, soft_cross_entropy, causal_lm, contrastive, mse, l1, bce_with_logits, or none if "
    "the first output is the loss. Repeat it for several outputs.  [default: by what DATA holds]",
)
@click.option("--loss-weight", multiple=True, metavar="OUTPUT=FACTOR", help="For one of several losses.")
@click.option("--class-axis", type=int, help="The axis of the classes.  [default: by the output's shape]")
@click.option("--label-smoothing", type=float, help="The share of each label that all classes get.")
@click.option("--label", multiple=True, metavar="COLUMN", help="A table's label.  [default: label]")
@encoding_option
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a CSV file.")
@click.option("--tokenizer", type=_FILE, help="A tokenizer.json. DATA is then JSON Lines of texts.")
@click.option(
    "--max-length", type=click.IntRange(min=2), default=1024, show_default=True, help="Tokens a text."
)
@click.option("--end-token", metavar="TOKEN", help="Closes each text.  [default: the tokenizer's own]")
@click.option("--new-head", type=_COUNT, metavar="CLASSES", help="Give the model a new last layer.")
@click.option("--lora", type=_COUNT, metavar="RANK", help="Add LoRA adapters, and train only those.")
@click.option("--lora-alpha", type=float, help="The adapters are scaled by this over the rank.  [default: 8]")
@click.option("--lora-dropout", type=float, help="[default: 0]")
@click.option(
    "--lora-target", "lora_targets", multiple=True, metavar="GLOB", help="A layer to adapt; repeatable."
)
@click.option("--recompute", is_flag=True, help="Compute activations twice, to need less memory.")
@click.option("--train", "requires_grad", multiple=True, metavar="GLOB", help="Train only these weights.")
@click.option(
    "--bundle",
    type=click.Path(file_okay=False, path_type=Path),
    help="Also write a bundle, to train in other languages. Without DATA, write only that.",
)
@click.option("--optimizer", type=click.Choice(["adamw", "sgd"]), help="[default: adamw]")
@click.option("--learning-rate", "--lr", type=float, help="[default: 0.001]")
@click.option("--warmup-steps", type=click.IntRange(min=0), help="Steps over which the rate rises from 0.")
@click.option(
    "--schedule", type=click.Choice(["constant", "linear", "cosine"]), help="The rate after the warm-up."
)
@click.option("--momentum", type=float, help="For sgd.")
@click.option("--weight-decay", type=float, help="[default: 0]")
@click.option("--max-grad-norm", type=float, help="Clip gradients to this joint L2 norm.")
@click.option("--epochs", type=_COUNT, help="Passes over the data.  [default: 1]")
@click.option("--steps", type=_COUNT, help="Updates of the weights, in place of --epochs.")
@click.option("--batch-size", type=_COUNT, help="[default: the size that the model fixes, or 32]")
@click.option("--eval-batch-size", type=_COUNT, help="[default: --batch-size]")
@click.option("--accumulation", type=_COUNT, help="Batches whose gradients are averaged for each step.")
@click.option("--evaluation-period", type=_COUNT, help="Steps between evaluations.  [default: an epoch]")
@click.option("--checkpoint-period", type=_COUNT, help="Steps between checkpoints.  [default: an epoch]")
@click.option(
    "--freeze", "frozen", multiple=True, metavar="GLOB", help="A weight to leave as it is; repeatable."
)
@click.option("--ignore-index", type=int, help="A label that the loss and the accuracy leave out.")
@click.option(
    "--loss-input", metavar="NAME", help="The value to take the loss of.  [default: the first output]"
)
@click.option(
    "--patience", type=_COUNT, help="End once so many evaluations in a row have not lowered the loss."
)
@click.option("--keep-best", is_flag=True, help="Keep the best checkpoint as 'best', and export its weights.")
@click.option("--freeze-batch-norm", is_flag=True, help="Keep batch normalisation in inference mode.")
@click.option("--shuffle/--no-shuffle", default=True, help="Take the rows in a new order in each epoch.")
@click.option("--seed", type=int, default=0, help="Sets the holdout, the order of the rows and dropout.")
@click.option("--backend", help="[default: onnxruntime]")
@click.option("--provider", "providers", multiple=True, help="An execution provider; repeatable.")
@click.option("--threads", type=_COUNT, help="Threads of the runtime.")
@click.pass_context
def command(
    ctx: click.Context,
    /,
    model: Path,
    data: Path | None,
    output: Path | None,
    keep_best: bool,
    bundle: Path | None,
    **options: Any,
) -> None:
    """Train a model on arrays, a table or texts.

    MODEL is an ONNX model, or a folder of training artifacts. DATA is one of:

    \b
    - an .npz with an array for each input, and 'labels' or 'target';
    - a CSV, JSON Lines or Parquet table with a label column;
    - with --tokenizer, JSON Lines with a "text", or a "prompt" and a "completion".

    The output folder gets the trained model.onnx, a checkpoint, metrics.jsonl and loss.svg. Ctrl-C saves
    them and stops. Exit status 1: the run was stopped, or its loss was no longer finite.

    \b
    Example:
      onnxbind train model.onnx digits.npz --epochs 10 --lr 0.01 -o run
      onnxbind train model.onnx digits.npz --epochs 20 --lr 0.01 -o run --resume
      onnxbind train model.onnx data.jsonl --loss causal_lm --lora 8 --tokenizer tokenizer.json
    """
    from onnxbind.cli._train._run import TrainingRun, write_bundle
    from onnxbind.graphs import files_of
    from onnxbind.training import Diverged, TrainingParameters, prepare_data

    folder = output or Path(f"{model.resolve().stem}-trained")
    results = [folder / name for name in ("checkpoint", "best", "model.onnx", "metrics.jsonl", "loss.svg")]
    if bundle is not None:
        results += [bundle / "step.onnx", bundle / "eval.onnx"]
    refuse_overwriting(results, [*files_of(model), model / "checkpoint", data, options["test_data"]])
    reading = {name: options.pop(name) for name in _OF_THE_DATA}
    settings = _settings(options)
    if keep_best:
        settings["best_path"] = folder / "best"
    if data is None:
        if bundle is None:
            raise click.UsageError("Missing argument 'DATA'.", ctx)
        write_bundle(TrainingParameters(model, **settings), bundle)
        return

    settings["checkpoint_path"] = folder / "checkpoint"
    settings["export_path"] = folder / "model.onnx"
    with printing_warnings():
        prepared = prepare_data(model, data, **reading, **settings)
    if prepared.classes:
        numbered = ", ".join(f"{number} {word}" for number, word in enumerate(prepared.classes))
        click.echo(printable(f"Classes: {numbered}"))
    try:
        finished = TrainingRun(prepared, folder).train(bundle)
    except Diverged as error:
        click.echo(printable(f"Stopped: {error}"), err=True)
        ctx.exit(1)
    if not finished:
        click.echo("Continue with --resume")
        ctx.exit(1)


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `TrainingParameters`. An option that is not given leaves its default."""
    from onnxbind.training import OPTIMIZERS, LoRA

    settings = {name: value for name, value in options.items() if value not in (None, ())}
    if "loss" in settings:
        settings["loss"] = _loss(settings["loss"])
    if "loss_weight" in settings:
        settings["loss_weights"] = _loss_weights(settings.pop("loss_weight"))

    tuning = {name: settings.pop(name) for name in _OF_THE_OPTIMIZER if name in settings}
    if "momentum" in tuning and settings.get("optimizer") != "sgd":
        raise click.UsageError("--momentum needs --optimizer sgd.")
    if tuning:
        settings["optimizer"] = OPTIMIZERS[settings.get("optimizer", "adamw")](**tuning)

    tuning = {name.removeprefix("lora_"): settings.pop(name) for name in _OF_THE_ADAPTERS if name in settings}
    if "lora" in settings:
        settings["lora"] = LoRA(settings["lora"], seed=settings["seed"] % 2**64, **tuning)
    elif tuning:
        raise click.UsageError("--lora-alpha, --lora-dropout and --lora-target need --lora RANK.")
    return settings


def _loss(texts: Sequence[str]) -> str | dict[str, str] | None:
    from onnxbind.training import LOSSES

    kinds = _by_output(texts)
    for output, kind in kinds.items():
        if kind not in LOSSES and (output or kind != "none"):
            raise click.UsageError(f"--loss {kind!r} is not one of {', '.join(LOSSES)}, none.")
    if "" not in kinds:
        return kinds
    if len(kinds) > 1:
        raise click.UsageError("With several losses, write each as --loss OUTPUT=KIND.")
    return None if kinds[""] == "none" else kinds[""]


def _loss_weights(texts: Sequence[str]) -> dict[str, float]:
    try:
        return {output: float(factor) for output, factor in _by_output(texts).items()}
    except ValueError:
        raise click.UsageError("--loss-weight takes OUTPUT=FACTOR, such as boxes=5.") from None


def _by_output(texts: Sequence[str]) -> dict[str, str]:
    return {output: value for output, _, value in (text.rpartition("=") for text in texts)}
