"""Backends that are onnxruntime but for one fault in one kernel, of sorts that ONNX's own cases miss."""

from types import SimpleNamespace
from unittest import SkipTest

import numpy as np
from onnx import helper, numpy_helper

from onnxbind import Session, UnsupportedError


def _with_kernel(kernel):
    """`kernel` gets the true output, the inputs with the constants among them, and the attributes."""

    def prepare(model, device="CPU", **_):
        try:
            session = Session(model, backend="onnxruntime")
        except UnsupportedError as error:
            raise SkipTest from error
        [node] = model.graph.node
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        attributes["constants"] = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}

        def run(inputs, **_):
            feeds = dict(zip(session.signature.inputs, inputs, strict=True))
            first, *others = session.run(feeds).values()
            values = [(feeds | attributes["constants"]).get(name) for name in node.input]
            with np.errstate(all="ignore"):
                return [np.asarray(kernel(first, values, attributes)).astype(first.dtype), *others]

        return SimpleNamespace(run=run)

    return SimpleNamespace(prepare=prepare, supports_device=lambda device: True)


def _flipped_ties(y, x, attributes):
    axis = attributes.get("axis", 0)
    last = x[0].shape[axis] - 1 - np.argmax(np.flip(x[0], axis), axis)
    return last.reshape(y.shape)


AbsIn32Bits = _with_kernel(lambda y, x, _: y.astype(np.int32) if y.dtype == np.int64 else y)
AddThroughDouble = _with_kernel(lambda y, x, _: y.astype(np.float64) if y.dtype == np.int64 else y)
GreaterAsNotLessOrEqual = _with_kernel(lambda y, x, _: ~(x[0] <= x[1]))
SigmoidDropsNan = _with_kernel(lambda y, x, _: np.nan_to_num(y, nan=0, posinf=np.inf))
ExpOfDoubleInFloat = _with_kernel(lambda y, x, _: y.astype(np.float32))
ArgMaxTakesTheLastTie = _with_kernel(_flipped_ties)
SubSwapsAConstant = _with_kernel(lambda y, x, attributes: -y if attributes["constants"] else y)
SqrtLosesAScalarsRank = _with_kernel(lambda y, x, _: np.atleast_1d(y))
ConvRepeatsTheFirstImage = _with_kernel(lambda y, x, _: np.broadcast_to(y[:1], y.shape))
TanhMissesItsTail = _with_kernel(lambda y, x, _: y * 0 if y.ndim and y.shape[-1] > 16 else y)
