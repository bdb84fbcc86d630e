"""What a caller's `SessionOptions` has put in force, for a second session that cannot be given that object.

It can be neither copied nor listed. So the entries that matter are asked for by name, and the weights are
read back from a session that has it.
"""

import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import attrs

from onnxbind._protos import ModelProto, TensorProto
from onnxbind.errors import FormatError, UnsupportedError
from onnxbind.graphs import external_files, without_graph
from onnxbind.sessions._backends.onnxruntime._session import (
    DATA_FOLDER,
    config_entry,
    create_session,
    is_callers_object,
)
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import EngineSettings
from onnxbind.typeinfo import ElementType, TensorInfo
from onnxbind.values import Array, from_proto, to_proto, unwrap_value

# The configuration entries that change results on the CPU. An object's entries cannot be listed.
_ENTRIES = (
    "session.set_denormal_as_zero",
    "session.disable_quant_qdq",
    "session.disable_double_qdq_remover",
    "session.enable_quant_qdq_cleanup",
    "session.qdqisint8allowed",
    "session.x64quantprecision",
    "session.qdq_matmulnbits_accuracy_level",
    "session.strict_shape_type_inference",
    "optimization.enable_gelu_approximation",
    "optimization.disable_specified_optimizers",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
)


def config_entries(settings: EngineSettings) -> dict[str, str]:
    keys = _ENTRIES if is_callers_object(settings) else [key for key in settings.options or () if "." in key]
    entries = {key: config_entry(settings, key) for key in keys if key != DATA_FOLDER}
    return {key: value for key, value in entries.items() if value is not None}


def with_supplied_weights(model: StoredModel, settings: EngineSettings) -> StoredModel:
    """`model` with the weights that are in force, since the options may have replaced any of them."""
    if not is_callers_object(settings):
        return model
    supplied = supplied_weights(model, settings)
    if not supplied:
        return model
    proto = model.parse()
    for tensor in proto.graph.initializer:
        if tensor.name in supplied:
            tensor.CopyFrom(to_proto(supplied[tensor.name], name=tensor.name))
    return model.derive(proto)


def supplied_weights(model: StoredModel, settings: EngineSettings) -> dict[str, Array]:
    """The weights for which the options give other values than the model has."""
    if model.is_ort_format:
        raise UnsupportedError("a SessionOptions may replace weights, which cannot be seen in a .ort file")
    proto = model.parse()
    weights = [tensor for tensor in proto.graph.initializer if tensor.data_type != ElementType.STRING.code]
    if not weights:
        return {}
    plain = attrs.evolve(settings, profile=False, optimization="disable")  # Folding would read the file's.
    supplied = {}
    with _beside_its_data(_weights_as_outputs(proto, {tensor.name for tensor in weights}), model) as path:
        try:
            session = create_session(str(path), plain, is_part=True)
            values = session.run_with_ort_values([tensor.name for tensor in weights], {})
        except Exception as error:  # Its exceptions share no narrower base.
            raise UnsupportedError(
                f"the weights that the options supply cannot be read back: {error}"
            ) from error
        for tensor, value in zip(weights, values, strict=True):
            array = unwrap_value(value, TensorInfo(ElementType(tensor.data_type), None))
            if not _holds(tensor, array, model):
                supplied[tensor.name] = array.copy()
    return supplied


@contextmanager
def _beside_its_data(probe: ModelProto, model: StoredModel) -> Iterator[Path]:
    """The probe as a file. Its external tensors stay external, or the options would not replace them."""
    content = probe.SerializeToString()
    with tempfile.TemporaryDirectory(prefix="onnxbind-", ignore_cleanup_errors=True) as folder:
        for location, file in external_files(content, model.folder, on_missing=lambda _: None).items():
            Path(folder, location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, Path(folder, location))
        path = Path(folder, f"{uuid.uuid4().hex}.onnx")
        path.write_bytes(content)
        yield path


def _holds(tensor: TensorProto, array: Array, model: StoredModel) -> bool:
    try:
        stored = from_proto(tensor, base_dir=model.folder)
    except FormatError:  # Its data is only in the options.
        return False
    return bool(stored.tobytes() == array.tobytes())


def _weights_as_outputs(model: ModelProto, names: set[str]) -> ModelProto:
    probe = without_graph(model)
    probe.ir_version = max(probe.ir_version, 4)
    if not any(opset.domain in ("", "ai.onnx") for opset in probe.opset_import):
        probe.opset_import.add(version=17)
    probe.graph.name = "weights"
    for tensor in model.graph.initializer:
        if tensor.name in names:
            probe.graph.initializer.append(tensor)
            probe.graph.output.add(name=tensor.name, type=TensorInfo(tensor.data_type).to_proto())
    return probe
