"""A table in memory as the feeds of a call."""

from onnxbind.values._tables._feeds import TableFeeds as TableFeeds
from onnxbind.values._tables._feeds import as_table as as_table
from onnxbind.values._tables._feeds import feeds_by_plan as feeds_by_plan
from onnxbind.values._tables._feeds import feeds_from_table as feeds_from_table
from onnxbind.values._tables._feeds import holds_lists as holds_lists
from onnxbind.values._tables._feeds import matrix_by_name as matrix_by_name
from onnxbind.values._tables._feeds import split_table as split_table
from onnxbind.values._tables._maps import input_of_whole_rows as input_of_whole_rows
from onnxbind.values._tables._plan import ColumnPlan as ColumnPlan
from onnxbind.values._tables._plan import column_names as column_names
from onnxbind.values._tables._plan import lone_input as lone_input
from onnxbind.values._tables._plan import loosely as loosely
from onnxbind.values._tables._plan import match_columns as match_columns
from onnxbind.values._tables._plan import matrix_width as matrix_width
from onnxbind.values._tables._plan import plan_columns as plan_columns
from onnxbind.values._tables._plan import record_type as record_type
from onnxbind.values._tables._spellings import misspelt_feeds as misspelt_feeds
from onnxbind.values._tables._spellings import with_known_texts as with_known_texts
