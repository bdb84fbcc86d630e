"""New nodes at the model's own opset, and the refusal of what cannot be built."""

from string import Template

from onnx import ModelProto, NodeProto, helper, parser

from onnxbind.graphs._edit import NodeBuilder
from onnxbind.graphs._inline import describe_node, find_schema, instantiate, standard_domain
from onnxbind.graphs._walk import model_nodes, used_names

_USUAL_OLD_OPSET = 9


class Obstacle(Exception):
    """Why a container cannot be lowered. The caller adds its name and type."""


def described(node: NodeProto) -> str:
    return describe_node(node.op_type, node.domain, node.name, node.output)


class BoundaryBuilder(NodeBuilder):
    """`opset` rises where the new nodes need that, and the model's own nodes keep their meaning."""

    def __init__(self, model: ModelProto) -> None:
        super().__init__(model, "containers")
        self._model = model
        self._taken.update(node.name for node in model_nodes(model))
        self._taken.update(value.name for value in model.graph.value_info)

    def require_any_opset(self) -> None:
        """A model of classical operators alone need not import the standard ones."""
        self.require_opset(self.opset or _USUAL_OLD_OPSET)

    def require_opset(self, needed: int) -> None:
        if self.opset >= needed:
            return
        for node in model_nodes(self._model):
            if not standard_domain(node.domain) and not _means_the_same(node, self.opset, needed):
                raise Obstacle(f"it needs opset {needed}, which would change {described(node)}")
        self.opset = needed

    def expand(self, source: str, *inputs: str, **texts: object) -> list[str]:
        """Add the body of a function in ONNX's text syntax, and give the names of its results.

        `texts` replace its `$` words. No text of the model's goes into them.
        """
        function = parser.parse_function(Template(source).substitute(texts))
        title = self.fresh(f"containers/{function.name}")
        outputs = [self.fresh(f"{title}/{name}") for name in function.output]
        call = helper.make_node(function.name, inputs, outputs, name=title)
        nodes = instantiate(function, call, self._taken)
        used = {name for node in nodes for name in used_names(node)}  # A runtime warns of an unused constant.
        self.nodes += [node for node in nodes if node.op_type != "Constant" or node.output[0] in used]
        return outputs


def _means_the_same(node: NodeProto, opset: int, later: int) -> bool:
    """From opset 6 to 11, an operator that changed its meaning also changed its operands, but for three."""
    old = find_schema(node.op_type, "", opset)
    new = find_schema(node.op_type, "", later)
    if old is None or new is None or new.deprecated:
        return False
    if old.since_version == new.since_version:
        return True
    if opset < 6 or later > 11 or node.op_type in ("Dropout", "OneHot", "PRelu"):
        return False
    return old.attributes.keys() <= new.attributes.keys() and old.min_input == new.min_input
