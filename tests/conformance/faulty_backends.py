"""Backends, in ONNX's Backend API, that are right but for one fault."""

import itertools
import os
import subprocess
import sys
import threading
import time
import unittest
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from onnx.reference import ReferenceEvaluator


class Honest:
    @classmethod
    def supports_device(cls, device):
        return device == "CPU"

    @classmethod
    def prepare(cls, model, device="CPU", **_):
        answer = cls.answerer(model)
        return SimpleNamespace(run=lambda inputs, **_: cls.spoil(answer(inputs)))

    @staticmethod
    def answerer(model):
        names = [value.name for value in model.graph.input]
        evaluator = ReferenceEvaluator(model)
        return lambda inputs: evaluator.run(None, dict(zip(names, inputs, strict=True)))

    @staticmethod
    def spoil(outputs):
        return outputs


class Echo(Honest):
    """Right for a model whose outputs are its inputs, of any type."""

    @staticmethod
    def answerer(model):
        return list


def _spoiled(spoil, base=Honest):
    return type("Spoiled", (base,), {"spoil": staticmethod(spoil)})


def _raise(error):
    raise error


class Incompatible(Honest):
    @classmethod
    def is_compatible(cls, model, device="CPU", **_):
        return False


class Panic(BaseException):
    pass


Skips = _spoiled(lambda _: _raise(unittest.SkipTest("not today")))
Raises = _spoiled(lambda _: _raise(RuntimeError("the kernel failed")))
Panics = _spoiled(lambda _: _raise(Panic("index out of bounds")))
ReturnsNone = _spoiled(lambda _: None)
ReturnsNoOutputs = _spoiled(lambda _: [])
ReturnsTooMany = _spoiled(lambda outputs: outputs * 2)
ReturnsNones = _spoiled(lambda outputs: [None for _ in outputs])
ReturnsEmptyLists = _spoiled(lambda outputs: [[] for _ in outputs])
Widens = _spoiled(lambda outputs: [output.astype(np.float64) for output in outputs])
Flattens = _spoiled(lambda outputs: [output.reshape(-1) for output in outputs])
AddsAnAxis = _spoiled(lambda outputs: [output[None] for output in outputs])
ReturnsNan = _spoiled(lambda outputs: [output * np.nan for output in outputs])
Drifts = _spoiled(lambda outputs: [output * np.float32(1.01) for output in outputs])

DropsAnItem = _spoiled(lambda outputs: [outputs[0][:-1]], Echo)
EmptiesTheSequence = _spoiled(lambda _: [[]], Echo)
LosesTheValue = _spoiled(lambda _: [None], Echo)
InventsAValue = _spoiled(lambda _: [np.zeros(1, np.float32)], Echo)
DropsAKey = _spoiled(lambda outputs: [[dict(list(item.items())[1:]) for item in outputs[0]]], Echo)
ChangesAMapValue = _spoiled(lambda outputs: [[*outputs[0][:-1], outputs[0][-1] | {"cat": 9.0}]], Echo)


class Tires(Honest):
    """Right only for the first two runs of a session."""

    @staticmethod
    def answerer(model):
        answer, runs = Honest.answerer(model), itertools.count(1)
        return lambda inputs: answer(inputs) if next(runs) < 3 else inputs


class SharesABuffer(Honest):
    """Right unless two runs overlap."""

    @staticmethod
    def answerer(model):
        answer, busy = Honest.answerer(model), threading.Lock()

        def run(inputs):
            if not busy.acquire(blocking=False):
                return inputs
            time.sleep(0.2)
            busy.release()
            return answer(inputs)

        return run


def hang_with_a_child():
    """Leave our own and a child's process id in the file that HANGING_PIDS names, and never return."""
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    record = Path(os.environ["HANGING_PIDS"])
    record.with_suffix(".part").write_text(f"{os.getpid()} {child.pid}")
    record.with_suffix(".part").replace(record)
    time.sleep(600)


class ByGraphName(Honest):
    @staticmethod
    def answerer(model):
        match model.graph.name:
            case "aborts":
                os.write(2, b"assertion failed in \x1b[2Jkernel.c\n")
                os.abort()
            case "exits":
                sys.exit(0)
            case "hangs":
                hang_with_a_child()
            case "declines":
                raise unittest.SkipTest("no kernel for Neg")
            case "raises":
                raise RuntimeError("out of \x1b]0;luck\x07")
            case "chatters":
                sys.stdout.write("\x1b[31mloading...")
        return Honest.answerer(model)


class WritesToItsInput(Honest):
    @staticmethod
    def answerer(model):
        return lambda inputs: [np.negative(inputs[0], out=inputs[0]).copy()]


class Remembers(Honest):
    @staticmethod
    def answerer(model):
        answers = []
        return lambda inputs: [(answers.append(-inputs[0]), answers[0])[1]]


class DamagesTheNextCase(Honest):
    is_damaged = False

    @classmethod
    def prepare(cls, model, device="CPU", **_):
        if cls.is_damaged:
            os.abort()
        cls.is_damaged = True
        return super().prepare(model)
