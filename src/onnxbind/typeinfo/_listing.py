"""The categories and keys of inputs and their columns, as a signature lists them."""

from collections import defaultdict

from onnxbind._protos import GraphProto
from onnxbind.typeinfo._constraints import CategoryList, Choices, Constraints
from onnxbind.typeinfo._encoders import ENCODERS, Categories, EncoderTracer
from onnxbind.typeinfo._strands import Flow


class _ListingTracer(EncoderTracer):
    largest_constant = 512  # Each form of a model that a signature is read from has constants of this size.


def listed_values(graph: GraphProto) -> Constraints:
    """The categories of each input that has some in every column, those of single columns, and maps' keys.

    An input's list is strict only if the graph is sure to fail on any other value, in whichever column.
    """
    if not any(node.op_type in ENCODERS for node in graph.node):
        return Constraints()
    tracer = _ListingTracer(graph)
    widths = {name: tracer.flows.get(name, Flow()).width for name in tracer.inputs}
    tracer.trace()
    by_input: defaultdict[str, dict[int | str | None, Categories]] = defaultdict(dict)
    for (name, column), found in tracer.categories.items():
        if name not in tracer.keys and isinstance(name, str):
            by_input[name][column] = found
    categories = {}
    lenient = set()
    column_categories = {}
    for name in filter(by_input.__contains__, tracer.inputs):
        columns = _deciding(by_input[name], widths[name])
        column_categories[name] = _by_column(by_input[name])
        values = _listed(columns)
        if values:
            categories[name] = values
            if not all(column.is_strict for column in columns):
                lenient.add(name)
    keys = {name: known for name, known in tracer.keys.items() if known and isinstance(name, str)}
    return Constraints(
        categories=categories,
        keys={name: list(keys[name]) for name in keys},
        lenient=lenient,
        column_categories=column_categories,
    )


def _listed(columns: list[Categories]) -> Choices:
    """The values of these columns, or none if they take more than some texts or whole numbers."""
    values = [value for column in columns for value in column.values]
    is_listable = all(isinstance(value, str) or float(value).is_integer() for value in values)
    if not is_listable or not all(column.is_closed for column in columns):
        return ()
    return tuple(value if isinstance(value, str) else int(value) for value in values)


def _by_column(columns: dict[int | str | None, Categories]) -> dict[int, CategoryList]:
    whole = columns.get(None, Categories())
    lists: dict[int, CategoryList] = {}
    for column in sorted(column for column in columns if isinstance(column, int)):
        found = columns[column]
        if found.accepted is None and (whole.open or whole.encoded):
            continue  # What its own encoder ignores counts elsewhere.
        values = _listed([found])
        if values:
            lists[column] = {"categories": values, "lenient": not found.is_enforced}
    return lists


def _deciding(columns: dict[int | str | None, Categories], width: int | None) -> list[Categories]:
    """The facts that together cover an input. A column that no node reads takes any value."""
    whole = columns.get(None)
    if whole is not None and whole.is_strict:
        return [whole]
    own = [columns[column] for column in sorted(column for column in columns if isinstance(column, int))]
    if len(own) == width and all(column.is_strict for column in own):
        return own
    if whole is not None:
        return [whole, *own]
    return own if len(own) == width else []
