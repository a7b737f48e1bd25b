"""A product with rows that were looked up in a smaller table: ``table[ids] @ w`` is ``(table @ w)[ids]``.

So it is with the embedding of a small vocabulary, and with the features of a graph's nodes on each of its edges.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ad.cotangents import Cotangent, keep_live, masked, unmask
from ...ad.define import total
from ...ad.places import Indexed, Mode
from ...ad.registry import built_in, pattern
from ...ad.site import Site
from ...ir.program import Atom, Op
from ...ir.rewriter import Graph, Rewrite, fused
from ...rules.indexing.lookups import Lookup, row_numbers, worthwhile_lookup

_LEAST_PRODUCTS = 2**20


def _rows(table: Any, ids: Any, fills: bool) -> Any:
    return lax.gather(table, ids, row_numbers(ids), (1, table.shape[1]), mode=Mode.FILL_OR_DROP if fills else Mode.CLIP)


@fused("product_of_rows")
def _product_of_rows(table: Any, ids: Any, w: Any, *, fills: bool, precision: Any) -> Any:
    return jnp.matmul(_rows(table, ids, fills), w, precision=precision)


@pattern("dot_general", cpu=True, early=True)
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


def _lookup_for(product: Op, rows: Atom, graph: Graph) -> Lookup | None:
    w, result = product.inputs[1].aval, product.outputs[0].aval
    lookup = worthwhile_lookup(rows, graph) if w.ndim == 2 and w.sharding.mesh.empty else None
    if lookup is None or not rows.aval.dtype == w.dtype == result.dtype or not isinstance(result.size, int):
        return None
    return lookup if result.size * rows.aval.shape[-1] >= _LEAST_PRODUCTS else None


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
