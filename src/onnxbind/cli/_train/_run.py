"""What `onnxbind train` does once its arguments are parsed."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from onnxbind._files import write_atomically
from onnxbind._text import printable
from onnxbind.cli._train_metrics import MetricsLog
from onnxbind.cli._train_plot import loss_plot
from onnxbind.errors import Problem, ValidationError
from onnxbind.testdata_loader._npz import read_npz
from onnxbind.training import Evaluation, Trainer, TrainingParameters, TrainingStep
from onnxbind.training._checkpoint_format import Array

Table = dict[str, Array]


def read_data(data: Path, test_data: Path | None, holdout: float, seed: int) -> tuple[Table, Table | None]:
    """The training rows and the testing rows, which are a seeded share of `data` if they have no file."""
    if math.isnan(holdout):  # It passes the option's range check.
        raise ValidationError(Problem("--holdout", "a share from 0 to below 1", "nan"))
    table = read_npz(data)
    if test_data is not None:
        return table, read_npz(test_data)
    lengths = {name: len(array) for name, array in table.items() if array.ndim}
    if len(set(lengths.values())) != 1:
        raise ValidationError(Problem(str(data), "arrays with the same number of rows", str(lengths)))
    rows = next(iter(lengths.values()))
    held = min(max(round(rows * holdout), 1), rows - 1) if holdout else 0
    if held <= 0:
        return table, None
    order = np.random.default_rng(seed % 2**64).permutation(rows)
    training, testing = (
        {name: array[np.sort(chosen)] if array.ndim else array for name, array in table.items()}
        for chosen in (order[held:], order[:held])
    )
    return training, testing


class Run:
    """One run of the trainer, with its progress bar, metrics file and plot."""

    def __init__(
        self, parameters: TrainingParameters, training: Table, testing: Table | None, folder: Path
    ) -> None:
        self._folder = folder
        self._trainer = Trainer(
            parameters,
            training_batches=training,
            testing_batches=testing,
            on_step=self._record_step,
            on_evaluation=self._record_evaluation,
        )
        folder.mkdir(parents=True, exist_ok=True)
        self._log = MetricsLog(folder / "metrics.jsonl", self._trainer.step)
        console = Console(stderr=True)
        console.quiet = not console.is_terminal  # Even a disabled bar prints blank lines in rich 13.
        self._progress = Progress(
            TextColumn("epoch {task.fields[epoch]}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("loss {task.fields[loss]}"),
            TimeRemainingColumn(),
            console=console,
            transient=True,
            disable=console.quiet,
            redirect_stdout=False,
        )
        total, done = self._trainer.total_steps, self._trainer.step
        self._task = self._progress.add_task("", total=total, completed=done, epoch="-", loss="-")

    def train(self) -> bool:
        """Gives whether the run reached its end."""
        trainer = self._trainer
        click.echo(trainer.describe())
        if trainer.step:
            click.echo(f"Resuming after step {trainer.step} of {trainer.total_steps}")
        try:
            with trainer, self._progress, self._stopping_on_signals():
                result = trainer.run()
        finally:
            self._draw()
        ending = "Stopped" if result.stopped else "Finished"
        loss = f" with a training loss of {result.losses[-1]:.4g}" if result.losses else ""
        click.echo(f"{ending} after step {result.steps}{loss}")
        click.echo(printable(f"Saved model.onnx, checkpoint, metrics.jsonl and loss.svg in {self._folder}"))
        return not result.stopped

    def _record_step(self, step: TrainingStep) -> None:
        self._log.add(
            "step", step=step.step, epoch=step.epoch, loss=step.loss, learning_rate=step.learning_rate
        )
        self._progress.update(self._task, completed=step.step, epoch=step.epoch + 1, loss=f"{step.loss:.4g}")

    def _record_evaluation(self, found: Evaluation) -> None:
        self._log.add(
            "evaluation", step=found.step, loss=found.loss, accuracy=found.accuracy, samples=found.samples
        )
        self._draw()
        accuracy = "" if found.accuracy is None else f", accuracy {found.accuracy:.2%}"
        self._progress.stop()  # The line goes to stdout, which may share a terminal with the bar.
        click.echo(
            f"step {found.step}: evaluation loss {found.loss:.4g}{accuracy} on {found.samples} samples"
        )
        self._progress.start()

    def _draw(self) -> None:
        plot = loss_plot(self._log.losses("step"), self._log.losses("evaluation"))
        write_atomically(self._folder / "loss.svg", plot)

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        """The first Ctrl-C, or a request to terminate, ends the run cleanly; a second acts as usual."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        usual = {kind: signal.getsignal(kind) for kind in (signal.SIGINT, signal.SIGTERM) if in_main_thread}

        def restore() -> None:
            for kind, handler in usual.items():
                signal.signal(kind, handler)

        def stop(*_: object) -> None:
            restore()
            self._trainer.stop()

        for kind in usual:
            signal.signal(kind, stop)
        try:
            yield
        finally:
            restore()
