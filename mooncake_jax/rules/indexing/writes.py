"""Changing part of an array. Each pullback touches only that part of the cotangent, and saves nothing larger."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...ad.cotangents import Cotangent, Masked, keep_live, masked, unmask, zero_tangent
from ...ad.define import both, linear
from ...ad.places import Indexed, Shape, Window, cotangent_at, overwritten
from ...ad.registry import BUILT_IN, Rule, register
from ...ad.site import Site
from ...ir.program import Program
from ...ir.read import read
from ...ir.stage import stage
from ..builders import derived_from, direct_pair
from . import collisions


def _discarded(like: Any) -> Masked:
    return Masked(jnp.zeros_like(like), False)


def _dynamic_update_slice(site: Site, cotangent: Cotangent, *starts: Any) -> list[Cotangent]:
    place = Window(starts, site.avals[1].shape)
    part = cotangent_at(place, cotangent, site.avals[1])
    return [overwritten(place, cotangent, _discarded(unmask(part)[0])), part]


linear("dynamic_update_slice", _dynamic_update_slice, operands=2, masks=True)


def _place(site: Site, indices: Any) -> Indexed:
    return Indexed.of_scatter(indices, site.params, site.avals[0], site.avals[2])


def _dense_tangents(site: Site, tangents: Sequence[Any]) -> list[Any]:
    return [zero_tangent(site.avals[i]) if tangents[i] is None else tangents[i] for i in (0, 2)]


def _accumulating(name: str, signed: Callable[[Any], Any]) -> None:
    def reverse(site: Site, x: Any, indices: Any, updates: Any) -> Any:
        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            value, live = unmask(cotangent_at(_place(site, indices), cotangent, site.avals[2]))
            return [cotangent, None, masked(signed(value), live)]

        return site.bind(x, indices, updates), pullback

    def forward(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        dx, du = _dense_tangents(site, tangents)
        return site.bind(*primals), site.bind(dx, primals[1], du) if site.active[2] else dx

    direct_pair(name, reverse, forward)


_accumulating("scatter-add", lambda t: t)
_accumulating("scatter-sub", lax.neg)


# ---- assignment


def _assign(site: Site, x: Any, indices: Any, updates: Any) -> Any:
    """The scatter. XLA may let any of several updates to one element win, so here the last is made to."""
    place = _place(site, indices)
    if place.is_unique:
        return site.bind(x, indices, updates)
    cleared = site.bind(x, indices, jnp.zeros_like(updates))
    return place.add(cleared, keep_live(updates, collisions.is_last(place, x.shape)))


def _scatter_reverse(site: Site) -> Callable[..., Any]:
    if site.params["update_jaxpr"] is not None:
        return derived_from(site, _applied(site))

    def rule(x: Any, indices: Any, updates: Any) -> Any:
        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            place = _place(site, indices)
            value, live = unmask(cotangent_at(place, cotangent, site.avals[2]))
            wins = None if place.is_unique else collisions.is_last(place, x.shape)
            part = masked(keep_live(value, wins), both(live, wins, value.ndim))
            return [overwritten(place, cotangent, _discarded(value)), None, part]

        return _assign(site, x, indices, updates), pullback

    return rule


def _scatter_forward(site: Site) -> Callable[..., Any]:
    if site.params["update_jaxpr"] is not None:
        return derived_from(site, _applied(site))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        dx, du = _dense_tangents(site, tangents)
        return _assign(site, *primals), _assign(site, dx, primals[1], du)

    return rule


def _applied(site: Site) -> Program:
    """``x.at[...].apply(f)`` in other terms. An element that is named several times gets ``f`` as often."""
    scalar = read(site.params["update_jaxpr"], site.params["update_consts"] or ())

    def function(values: Any, updates: Any) -> Any:
        return jax.vmap(scalar.run)(values.ravel(), updates.ravel())[0].reshape(values.shape)

    def applied(x: Any, indices: Any, updates: Any) -> Any:
        place = _place(site, indices)
        values = place.read(x, site.avals[2])
        if place.is_unique:
            return place.write(x, function(values, updates))
        times = collisions.totals(place, x.shape, jnp.ones(updates.shape, int))

        def again(done: Any, values: Any) -> Any:
            return jnp.where(done < times, function(values, updates), values)

        return place.write(x, lax.fori_loop(0, times.max(initial=0), again, values))

    return stage(applied, *site.avals)[0]


register("scatter", Rule("scatter", _scatter_reverse, _scatter_forward, masks=True), BUILT_IN)


# ---- products and extremes


@dataclasses.dataclass(frozen=True)
class _Slope:
    """How an element of the result moves with one argument, for each update. ``chosen`` is false if discarded."""

    factor: Any
    chosen: Any = None

    def times(self, cotangent: Cotangent) -> Cotangent:
        value, live = unmask(cotangent)
        live = both(live, self.chosen, value.ndim)
        return masked(keep_live(value * self.factor.astype(value.dtype), live), live)


def _combining(name: str, slopes: Callable[..., tuple[_Slope, _Slope]]) -> None:
    """A scatter given by ``slopes(place, shape, old, updates, new)``: those in the old element and in the update."""

    def evaluate(site: Site, x: Any, indices: Any, updates: Any) -> Any:
        place = _place(site, indices)
        old = place.read(x, site.avals[2])  # before the write, which can then be in place
        y = site.bind(x, indices, updates)
        return place, y, slopes(place, x.shape, old, updates, place.read(y, site.avals[2]))

    def reverse(site: Site, x: Any, indices: Any, updates: Any) -> Any:
        place, y, (in_old, in_update) = evaluate(site, x, indices, updates)

        def pullback(cotangent: Cotangent) -> list[Cotangent]:
            part = cotangent_at(place, cotangent, site.avals[2])
            return [overwritten(place, cotangent, in_old.times(part)), None, in_update.times(part)]

        return y, pullback

    def forward(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        dy, du = _dense_tangents(site, tangents)
        place, y, (in_old, in_update) = evaluate(site, *primals)
        if site.active[0]:
            dy = place.write(dy, unmask(in_old.times(place.read(dy, site.avals[2])))[0])
        return y, place.add(dy, unmask(in_update.times(du))[0]) if site.active[2] else dy

    direct_pair(name, reverse, forward)


def _product_slopes(place: Indexed, shape: Shape, old: Any, updates: Any, new: Any) -> tuple[_Slope, _Slope]:
    others = collisions.product_of_others(place, shape, updates)
    return _Slope(others * updates), _Slope(others * old)


def _extreme_slopes(place: Indexed, shape: Shape, old: Any, updates: Any, new: Any) -> tuple[_Slope, _Slope]:
    """Equal shares for all that tie. A NaN has no winner, and all that went into it gets NaN."""
    stays, wins, is_nan = old == new, updates == new, new != new
    count = collisions.totals(place, shape, wins.astype(jnp.int32)) + stays
    share = jnp.where(is_nan, jnp.nan, 1 / count.astype(jnp.promote_types(old.dtype, jnp.float32)))
    return _Slope(share, stays | is_nan), _Slope(share, wins | is_nan)


_combining("scatter-mul", _product_slopes)
_combining("scatter-min", _extreme_slopes)
_combining("scatter-max", _extreme_slopes)
