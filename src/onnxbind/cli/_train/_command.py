"""`onnxbind train`."""

from pathlib import Path
from typing import Any

import click

from onnxbind._util import printable, refuse_overwriting

_COUNT = click.IntRange(min=1)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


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
@click.option("--label", "labels", multiple=True, metavar="COLUMN", help="A table's label.  [default: label]")
@click.option("--encoding", metavar="NAME", help="The encoding of a text file that is not Unicode.")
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
    test_data: Path | None,
    holdout: float,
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
    from onnxbind.cli._signature_files import files_of
    from onnxbind.cli._train._run import TrainingRun, write_bundle
    from onnxbind.cli._train._settings import data_and_settings
    from onnxbind.training import Diverged, TrainingParameters

    if data is None and bundle is None:
        raise click.UsageError("Missing argument 'DATA'.", ctx)
    folder = output or Path(f"{model.resolve().stem}-trained")
    results = [folder / name for name in ("checkpoint", "best", "model.onnx", "metrics.jsonl", "loss.svg")]
    results += [bundle / name for name in ("step.onnx", "eval.onnx")] if bundle else []
    refuse_overwriting(results, [*files_of(model), model / "checkpoint", data, test_data])
    training, testing, settings, tables = data_and_settings(model, data, test_data, holdout, options)
    if settings.pop("keep_best"):
        settings["best_path"] = folder / "best"
    if training is None:
        assert bundle is not None
        write_bundle(TrainingParameters(model, **settings), bundle)
        return
    parameters = TrainingParameters(
        model, checkpoint_path=folder / "checkpoint", export_path=folder / "model.onnx", **settings
    )
    try:
        finished = TrainingRun(parameters, training, testing, folder, tables).train(bundle)
    except Diverged as error:
        click.echo(printable(f"Stopped: {error}"), err=True)
        ctx.exit(1)
    if not finished:
        click.echo("Continue with --resume")
        ctx.exit(1)
