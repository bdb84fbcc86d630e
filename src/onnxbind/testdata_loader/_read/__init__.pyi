from ._data_sets import read_inputs as read_inputs
from ._feeds import read_call as read_call
from ._feeds import read_feeds as read_feeds
from ._matching import Slots as Slots
from ._npz import read_npz as read_npz
from ._stored_case import CaseOrigin as CaseOrigin
from ._stored_case import StoredCase as StoredCase
