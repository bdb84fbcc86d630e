from ._backends import InferenceSession as InferenceSession
from ._call import Plan as Plan
from ._cancellation import Stop as Stop
from ._engine import Engine as Engine
from ._engine import Resident as Resident
from ._model import StoredModel as StoredModel
from ._profile import Profile as Profile
from ._session import Session as Session
from ._settings import EngineSettings as EngineSettings
from ._stream import Stream as Stream

# isort: split
# Not public: for the other packages of onnxbind.
from ._backends import is_built_in as is_built_in
from ._backends import resolve as resolve
from ._engine import BackendDied as BackendDied
from ._engine import InvalidModel as InvalidModel
from ._engine import MalformedOutputs as MalformedOutputs
from ._engines import require_switches as require_switches
from ._repeated import RepeatedRun as RepeatedRun
from ._repeated import channel_block as channel_block
from ._repeated import open_repeated as open_repeated
from ._repeated import runs_on_onnxruntime_cpu as runs_on_onnxruntime_cpu
from ._session import engines_of as engines_of
from ._session import open_for_judging as open_for_judging
from ._settings import checked_settings as checked_settings
from ._stream import FirstSize as FirstSize
from ._stream import StateRecipe as StateRecipe
from ._stream import StreamRecipe as StreamRecipe
