"""Products that are written the slow way round."""

from typing import Any

from jax import lax

from ...ir.graph import Graph
from ...ir.products import sides
from ...ir.program import Op
from ...ir.rewriter import Rewrite, pattern


@pattern("transpose", cpu=True, frozen=True)
def swapped_product(op: Op, graph: Graph) -> Rewrite | None:
    """``(w @ x.T).T`` is ``x @ w.T``.

    A layer written for one example becomes the former under ``vmap``, and XLA would then transpose every activation.
    """
    product = graph.producer(op.inputs[0], "dot_general")
    if product is None or len(graph.users(op.inputs[0])) > 1 or graph.is_output(op.inputs[0]):
        return None
    params = product.params
    left, right = sides(params["dimension_numbers"], [atom.aval.ndim for atom in product.inputs])
    is_swap = list(op.params["permutation"]) == [*range(len(left.batch)), *right.in_result, *left.in_result]
    if not is_swap or params["out_sharding"] is not None or not isinstance(params["precision"], tuple | None):
        return None

    def swapped(a: Any, b: Any) -> Any:
        dimensions = ((right.contracted, left.contracted), (right.batch, left.batch))
        precision = params["precision"] and params["precision"][::-1]
        return lax.dot_general(b, a, dimensions, precision, params["preferred_element_type"])

    return Rewrite(product.inputs, swapped)


@pattern("dot_general", frozen=True)
def product_without_sum(op: Op, graph: Graph) -> Rewrite | None:
    """``einsum("bhqk,h->hbqk")`` only scales. As a multiplication, other patterns see through it."""
    (summed, _), batch = op.params["dimension_numbers"]
    result, count = op.outputs[0].aval, len(batch[0])
    is_plain = result.sharding.mesh.empty and op.params["precision"] is None and result.dtype.kind == "f"
    if summed or not count or not is_plain or min(atom.aval.ndim for atom in op.inputs) > count:
        return None

    def lined_up(x: Any, shared: Any) -> Any:
        x = lax.transpose(x.astype(result.dtype), [*shared, *(axis for axis in range(x.ndim) if axis not in shared)])
        return lax.expand_dims(x, range(x.ndim, result.ndim))

    return Rewrite(op.inputs, lambda *operands: lax.mul(*map(lined_up, operands, batch)))
