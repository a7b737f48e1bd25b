"""Max, min and mean pooling on a CPU, where XLA's window ops and their derivatives are scalar loops."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from ...ad.registry import built_in
from ...ad.site import Site
from ...numerics import windows as pooling
from ...numerics.windows import Window
from ...rules.windows import spread_cotangent, window_of


def _unrolled_window(site: Site, *, spread_only: bool = False) -> Window | None:
    window = window_of(site)
    if not jnp.issubdtype(site.avals[0].dtype, jnp.floating):
        site.note("only real arrays are pooled by slices")
    elif site.avals[0].dtype.itemsize == 1:
        site.note("the padding is an infinity, which most 8-bit floats lack")
    elif not (window.spreadable if spread_only else window.unrollable):
        site.note(f"the window is longer than {pooling.LONGEST_SIDE}, or the shape is empty or symbolic")
    elif site.platform == "cpu":
        return window
    return None


@built_in("reverse", "reduce_window_max", "reduce_window_min", fast=True, masks=True)
def saved_winners(site: Site) -> Callable[..., Any] | None:
    if (window := _unrolled_window(site)) is None:
        return None

    def rule(x: Any) -> Any:
        y, winners = pooling.extreme_pool(x, window, largest=site.op.name == "reduce_window_max")
        return y, lambda ct: [spread_cotangent(lambda dy: pooling.spread(dy, window, winners), ct, discards=True)]

    return rule


@built_in("forward", "reduce_window_max", "reduce_window_min", fast=True)
def picked_winners(site: Site) -> Callable[..., Any] | None:
    if (window := _unrolled_window(site)) is None:
        return None

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        y, winners = pooling.extreme_pool(primals[0], window, largest=site.op.name == "reduce_window_max")
        return y, pooling.pick(tangents[0], window, winners)

    return rule


@built_in("reverse", "reduce_window_sum", fast=True, masks=True)
def summed_slices(site: Site) -> Callable[..., Any] | None:
    if (window := _unrolled_window(site, spread_only=True)) is None:
        return None

    def pullback(cotangent: Any) -> list[Any]:
        return [spread_cotangent(lambda dy: pooling.spread(dy, window), cotangent, discards=window.has_gaps)]

    return lambda x: (pooling.sum_pool(x, window=window) if window.unrollable else site.bind(x), pullback)
