"""A graph under construction: typed values, nodes, and the builder that reads and writes models."""

from onnxbind.autodiff._graph._builder import Builder
from onnxbind.autodiff._graph._control_flow import branch, record_loop, record_scan, repeat, scan
from onnxbind.autodiff._graph._dims import alike
from onnxbind.autodiff._graph._dims import product as dim_product
from onnxbind.autodiff._graph._equations import subscripts
from onnxbind.autodiff._graph._inference import slice_range, type_proto
from onnxbind.autodiff._graph._ir import (
    DOUBLE,
    END,
    FLOAT,
    FLOATING,
    INT64,
    Node,
    Operators,
    Size,
    Subgraph,
    Type,
    Value,
    items,
    product,
)
from onnxbind.autodiff._graph._patterns import CHAINS, recognise
from onnxbind.autodiff._graph._reading import Reader
from onnxbind.autodiff._graph._registry import (
    CONSTANT_ALMOST_EVERYWHERE,
    CONTRIB,
    EXPANSIONS,
    RULES,
    Expansion,
    GradientRule,
    Gradients,
    OperatorKey,
    Outputs,
    blocks_gradient,
    carries_gradient,
    expansion,
    output_types,
    require_known,
    rule,
    rule_for,
)
from onnxbind.autodiff._graph._writing import declared_name, write_model

__all__ = [
    "CHAINS",
    "CONSTANT_ALMOST_EVERYWHERE",
    "CONTRIB",
    "DOUBLE",
    "END",
    "EXPANSIONS",
    "FLOAT",
    "FLOATING",
    "INT64",
    "RULES",
    "Builder",
    "Expansion",
    "GradientRule",
    "Gradients",
    "Node",
    "OperatorKey",
    "Operators",
    "Outputs",
    "Reader",
    "Size",
    "Subgraph",
    "Type",
    "Value",
    "alike",
    "blocks_gradient",
    "branch",
    "carries_gradient",
    "declared_name",
    "dim_product",
    "expansion",
    "items",
    "output_types",
    "product",
    "recognise",
    "record_loop",
    "record_scan",
    "repeat",
    "require_known",
    "rule",
    "rule_for",
    "scan",
    "slice_range",
    "subscripts",
    "type_proto",
    "write_model",
]
