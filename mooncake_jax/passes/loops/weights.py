"""Products of a step's values with weights that are the same at every step.

A step has few rows, so such a product spends its time streaming the weights. Over all the steps at once it is one
ordinary large product.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import jax

from ... import tuning
from ...ad.define import linear, total
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op, Program, Var
from ...ir.rewriter import Rewrite, pattern, rewrite
from ...ir.types import nbytes, sharding_of


def weights_of(op: Op, invariant: Collection[Atom]) -> Atom | None:
    """The invariant operand of a product, if it is no smaller than the operand that varies."""
    if op.name != "dot_general" or sharding_of(op.outputs[0].aval) is not None:
        return None
    for weights, other in (op.inputs, op.inputs[::-1]):
        is_fixed = [atom in invariant or not isinstance(atom, Var) for atom in (weights, other)]
        if is_fixed == [True, False] and nbytes(weights.aval) >= nbytes(other.aval) > 0:
            return weights
    return None


def large_weights_of(op: Op, invariant: Collection[Atom]) -> Atom | None:
    weights = weights_of(op, invariant)
    return weights if weights is not None and nbytes(weights.aval) >= tuning.LOOP_LARGE_WEIGHTS else None


def split_joined_products(body: Program, invariant: Collection[Atom], carried: Collection[Atom]) -> Program:
    """Turn ``concatenate([x, h]) @ w`` into a sum of products where only some pieces depend on the carry."""

    @pattern("dot_general")
    def joined_product(op: Op, graph: Graph) -> Rewrite | None:
        weights = weights_of(op, invariant)
        side = int(weights is op.inputs[0])
        joined = graph.producer(op.inputs[side], "concatenate") if weights else None
        if joined is None or tuple(op.params["dimension_numbers"][0][side]) != (joined.params["dimension"],):
            return None
        is_narrow = op.outputs[0].aval.dtype.itemsize < 4  # each term would be rounded on its own
        if is_narrow or len({piece in carried for piece in joined.inputs}) == 1:
            return None
        return Rewrite([op.inputs[1 - side], *joined.inputs], functools.partial(_piece_by_piece, op, side))

    return rewrite(Graph(body), [joined_product])[0]


def _piece_by_piece(product: Op, side: int, weights: Any, *pieces: Any) -> Any:
    (axis,), (weights_axis,) = (product.params["dimension_numbers"][0][i] for i in (side, 1 - side))
    blocks = jax.lax.split(weights, [piece.shape[axis] for piece in pieces], weights_axis)
    return total([product.bind(*(pair[::-1] if side else pair)) for pair in zip(pieces, blocks)])


# An identity whose rule takes no masks, so a cotangent loses its mask here.
_unmasked = fused("unmasked")(lambda x: x)
linear("unmasked", lambda site, cotangent: [cotangent])


def with_unmasked_products(body: Program, invariant: Collection[Atom]) -> Program:
    """``body``, with no mask reaching its products with large weights, which would apply it to those at every step."""

    @pattern("dot_general")
    def unmasked_product(op: Op, graph: Graph) -> Rewrite | None:
        return Rewrite(op.inputs, lambda *xs: _unmasked(op.bind(*xs))) if large_weights_of(op, invariant) else None

    return rewrite(Graph(body), [unmasked_product])[0]
