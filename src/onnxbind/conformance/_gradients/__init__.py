"""Checking a case's gradients against finite differences."""

from onnxbind.conformance._gradients._check import run_training_case

__all__ = ["run_training_case"]
