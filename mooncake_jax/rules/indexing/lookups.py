"""Recognising rows that were looked up in a smaller table, which it is cheaper to multiply than they are."""

import math
from typing import Any, NamedTuple

from jax import lax

from ...ad.places import Mode
from ...ir.program import Atom, Op
from ...ir.rewriter import Graph

# Looking up one number and adding its cotangent back take as long as the products with this many.
_LOOKUP_COST = 48


class Lookup(NamedTuple):
    gather: Op
    moves: list[Op]  # applied to the rows since, which leave each row whole

    def ids(self, indices: Any) -> Any:
        """The index of each row where it is now, along a last axis of size 1."""
        for move in self.moves:
            indices = move.bind(indices)
        return indices


def worthwhile_lookup(rows: Atom, graph: Graph) -> Lookup | None:
    """How ``rows`` come from a matrix, if that is so much smaller that it should be multiplied instead."""
    moves: list[Op] = []
    while (move := graph.producer(rows, "transpose", "rev")) is not None and _keeps_rows(move):
        rows, moves = move.inputs[0], [move, *moves]
    gather = graph.producer(rows, "gather")
    if gather is None or not _takes_rows(gather):
        return None
    table, result = gather.inputs[0].aval, gather.outputs[0].aval
    if table.dtype not in ("float32", "float64") or not all(atom.aval.sharding.mesh.empty for atom in gather.inputs):
        return None
    if not isinstance(result.size + table.size, int) or not table.size or not result.size:
        return None
    return Lookup(gather, moves) if table.shape[1] * (1 - table.size / result.size) >= _LOOKUP_COST else None


def _keeps_rows(move: Op) -> bool:
    last = move.inputs[0].aval.ndim - 1
    return last not in move.params["dimensions"] if move.name == "rev" else move.params["permutation"][-1] == last


def _takes_rows(gather: Op) -> bool:
    params, (table, indices) = gather.params, (atom.aval for atom in gather.inputs)
    # A row that is filled with NaN stays so in any product.
    is_linear = params["mode"] != Mode.FILL_OR_DROP or math.isnan(params["fill_value"] or 0)
    return (
        is_linear
        and params["dimension_numbers"] == row_numbers(indices)
        and params["slice_sizes"] == (1, *table.shape[1:])
    )


def row_numbers(ids: Any) -> lax.GatherDimensionNumbers:
    """Of a gather that takes whole rows of a matrix."""
    return lax.GatherDimensionNumbers((ids.ndim - 1,), (0,), (0,))
