"""How far a run has come, as counters in its checkpoint."""

import math
import struct

import attrs

from onnxbind.errors import FormatError

_PREFIX = "trainer_"


@attrs.define
class Place:
    """`batch` counts the batches of this epoch that have been used."""

    step: int = 0
    epoch: int = 0
    batch: int = 0
    batch_size: int = 0

    @classmethod
    def read(cls, counters: dict[str, int]) -> "Place":
        counts = {name: counters.get(_PREFIX + name, 0) for name in attrs.fields_dict(cls)}
        if min(counts.values()) < 0:
            raise FormatError(f"the checkpoint's place in its run is damaged: {counts}")
        return cls(**counts)

    def write(self, counters: dict[str, int]) -> None:
        counters["trainer_step"], counters["trainer_epoch"] = self.step, self.epoch
        counters["trainer_batch"], counters["trainer_batch_size"] = self.batch, self.batch_size


@attrs.define
class Best:
    """The lowest evaluation loss so far, its step, and how many evaluations have not beaten it."""

    loss: float = math.inf
    step: int | None = None
    misses: int = 0

    @classmethod
    def read(cls, counters: dict[str, int]) -> "Best":
        if "trainer_best_loss" not in counters:
            return cls(misses=counters.get("trainer_misses", 0))
        (loss,) = struct.unpack("d", struct.pack("q", counters["trainer_best_loss"]))
        return cls(loss, counters.get("trainer_best_step"), counters.get("trainer_misses", 0))

    def write(self, counters: dict[str, int]) -> None:
        counters["trainer_misses"] = self.misses
        if self.step is not None:
            # Its bits, since a checkpoint's floats have only 32.
            (counters["trainer_best_loss"],) = struct.unpack("q", struct.pack("d", self.loss))
            counters["trainer_best_step"] = self.step

    def take(self, loss: float, step: int) -> bool:
        """Count an evaluation, and say whether it is the best so far."""
        if loss < self.loss:
            self.loss, self.step, self.misses = loss, step, 0
            return True
        self.misses += 1
        return False
