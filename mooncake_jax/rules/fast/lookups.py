"""A product with rows that were looked up in a smaller table: ``table[ids] @ w`` is ``(table @ w)[ids]``.

So it is with the embedding of a small vocabulary, and with the features of a graph's nodes on each of its edges.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...engine.cotangents import Cotangent, keep_live, masked, unmask
from ...engine.registry import built_in, pattern
from ...engine.site import Site
from ...program.ir import Op
from ...program.patterns import Graph, Rewrite, fused
from ..indexing.lookups import row_numbers, worthwhile_lookup
from ..indexing.places import Indexed, Mode

_LEAST_PRODUCTS = 2**20


def _rows(table: Any, ids: Any, fills: bool) -> Any:
    return lax.gather(table, ids, row_numbers(ids), (1, table.shape[1]), mode=Mode.FILL_OR_DROP if fills else Mode.CLIP)


@fused("product_of_rows")
def _product_of_rows(table: Any, ids: Any, w: Any, *, fills: bool, precision: Any) -> Any:
    return jnp.matmul(_rows(table, ids, fills), w, precision=precision)


@pattern("dot_general")
def product_of_rows(op: Op, graph: Graph) -> Rewrite | None:
    (rows, w), ((row_axes, w_axes), batch) = op.inputs, op.params["dimension_numbers"]
    if batch[0] or tuple(row_axes) != (rows.aval.ndim - 1,) or w.aval.ndim != 2 or not w.aval.sharding.mesh.empty:
        return None
    lookup, result = worthwhile_lookup(rows, graph), op.outputs[0].aval
    if lookup is None or not rows.aval.dtype == w.aval.dtype == result.dtype or not isinstance(result.size, int):
        return None
    if result.size * rows.aval.shape[-1] < _LEAST_PRODUCTS:
        return None
    options = {"fills": lookup.gather.params["mode"] == Mode.FILL_OR_DROP, "precision": op.params["precision"]}

    def rewritten(table: Any, indices: Any, w: Any) -> Any:
        ids = lookup.ids(indices).reshape(-1, 1)
        return _product_of_rows(table, ids, w.T if w_axes[0] else w, **options).reshape(result.shape)

    return Rewrite([*lookup.gather.inputs, w], rewritten)


@built_in("reverse", "product_of_rows", fast=True, masks=True)
def product_before_lookup(site: Site) -> Callable[..., Any] | None:
    if site.platform != "cpu":
        return site.note("not a CPU")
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
