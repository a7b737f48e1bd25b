"""Ops that choose among values, and so discard the others: these start the masks that cotangents carry."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..ad.cotangents import Cotangent, Masked, keep_live, unmask, zero_tangent
from ..ad.define import both, elementwise
from ..ad.site import Site
from .builders import direct


def _share(t: Any, wins: Any, ties: Any, loses: Any) -> Masked:
    """All of ``t`` for a win and half for a tie. A NaN gets none, but is not discarded either."""
    return Masked(jnp.where(wins, t, keep_live(t * 0.5, ties)), ~loses)


elementwise(
    "max", lambda t, y, a, b: _share(t, a > b, a == b, a < b), lambda t, y, a, b: _share(t, b > a, a == b, b < a)
)
elementwise(
    "min", lambda t, y, a, b: _share(t, a < b, a == b, a > b), lambda t, y, a, b: _share(t, b < a, a == b, b > a)
)


def _only(t: Any, chosen: Any) -> Masked:
    return Masked(keep_live(t, chosen), chosen)


elementwise(
    "clamp",
    lambda t, y, low, x, high: _only(t, (low > x) & (low < high)),
    lambda t, y, low, x, high: Masked(keep_live(t, (x > low) & (x < high)), ~((x < low) | (x > high))),
    lambda t, y, low, x, high: _only(t, (high < x) | (high < low)),
)


@direct("reverse", "select_n", "select_along", masks=True)
def select_reverse(site: Site, which: Any, *cases: Any) -> Any:
    def pull(index: int, cotangent: Cotangent) -> Masked:
        t, live = unmask(cotangent)
        chosen = (which if index else jnp.logical_not(which)) if jax.typeof(which).dtype == bool else which == index
        return Masked(keep_live(t, chosen), both(live, chosen, t.ndim))

    def pullback(cotangent: Cotangent) -> list[Cotangent]:
        return [None, *(pull(i, cotangent) if active else None for i, active in enumerate(site.active[1:]))]

    return site.bind(which, *cases), pullback


@direct("forward", "select_n", "select_along")
def select_forward(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    cases = [zero_tangent(aval) if t is None else t for t, aval in zip(tangents[1:], site.avals[1:])]
    return site.bind(*primals), site.bind(primals[0], *cases)
