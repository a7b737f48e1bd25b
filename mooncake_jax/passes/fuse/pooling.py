"""Max, min and mean pooling on a CPU, where XLA's window ops and their derivatives are scalar loops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ... import tuning
from ...ad.masks import spread_cotangent
from ...ad.registry import built_in
from ...ad.site import Site
from ...ir.fused import fused
from ...ir.graph import Graph
from ...ir.program import Op
from ...ir.rewriter import Match, NearMiss, Rewrite, pattern
from ...numerics import windows
from ...numerics.windows import Window
from ...ops.pooling import pool

_REDUCERS = {"reduce_window_max": lax.max, "reduce_window_min": lax.min, "reduce_window_sum": lax.add}


@fused("pool")
def _pool(x: Any, *, window: Window, reducer: Any) -> Any:
    return pool(x, window, reducer)


@pattern(*_REDUCERS, cpu=True, frozen=True)
def pooling(op: Op, graph: Graph) -> Match:
    aval, reducer = op.inputs[0].aval, _REDUCERS[op.name]
    window = Window.of(aval.shape, op.params)
    if not jnp.issubdtype(aval.dtype, jnp.floating):
        return NearMiss("only real arrays are pooled by slices")
    if aval.dtype.itemsize == 1:
        return NearMiss("the padding is an infinity, which most 8-bit floats lack")
    if not (window.spreadable if reducer is lax.add else window.unrollable):
        return NearMiss(f"the window is longer than {tuning.POOL_LONGEST_SIDE}, or the shape is empty or symbolic")
    return Rewrite(op.inputs, functools.partial(_pool, window=window, reducer=reducer))


@built_in("reverse", "pool", fast=True, masks=True)
def saved_winners(site: Site) -> Callable[..., Any] | None:
    window, reducer = site.params["window"], site.params["reducer"]

    def rule(x: Any) -> Any:
        y, winners = windows.extreme_pool(x, window, largest=reducer is lax.max)
        return y, lambda ct: [spread_cotangent(lambda dy: windows.spread(dy, window, winners), ct, discards=True)]

    return None if reducer is lax.add else rule


@built_in("forward", "pool", fast=True)
def picked_winners(site: Site) -> Callable[..., Any] | None:
    window, reducer = site.params["window"], site.params["reducer"]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        y, winners = windows.extreme_pool(primals[0], window, largest=reducer is lax.max)
        return y, windows.pick(tangents[0], window, winners)

    return None if reducer is lax.add else rule


@built_in("reverse", "pool", fast=True, masks=True)
def summed_slices(site: Site) -> Callable[..., Any] | None:
    window = site.params["window"]

    def pullback(cotangent: Any) -> list[Any]:
        return [spread_cotangent(lambda dy: windows.spread(dy, window), cotangent, discards=window.has_gaps)]

    return (lambda x: (site.bind(x), pullback)) if site.params["reducer"] is lax.add else None
