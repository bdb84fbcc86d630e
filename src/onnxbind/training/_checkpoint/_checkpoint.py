"""The checkpoint: parameters, optimizer state and properties."""

import io
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path

import numpy as np

from onnxbind._files import StrPath
from onnxbind._text import is_unicode, shortened
from onnxbind.errors import Problem, ValidationError
from onnxbind.training import _checkpoint_reader, _checkpoint_writer
from onnxbind.training._checkpoint_format import Array, Contents, OptimizerState, Property
from onnxbind.typeinfo import ElementType, TensorInfo
from onnxbind.values import coerce

# Our own counters travel as properties, which onnxruntime-training keeps when it saves the file again.
_COUNTER_PREFIX = "onnxbind."
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # The least value that rounds to infinity.


def _type_of(array: Array) -> TensorInfo:
    return TensorInfo(ElementType.from_dtype(array.dtype), array.shape)


class Parameters(Mapping[str, Array]):
    """A checkpoint's parameters by name.

    Reading gives the live array, not a copy, so it changes as a session trains. Assigning checks the
    element type and the shape, and copies into that array.
    """

    def __init__(self, arrays: dict[str, Array]) -> None:
        self._arrays = arrays
        self._missing: set[str] = set()  # Those of a nominal checkpoint that have no value yet.
        self._unshaped: set[str] = set()  # Those of `_missing` whose shape no session has given either.
        self._on_assign: Callable[[str], None] | None = None

    def __getitem__(self, name: str) -> Array:
        if name in self._missing:
            note = "assign it, or call from_buffer"
            raise ValidationError(Problem(name, "a value", "none, as the checkpoint is nominal", note))
        return self._arrays[name]

    def __setitem__(self, name: str, value: object) -> None:
        current = self._arrays[name]
        declared = _type_of(current)
        try:
            array = coerce(value, TensorInfo(declared.element_type, None), strict=True)
        except ValidationError as error:
            raise error.under(name) from None
        if name in self._unshaped:
            self._arrays[name] = np.array(array, order="C")
        elif array.shape != current.shape:
            raise ValidationError(Problem(name, str(declared), str(_type_of(array))))
        else:
            np.copyto(current, array)
        self._missing.discard(name)
        self._unshaped.discard(name)
        if self._on_assign is not None:
            self._on_assign(name)

    def __contains__(self, name: object) -> bool:
        return name in self._arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Parameters({list(self._arrays)})"

    def _adopt(self, name: str, storage: Array) -> None:
        """Move a parameter into memory that a session has bound. The caller has checked type and shape."""
        if name not in self._missing:
            np.copyto(storage, self._arrays[name])
        self._unshaped.discard(name)
        self._arrays[name] = storage


class Properties(MutableMapping[str, Property]):
    """The caller's own values in a checkpoint: 64-bit integers, 32-bit floats and text.

    A float is rounded when it is assigned, so a value reads the same before and after a save.
    """

    def __init__(self) -> None:
        self._values: dict[str, Property] = {}

    def __getitem__(self, name: str) -> Property:
        return self._values[name]

    def __setitem__(self, name: str, value: Property) -> None:
        if not _is_text(name) or name.startswith(_COUNTER_PREFIX):
            expected = f"a name that is text and does not start with {_COUNTER_PREFIX!r}"
            raise ValidationError(Problem("properties", expected, shortened(repr(name))))
        self._values[name] = _as_property(value, f"properties[{name!r}]")

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Properties({self._values})"


def _is_text(value: object) -> bool:
    return isinstance(value, str) and is_unicode(value)


def _as_property(value: object, path: str) -> Property:
    if isinstance(value, np.ndarray) and value.ndim == 0:  # A loss, as a step returns it.
        value = value.item()
    if _is_text(value):
        return str(value)
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if -(2**63) <= int(value) < 2**63:
            return int(value)
        raise ValidationError(Problem(path, "an integer that fits in 64 bits", "a larger one"))
    if isinstance(value, float | np.floating):
        if math.isfinite(value) and abs(float(value)) >= _FLOAT32_OVERFLOW:
            raise ValidationError(Problem(path, "a float that fits in 32 bits", repr(value)))
        return float(np.float32(value))
    raise ValidationError(Problem(path, "an int, a float or a str", shortened(repr(value))))


class Checkpoint:
    """The state of a training run, in the file format of onnxruntime-training 1.19.

    `Checkpoint.load` reads one. The constructor makes one from arrays by name, which it uses without a copy
    where it can; all but those named in `frozen` are trainable.
    """

    def __init__(
        self,
        parameters: Mapping[str, Array],
        *,
        frozen: Iterable[str] = (),
        properties: Mapping[str, Property] | None = None,
    ) -> None:
        frozen = set(frozen)
        if unknown := sorted(frozen - parameters.keys()):
            raise ValidationError(Problem("frozen", "names of parameters", str(unknown)))
        self._parameters = Parameters({name: _own(array) for name, array in parameters.items()})
        self._trainable = tuple(name for name in parameters if name not in frozen)
        self._frozen = tuple(name for name in parameters if name in frozen)
        self._properties = Properties()
        self._properties.update(properties or {})
        self._optimizer: OptimizerState | None = None
        self._counters: dict[str, int] = {}

    @classmethod
    def load(cls, source: StrPath | bytes | bytearray | memoryview) -> "Checkpoint":
        """Read a checkpoint from a path, or from the bytes of its file.

        A damaged or foreign file raises `FormatError`. External data is read from `<path>.data`.
        """
        if isinstance(source, bytes | bytearray | memoryview):
            contents = _checkpoint_reader.read_bytes(source)
        else:
            contents = _checkpoint_reader.read_path(Path(source))
        checkpoint = cls(contents.trainable | contents.frozen, frozen=contents.frozen)
        checkpoint._optimizer = contents.optimizer
        if contents.nominal:
            checkpoint._parameters._missing.update(checkpoint._parameters)
            checkpoint._parameters._unshaped.update(checkpoint._parameters)
        for name, value in contents.properties.items():
            if name.startswith(_COUNTER_PREFIX) and isinstance(value, int):
                checkpoint._counters[name.removeprefix(_COUNTER_PREFIX)] = value
            else:
                checkpoint._properties._values[name] = value
        return checkpoint

    @property
    def parameters(self) -> Parameters:
        """Arrays by name, to read or assign. An assignment is seen by a live session."""
        return self._parameters

    @property
    def properties(self) -> Properties:
        """A mutable mapping of names to the caller's own `int`, `float` and `str` values."""
        return self._properties

    @property
    def trainable(self) -> tuple[str, ...]:
        """The names of the parameters that have gradients."""
        return self._trainable

    @property
    def frozen(self) -> tuple[str, ...]:
        """The names of the other parameters."""
        return self._frozen

    @property
    def is_nominal(self) -> bool:
        """Whether some parameter has only a name and an element type, and still waits for its value."""
        return bool(self._parameters._missing)

    @property
    def optimizer_steps(self) -> int | None:
        """How many steps the optimizer has taken, or `None` when there is no optimizer state."""
        return None if self._optimizer is None else self._optimizer.step

    def save(
        self,
        path: StrPath,
        *,
        optimizer_state: bool = True,
        external_data: bool | None = None,
        nominal: bool = False,
    ) -> None:
        """Replace the file at `path`. A kill or a full disk leaves the old checkpoint whole.

        `external_data` puts the arrays in `<path>.data`; by default that happens past 1800 MiB.
        `nominal` keeps only the parameters' names and element types, and the properties.
        """
        _checkpoint_writer.write_path(Path(path), self._contents(optimizer_state, nominal), external_data)

    def to_bytes(self, *, optimizer_state: bool = True) -> bytes:
        """The file that `save` would write."""
        file = io.BytesIO()
        _checkpoint_writer.write_stream(file, self._contents(optimizer_state, nominal=False))
        return file.getvalue()

    def __repr__(self) -> str:
        return f"<Checkpoint of {len(self._trainable)} trainable and {len(self._frozen)} frozen parameters>"

    def _contents(self, optimizer_state: bool, nominal: bool) -> Contents:
        arrays, missing = self._parameters._arrays, self._parameters._missing
        if not nominal and 0 < len(missing) < len(arrays):
            actual = f"none for {shortened(str(sorted(missing)))}"
            note = "a file holds the values of all parameters or of none"
            raise ValidationError(Problem("parameters", "a value for each", actual, note))
        nominal = nominal or bool(missing)
        counters = {_COUNTER_PREFIX + name: int(value) for name, value in self._counters.items()}
        return Contents(
            trainable={name: arrays[name] for name in self._trainable},
            frozen={name: arrays[name] for name in self._frozen},
            nominal=nominal,
            optimizer=self._optimizer if optimizer_state and not nominal else None,
            properties=self._properties._values | counters,
        )


def _own(value: Array) -> Array:
    """`value` as a canonical array that can be written in place."""
    array = np.asarray(value)
    canonical: Array = coerce(array, TensorInfo(ElementType.from_dtype(array.dtype), None))
    return np.require(canonical, requirements=("C", "A", "W"))
