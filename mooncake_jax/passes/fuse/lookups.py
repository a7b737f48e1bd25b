"""A product with rows that were looked up in a smaller table: ``table[ids] @ w`` is ``(table @ w)[ids]``.

So it is with the embedding of a small vocabulary, and with the features of a graph's nodes on each of its edges.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ... import tuning
from ...ad.cotangents import Cotangent, keep_live, masked, unmask
from ...ad.define import total
from ...ad.places import Indexed, Mode
from ...ad.registry import built_in
from ...ad.site import Site
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Atom, Op
from ...ir.rewriter import Rewrite, pattern


def _rows(table: Any, ids: Any, fills: bool) -> Any:
    return lax.gather(table, ids, row_numbers(ids), (1, table.shape[1]), mode=Mode.FILL_OR_DROP if fills else Mode.CLIP)


@fused("product_of_rows")
def _product_of_rows(table: Any, ids: Any, w: Any, *, fills: bool, precision: Any) -> Any:
    return jnp.matmul(_rows(table, ids, fills), w, precision=precision)


@pattern("dot_general", cpu=True)
def product_of_joined_rows(op: Op, graph: Graph) -> Rewrite | None:
    """``concatenate([x[a], x[b]], -1) @ w`` as a sum of products, so that each sees its lookup."""
    joined, last = graph.producer(op.inputs[0], "concatenate"), op.inputs[0].aval.ndim - 1
    if joined is None or op.params["dimension_numbers"] != (((last,), (0,)), ((), ())):
        return None
    if joined.params["dimension"] != last or not any(_lookup_for(op, piece, graph) for piece in joined.inputs):
        return None

    def by_pieces(w: Any, *pieces: Any) -> Any:
        return total(list(map(op.bind, pieces, lax.split(w, [piece.shape[-1] for piece in pieces]))))

    return Rewrite([op.inputs[1], *joined.inputs], by_pieces)


def _lookup_for(product: Op, rows: Atom, graph: Graph) -> "Lookup | None":
    w, result = product.inputs[1].aval, product.outputs[0].aval
    lookup = worthwhile_lookup(rows, graph) if w.ndim == 2 and w.sharding.mesh.empty else None
    if lookup is None or not rows.aval.dtype == w.dtype == result.dtype or not isinstance(result.size, int):
        return None
    return lookup if result.size * rows.aval.shape[-1] >= tuning.LOOKUP_LEAST_PRODUCTS else None


@pattern("dot_general", cpu=True)
def product_of_rows(op: Op, graph: Graph) -> Rewrite | None:
    (rows, w), ((row_axes, w_axes), batch) = op.inputs, op.params["dimension_numbers"]
    lookup = None if batch[0] or tuple(row_axes) != (rows.aval.ndim - 1,) else _lookup_for(op, rows, graph)
    if lookup is None:
        return None
    options = {"fills": lookup.gather.params["mode"] == Mode.FILL_OR_DROP, "precision": op.params["precision"]}

    def rewritten(table: Any, indices: Any, w: Any) -> Any:
        ids = lookup.ids(indices).reshape(-1, 1)
        return _product_of_rows(table, ids, w.T if w_axes[0] else w, **options).reshape(op.outputs[0].aval.shape)

    return Rewrite([*lookup.gather.inputs, w], rewritten)


@built_in("reverse", "product_of_rows", fast=True, masks=True)
def product_before_lookup(site: Site) -> Callable[..., Any] | None:
    fills, precision = site.params["fills"], site.params["precision"]

    def rule(table: Any, ids: Any, w: Any) -> Any:
        def place(width: int) -> Indexed:
            return Indexed(ids, row_numbers(ids), (1, width), clips=not fills, is_sorted=False, is_unique=False)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            dy, live = unmask(cotangent)
            is_live = jnp.broadcast_to(True if live is None else live.any(-1, keepdims=True), ids.shape)
            sums = place(w.shape[1]).add(jnp.zeros((len(table), w.shape[1]), dy.dtype), dy)
            used = place(1).add(jnp.zeros((len(table), 1), bool), is_live)  # the other rows may hold anything
            dtable = keep_live(jnp.matmul(sums, w.T, precision=precision), used)
            dw = jnp.matmul(keep_live(table, used).T, sums, precision=precision)
            if fills:  # a row of NaN that counts, as it does in the plain product
                dw = jnp.where((is_live & ~place(1).in_bounds((len(table), 1))).any(), jnp.nan, dw)
            return [masked(dtable, used), None, dw]

        return _rows(jnp.matmul(table, w, precision=precision), ids, fills), pullback

    return rule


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
    return Lookup(gather, moves) if table.shape[1] * (1 - table.size / result.size) >= tuning.LOOKUP_COST else None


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
