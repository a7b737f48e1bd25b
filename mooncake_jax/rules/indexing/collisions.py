"""What the updates of a scatter that land on the same element need to know about each other."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from ... import tuning
from ...ad.places import Indexed, Shape


def is_last(place: Indexed, shape: Shape) -> Any:
    """A mask for the updates to an array of this shape: true where no later window covers the same element."""
    return _on_fewest_slots(_is_last, *_along_indexed_axes(place, shape))


def _is_last(place: Indexed, shape: Shape) -> Any:
    batch = place.indices.shape[:-1]
    order = jnp.broadcast_to(place.per_window(jnp.arange(math.prod(batch)).reshape(batch)), place.shape)
    return order == place.read(place.combine(lax.scatter_max, jnp.zeros(shape, order.dtype), order), fill=-1)


def totals(place: Indexed, shape: Shape, counts: Any) -> Any:
    """For each update, the sum of the integer ``counts`` over all the updates to the same element."""

    def summed(place: Indexed, shape: Shape) -> Any:
        return place.read(place.add(jnp.zeros(shape, counts.dtype), counts))

    return counts if place.is_unique else _on_fewest_slots(summed, place, shape)


def product_of_others(place: Indexed, shape: Shape, values: Any) -> Any:
    """For each update, the product of the other updates to the same element.

    Nothing is divided, so this and its derivatives of every order are right where some updates are zero.
    """
    if place.is_unique or values.size <= 1:
        return jnp.ones_like(values)
    targets = _targets(place, shape).ravel()
    order = jnp.argsort(targets)
    targets, factors = targets[order], values.ravel()[order]
    products = _product_of_earlier(targets, factors) * _product_of_earlier(targets[::-1], factors[::-1])[::-1]
    return jnp.zeros_like(products).at[order].set(products, unique_indices=True).reshape(values.shape)


def _product_of_earlier(groups: Any, factors: Any) -> Any:
    """Running products that leave out the element itself, and start again with each run of equal ``groups``."""

    def combine(left: Any, right: Any) -> Any:
        return right[0], jnp.where(left[0] == right[0], left[1], 1) * right[1]

    _, running = lax.associative_scan(combine, (groups, factors))
    return jnp.concatenate([jnp.ones_like(factors[:1]), jnp.where(groups[1:] == groups[:-1], running[:-1], 1)])


def _targets(place: Indexed, shape: Shape) -> Any:
    """The flat position that each update lands on, or -1. XLA computes those read, and never the whole table."""
    return place.read(jnp.arange(math.prod(shape)).reshape(shape), fill=-1)


def _along_indexed_axes(place: Indexed, shape: Shape) -> tuple[Indexed, Shape]:
    """The same scatter with size 1 along the axes where every window starts at 0, as collisions do not vary there."""
    indexed = (*place.numbers.start_index_map, *place.numbers.operand_batching_dims)

    def narrowed(sizes: Shape) -> Shape:
        return tuple(size if axis in indexed else 1 for axis, size in enumerate(sizes))

    return dataclasses.replace(place, sizes=narrowed(place.sizes)), narrowed(shape)


def _on_fewest_slots(function: Callable[[Indexed, Shape], Any], place: Indexed, shape: Shape) -> Any:
    """``function`` of a scatter with the same collisions, into a small array if this one's is much the larger."""
    narrow, narrow_shape = _along_indexed_axes(place, shape)
    count, slots = math.prod(place.indices.shape[:-1]), math.prod(narrow_shape)
    if math.prod(narrow.sizes) != 1 or not isinstance(count * slots, int) or not 0 < 64 * count < slots < 2**31:
        return function(place, shape)
    if count <= tuning.SCATTER_MOST_PAIRWISE:
        return function(*_compacted(place, shape))
    # A GPU fills the large array sooner than it sorts.
    return lax.platform_dependent(
        cpu=lambda: function(*_compacted(place, shape)), default=lambda: function(place, shape)
    )


def _compacted(place: Indexed, shape: Shape) -> tuple[Indexed, Shape]:
    """The scatter into an array with a slot for each window, numbered by the rank of its target."""
    narrow, narrow_shape = _along_indexed_axes(place, shape)
    count = math.prod(place.indices.shape[:-1])
    targets = _targets(narrow, narrow_shape).ravel()
    if count <= tuning.SCATTER_MOST_PAIRWISE:
        ranks = (targets[None, :] < targets[:, None]).sum(1)
    else:
        ranks = jnp.searchsorted(jnp.sort(targets), targets)
    indices = jnp.where(targets < 0, count, ranks).reshape(*place.indices.shape[:-1], 1)
    window = tuple(place.sizes[axis] for axis in place.window_axes)
    numbers = lax.GatherDimensionNumbers(place.numbers.offset_dims, (0,), (0,))
    return Indexed(indices, numbers, (1, *window), clips=False, is_sorted=False, is_unique=False), (count, *window)
