"""Collectives over the named axes of ``shard_map`` and ``vmap``. All but the extremes are linear."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..ad.cotangents import keep_live, zero_cotangent
from ..ad.define import linear
from ..ad.site import Site
from ..ir.types import sharding_of
from .builders import direct


def _psum(site: Site, t: Any) -> list[Any]:
    """``vmap`` may have turned some of the named axes into axes of the array."""
    (aval,), axes = site.avals, site.params["axes"]
    named = tuple(axis for axis in axes if not isinstance(axis, int))
    if named:
        t = lax.psum(t, named, axis_index_groups=site.params["axis_index_groups"])
    kept = [axis for axis in range(aval.ndim) if axis not in axes]
    return [lax.broadcast_in_dim(t, aval.shape, kept, out_sharding=sharding_of(aval))]


def _cast_to(kind: str) -> Callable[..., list[Any]]:
    return lambda site, t: [lax.pcast(t, site.params["axes"], to=kind)]


def _sum_over_devices(site: Site, t: Any) -> list[Any]:
    return [lax.psum(t, site.params["axes"])]


linear("psum", _psum)

# Where types say how a value varies, each cast is the transpose of a sum or of another cast.
linear("psum_invariant", _cast_to("varying"))
linear("pvary", _sum_over_devices)
linear("unreduced_psum", _cast_to("reduced"))
linear("preduced", _sum_over_devices)
for _suffix in ("", "_p"):  # JAX 0.10 has the longer names
    linear(f"vary_unreduced_cast{_suffix}", _cast_to("varying"))
    linear(f"reduced_vary_cast{_suffix}", _cast_to("unreduced"))


def _grouping(site: Site) -> dict[str, Any]:
    return {"axis_index_groups": site.params.get("axis_index_groups"), "tiled": site.params["tiled"]}


def _scatter_sums(site: Site, t: Any) -> list[Any]:
    axis = site.params["all_gather_dimension"]
    return [lax.psum_scatter(t, site.params["axis_name"], scatter_dimension=axis, **_grouping(site))]


def _gather_to(kind: str) -> Callable[..., list[Any]]:
    def transpose(site: Site, t: Any) -> list[Any]:
        axis = site.params["scatter_dimension"]
        return [lax.all_gather(t, site.params["axis_name"], axis=axis, to=kind, **_grouping(site))]

    return transpose


def _own_part(site: Site, t: Any) -> list[Any]:
    """Every device has the whole cotangent, and takes the part that it sent."""
    name, axis = site.params["axis_name"], site.params["all_gather_dimension"]
    size = t.shape[axis] // site.params["axis_size"]
    part = lax.dynamic_slice_in_dim(lax.pcast(t, name, to="varying"), lax.axis_index(name) * size, size, axis)
    return [part if site.params["tiled"] else lax.squeeze(part, [axis])]


linear("all_gather", _scatter_sums)
linear("all_gather_reduced", _scatter_sums)
linear("all_gather_invariant", _own_part)
linear("reduce_scatter", _gather_to("varying"))
linear("unreduced_reduce_scatter", _gather_to("reduced"))


def _send_back(site: Site, t: Any) -> list[Any]:
    return [lax.ppermute(t, site.params["axis_name"], [(target, source) for source, target in site.params["perm"]])]


def _exchange_back(site: Site, t: Any) -> list[Any]:
    """The op is tiled whatever its parameter says: ``lax.all_to_all`` adds and removes axes around it."""
    params, options = site.params, _grouping(site) | {"tiled": True}
    return [lax.all_to_all(t, params["axis_name"], params["concat_axis"], params["split_axis"], **options)]


def _sum_at_source(site: Site, t: Any, *traced_source: Any) -> list[Any]:
    name, (source,) = site.params["axis_name"], traced_source or [site.params["source"]]
    return [keep_live(lax.psum(t, name), lax.axis_index(name) == source)]


def _ragged_exchange_back(site: Site, t: Any, starts: Any, sent: Any, targets: Any, received: Any) -> list[Any]:
    """Each run of rows goes back where it came from. The rows that none overwrote belong to the second operand."""
    options = {"axis_name": site.params["axis_name"], "axis_index_groups": site.params["axis_index_groups"]}
    arrivals, origins = (
        lax.all_to_all(x, split_axis=0, concat_axis=0, tiled=True, **options) for x in (targets, starts)
    )
    pulled = lax.ragged_all_to_all(t, zero_cotangent(site.avals[0]), arrivals, received, origins, sent, **options)
    rows = jnp.arange(t.shape[0])[:, None]
    untouched = ~((arrivals <= rows) & (rows < arrivals + received)).any(1)
    return [pulled, keep_live(t, lax.expand_dims(untouched, range(1, t.ndim)))]


linear("ppermute", _send_back)
linear("all_to_all", _exchange_back)
linear("pbroadcast", _sum_at_source)
linear("pbroadcast_dynamic", _sum_at_source, operands=1)
linear("ragged_all_to_all", _ragged_exchange_back, operands=2)


@direct("forward", "pmax", "pmin")
def extreme_over_devices(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Devices that tie share the slope, as elements do in ``reduce_max``."""
    axes, groups = site.params["axes"], site.params["axis_index_groups"]
    (x,), (t,) = primals, tangents
    y = site.bind(x)
    wins = x == lax.expand_dims(y, [axis for axis in axes if isinstance(axis, int)])
    total, count = lax.psum((keep_live(t, wins), wins.astype(x.dtype)), axes, axis_index_groups=groups)
    return y, total / count
