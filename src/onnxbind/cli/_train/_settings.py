"""From the options of `onnxbind train` to its data and its `TrainingParameters`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import click

from onnxbind.cli._train._data import Data, read_data
from onnxbind.cli._train._tables import TableReader
from onnxbind.cli._train._texts import TextReader
from onnxbind.tables import CsvChoices
from onnxbind.training import LOSSES, OPTIMIZERS, LoRA

_TEXT_BATCH = 4  # Texts are long, and each token has a score for the whole vocabulary.
_OF_THE_DATA = ("labels", "encoding", "decimal", "tokenizer", "max_length", "end_token")


class Job(NamedTuple):
    training: Data | None
    testing: Data | None
    settings: dict[str, Any]
    tables: TableReader | None


def data_and_settings(
    model: Path, data: Path | None, test_data: Path | None, holdout: float, options: dict[str, Any]
) -> Job:
    settings = {n: v for n, v in options.items() if v not in (None, ()) and n not in _OF_THE_DATA}
    _gather_losses(settings)
    _gather_optimizer(settings)
    _gather_adapters(settings)
    if data is None:
        return Job(None, None, settings, None)
    tables = None
    read: Callable[[Path], Data]
    if options["tokenizer"]:
        if not model.is_dir() and settings.setdefault("loss", "causal_lm") != "causal_lm":
            raise _misuse("--tokenizer needs --loss causal_lm.")
        settings.setdefault("batch_size", _TEXT_BATCH)
        read = TextReader(
            *(options[name] for name in ("tokenizer", "end_token", "max_length", "encoding"))
        ).read
    elif settings.get("loss") == "causal_lm" and data.suffix.lower() != ".npz":
        raise _misuse("--loss causal_lm needs --tokenizer, or an .npz of input_ids and labels.")
    else:
        choices = CsvChoices(options["encoding"], options["decimal"])
        tables = TableReader(model, options["labels"], settings, choices)
        read = tables.read
    paired = settings.get("loss") == "contrastive"
    training, testing = read_data(read, data, test_data, holdout, settings["seed"], paired=paired)
    if (
        isinstance(training, dict)
        and "target" in training
        and "labels" not in training
        and not model.is_dir()
    ):
        settings.setdefault("loss", "mse")
    return Job(training, testing, settings, tables)


def _misuse(message: str) -> click.UsageError:
    return click.UsageError(message, click.get_current_context())


def _by_output(texts: Sequence[str]) -> dict[str, str]:
    return {output: value for output, _, value in (text.rpartition("=") for text in texts)}


def _gather_losses(settings: dict[str, Any]) -> None:
    kinds = _by_output(settings.pop("loss", ()))
    for output, kind in kinds.items():
        if kind not in LOSSES and (output or kind != "none"):
            raise _misuse(f"--loss {kind!r} is not one of {', '.join(LOSSES)}, none.")
    if "" in kinds and len(kinds) > 1:
        raise _misuse("With several losses, write each as --loss OUTPUT=KIND.")
    if kinds:
        settings["loss"] = None if kinds.get("") == "none" else kinds.get("", kinds)
    if factors := _by_output(settings.pop("loss_weight", ())):
        try:
            settings["loss_weights"] = {output: float(factor) for output, factor in factors.items()}
        except ValueError:
            raise _misuse("--loss-weight takes OUTPUT=FACTOR, such as boxes=5.") from None


def _gather_optimizer(settings: dict[str, Any]) -> None:
    tuning = {
        name: settings.pop(name) for name in ("momentum", "weight_decay", "max_grad_norm") if name in settings
    }
    if "momentum" in tuning and settings.get("optimizer") != "sgd":
        raise _misuse("--momentum needs --optimizer sgd.")
    if tuning:
        settings["optimizer"] = OPTIMIZERS[settings.get("optimizer", "adamw")](**tuning)


def _gather_adapters(settings: dict[str, Any]) -> None:
    tuning = {
        n: settings.pop(f"lora_{n}") for n in ("alpha", "dropout", "targets") if f"lora_{n}" in settings
    }
    if "lora" in settings:
        settings["lora"] = LoRA(settings["lora"], seed=settings["seed"] % 2**64, **tuning)
    elif tuning:
        raise _misuse("--lora-alpha, --lora-dropout and --lora-target need --lora RANK.")
