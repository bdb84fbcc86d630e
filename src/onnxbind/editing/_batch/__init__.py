"""Giving a model that was traced at one size of its batch any other."""

from onnxbind.editing._batch._axes import FreedBatch as FreedBatch
from onnxbind.editing._batch._axes import batches_in as batches_in
from onnxbind.editing._batch._freeing import BatchFreeing as BatchFreeing
from onnxbind.editing._batch._freeing import pinned_batch as pinned_batch
from onnxbind.editing._batch._freeing import rows_in as rows_in
from onnxbind.editing._batch._scope import described as described
