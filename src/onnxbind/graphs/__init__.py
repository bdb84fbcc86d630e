"""Surgery on `ModelProto` that the layers above share. Internal: nothing here is public."""

__all__: list[str] = []
