"""From a file of data to what a `Trainer` takes, with a share of the rows held out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np
from onnx import ModelProto

from onnxbind._util import StrPath, public, write_atomically
from onnxbind.errors import Problem, UnsupportedError, ValidationError
from onnxbind.graphs import load_model, state_constraints
from onnxbind.tables import CsvChoices
from onnxbind.training._checkpoint import Array
from onnxbind.training._data._tables import TableReader, scored_output
from onnxbind.training._data._texts import TextReader
from onnxbind.training._trainer import TokenRows, TrainingParameters, artifact_folder
from onnxbind.typeinfo import Dim, Signature, TensorInfo, TypeInfo

Rows: TypeAlias = dict[str, Array] | TokenRows

_TEXT_BATCH = 4  # Texts are long, and each token has a score for the whole vocabulary.


@public
@attrs.frozen(eq=False)
class TrainingData:
    """What a `Trainer` needs to train on a file. `prepare_data` gives it.

    Attributes:
        parameters: The `TrainingParameters`, with the loss and the batch size that the data implies.
        training: The rows to train on: an array for each input and for the labels, or `TokenRows`.
        testing: The rows to evaluate on, in the same form and with the same class numbers; or None.
        classes: The word that each class number stands for. It is empty if the labels are numbers.
        columns: For each input that is made of several of a table's columns, their titles in order.
    """

    parameters: TrainingParameters
    training: Rows = attrs.field(repr=False)
    testing: Rows | None = attrs.field(repr=False)
    classes: tuple[str, ...] = ()
    columns: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)

    def state_names(self, trained: StrPath) -> None:
        """Write `columns` and `classes` into the file of the trained model, as its constraints.

        A later table is then matched by name. Names that the model already states are kept.
        """
        if not self.columns and not self.classes:
            return
        signature = Signature.from_model(trained)
        matrices = [name for name, info in signature.inputs.items() if len(_row_shape(info)) == 1]
        columns = {name: titles for name, titles in self.columns.items() if name in matrices}
        output = scored_output(self.parameters, signature)
        labels = {}
        if _row_shape(signature.outputs.get(output)) == (len(self.classes),):
            labels[output] = self.classes
        stated = signature.constraints
        known = attrs.evolve(stated, columns=columns | stated.columns, labels=labels | stated.labels)
        model = load_model(trained, external_data=False)
        state_constraints(model, known)
        # Not `save_model`, which would remove the data file that the model still uses.
        write_atomically(trained, model.SerializeToString())


def prepare_data(
    model: StrPath | bytes | ModelProto,
    data: StrPath,
    *,
    test_data: StrPath | None = None,
    holdout: float = 0.1,
    label: str | Sequence[str] = (),
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    tokenizer: StrPath | None = None,
    max_length: int = 1024,
    end_token: str | None = None,
    **settings: Any,
) -> TrainingData:
    """Read a file of data for a `Trainer`, as `onnxbind train` does. The arguments are named as its flags.

    A text that is cut or left out, and a guess about a table's layout, each give a `UserWarning`.

    Args:
        model: A forward model, or a folder of artifacts.
        data: An .npz file with an array for each input, and `labels` or `target`; a CSV, JSON Lines or
            Parquet table with a label column; or, with a `tokenizer`, JSON Lines of texts.
        test_data: A file of the same kind to evaluate on, in place of a share of `data`.
        holdout: The share of the rows that is kept for evaluation. The `seed` chooses them.
        label: The table's label column, or several for a regression. By default it is the column named
            label, labels or target. Words are numbered as the model states them, or else alphabetically.
        encoding: That of a text file which is not Unicode, such as "cp1252".
        decimal: The decimal mark of a CSV file.
        tokenizer: A tokenizer.json. Each record has a "text", or a "prompt" and a "completion".
        max_length: The number of tokens that a text is cut to.
        end_token: The token that closes each text; by default the tokenizer's own.
        settings: Those of `TrainingParameters`. Without a `loss`, it is "causal_lm" for texts, "mse" for
            a `target`, and otherwise "cross_entropy".
    """
    if not 0 <= holdout < 1:
        raise ValidationError(Problem("--holdout", "a share from 0 to below 1", str(holdout)))
    if max_length < 2:
        raise ValidationError(Problem("--max-length", "2 or more", str(max_length)))
    parameters = TrainingParameters(model, **settings)
    is_folder = artifact_folder(parameters) is not None
    is_loss_open = "loss" not in settings and not is_folder
    path = Path(data)
    reader: TextReader | TableReader
    if tokenizer is not None:
        if is_loss_open:
            parameters = attrs.evolve(parameters, loss="causal_lm")
        if parameters.loss != "causal_lm" and not is_folder:
            raise UnsupportedError("--tokenizer needs --loss causal_lm")
        parameters = attrs.evolve(parameters, batch_size=parameters.batch_size or _TEXT_BATCH)
        reader = TextReader(Path(tokenizer), end_token, max_length, encoding)
    elif parameters.loss == "causal_lm" and path.suffix.lower() != ".npz":
        raise UnsupportedError("--loss causal_lm needs --tokenizer, or an .npz of input_ids and labels")
    else:
        labels = [label] if isinstance(label, str) else list(label)
        reader = TableReader(parameters, settings.get("loss"), labels, CsvChoices(encoding, decimal))

    training = reader.read(path)
    if is_loss_open and isinstance(training, dict) and "target" in training and "labels" not in training:
        parameters = attrs.evolve(parameters, loss="mse")
    if test_data is None:
        training, testing = _split(training, holdout, parameters, path)
    else:
        testing = reader.read(Path(test_data))
    if isinstance(reader, TextReader):
        return TrainingData(parameters, training, testing)
    return TrainingData(parameters, training, testing, reader.words, reader.columns)


def _split(whole: Rows, share: float, parameters: TrainingParameters, path: Path) -> tuple[Rows, Rows | None]:
    """The rows to train on, and a seeded share to evaluate on. Neither is empty, and a pair stays whole."""
    rows = _row_count(whole, path)
    is_paired = parameters.loss == "contrastive" and rows % 2 == 0
    samples = np.arange(rows).reshape(-1, 2 if is_paired else 1)
    if not share or len(samples) < 2:
        return whole, None
    held = min(max(round(len(samples) * share), 1), len(samples) - 1)
    order = samples[np.random.default_rng(parameters.seed % 2**64).permutation(len(samples))]
    return _taken(whole, np.sort(order[held:], axis=None)), _taken(whole, np.sort(order[:held], axis=None))


def _row_count(whole: Rows, path: Path) -> int:
    if isinstance(whole, TokenRows):
        return len(whole.rows)
    lengths = {name: len(array) for name, array in whole.items() if array.ndim}
    if len(set(lengths.values())) != 1:
        raise ValidationError(Problem(str(path), "arrays with the same number of rows", str(lengths)))
    return next(iter(lengths.values()))


def _taken(whole: Rows, rows: Array) -> Rows:
    if isinstance(whole, TokenRows):
        return TokenRows([whole.rows[at] for at in rows])
    return {name: array[rows] if array.ndim else array for name, array in whole.items()}


def _row_shape(info: TypeInfo | None) -> tuple[Dim, ...]:
    if not isinstance(info, TensorInfo) or info.shape is None:
        return ()
    return tuple(info.shape[1:])
