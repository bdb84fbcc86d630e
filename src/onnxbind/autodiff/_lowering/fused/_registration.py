"""Registering the lowering of an operator that has no schema in onnx to check a node against."""

from collections.abc import Callable

from onnxbind.autodiff._graph import CONTRIB, Builder, Expansion, Node, Outputs, expansion, require_known


def fused(
    *op_types: str, inputs: int, attributes: str = "", domain: str = CONTRIB
) -> Callable[[Expansion], Expansion]:
    """Register a lowering that knows that many `inputs`, and the `attributes` named in a string."""

    def register(lower: Expansion) -> Expansion:
        @expansion(*op_types, domain=domain)
        def checked(op: Builder, node: Node) -> Outputs:
            require_known(node, inputs, attributes)
            return lower(op, node)

        return lower

    return register
