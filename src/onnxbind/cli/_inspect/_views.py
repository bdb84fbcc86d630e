"""What `inspect` shows of each kind of file, as lines and as JSON."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np

from onnxbind import values
from onnxbind._util import and_more, capped, printable, shortened
from onnxbind.cli._shared_options import printed_json
from onnxbind.errors import FormatError
from onnxbind.typeinfo import (
    METADATA_KEY,
    ElementType,
    Signature,
    TensorInfo,
    TypeInfo,
    column_lists,
    column_path,
    denotations_of,
    parse,
    read_signature,
)
from onnxbind.values import (
    SparseTensor,
    choices_text,
    describe,
    range_text,
)

_SHOWN_ITEMS = 20
_NAME_COLUMN = 48


class View(Protocol):
    def lines(self) -> Iterator[str]: ...
    def to_json(self) -> dict[str, Any]: ...


def view_of(path: Path, declared: str | None) -> View:
    """The view of a file. Its content says what it is; its name only says what to try first."""
    if declared is not None:
        info = parse(declared)
        return _ValueView(values.stored_name(path, info), values.load(path, info), info)
    if _is_checkpoint(path):
        return _CheckpointView(path)
    readers: list[Callable[[], View]] = [
        lambda: _SignatureView(read_signature(path)),
        lambda: _ValueView(*values.load_guessing(path)),
    ]
    suffix = path.suffix.lower()
    first, second = reversed(readers) if suffix == ".pb" else readers
    try:
        return first()
    except FormatError as error:
        if suffix in (".onnx", ".json") or not path.is_file():
            raise
        try:
            return second()
        except FormatError:
            raise error from None


def _is_checkpoint(path: Path) -> bool:
    if path.is_dir():
        if any(path.glob("*.pbseq")):
            return True  # Its reader explains this older format.
        raise FormatError(f"{path}: this is a folder; name a model, a .pb value or a checkpoint")
    if path.suffix.lower() == ".ckpt" or path.name == "checkpoint":
        return True
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(8)[4:] == b"ODTC"  # The identifier of its FlatBuffers schema.


def _section(title: str, rows: Mapping[str, object]) -> Iterator[str]:
    if rows:
        yield title
        width = min(max(len(printable(name)) for name in rows), _NAME_COLUMN)
        yield from (f"  {printable(name):{width}}  {text}" for name, text in rows.items())


@attrs.frozen
class _SignatureView:
    signature: Signature

    def to_json(self) -> dict[str, Any]:
        return self.signature.to_json()

    def lines(self) -> Iterator[str]:
        for title in ("inputs", "overridable", "outputs"):
            types = getattr(self.signature, title)
            yield from _section(title, {name: info or "(no declared type)" for name, info in types.items()})
        constraints = self.signature.constraints
        yield from _section("ranges", {name: range_text(ends) for name, ends in constraints.ranges.items()})
        for title, lists in (("columns", constraints.columns), ("labels", constraints.labels)):
            texts = {name: capped(list(map(str, items)), _SHOWN_ITEMS) for name, items in lists.items()}
            yield from _section(title, {name: ", ".join(items) for name, items in texts.items()})
        yield from _section("multiples", constraints.multiples)
        yield from _section("categories", dict(self._categories()))
        keys = {name: choices_text(items, False, _SHOWN_ITEMS) for name, items in constraints.keys.items()}
        yield from _section("keys", keys)
        yield from _section("denotations", dict(self._denotations()))
        about = self.signature.metadata
        facts = {
            "graph": about.graph_name,
            "producer": f"{about.producer_name} {about.producer_version}".strip(),
            "IR version": about.ir_version,
            "opsets": ", ".join(f"{domain or 'ai.onnx'} {number}" for domain, number in about.opsets.items()),
            "domain": about.domain,
            "version": about.model_version,
            "doc": shortened(about.doc_string, 200),
        }
        yield from _section("model", {name: fact for name, fact in facts.items() if fact})
        others = {key: text for key, text in about.properties.items() if key != METADATA_KEY}
        yield from _section("metadata", {key: shortened(str(text), 200) for key, text in others.items()})

    def _categories(self) -> Iterator[tuple[str, str]]:
        constraints = self.signature.constraints
        for name in constraints.categories | constraints.column_categories:
            columns = column_lists(name, constraints)
            if name in constraints.categories:
                is_lenient = name in constraints.lenient and not columns  # Each column tells for itself.
                yield name, choices_text(constraints.categories[name], is_lenient, _SHOWN_ITEMS)
            for column, entry in columns.items():
                yield (
                    column_path(name, column),
                    choices_text(entry["categories"], entry["lenient"], _SHOWN_ITEMS),
                )

    def _denotations(self) -> Iterator[tuple[str, str]]:
        signature = self.signature
        for name, info in (signature.inputs | signature.overridable | signature.outputs).items():
            for (steps, axis), text in denotations_of(info).items():
                yield name + steps + ("" if axis is None else f" axis {axis}"), text


@attrs.frozen
class _ValueView:
    name: str
    value: Any
    info: TypeInfo | None

    def to_json(self) -> dict[str, Any]:
        data = printed_json(self.value, self.info)
        return {"format": 1, "name": self.name, "type": self.info and str(self.info), "value": data}

    def lines(self) -> Iterator[str]:
        yield f"{self.name or '(unnamed)'}: {self.info or 'a type that the file does not settle'}"
        yield from _value_lines(self.value, "  ")


def _value_lines(value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, np.ndarray):
        items = value if value.dtype != object else np.frompyfunc(lambda item: item[:80], 1, 1)(value)
        # The corners that numpy shows of a large array still number six to the power of its rank.
        shown = np.asarray(items, value.dtype) if value.ndim <= 4 or value.size <= 200 else items.ravel()
        text = np.array2string(shown, max_line_width=100, threshold=200, separator=", ")
        yield from (indent + line for line in text.split("\n"))
    elif isinstance(value, SparseTensor):
        entries = zip(map(tuple, value.coordinates()[:_SHOWN_ITEMS].tolist()), value.values, strict=False)
        yield from (f"{indent}{list(position)}: {item}" for position, item in entries)
        yield f"{indent}({len(value.values)} stored)"
    elif isinstance(value, list | dict) and value:
        for key, item in islice(value.items() if isinstance(value, dict) else enumerate(value), _SHOWN_ITEMS):
            if isinstance(item, np.ndarray | SparseTensor | list | dict):
                yield f"{indent}[{key!r}]: {describe(item)}"
                yield from _value_lines(item, indent + "  ")
            else:
                yield f"{indent}[{key!r}]: {shortened(repr(item))}"
        if len(value) > _SHOWN_ITEMS:
            yield indent + and_more(len(value) - _SHOWN_ITEMS, "{}")
    else:
        yield indent + ("absent" if value is None else repr(value))


class _CheckpointView:
    def __init__(self, path: Path) -> None:
        from onnxbind.training import Checkpoint, state_of

        self._checkpoint = checkpoint = Checkpoint.load(path)
        # A nominal checkpoint has element types, but neither shapes nor values.
        self._arrays = state_of(checkpoint).arrays
        self._types = {
            name: TensorInfo(
                ElementType.from_dtype(array.dtype), None if checkpoint.is_nominal else array.shape
            )
            for name, array in self._arrays.items()
        }

    def to_json(self) -> dict[str, Any]:
        checkpoint = self._checkpoint
        trainable = set(checkpoint.trainable)
        return {
            "format": 1,
            "parameters": [
                {"name": name, "type": str(info), "trainable": name in trainable}
                for name, info in self._types.items()
            ],
            "nominal": checkpoint.is_nominal,
            "optimizer_steps": checkpoint.optimizer_steps,
            "properties": {name: values.to_json(value) for name, value in checkpoint.properties.items()},
        }

    def lines(self) -> Iterator[str]:
        checkpoint = self._checkpoint
        steps = checkpoint.optimizer_steps
        state = "no optimizer state" if steps is None else f"optimizer state after {steps} steps"
        yield f"{'nominal ' if checkpoint.is_nominal else ''}checkpoint, with {state}"
        for title, names in (("trainable", checkpoint.trainable), ("frozen", checkpoint.frozen)):
            count = sum(math.prod(self._arrays[name].shape) for name in names)
            heading = title if checkpoint.is_nominal else f"{title} ({count:,} elements)"
            yield from _section(heading, {name: self._types[name] for name in names})
        properties = {name: shortened(repr(value), 200) for name, value in checkpoint.properties.items()}
        yield from _section("properties", properties)


class ParametersView:
    def __init__(self, path: Path) -> None:
        from onnxbind.training import describe_parameters

        self._parameters = describe_parameters(path)

    def to_json(self) -> dict[str, Any]:
        return {"parameters": [attrs.asdict(info) | {"trained": info.trained} for info in self._parameters]}

    def lines(self) -> Iterator[str]:
        """Small constants, such as shapes and axes, are only counted."""
        shown = [info for info in self._parameters if info.role != "constant" or math.prod(info.shape) > 16]
        for info in shown:
            aliases = f" ({', '.join(info.aliases)})" if info.aliases else ""
            yield f"{info.name}{aliases}: {info.element_type}[{','.join(map(str, info.shape))}]"
            verdict = "trained" if info.trained else "not trained"
            if info.guessed:
                verdict = "to be chosen"
            yield f"  {info.role}, {verdict}: {info.reason}"
        trained = [math.prod(info.shape) for info in self._parameters if info.trained]
        hidden = len(self._parameters) - len(shown)
        yield f"Trained by default: {sum(trained):,} values in {len(trained)} weights"
        if undecided := sum(info.guessed for info in self._parameters):
            yield f"Undecided: {undecided}; train them too with --train '*', or pass --freeze undecided"
        yield f"Not shown: {hidden} small constants"
