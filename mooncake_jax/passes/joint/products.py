"""Putting a product the way round that is fastest."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
from jax import lax

from ... import tuning
from ...backends.xla_cpu.barriers import fusion_barrier
from ...ir.graph import Graph
from ...ir.loops import Loop, invariant_ops
from ...ir.nests import names_inside
from ...ir.program import Atom, Op, Program
from ...ir.rewriter import Match, Pattern, Rewrite, pattern, rewrite
from ...ir.traits import LOOPS
from ...ir.types import nbytes
from ...ops.hints import transposed
from ..loops.weights import large_weights_of
from ..stage import with_each_body

_OVER_ROWS = (((0,), (0,)), ((), ()))


@pattern("dot_general", cpu=True, jit=True)
def narrow_operand_first(op: Op, graph: Graph) -> Rewrite | None:
    """A weight's gradient ``a.T @ b`` transposes ``a``, so make that the narrower, and transpose the small result."""
    return Rewrite(op.inputs, functools.partial(_narrow_first, op.params)) if _is_lopsided(op) else None


def _is_lopsided(op: Op) -> bool:
    if op.params["dimension_numbers"] != _OVER_ROWS:
        return False
    a, b = (atom.aval for atom in op.inputs)
    if a.ndim != 2 or b.ndim != 2 or not isinstance(a.size + b.size, int) or not a.sharding.mesh.empty:
        return False
    return b.sharding.mesh.empty and abs(a.size - b.size) > max(2 * op.outputs[0].aval.size, tuning.SWAP_LEAST_GAIN)


def _narrow_first(params: Mapping[str, Any], a: Any, b: Any) -> Any:
    """The barrier keeps XLA from swapping the operands to save a transposition of the result."""
    precision, dtype = params["precision"], params["preferred_element_type"]
    if a.size < b.size:
        return fusion_barrier(lax.dot_general(a, b, _OVER_ROWS, precision, dtype))
    precision = precision[::-1] if isinstance(precision, tuple) else precision
    return transposed(lax.dot_general(b, a, _OVER_ROWS, precision, dtype))


@pattern(*LOOPS, cpu=True)
def lay_out_weights(op: Op, graph: Graph) -> Match:
    """Each large matrix of weights the way round that XLA multiplies fastest. A transposition is then hoisted."""

    def change(body: Program) -> Program:
        consts = body.inputs[: op.params["body_nconsts"] if op.name == "while" else Loop.of(op).const_count]
        invariant = {*consts, *(var for fixed in invariant_ops(body, consts) for var in fixed.outputs)}
        laid_out = Pattern("laid_out", ["dot_general"], functools.partial(_laid_out_product, invariant))
        return rewrite(Graph(body), [laid_out])[0]

    return with_each_body(op, graph, "weights", change) if "dot_general" in names_inside(op) else None


def _laid_out_product(invariant: Collection[Atom], op: Op, graph: Graph) -> Rewrite | None:
    weights = large_weights_of(op, invariant)
    side = int(weights is op.inputs[1])
    (contracted, batch), other = op.params["dimension_numbers"], op.inputs[1 - side].aval
    if weights is None or weights.aval.ndim != 2 or batch[0] or len(contracted[0]) != 1 or other.ndim < 2:
        return None
    on_the_left = nbytes(weights.aval) >= tuning.LOOP_SLOW_TO_PACK and other.ndim == 2
    on_the_left = on_the_left and other.shape[1 - contracted[1 - side][0]] in tuning.LOOP_WHOLE_VECTORS
    if not on_the_left and (side, *contracted[side]) == (1, 0):
        return None
    return Rewrite(op.inputs, functools.partial(_laid_out, op.params, side, on_the_left))


def _laid_out(params: Mapping[str, Any], side: int, on_the_left: bool, *operands: Any) -> Any:
    """The same product, computed as ``weights @ other`` if ``on_the_left``, and otherwise as ``other @ weights``."""
    (axis,), (other_axis,) = (params["dimension_numbers"][0][index] for index in (side, 1 - side))
    weights, other = operands[side] if axis == on_the_left else operands[side].T, operands[1 - side]
    is_swapped = on_the_left == bool(side)
    precision = params["precision"]
    options = (
        precision[::-1] if isinstance(precision, tuple) and is_swapped else precision,
        params["preferred_element_type"],
    )
    if on_the_left:
        product = jax.lax.dot_general(weights, other, (((1,), (other_axis,)), ((), ())), *options)
        return transposed(product) if is_swapped else product
    product = jax.lax.dot_general(other, weights, (((other_axis,), (0,)), ((), ())), *options)
    return jax.numpy.moveaxis(product, -1, 0) if is_swapped else product
