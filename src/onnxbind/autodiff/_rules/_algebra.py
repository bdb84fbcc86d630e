"""Einsum and the determinant."""

from onnxbind.autodiff._graph import Builder, Gradients, Node, Value, rule, subscripts
from onnxbind.autodiff._rules._broadcasting import unbroadcast


@rule("Einsum")
def einsum(op: Builder, node: Node, dy: Value) -> Gradients:
    terms, result = subscripts(node.attr("equation"), [value.rank for value in node.operands])
    gradients = []
    for index, (term, x) in enumerate(zip(terms, node.operands, strict=True)):
        others = [pair for at, pair in enumerate(zip(terms, node.operands, strict=True)) if at != index]
        sources = [result, *(letters for letters, _ in others)]
        kept = "".join(letter for letter in dict.fromkeys(term) if any(letter in item for item in sources))
        found = dy
        if others or kept != result:
            found = op.Einsum(dy, *(value for _, value in others), equation=f"{','.join(sources)}->{kept}")
        absent = [axis for axis, letter in enumerate(term) if letter not in kept or term.index(letter) < axis]
        found = found.unsqueeze(*absent)
        for axis, letter in enumerate(term):
            if (first := term.index(letter)) < axis:  # A repeated letter reads only a diagonal.
                places = op.arange(x.size(axis))
                found = found.masked(op.Equal(places.along(axis, x.rank), places.along(first, x.rank)))
        gradients.append(unbroadcast(found, x).expand_like(x))
    return gradients


@rule("Det")
def determinant(op: Builder, node: Node, dy: Value) -> Gradients:
    """Cofactor (i, j) is the determinant with row i replaced by unit vector j, also for a singular matrix."""
    x = node[0]
    places = op.arange(x.size(-1))
    diagonal = op.Equal(places.unsqueeze(1), places)
    replaced = op.Where(diagonal.unsqueeze(1, 3), diagonal.cast_like(x).unsqueeze(1), x.unsqueeze(-4, -3))
    return op.Det(replaced) * dy.unsqueeze(-2, -1)
