"""Ops that move elements about. A cotangent's mask moves with it, and stays small where it can."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._compat import Aval
from ..ad.cotangents import Cotangent, dense_form, mask_like, masked, unmask
from ..ad.define import linear
from ..ad.site import Site
from ..ir.types import sharding_of, zeros

Shape = Sequence[int]


def move(
    cotangent: Cotangent, on_value: Callable[[Any], Any], on_mask: Callable[[Any], Any] | None = None
) -> Cotangent:
    """Apply ``on_value`` to a cotangent, and ``on_mask`` (by default the same function) to any mask that it has."""
    value, live = unmask(cotangent)
    return masked(on_value(value), None if live is None else (on_mask or on_value)(live))


def spread(live: Any, shape: Shape, axes: Sequence[int]) -> Any:
    """A mask with its full size along ``axes``."""
    return jnp.broadcast_to(live, [shape[axis] if axis in axes else size for axis, size in enumerate(live.shape)])


def reshape_mask(live: Any, before: Shape, after: Shape) -> Any:
    """Reshape the mask of an array, keeping size 1 in each run of axes along which it does not vary."""
    if not all(isinstance(size, int) and size for size in (*before, *after)):
        return jnp.broadcast_to(live, before).reshape(after)
    # Runs of axes correspond between the points where the two shapes have the same number of elements so far.
    ends = [list(itertools.accumulate(shape, lambda a, b: a * b)) for shape in (before, after)]
    cuts = sorted(set(ends[0]) & set(ends[1]))
    old_runs, new_runs = (np.searchsorted(cuts, counts).tolist() for counts in ends)
    varying = {run for run, size in zip(old_runs, live.shape) if size != 1}
    live = spread(live, before, [axis for axis, run in enumerate(old_runs) if run in varying])
    return live.reshape([size if run in varying else 1 for run, size in zip(new_runs, after)])


def _reshaped(cotangent: Cotangent, before: Shape, after: Shape, sharding: Any) -> Cotangent:
    def reshape(x: Any) -> Any:
        return lax.reshape(x, after, out_sharding=sharding)

    if sharding is None or not any(sharding.spec.partitions):
        return move(cotangent, reshape, lambda live: reshape_mask(live, before, after))
    # Only the value's sharding is known, so its mask is given the same shape.
    return move(cotangent, reshape, lambda live: reshape(jnp.zeros_like(cotangent.value, bool) | live))


def _reshape(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    (aval,), (result,), order = site.avals, site.out_avals, site.params.get("dimensions")
    shape = aval.shape if order is None else [aval.shape[axis] for axis in order]
    cotangent = _reshaped(cotangent, result.shape, shape, sharding_of(aval) if order is None else None)
    return [cotangent if order is None else _permute_back(cotangent, order)]


def _permute_back(cotangent: Cotangent, order: Sequence[int]) -> Cotangent:
    return move(cotangent, lambda x: lax.transpose(x, np.argsort(order).tolist()))


def _broadcast(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    (aval,), (result,), axes = site.avals, site.out_avals, site.params["broadcast_dimensions"]
    real = {axis for axis, size in zip(axes, aval.shape) if size == result.shape[axis]}
    summed = [axis for axis in range(result.ndim) if axis not in real]
    kept = sorted(real)

    def restore(x: Any) -> Any:
        """From the axes that were not summed, in the result's order, to the operand's axes."""
        places = [list(axes).index(axis) for axis in kept]
        x = lax.transpose(x, np.argsort(places).tolist())
        return lax.expand_dims(x, [axis for axis in range(aval.ndim) if axis not in places])

    def add_up(value: Any) -> Any:
        if all(result.shape[axis] == 1 for axis in summed):
            return restore(lax.squeeze(value, summed))
        return restore(lax.reduce_sum(value, summed))

    return [move(cotangent, add_up, lambda live: restore(lax.reduce_or(live, summed)))]


def _tile(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    (aval,), (result,) = site.avals, site.out_avals
    interleaved = [size for pair in zip(site.params["reps"], aval.shape) for size in pair]
    copies = list(range(0, len(interleaved), 2))
    sharding = sharding_of(aval)
    if sharding is not None:
        sharding = sharding.update(spec=jax.P(*(part for axes in sharding.spec.partitions for part in (None, axes))))
    apart = _reshaped(cotangent, result.shape, interleaved, sharding)
    return [move(apart, lambda value: lax.reduce_sum(value, copies), lambda live: lax.reduce_or(live, copies))]


def _split_into(cotangent: Cotangent, sizes: Sequence[int], axis: int) -> list[Cotangent]:
    value, live = unmask(cotangent)
    masks = [live] * len(sizes) if live is None or live.shape[axis] == 1 else lax.split(live, sizes, axis)
    return list(map(masked, lax.split(value, sizes, axis), masks))


def _join(cotangents: Sequence[Cotangent], avals: Sequence[Aval], axis: int) -> Cotangent:
    """Concatenate the cotangents of values of types ``avals``. A missing one was discarded."""
    parts = [(zeros(dense_form(aval)), False) if c is None else unmask(c) for c, aval in zip(cotangents, avals)]
    value = lax.concatenate([part for part, _ in parts], axis)
    if all(live is None for _, live in parts):
        return value
    masks = [True if live is None else live for _, live in parts]
    shapes = [[1 if i == axis else size for i, size in enumerate(jnp.shape(live))] for live in masks]
    common = jnp.broadcast_shapes((1,) * value.ndim, *shapes)
    each = zip(masks, avals)
    pieces = [mask_like(live, (*common[:axis], aval.shape[axis], *common[axis + 1 :]), aval) for live, aval in each]
    return masked(value, lax.concatenate(pieces, axis))


def _concatenate(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    axis = site.params["dimension"]
    return _split_into(cotangent, [aval.shape[axis] for aval in site.avals], axis)


def _stack(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    axis = site.params["axis"]
    return [
        move(part, lambda x: lax.squeeze(x, [axis])) for part in _split_into(cotangent, [1] * len(site.avals), axis)
    ]


def _unstack(site: Site, cotangents: Sequence[Cotangent]) -> list[Cotangent]:
    axis, (aval,) = site.params["axis"], site.avals
    layer = aval.update(shape=(*aval.shape[:axis], 1, *aval.shape[axis + 1 :]))
    parts = [None if part is None else move(part, lambda x: lax.expand_dims(x, [axis])) for part in cotangents]
    return [_join(parts, [layer] * len(parts), axis)]


def _pad(site: Site, cotangent: Cotangent) -> list[Cotangent]:
    (aval, _), (result,), config = site.avals, site.out_avals, site.params["padding_config"]
    value, live = unmask(cotangent)

    def unpad(x: Any) -> Any:
        x = lax.pad(x, jnp.zeros((), x.dtype), [(-low, -high, 0) for low, high, _ in config])
        return lax.slice(x, [0] * x.ndim, x.shape, [interior + 1 for *_, interior in config])

    is_cropped = any(isinstance(edge, int) and edge < 0 for low, high, _ in config for edge in (low, high))
    full = jnp.broadcast_to(True if live is None else live, result.shape) if is_cropped or live is not None else None
    is_padding = lax.pad(jnp.zeros(aval.shape, bool), True, config)
    padding = masked(
        jnp.sum(value, where=is_padding, dtype=value.dtype), None if live is None else (live & is_padding).any()
    )
    return [masked(unpad(value), None if full is None else unpad(full)), padding]


linear("reshape", _reshape, masks=True)
linear("squeeze", lambda site, ct: [move(ct, lambda x: lax.expand_dims(x, site.params["dimensions"]))], masks=True)
linear("transpose", lambda site, ct: [_permute_back(ct, site.params["permutation"])], masks=True)
linear("rev", lambda site, ct: [move(ct, lambda x: lax.rev(x, site.params["dimensions"]))], masks=True)
linear("broadcast_in_dim", _broadcast, masks=True)
linear("tile", _tile, masks=True)
linear("concatenate", _concatenate, masks=True)
linear("split", lambda site, cts: [_join(cts, site.out_avals, site.params["axis"])], masks=True)
linear("stack", _stack, masks=True)
linear("unstack", _unstack, masks=True)
linear("pad", _pad, masks=True)
