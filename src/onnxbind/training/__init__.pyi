from ._artifacts import ParameterInfo as ParameterInfo
from ._artifacts import describe_parameters as describe_parameters
from ._artifacts import generate_artifacts as generate_artifacts
from ._checkpoint import Checkpoint as Checkpoint
from ._data import TrainingData as TrainingData
from ._data import prepare_data as prepare_data
from ._lora import LoRA as LoRA
from ._optim import SGD as SGD
from ._optim import AdamW as AdamW
from ._optim import Optimizer as Optimizer
from ._optim import ParameterGroup as ParameterGroup
from ._optim import TensorState as TensorState
from ._session import TrainingSession as TrainingSession
from ._session import set_seed as set_seed
from ._trainer import BatchRequest as BatchRequest
from ._trainer import Diverged as Diverged
from ._trainer import Evaluation as Evaluation
from ._trainer import TokenRows as TokenRows
from ._trainer import Trainer as Trainer
from ._trainer import TrainingParameters as TrainingParameters
from ._trainer import TrainingResult as TrainingResult
from ._trainer import TrainingStep as TrainingStep

# isort: split
# Not public: for the other packages of onnxbind.
from ._artifacts import LOSSES as LOSSES
from ._artifacts import Artifacts as Artifacts
from ._artifacts import build_artifacts as build_artifacts
from ._checkpoint import Array as Array
from ._checkpoint import Property as Property
from ._checkpoint import state_of as state_of
from ._metrics import MetricsLog as MetricsLog
from ._optim import OPTIMIZERS as OPTIMIZERS
from ._session import core_of as core_of
from ._trainer import Batches as Batches
from ._trainer import open_session as open_session
