"""Backends that negate their one input, but for a fault at some sizes or values."""

import os
import time
from types import SimpleNamespace

calls = []  # What `Recording` was given, where it runs in the test's process.


def named(attribute):
    return f"{__name__}:{attribute}"


def _negating(before):
    def run(inputs):
        before(*inputs)
        return [-inputs[0]]

    return SimpleNamespace(prepare=lambda model, device: SimpleNamespace(run=run))


def _crash_at_three(x):
    if len(x) == 3:
        os.abort()


def _hang_at_three(x):
    if len(x) == 3:
        time.sleep(600)


def _refuse_every_shape(*inputs):
    calls.append(inputs)
    raise RuntimeError(f"the shape {[each.shape for each in inputs]} will not do, nor will {len(calls)}")


def _require_rows_of_37(x):
    calls.append((x,))
    if x.shape[1] != 37:
        raise RuntimeError("another shape is needed")


TakesRowsOf37 = _negating(_require_rows_of_37)
Recording = _negating(lambda *inputs: calls.append(inputs))
RefusesEveryShape = _negating(_refuse_every_shape)
CrashesAtThree = _negating(_crash_at_three)
HangsAtThree = _negating(_hang_at_three)


def _refusing(is_bad, message):
    def before(x):
        if is_bad(len(x)):
            raise RuntimeError(message)

    return _negating(before)


HasLittleMemory = _refusing(lambda size: size > 100, "failed to allocate a buffer of this size")
RefusesOver20 = _refusing(lambda size: size > 20, "no")
