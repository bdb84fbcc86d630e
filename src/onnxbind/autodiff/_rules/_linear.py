"""Linear algebra: matrix products, Einsum and the determinant."""

from onnxbind.autodiff._backward import pull_back
from onnxbind.autodiff._graph import CHAINS, Builder, Gradients, Node, Type, Value, rule, subscripts
from onnxbind.autodiff._rules._arithmetic import unbroadcast


def matmul_gradients(dy: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """Of `a @ b`, with numpy's rules for vectors and batches."""
    op = dy.op
    if b.rank == 1:
        da, db = matmul_gradients(dy.unsqueeze(-1), a, b.unsqueeze(1))
        return da, db.squeeze(1)
    if b.rank == 2:
        # One product over all rows is faster than a batch of them, and needs no sum afterwards.
        rows = dy.as_rows()
        return op.Gemm(rows, b, transB=1).reshape_like(a), op.Gemm(a.as_rows(), rows, transA=1)
    if a.rank == 1:
        da, db = matmul_gradients(dy.unsqueeze(-2), a.unsqueeze(0), b)
        return da.squeeze(0), db
    return _over_batches(dy @ b.swap(), a), _over_batches(a.swap() @ dy, b)


def _over_batches(gradient: Value, like: Value) -> Value:
    known = Type(gradient.dtype, (*gradient.dims[:-2], *like.dims[-2:]))
    return unbroadcast(like.op.alias(gradient, known), like)


@rule("MatMul")
def matmul(op: Builder, node: Node, dy: Value) -> Gradients:
    return matmul_gradients(dy, *node.operands)


@rule("SoftmaxMatMul", domain=CHAINS)
def softmax_matmul(op: Builder, node: Node, dy: Value) -> Gradients:
    """Softmax's formula needs the sum of each row of weights times their cotangent. That is also dy * y's."""
    scores, values, weights = node.operands
    d_scores = weights * (dy @ values.swap() - (dy * node.result).sum([-1], keep=True))
    return _over_batches(d_scores, scores), _over_batches(weights.swap() @ dy, values)


@rule("Gemm")
def gemm(op: Builder, node: Node, dy: Value) -> Gradients:
    a, b, c = node[0], node[1], node.get(2)
    alpha, flip_a, flip_b = float(node.attr("alpha")), node.attr("transA"), node.attr("transB")
    dc = None if c is None else unbroadcast(dy, c) * node.attr("beta")
    if a.shape is not None and a.rank != 2:  # From opset 29 on.

        def as_matmul(a: Value, b: Value) -> Value:
            return ((a.swap() if flip_a and a.rank > 1 else a) @ (b.swap() if flip_b else b)) * alpha

        return *pull_back(op, as_matmul, [a, b], dy), dc
    scale = None if alpha == 1 else alpha
    if flip_a:
        da = op.Gemm(b, dy, transA=flip_b, transB=1, alpha=scale)
    else:
        da = op.Gemm(dy, b, transB=1 - bool(flip_b), alpha=scale)
    if flip_b:
        db = op.Gemm(dy, a, transA=1, transB=flip_a, alpha=scale)
    else:
        db = op.Gemm(a, dy, transA=1 - bool(flip_a), alpha=scale)
    return da, db, dc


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
