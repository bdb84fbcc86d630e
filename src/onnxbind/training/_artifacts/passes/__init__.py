"""Rewrites of a graph, one to a file."""

from onnxbind.training._artifacts.passes._declared_shapes import correct_declarations
from onnxbind.training._artifacts.passes._faster import fuse, rewrite_for_cpu
from onnxbind.training._artifacts.passes._modes import (
    set_inference_mode,
    set_training_batch_norm,
    set_training_dropout,
    statistic_names,
    untie_initializers,
)
from onnxbind.training._artifacts.passes._randomness import derive_masks
from onnxbind.training._artifacts.passes._recompute import recompute_activations
from onnxbind.training._artifacts.passes._sparse_rows import find_tables

__all__ = [
    "correct_declarations",
    "derive_masks",
    "find_tables",
    "fuse",
    "recompute_activations",
    "rewrite_for_cpu",
    "set_inference_mode",
    "set_training_batch_norm",
    "set_training_dropout",
    "statistic_names",
    "untie_initializers",
]
