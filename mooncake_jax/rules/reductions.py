"""Sums, maxima and minima over axes."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.cotangents import Cotangent, Masked, keep_live, unmask
from ..ad.define import both, linear
from ..ad.site import Site
from ..ir.types import sharding_of
from .builders import direct
from .shapes import move


def _sum(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    (aval,), axes = site.avals, site.params["axes"]
    kept = [axis for axis in range(aval.ndim) if axis not in axes]
    repeat = lambda value: lax.broadcast_in_dim(value, aval.shape, kept, out_sharding=sharding_of(aval))
    return [move(cotangent, repeat, lambda live: lax.expand_dims(live, axes))]


linear("reduce_sum", _sum, masks=True)


def _winners(x: Any, y: Any, axes: Sequence[int]) -> tuple[Any, Any]:
    """Where ``x`` attains its extreme ``y``, and how many elements do, in a dtype that can count them."""
    wins = x == lax.expand_dims(y, axes)
    return wins, lax.reduce_sum(wins.astype(jnp.promote_types(x.dtype, jnp.float32)), axes)


@direct("reverse", "reduce_max", "reduce_min", masks=True)
def extreme_reverse(site: Site, x: Any) -> Any:
    axes = site.params["axes"]
    y = site.bind(x)

    def pullback(cotangent: Cotangent) -> list[Cotangent]:
        t, live = unmask(cotangent)
        wins, count = _winners(x, y, axes)
        # A NaN has no winner, and all that went into it gets NaN rather than a plausible zero.
        chosen = wins | lax.expand_dims(count == 0, axes)
        share = keep_live(t.astype(count.dtype) * jnp.where(count == 0, jnp.nan, 1 / count), live)
        value = keep_live(lax.expand_dims(share.astype(x.dtype), axes), chosen)
        return [Masked(value, both(None if live is None else lax.expand_dims(live, axes), chosen, x.ndim))]

    return y, pullback


@direct("forward", "reduce_max", "reduce_min")
def extreme_forward(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    axes = site.params["axes"]
    (x,), (t,) = primals, tangents
    y = site.bind(x)
    wins, count = _winners(x, y, axes)
    return y, (lax.reduce_sum(keep_live(t, wins).astype(count.dtype), axes) / count).astype(x.dtype)
