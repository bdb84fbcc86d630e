from ._case import Case as Case
from ._case import DataSet as DataSet
from ._discovery import discover as discover
from ._discovery import load_case as load_case
from ._read import read_feeds as read_feeds
from ._write import save_case as save_case

# isort: split
# Not public: for the other packages of onnxbind.
from ._case import DEFAULT_ATOL as DEFAULT_ATOL
from ._layout import MODEL_FILE as MODEL_FILE
from ._layout import natural_order as natural_order
from ._read import read_call as read_call
from ._read import read_npz as read_npz
from ._settings import CaseSettings as CaseSettings
from ._write import check_recordable as check_recordable
from ._write import record_call as record_call
