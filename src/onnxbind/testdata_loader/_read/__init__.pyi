from ._data_sets import CaseFolder as CaseFolder
from ._feeds import read_call as read_call
from ._feeds import read_feeds as read_feeds
from ._matching import Slots as Slots
from ._npz import read_npz as read_npz
