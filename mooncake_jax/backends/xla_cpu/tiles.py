"""Loops over the tiles of attention's scores, `(batch, heads, queries, keys)`.

A tile is a run of queries, of a few heads, against all the keys that they can see. It always holds the whole
batch, which may be sharded. Under a causal mask the tiles form a staircase, and the scores above it are skipped.
Under a sliding window they follow the diagonal.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ... import tuning

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Query `i` sees no key before `i + first` or after `i + last`."""

    first: int
    last: int


@dataclass(frozen=True)
class Tile:
    """A run of queries against a run of keys. Its methods take the arrays of one group of heads."""

    first_row: int | Array
    height: int
    width: int
    first_key: int | Array = 0

    def rows(self, a: Array) -> Array:
        return _run(a, self.first_row, self.height, -2)

    def keys(self, a: Array) -> Array:
        return _run(a, self.first_key, self.width, -2)

    def entries(self, a: Array) -> Array:
        """The tile's part of an array with an entry per score."""
        return self.rows(_run(a, self.first_key, self.width, -1))

    def widen(self, part: Array, keys: int) -> Array:
        """Pad the last axis with zeros for the keys that the tile does not reach."""
        if part.shape[-1] == keys:
            return part
        if isinstance(self.first_key, int):
            return jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(self.first_key, keys - self.first_key - self.width)])
        return lax.dynamic_update_slice_in_dim(
            jnp.zeros_like(part, shape=(*part.shape[:-1], keys)), part, self.first_key, -1
        )

    def sum_into(self, part: Array, whole: Array) -> Array:
        """The transpose of `entries`, and of the broadcast that follows it."""
        part = part.sum([axis for axis, n in enumerate(whole.shape) if n == 1], keepdims=True)
        part = self.widen(part, whole.shape[-1])
        if part.shape == whole.shape:
            return part
        return lax.dynamic_update_slice_in_dim(jnp.zeros_like(whole), part, self.first_row, whole.ndim - 2)


def _run(a: Array, start: int | Array, size: int, axis: int) -> Array:
    if a.shape[axis] in (1, size):
        return a
    if isinstance(start, int):
        return a[(..., slice(start, start + size), *[slice(None)] * (-1 - axis))]
    return lax.dynamic_slice_in_dim(a, start, size, axis, allow_negative_indices=False)


# Which scores have no weight: none, those beyond the diagonal, either as it turns out at run time, or outside a window.
Skipped: TypeAlias = bool | Array | Window
# From a tile and the arrays of its heads: results with a row per query, and terms of sums over the tiles.
_Visit = Callable[..., tuple[Any, Any]]


def over_tiles(visit: _Visit, skipped: Skipped, shape: Shape, arrays: Any, sums_like: Any = ()) -> tuple[Any, Any]:
    """Join the results of `visit(tile, *arrays)` over the tiles of scores of this `shape`."""
    batch, heads, queries, keys = shape

    def cover(skipped: bool | Window) -> tuple[Any, Any]:
        bands = _bands(queries, keys, skipped)
        room = tuning.TILE_SCORES // (batch * bands[0].first_rows.step * bands[-1].width)
        group = max(n for n in range(1, heads + 1) if heads % n == 0 and n <= max(room, 1))
        return _over_heads(functools.partial(_over_rows, visit, bands), shape, group, arrays, sums_like)

    if isinstance(skipped, bool | Window):
        return cover(skipped)
    return lax.cond(skipped, lambda: cover(True), lambda: cover(False))


def over_heads_apart(visit: _Visit, skipped: Skipped, shape: Shape, arrays: Any, sums_like: Any = ()) -> Any:
    """As ``over_tiles``, in smaller tiles, and with each head of each example a step that a thread can take alone."""
    batch, heads, queries, keys = shape

    def step(bands: list[_Band], number: Array) -> tuple[Any, Any]:
        at = lax.div(number, np.int32(heads)), lax.rem(number, np.int32(heads)), np.int32(0), np.int32(0)
        own = lambda a: lax.dynamic_slice(a, at, (1, 1, *a.shape[2:]), allow_negative_indices=False)[0, 0]
        zeros = jax.tree.map(lambda a: jnp.zeros(a.shape[2:], a.dtype), sums_like)
        rows, sums = _over_rows(visit, bands, jax.tree.map(own, arrays), zeros)
        # Turned as the caller will want them, while they are in the cache.
        return rows, jax.tree.map(jnp.matrix_transpose, sums)

    def cover(skipped: bool | Window) -> tuple[Any, Any]:
        bands = _bands(queries, keys, skipped, tuning.NATIVE_TILE_QUERIES)
        found = lax.map(functools.partial(step, bands), jnp.arange(batch * heads, dtype="int32"))
        rows, sums = jax.tree.map(lambda a: a.reshape(batch, heads, *a.shape[1:]), found)
        total = lambda like, each: each.mT.sum([axis for axis in (0, 1) if like.shape[axis] == 1], keepdims=True)
        return rows, jax.tree.map(total, sums_like, sums)

    if isinstance(skipped, bool | Window):
        return cover(skipped)
    return lax.cond(skipped, lambda: cover(True), lambda: cover(False))


def overflows_tile(batch: int, queries: int, keys: int) -> bool:
    """Whether even one head of this batch makes a tile much larger than it should be."""
    return batch * min(queries, 2 * tuning.TILE_QUERIES) * keys > 2 * tuning.TILE_SCORES


def has_staircase(queries: int, keys: int) -> bool:
    """Whether knowing that the attention is causal would save any work."""
    return _bands(queries, keys, True)[0].width < keys


def scores_visited(queries: int, keys: int, skipped: bool | Window) -> int:
    return sum(len(band.first_rows) * band.first_rows.step * band.width for band in _bands(queries, keys, skipped))


class _Band(NamedTuple):
    """Consecutive runs of queries whose tiles have one shape, and so share one loop."""

    first_rows: range  # its step is the height of a tile
    width: int
    lead: int = 0  # from a tile's first query to its first key
    last_start: int = 0  # the latest first key

    def tile(self, first_row: int | Array) -> Tile:
        first_key: Any = 0
        if self.last_start and isinstance(first_row, int):
            first_key = min(max(first_row + self.lead, 0), self.last_start)
        elif self.last_start:
            first_key = jnp.clip(first_row + self.lead, 0, self.last_start)
        return Tile(first_row, self.first_rows.step, self.width, first_key)


def _bands(queries: int, keys: int, skipped: bool | Window, height: int = 0) -> list[_Band]:
    """Cover the scores, or a staircase that holds the diagonal and everything below it, or a window."""
    causal = skipped is True
    runs = math.ceil(queries / ((height or tuning.TILE_QUERIES) * (1 if skipped else 2)))
    height = math.ceil(queries / runs)
    even = queries - queries % height
    step = (
        math.ceil(runs / min(tuning.TILE_MOST_WIDTHS, math.ceil(queries / tuning.TILE_QUERIES))) * height
        if causal
        else even
    )
    bands = [range(top, min(top + step, even), height) for top in range(0, even, step)]
    if even < queries:
        bands.append(range(even, queries, queries - even))
    if isinstance(skipped, Window):
        width = min(keys, height + skipped.last - skipped.first)
        return [_Band(rows, width, skipped.first, keys - width) for rows in bands]
    # With more keys than queries, the diagonal may end in the last corner rather than begin in the first.
    return [_Band(rows, min(keys, rows.stop + max(keys - queries, 0)) if causal else keys) for rows in bands]


def _over_heads(work: _Visit, shape: Shape, group: int, arrays: Any, sums_like: Any) -> tuple[Any, Any]:
    """Run `work(arrays, zeros)` on `group` heads at a time. An array with one head is shared by all."""
    batch, heads = shape[:2]
    # XLA copies the operands of a product whose batch has an axis of size 1, so tiles have no such axis.
    lone_axes = [axis for axis, n in enumerate((batch, group)) if n == 1]

    def by_group(a: Array) -> Array | None:
        if not a.shape[1] == heads > group:
            return None
        groups = a.reshape(len(a), -1, group, *a.shape[2:]).swapaxes(0, 1)
        return lax.squeeze(groups, [1 + axis for axis in lone_axes])

    def step(parts: Any) -> tuple[Any, Any]:
        own = lambda whole, part: lax.squeeze(whole, lone_axes) if part is None else part
        local_arrays, local_sums = jax.tree.map(own, (arrays, sums_like), parts)
        return work(local_arrays, jax.tree.map(jnp.zeros_like, local_sums))

    def joined(groups: Array) -> Array:
        return groups.swapaxes(0, 1).reshape(groups.shape[1], heads, *groups.shape[-2:])

    parts = jax.tree.map(by_group, (arrays, sums_like))
    if group == heads:
        return jax.tree.map(lambda a: lax.expand_dims(a, lone_axes), step(parts))
    rows, sums = jax.tree.map(lambda a: lax.expand_dims(a, [1 + axis for axis in lone_axes]), lax.map(step, parts))
    total = lambda like, groups: joined(groups) if like.shape[1] == heads else groups.sum(0)
    return jax.tree.map(joined, rows), jax.tree.map(total, sums_like, sums)


def _over_rows(visit: _Visit, bands: list[_Band], arrays: Any, sums: Any) -> tuple[Any, Any]:
    """Visit the tiles of one group of heads, stacking their rows and adding their terms to `sums`."""

    def step(band: _Band, sums: Any, first_row: int | Array) -> tuple[Any, Any]:
        rows, terms = visit(band.tile(first_row), *arrays)
        return jax.tree.map(jnp.add, sums, terms), rows

    def unstack(runs: Array) -> Array:
        return jnp.moveaxis(runs, 0, -3).reshape(*runs.shape[1:-2], -1, runs.shape[-1])

    pieces = []
    for band in bands:
        if len(band.first_rows) == 1:
            sums, rows = step(band, sums, band.first_rows[0])
        else:
            sums, runs = lax.scan(functools.partial(step, band), sums, np.array(band.first_rows, np.int32))
            rows = jax.tree.map(unstack, runs)
        pieces.append(rows)
    return jax.tree.map(lambda *rows: jnp.concatenate(rows, -2), *pieces), sums
