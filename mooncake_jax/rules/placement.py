"""Ops that say where a value lives or how it is laid out. A cotangent is placed as its value was."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..ad.cotangents import Cotangent, masked, unmask
from ..ad.define import elementwise, linear, one_to_one
from ..ad.registry import built_in
from ..ad.site import Site
from .shapes import move


def _constrained_alike(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    return [move(cotangent, site.bind, lambda live: live)]


for _name in ("sharding_constraint", "layout_constraint"):
    linear(_name, _constrained_alike, masks=True)
# A hint to the compiler about the op that made a value does not hold for the op that makes its tangent.
elementwise("xla_metadata_value", lambda t, y, x: t, constant_slopes=True)


def _reshard_back(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    sharding = site.avals[0].to_ct_aval().sharding
    value, live = unmask(cotangent)
    order = {"reduction_order": None} if "reduction_order" in site.params else {}

    def reshard(x: Any, spec: Any) -> Any:
        return site.op.eqn.primitive.bind(x, **{**site.params, **order, "dst_sharding": sharding.update(spec=spec)})

    # The value may have come from a mesh with other axis types, through `auto_axes` or `explicit_axes`.
    with jax.sharding.use_abstract_mesh(sharding.mesh):
        if live is not None:
            each = zip(live.shape, sharding.spec.partitions)
            live = reshard(live, jax.P(*(None if size == 1 else axes for size, axes in each)))
        return [masked(reshard(value, sharding.spec), live)]


linear("reshard", _reshard_back, masks=True)


def _put(values: Sequence[Any], places: Sequence[Any]) -> list[Any]:
    return [None if x is None else x if place is None else jax.device_put(x, place) for x, place in zip(values, places)]


@built_in("reverse", "device_put", masks=True, dependencies=one_to_one)
def device_put_reverse(site: Site) -> Callable[..., Any]:
    def origin(source: Any, before: Any, after: Any) -> Any:
        return before.memory_space if source is None and before.memory_space != after.memory_space else source

    origins = list(map(origin, site.params["srcs"], site.avals, site.out_avals))

    def pullback(cotangents: Sequence[Cotangent]) -> list[Cotangent]:
        # A mask that stayed behind could not be used with a value that has moved.
        return _put([c if place is None else unmask(c)[0] for c, place in zip(cotangents, origins)], origins)

    return lambda *xs: (site.bind(*xs), pullback)


@built_in("forward", "device_put", dependencies=one_to_one)
def device_put_forward(site: Site) -> Callable[..., Any]:
    return lambda xs, tangents: (site.bind(*xs), _put(tangents, site.params["devices"]))


def _alike(site: Site, pair: Sequence[Any]) -> Sequence[Any]:
    return pair if any(x is None for x in pair) else site.bind(*pair)


@built_in("reverse", "shard_alike", dependencies=one_to_one)
def shard_alike_reverse(site: Site) -> Callable[..., Any]:
    return lambda *xs: (site.bind(*xs), lambda cotangents: _alike(site, cotangents))


@built_in("forward", "shard_alike", dependencies=one_to_one)
def shard_alike_forward(site: Site) -> Callable[..., Any]:
    return lambda xs, tangents: (site.bind(*xs), _alike(site, tangents))
