"""Sorting, and the largest elements. A tangent goes where its element goes; the pullback is that gather's."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..ad.define import one_to_one
from ..ad.site import Site
from ..ir.types import sharding_of, vary_like
from .builders import direct


def _follow(tangent: Any, sources: Any, axis: int) -> Any:
    return None if tangent is None else jnp.take_along_axis(tangent, sources, axis, mode="promise_in_bounds")


@direct("forward", "sort", dependencies=one_to_one)
def sort(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    axis = site.params["dimension"]
    aval = jax.typeof(primals[0])
    places = lax.broadcasted_iota(jnp.uint32, aval.shape, axis, out_sharding=sharding_of(aval))
    *results, sources = site.bind(*primals, vary_like(places, aval))
    return results, [_follow(tangent, sources, axis) for tangent in tangents]


@direct("forward", "top_k", "approx_top_k")
def top_k(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    axis = site.params.get("reduction_dimension", site.params.get("axis", -1))
    values, sources = site.bind(*primals)
    return [values, sources], [_follow(tangents[0], sources, axis), None]
