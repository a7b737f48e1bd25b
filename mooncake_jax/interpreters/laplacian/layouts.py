"""A Jacobian is kept in *slots*, along a leading axis. A layout says which input each slot of each element is for.

So an element that depends on six of thirty inputs takes six slots, and its neighbour may use them for other inputs.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import sparse

from ... import tuning
from ..sparsity.moves import Array, spread
from ..sparsity.reach import incidence


def narrowed(x: Array) -> Array:
    """With size 1 along the axes on which it is constant."""
    for axis in range(x.ndim):
        first = x[(slice(None),) * axis + (slice(1),)]
        x = first if (x == first).all() else x
    return x


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    table: Array  # for each group of elements, its inputs in order, and then -1 for the slots that hold zeros
    groups: Array  # for each element; it has the value's rank, and may need broadcasting

    @staticmethod
    def uniform(inputs: Array, rank: int) -> Layout:
        return Layout(inputs[None], np.zeros((1,) * rank, int))

    @property
    def slots(self) -> int:
        return self.table.shape[1]

    @functools.cached_property
    def inputs(self) -> Array:
        """All that any element depends on."""
        return np.unique(self.table[self.table >= 0])

    def slot_of(self, groups: Array, inputs: Array) -> Array:
        """Where each group keeps each input, or -1."""
        rows, slots = np.nonzero(self.table >= 0)
        width = max(self.table.max(initial=0), inputs.max(initial=0)) + 2
        keys, wanted = np.append(rows * width + self.table[rows, slots], np.iinfo(int).max), groups * width + inputs
        at = np.searchsorted(keys, wanted)
        return np.where(keys[at] == wanted, np.append(slots, -1)[at], -1)

    def by_slot(self, rank: int) -> Array:
        """The input of each slot, with the slots first."""
        return np.moveaxis(self.table[self.groups.reshape(self.groups.shape or (1,) * rank)], -1, 0)


def shared(layouts: Sequence[Layout], parts: Sequence[Array], count: int) -> tuple[Array, Array]:
    """A table in which each of ``count`` parts has room for all the inputs of its elements; and the group of each.

    ``parts`` has, for each layout, the part of each element, or -1 for one that does not matter.
    """
    width = max(layout.table.max(initial=0) for layout in layouts) + 1
    members = sparse.csr_array((count, width), dtype=bool)
    for layout, part in zip(layouts, parts):
        (part, groups), (rows, slots) = np.broadcast_arrays(part, layout.groups), np.nonzero(layout.table >= 0)
        holds = incidence(part[part >= 0], groups[part >= 0], (count, len(layout.table)))
        members += holds @ incidence(rows, layout.table[rows, slots], (len(layout.table), width))
    members.sum_duplicates()
    sizes, used = np.diff(members.indptr), np.unique(members.indices)
    if sizes.max(initial=0) >= tuning.LAPLACIAN_DENSE_SHARE * len(used):
        return (used if len(used) else np.array([-1]))[None].astype(int), np.zeros(count, int)
    table = np.full((count, sizes.max()), -1)
    table[np.arange(table.shape[1]) < sizes[:, None]] = members.indices
    table, groups = np.unique(table, axis=0, return_inverse=True)
    return table, groups.ravel()


def rearranged(x: Any, old: Layout, new: Layout, matters: Array = np.True_) -> Any:
    """``x``, whose slots are in the old layout, in the new one."""
    if old.groups.size == new.groups.size == 1 and np.array_equal(
        old.table[old.groups.item()], new.table[new.groups.item()]
    ):
        return x
    rank, own = x.ndim - 1, lambda slots: np.arange(slots).reshape(-1, *[1] * (x.ndim - 1))
    sources = old.slot_of(old.groups, new.by_slot(rank))
    common = min(old.slots, new.slots)
    in_place = np.where(old.by_slot(rank)[:common] >= 0, own(common), -1)
    if ((sources[:common] == in_place) | ~matters).all() and ((sources[common:] < 0) | ~matters).all():
        return lax.pad(x, np.zeros((), x.dtype), [(0, new.slots - old.slots, 0), *[(0, 0, 0)] * rank])
    sources, shape = narrowed(sources).astype(np.int32), (new.slots, *x.shape[1:])
    if old.slots <= tuning.LAPLACIAN_MOST_SELECTED:
        found = jnp.zeros(shape, x.dtype)
        for slot in range(old.slots):
            found = jnp.where(sources == slot, x[slot], found)
        return found
    found = jnp.take_along_axis(x, np.maximum(sources, 0), 0, mode="promise_in_bounds")
    return jnp.broadcast_to(found if (sources >= 0).all() else jnp.where(sources >= 0, found, 0), shape)


def summed_into(x: Any, old: Layout, new: Layout, axes: Sequence[int]) -> Any:
    """The sum of ``x`` over these axes of the value, each term sent straight to its slot in the sum's layout."""
    slots = new.slot_of(np.expand_dims(new.groups, tuple(axes)), old.by_slot(x.ndim - 1))
    slots = narrowed(np.where(slots < 0, new.slots, slots))
    kept = [axis + 1 for axis in range(x.ndim - 1) if axis not in axes]
    varying = [axis for axis in kept if slots.shape[axis] > 1]
    indexed = [0, *varying, *(axis + 1 for axis in axes)]
    order = [*indexed, *(axis for axis in kept if axis not in varying)]
    x, slots = x.transpose(order), slots.transpose(order)
    grid = x.shape[: len(indexed)]
    counters = [spread(each, grid) for each in np.indices(grid, sparse=True)[1 : 1 + len(varying)]]
    total = jnp.zeros((new.slots, *grid[1 : 1 + len(varying)], *x.shape[len(indexed) :]), x.dtype)
    total = total.at[(spread(slots.reshape(slots.shape[: len(grid)]), grid), *counters)].add(x, mode="drop")
    return total.transpose(np.argsort([0, *varying, *order[len(indexed) :]]))
