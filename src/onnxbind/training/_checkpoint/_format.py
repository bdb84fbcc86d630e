"""What a checkpoint file holds, and the slots of its flatbuffer tables (onnxruntime-training 1.19's)."""

from enum import IntEnum
from pathlib import Path
from typing import TypeAlias

import attrs

from onnxbind.training._flat import Array

Property: TypeAlias = int | float | str

IDENTIFIER = b"ODTC"
VERSION = 2
GROUP_NAME = "group0"

RootSlot = IntEnum("RootSlot", "VERSION MODULE GROUPS PROPERTIES", start=0)
ModuleSlot = IntEnum("ModuleSlot", "TRAINABLE FROZEN NOMINAL EXTERNAL", start=0)
TensorSlot = IntEnum("TensorSlot", "NAME DOC DIMS TYPE RAW STRINGS OFFSET", start=0)
GroupSlot = IntEnum("GroupSlot", "NAME STEP INITIAL_RATE STATES", start=0)
StateSlot = IntEnum("StateSlot", "NAME MOMENTS", start=0)
BagSlot = IntEnum("BagSlot", "INTS FLOATS STRINGS", start=0)
PropertySlot = IntEnum("PropertySlot", "NAME VALUE", start=0)

# Two files cannot be replaced in one step. So a save gives its data file a fresh id, which ends that file and
# is the doc string of each external tensor; 1.19 ignores both. The data waits under `pending_data_path` until
# the checkpoint that names it is in place.
DATA_ID_PREFIX = "onnxbind-data-"


def data_path(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.data")


def pending_data_path(checkpoint: Path, data_id: str) -> Path:
    return checkpoint.with_name(f".{data_id}")


@attrs.define(eq=False)
class OptimizerState:
    """`step` counts finished optimizer steps; `moments` lists each trainable parameter's running averages."""

    step: int
    initial_learning_rate: float
    moments: dict[str, list[Array]]


@attrs.frozen(eq=False, kw_only=True)
class Contents:
    """One file's contents. In a nominal checkpoint only the dtypes of the parameters mean anything."""

    trainable: dict[str, Array]
    frozen: dict[str, Array]
    nominal: bool
    optimizer: OptimizerState | None
    properties: dict[str, Property]
