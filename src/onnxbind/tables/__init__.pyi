from ._arrow import write_table as write_table

# isort: split
# Not public: for the other packages of onnxbind.
from ._arrow import Block as Block
from ._arrow import TableSource as TableSource
from ._arrow import as_reader as as_reader
from ._arrow import joined as joined
from ._arrow import record_batch as record_batch
from ._arrow import result_columns as result_columns
from ._csv import feeds_from_csv as feeds_from_csv
from ._uses import CsvChoices as CsvChoices
from ._uses import RequestError as RequestError
from ._uses import TableRequest as TableRequest
from ._uses import column_uses as column_uses
