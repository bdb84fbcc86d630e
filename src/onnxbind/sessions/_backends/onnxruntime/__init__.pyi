from ._blocks import block_size as block_size
from ._drop_in import InferenceSession as InferenceSession
from ._engine import backend as backend
from ._repeated import BoundRun as BoundRun
from ._repeated import as_constants as as_constants
from ._session import is_cpu_only as is_cpu_only
