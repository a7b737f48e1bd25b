"""Putting a product the way round that is fastest."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jax import lax

from ...ad.derivatives import Adjoint
from ...ad.registry import cpu_pass, pattern
from ...backends.xla_cpu.barriers import fusion_barrier
from ...backends.xla_cpu.transposing import transposed
from ...ir.program import Atom, Op, Program, splice
from ...ir.rewriter import Graph, Rewrite
from ...ir.stage import stage
from ...rules.products import sides

_OVER_ROWS = (((0,), (0,)), ((), ()))
_LEAST_GAIN = 2**18  # elements that need not be transposed


@pattern("transpose", cpu=True, early=True)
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


@cpu_pass
def narrow_operand_first(adjoint: Adjoint) -> Adjoint:
    """A weight's gradient ``a.T @ b`` transposes ``a``, so make that the narrower, and transpose the small result."""
    reverse = adjoint.reverse
    ops: list[Op] = []
    names: dict[Atom, Atom] = {}
    for op in reverse.ops:
        if _is_lopsided(op):
            program, _ = stage(functools.partial(_narrow_first, op.params), *(atom.aval for atom in op.inputs))
            (names[op.outputs[0]],) = splice(ops, program, op.inputs, op.source)
        else:
            ops.append(op)
    if not names:
        return adjoint
    return dataclasses.replace(adjoint, reverse=Program(reverse.inputs, ops, reverse.outputs).renamed(names))


def _is_lopsided(op: Op) -> bool:
    if op.name != "dot_general" or op.params["dimension_numbers"] != _OVER_ROWS:
        return False
    a, b = (atom.aval for atom in op.inputs)
    if a.ndim != 2 or b.ndim != 2 or not isinstance(a.size + b.size, int) or not a.sharding.mesh.empty:
        return False
    return b.sharding.mesh.empty and abs(a.size - b.size) > max(2 * op.outputs[0].aval.size, _LEAST_GAIN)


def _narrow_first(params: Mapping[str, Any], a: Any, b: Any) -> Any:
    """The fusion_barrier keeps XLA from swapping the operands to save a transposition of the result."""
    precision, dtype = params["precision"], params["preferred_element_type"]
    if a.size < b.size:
        return fusion_barrier(lax.dot_general(a, b, _OVER_ROWS, precision, dtype))
    precision = precision[::-1] if isinstance(precision, tuple) else precision
    return transposed(lax.dot_general(b, a, _OVER_ROWS, precision, dtype))
