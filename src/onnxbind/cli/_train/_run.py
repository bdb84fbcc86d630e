"""What `onnxbind train` does once its arguments are parsed."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from onnxbind._util import locked, printable
from onnxbind.training import (
    Evaluation,
    MetricsLog,
    TokenRows,
    Trainer,
    TrainingData,
    TrainingParameters,
    TrainingStep,
    core_of,
    open_session,
)

_PLOT_GROWTH = 1.05  # The plot reads every step, so it is drawn again only when the run is this much longer.


def write_bundle(parameters: TrainingParameters, folder: Path) -> None:
    """A bundle that starts from the model as it is."""
    with open_session(parameters, None) as session:
        if parameters.learning_rate is not None:
            session.learning_rate = parameters.learning_rate
        session.export_bundle(folder)
    click.echo(printable(f"Saved a bundle in {folder}"))


class TrainingRun:
    """One run of the trainer, with its progress bar, metrics file and plot."""

    def __init__(self, data: TrainingData, folder: Path) -> None:
        self._data = data
        self._folder = folder
        self._seconds = 0.0  # Spent in train steps.
        self._since = time.monotonic()  # When the last one ended.
        self._next_plot = 0.0
        self._trainer = Trainer(
            data.parameters,
            training_batches=data.training,
            testing_batches=data.testing,
            on_step=self._record_step,
            on_evaluation=self._record_evaluation,
        )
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
        total = self._trainer.total_steps
        self._task = self._progress.add_task(
            "", total=total, completed=self._trainer.step, epoch="-", loss="-"
        )

    def train(self, bundle: Path | None) -> bool:
        """Gives whether the run reached its end."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(self._folder, purpose="train-", wait=False):
            self._log = MetricsLog(self._folder / "metrics.jsonl", self._trainer.step)
            return self._train(bundle)

    def _train(self, bundle: Path | None) -> bool:
        trainer = self._trainer
        click.echo(trainer.describe())
        if trainer.step:
            click.echo(f"Resuming after step {trainer.step} of {trainer.total_steps}")
        try:
            with trainer, self._progress, self._stopping_on_signals():
                self._since = time.monotonic()
                result = trainer.run()
                self._save_extras(bundle)
        finally:
            self._log.save_plot(self._folder / "loss.svg")
        ending = "Stopped" if result.stopped else "Finished"
        loss = f" with a training loss of {self._loss_text(result.losses[-1])}" if result.losses else ""
        click.echo(f"{ending} after step {result.steps}{loss}{self._speed()}")
        click.echo(printable(f"Saved model.onnx, checkpoint, metrics.jsonl and loss.svg in {self._folder}"))
        return not result.stopped

    def _save_extras(self, bundle: Path | None) -> None:
        self._data.state_names(self._folder / "model.onnx")
        session = self._trainer.session
        roles = core_of(session).graphs.roles
        if roles.lora is not None and len(roles.gradients) == 2 * len(roles.lora.modules):
            session.save_adapter(self._folder / "adapter")
            click.echo(printable(f"Saved the adapters, as peft's files, in {self._folder / 'adapter'}"))
        if bundle is not None:
            session.export_bundle(bundle)
            click.echo(printable(f"Saved a bundle in {bundle}"))

    def _speed(self) -> str:
        if not isinstance(self._data.training, TokenRows) or not self._seconds:
            return ""
        return f", {self._data.training.served / self._seconds:,.0f} tokens a second"

    def _loss_text(self, loss: float) -> str:
        if self._data.parameters.loss == "causal_lm" or isinstance(self._data.training, TokenRows):
            return f"{loss:.4g}, perplexity {math.exp(min(loss, 700)):.4g}"
        return f"{loss:.4g}"

    def _record_step(self, step: TrainingStep) -> None:
        now = time.monotonic()
        self._seconds += now - self._since
        self._since = now
        self._log.add_step(step)
        loss = self._loss_text(step.loss) + self._speed()
        self._progress.update(self._task, completed=step.step, epoch=step.epoch + 1, loss=loss)

    def _record_evaluation(self, found: Evaluation) -> None:
        self._log.add_evaluation(found)
        if found.step >= self._next_plot:
            self._log.save_plot(self._folder / "loss.svg")
            self._next_plot = found.step * _PLOT_GROWTH
        accuracy = "" if found.accuracy is None else f", accuracy {found.accuracy:.2%}"
        self._progress.stop()  # The line goes to stdout, which may share a terminal with the bar.
        loss = self._loss_text(found.loss)
        click.echo(f"step {found.step}: evaluation loss {loss}{accuracy} on {found.samples} samples")
        self._progress.start()
        self._since = time.monotonic()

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
