"""Loading a model in a backend, with a failure given its true cause."""

from onnx import checker, shape_inference

from onnxbind.errors import ExecutionError, FormatError, UnsupportedError
from onnxbind.sessions._engine import BackendDied, Engine, InvalidModel, ResolvedBackend
from onnxbind.sessions._model import StoredModel
from onnxbind.sessions._settings import SWITCHES, EngineSettings

_TRAINING_DOMAIN = "ai.onnx.preview.training"


def require_switches(backend: ResolvedBackend, settings: EngineSettings) -> None:
    for name in SWITCHES:
        if getattr(settings, name) and name not in backend.engine.switches:
            raise UnsupportedError(f"{backend.name} has no setting for {name}; onnxruntime has")


def load_engine(backend: ResolvedBackend, model: StoredModel, settings: EngineSettings) -> Engine:
    require_switches(backend, settings)
    try:
        return backend.load(model, settings)
    except UnsupportedError as error:
        if "Gradient" in str(error) and _TRAINING_DOMAIN in model.signature.metadata.opsets:
            remedy = "onnxbind.autodiff.gradient gives the same gradients in standard operators"
            raise UnsupportedError(f"{error}; {remedy}") from error
        raise
    except (ExecutionError, InvalidModel) as error:
        if model.missing_data is not None:
            raise type(model.missing_data)(
                f"{model.missing_data}; nor do the options supply it ({error})"
            ) from error
        if not isinstance(error, InvalidModel | BackendDied) and _is_invalid(model):
            with model.named():
                raise InvalidModel(str(error)) from error
        raise
    except FormatError:
        if not model.is_ort_format:
            model.parse()  # Damage among the nodes is told in the reader's words, not in the runtime's.
        raise


def _is_invalid(model: StoredModel) -> bool:
    """Whether ONNX's own checker refuses the model too."""
    if model.is_ort_format:
        return False
    try:
        checker.check_model(model.standalone().for_runtime(), full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        return "Field 'shape' of 'type' is required" not in str(error)  # Runtimes take an unknown rank.
    except (ValueError, RuntimeError):
        pass
    return False
