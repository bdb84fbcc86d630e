from ._arrow import write_table as write_table

# isort: split
# Not public: for the other packages of onnxbind.
from ._arrow import as_reader as as_reader
from ._arrow import record_batch as record_batch
from ._arrow import result_columns as result_columns
from ._block import Block as Block
from ._block import one_block as one_block
from ._source import TableSource as TableSource
from ._uses import CsvChoices as CsvChoices
from ._uses import RequestError as RequestError
from ._uses import TableRequest as TableRequest
