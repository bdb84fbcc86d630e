"""The size of the blocks that onnxruntime's fastest convolutions keep channels in."""

import functools

import numpy as np
from onnx import TensorProto, helper

from onnxbind.errors import OnnxBindError
from onnxbind.sessions._backends.onnxruntime._session import create_session
from onnxbind.sessions._settings import EngineSettings

_DOMAIN = "com.microsoft.nchwc"
_CHANNELS = 64  # A multiple of any block.


@functools.cache
def block_size() -> int | None:
    """It depends on the processor, and shows only in what a reordering does. None if there are no blocks."""
    node = helper.make_node("ReorderInput", ["plain"], ["blocked"], domain=_DOMAIN)
    shape = [1, _CHANNELS, 1, 2]
    plain = helper.make_tensor_value_info("plain", TensorProto.FLOAT, shape)
    blocked = helper.make_tensor_value_info("blocked", TensorProto.FLOAT, shape)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_DOMAIN, 1)]
    graph = helper.make_graph([node], "probe", [plain], [blocked])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    try:
        session = create_session(model.SerializeToString(), EngineSettings(threads=1))
    except OnnxBindError:
        return None
    second_pixel = np.zeros(shape, np.float32)
    second_pixel[..., 1] = 1
    [reordered] = session.run(None, {"plain": second_pixel})
    size = int(reordered.argmax())  # The first pixel's block comes before it.
    return size if size > 1 else None
