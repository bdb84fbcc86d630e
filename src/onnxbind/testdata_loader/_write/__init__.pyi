from ._record import check_recordable as check_recordable
from ._record import record_call as record_call
from ._save import save_case as save_case
