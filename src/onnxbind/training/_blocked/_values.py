"""The values of the graph that is being rewritten, each in whichever layout a node asks for."""

from onnx import ModelProto, NodeProto, TensorProto, TypeProto

from onnxbind.graphs import operand
from onnxbind.training._artifacts import GraphView
from onnxbind.training._blocked._channels import Mix
from onnxbind.training._blocked._layout import BlockedOps, Dim, Image, Shape


class Values:
    """A value is reordered only where a node wants the other layout, so a chain of layers stays blocked."""

    def __init__(self, model: ModelProto, op: BlockedOps) -> None:
        from onnxbind.autodiff import infer_values  # A session without convolutions never loads it.

        self.view = GraphView(model)
        self.op = op
        self._types, self._constants = infer_values(model)
        self._images: dict[str, Image] = {}
        self._mixes: dict[str, Mix] = {}
        self._vectors: dict[str, str] = {}
        self._plain_already: set[str] = set()

    def dims(self, name: str) -> list[Dim] | None:
        tensor = self._types.get(name, TypeProto()).tensor_type
        if not tensor.HasField("shape"):
            return None
        return [
            dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in tensor.shape.dim
        ]

    def shape(self, name: str) -> Shape | None:
        """None unless the value could be blocked."""
        dims = self.dims(name)
        if dims is None or len(dims) != 4 or 0 in dims:
            return None
        batch, channels, height, width = dims
        if not isinstance(channels, int) or not (self.is_float(name) or self._is_bool(name)):
            return None
        return Shape(batch, channels, height, width)

    def is_float(self, name: str) -> bool:
        return self._types.get(name, TypeProto()).tensor_type.elem_type == TensorProto.FLOAT

    def _is_bool(self, name: str) -> bool:
        return self._types.get(name, TypeProto()).tensor_type.elem_type == TensorProto.BOOL

    def is_blocked(self, name: str) -> bool:
        """Whether the value is computed in the blocked layout."""
        return name in self._images or name in self._mixes

    def is_pending(self, name: str) -> bool:
        """Whether it is a mix that its only reader may still extend."""
        return name in self._mixes

    def set_image(self, name: str, blocked: str) -> None:
        self._images[name] = Image(blocked, self._known_shape(name))

    def set_mix(self, name: str, mix: Mix) -> None:
        if self.view.uses[name] == 1:
            self._mixes[name] = mix
        else:
            self.set_image(name, mix.computed(self.op).name)

    def set_plain(self, name: str, source: str) -> None:
        self.op.builder("Identity", source, out=name)

    def set_vector(self, name: str, vector: str, channels: int, *, has_all_axes: bool = False) -> None:
        """For a value that has one number for each channel."""
        self._vectors[name] = vector
        sizes = [1, channels, 1, 1] if has_all_axes else [channels]
        self.set_plain(name, self.op("Reshape", self.op.trimmed(vector, 0, channels), sizes))

    def image(self, name: str) -> Image:
        if name in self._mixes:
            self.set_image(name, self._mixes.pop(name).computed(self.op).name)
        if name in self._images:
            return self._images[name]
        shape = self._known_shape(name)
        blocked = self.op.to_blocked(self._as_float(name, name), shape.channels)
        return Image(self._cast_like(name, blocked), shape)

    def mix(self, name: str) -> Mix:
        return self._mixes.get(name) or Mix.of(self.image(name))

    def vector(self, name: str, channels: int) -> str:
        """A value of one number for each channel, flat and filled to whole blocks."""
        source = self.view.before(name, "Squeeze", "Unsqueeze")
        if source in self._vectors:
            return self._vectors[source]
        return self.op.filled(self.op("Reshape", self.plain(name), [channels]), 0, channels)

    def plain(self, name: str) -> str:
        """Make the value available under its own name, and give that."""
        if self.is_blocked(name) and name not in self._plain_already:
            self._plain_already.add(name)
            image = self.image(name)
            reordered = self.op.to_plain(self._as_float(name, image.name), image.shape.channels)
            self.set_plain(name, self._cast_like(name, reordered))
        return name

    def constant(self, node: NodeProto, index: int) -> list[float] | None:
        """The elements of an input, if they are the same in every run."""
        array = self._constants.get(operand(node, index))
        return None if array is None else list(array.ravel().tolist())

    def _known_shape(self, name: str) -> Shape:
        shape = self.shape(name)
        assert shape is not None
        return shape

    def _as_float(self, name: str, tensor: str) -> str:
        """Only floats can be reordered."""
        return self.op("Cast", tensor, to=TensorProto.FLOAT) if self._is_bool(name) else tensor

    def _cast_like(self, name: str, tensor: str) -> str:
        return self.op("Cast", tensor, to=TensorProto.BOOL) if self._is_bool(name) else tensor
