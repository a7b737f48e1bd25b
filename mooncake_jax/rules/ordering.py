"""Sorting, and the largest elements. A tangent goes where its element goes; the pullback is that gather's."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..ad.define import one_to_one
from ..ad.registry import built_in
from ..ad.site import Site
from ..ir.types import sharding_of, vary_like


def _follow(tangent: Any, sources: Any, axis: int) -> Any:
    return None if tangent is None else jnp.take_along_axis(tangent, sources, axis, mode="promise_in_bounds")


@built_in("forward", "sort", dependencies=one_to_one)
def sort(site: Site) -> Callable[..., Any]:
    axis = site.params["dimension"]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        aval = jax.typeof(primals[0])
        places = lax.broadcasted_iota(jnp.uint32, aval.shape, axis, out_sharding=sharding_of(aval))
        *results, sources = site.bind(*primals, vary_like(places, aval))
        return results, [_follow(tangent, sources, axis) for tangent in tangents]

    return rule


@built_in("forward", "top_k", "approx_top_k")
def top_k(site: Site) -> Callable[..., Any]:
    axis = site.params.get("reduction_dimension", site.params.get("axis", -1))

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        values, sources = site.bind(*primals)
        return [values, sources], [_follow(tangents[0], sources, axis), None]

    return rule
