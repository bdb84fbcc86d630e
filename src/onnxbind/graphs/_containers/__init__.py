"""Giving the sequences, maps and optionals at a model's boundary the form of plain tensors."""

from onnxbind.graphs._containers._lowering import lower_containers as lower_containers
from onnxbind.graphs._containers._preparing import MAP_OPERATORS as MAP_OPERATORS
