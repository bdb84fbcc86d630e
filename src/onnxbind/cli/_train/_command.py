"""`onnxbind train`."""

from pathlib import Path
from typing import Any

import click

from onnxbind._text import printable

_COUNT = click.IntRange(min=1)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("train")
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("data", type=_FILE)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    help="Folder for the results.  [default: MODEL's name with -trained]",
)
@click.option(
    "--resume", is_flag=True, help="Continue from the checkpoint in the output folder, if there is one."
)
@click.option("--test-data", type=_FILE, help="An .npz to evaluate on, in place of a share of DATA.")
@click.option(
    "--holdout",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.1,
    show_default=True,
    help="Share of DATA kept for evaluation.",
)
@click.option(
    "--loss",
    type=click.Choice(["cross_entropy", "mse", "bce_with_logits", "l1", "none"]),
    help="none: the first output is the loss.  [default: mse if DATA has 'target', else cross_entropy]",
)
@click.option("--optimizer", type=click.Choice(["adamw", "sgd"]), help="[default: adamw]")
@click.option("--learning-rate", "--lr", type=float, help="[default: 0.001]")
@click.option("--warmup-steps", type=click.IntRange(min=0), help="Steps over which the rate rises from 0.")
@click.option("--schedule", type=click.Choice(["constant", "linear"]), help="The rate after the warm-up.")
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
    "--freeze", "frozen", multiple=True, metavar="NAME", help="A weight to leave as it is; repeatable."
)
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
    data: Path,
    output: Path | None,
    test_data: Path | None,
    holdout: float,
    **options: Any,
) -> None:
    """Train a model on the arrays in an .npz file.

    MODEL is an ONNX model, or a folder of training artifacts. DATA has an array for each input, under
    the input's name and with a row for each sample, and 'labels' (cross_entropy) or 'target' (other losses).

    The output folder gets the trained model.onnx, a checkpoint, metrics.jsonl and loss.svg. Ctrl-C saves
    them and stops. Exit status 1: the run was stopped, or its loss was no longer finite.

    \b
    Example:
      onnxbind train model.onnx digits.npz --epochs 10 --lr 0.01 -o run
      onnxbind train model.onnx digits.npz --epochs 20 --lr 0.01 -o run --resume
    """
    from onnxbind.cli._train_run import Run, read_data
    from onnxbind.training import Diverged, TrainingParameters

    settings = {name: value for name, value in options.items() if value not in (None, ())}
    training, testing = read_data(data, test_data, holdout, settings["seed"])
    if settings.get("loss") == "none":
        settings["loss"] = None
    elif "target" in training and "labels" not in training and not model.is_dir():
        settings.setdefault("loss", "mse")
    _gather_optimizer(settings)
    folder = output or Path(f"{model.resolve().stem}-trained")
    parameters = TrainingParameters(
        model, checkpoint_path=folder / "checkpoint", export_path=folder / "model.onnx", **settings
    )
    try:
        finished = Run(parameters, training, testing, folder).train()
    except Diverged as error:
        click.echo(printable(f"Stopped: {error}"), err=True)
        ctx.exit(1)
    if not finished:
        click.echo("Continue with --resume")
        ctx.exit(1)


def _gather_optimizer(settings: dict[str, Any]) -> None:
    from onnxbind.training._optimizers import OPTIMIZERS

    tuning = {
        name: settings.pop(name) for name in ("momentum", "weight_decay", "max_grad_norm") if name in settings
    }
    if "momentum" in tuning and settings.get("optimizer") != "sgd":
        raise click.UsageError("--momentum needs --optimizer sgd.", click.get_current_context())
    if tuning:
        settings["optimizer"] = OPTIMIZERS[settings.get("optimizer", "adamw")](**tuning)
