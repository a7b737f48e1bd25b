"""Attention one tile of scores at a time, so that memory is linear in the length of the sequence.

A tile is a run of queries, of a few heads, against all the keys that they can see. It stays in cache
between its matrix products, and the pullback computes it again from two numbers saved per query.
A tile always holds the whole batch, which may be sharded.

Queries, keys and values are `(batch, heads, length, depth)`. Whatever has an entry per score is
`(batch, heads, queries, keys)`, with size 1 along the axes on which it is constant.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

TILE_SCORES = 2**18  # a megabyte in float32, the size of a core's second-level cache
TILE_QUERIES = 128  # fewer make the matrix products slow; more skip less of a causal mask
MOST_STEPS = 4  # each step of a causal staircase is compiled apart
# A key whose bias or mask puts it this far below another has a weight of exactly zero.
HOPELESS_GAP = 1e8

# Tiles pay once the scores outgrow the cache, and while computing a score again costs less than keeping it.
LEAST_SCORES = 2**18
LEAST_QUERIES, LEAST_KEYS, MOST_DEPTH = 16, 48, 256


class Inputs(NamedTuple):
    """The arrays of `(softmax(where(mask, scale * query @ key.T + bias, fill)) * prod(dropout)) @ value`."""

    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    dropout: Sequence[Array] = ()
    mask_operands: Sequence[Any] = ()


@dataclass(frozen=True)
class Scoring:
    """The static parts of that formula."""

    scale: float = 1.0
    # An elementwise function of `mask_operands`, so that a causal mask is two vectors of positions.
    mask: Callable[..., Array] | None = None
    fill: float = -math.inf
    # Whether no key beyond the diagonal has any weight; `None` finds out at run time.
    causal: bool | None = False
    # Otherwise a query whose scores are all minus infinity gives NaN, as the formula says.
    zero_if_all_masked: bool = False


class Saved(NamedTuple):
    """What the pullback needs beside the inputs and the output."""

    peak: Array  # each query's highest score, `(batch, heads, queries, 1)`
    total: Array  # its sum of `exp(score - peak)`
    causal: bool | Array


def is_worth_tiling(scores: int, queries: int, keys: int, depth: int) -> bool:
    return scores >= LEAST_SCORES and queries >= LEAST_QUERIES and keys >= LEAST_KEYS and depth <= MOST_DEPTH


def all_weights(products: Array, inputs: Inputs, scoring: Scoring) -> Array:
    """The weights of every query at once, from the products of queries and keys."""
    tile = _Tile(0, *products.shape[-2:])
    weights, _, total = _exponentials(
        _scores(tile, products * scoring.scale, inputs.bias, inputs.mask_operands, scoring)[0], scoring
    )
    return _dropped(tile, weights / total, inputs)


def attention(inputs: Inputs, scoring: Scoring) -> tuple[Array, Saved]:
    """The output, `(batch, heads, queries, depth)`, in float32 at least."""

    def attend(tile: _Tile, inputs: Inputs) -> tuple[Any, Any]:
        products = (tile.rows(inputs.query) * scoring.scale) @ tile.keys(inputs.key).mT
        weights, peak, total = _exponentials(
            _scores(tile, products, inputs.bias, inputs.mask_operands, scoring)[0], scoring
        )
        return (_dropped(tile, weights, inputs) @ tile.keys(inputs.value) / total, peak, total), ()

    lengths = inputs.query.shape[2], inputs.key.shape[2]
    causal = (
        is_causal(inputs.bias, inputs.mask_operands, scoring, *lengths) if scoring.causal is None else scoring.causal
    )
    (out, peak, total), _ = _over_tiles(attend, causal, _widened(inputs), sums_like=())
    return out, Saved(peak, total, causal)


def attention_pullback(
    inputs: Inputs, scoring: Scoring, out: Array, saved: Saved, dout: Array, *, by_bias: bool, live: Array | None = None
) -> tuple[Any, ...]:
    """The cotangents of the queries, the keys, the values and, if asked for, the bias.

    Only the queries that are `live` count, `(batch, heads, queries, 1)`: the others may be NaN.
    """

    def pull_back(tile: _Tile, inputs: Inputs, peak: Array, dmixed: Array, mean_slope: Array, live: Any) -> Any:
        query, key, dmixed = tile.rows(inputs.query) * scoring.scale, tile.keys(inputs.key), tile.rows(dmixed)
        scores, mask = _scores(tile, query @ key.mT, inputs.bias, inputs.mask_operands, scoring)
        weights = jnp.exp(scores - tile.rows(peak))
        if live is not None:
            weights = jnp.where(tile.rows(live), weights, 0)
        dweights = _dropped(tile, dmixed @ tile.keys(inputs.value).mT, inputs)
        dscores = weights * (dweights - tile.rows(mean_slope))
        if mask is not None:
            dscores = jnp.where(mask, dscores, 0)
        # These two come out transposed, so that XLA transposes the small operand and not the tile.
        dkey = tile.widen(query.mT @ dscores, inputs.key.shape[-2])
        dvalue = tile.widen(dmixed.mT @ _dropped(tile, weights, inputs), inputs.value.shape[-2])
        dbias = tile.sum_into(dscores, inputs.bias) if by_bias and inputs.bias is not None else None
        return dscores @ key * scoring.scale, (dkey, dvalue, dbias)

    originals, inputs, dout = inputs[:4], _widened(inputs), dout.astype(out.dtype)
    # The weights above are not normalised: dividing the cotangent does it with far fewer divisions.
    dmixed = dout / saved.total
    mean_slope = (out * dout).sum(-1, keepdims=True) / saved.total
    if live is not None:
        query, dmixed, mean_slope = (jnp.where(live, a, 0) for a in (inputs.query, dmixed, mean_slope))
        inputs = inputs._replace(query=query)
    sums_like = (inputs.key.mT, inputs.value.mT, inputs.bias if by_bias else None)
    per_query = (saved.peak, dmixed, mean_slope, live)
    dquery, (dkey, dvalue, dbias) = _over_tiles(pull_back, saved.causal, inputs, *per_query, sums_like=sums_like)
    return tuple(d if d is None else d.astype(a.dtype) for d, a in zip((dquery, dkey.mT, dvalue.mT, dbias), originals))


def is_causal(bias: Any, mask_operands: Sequence[Any], scoring: Scoring, queries: int, keys: int) -> Any:
    """Whether no key beyond the diagonal has any weight. A query that sees no key may weigh them all alike.

    If the bias and the mask's operands are NumPy arrays, the answer is found at once.
    """
    known = all(isinstance(a, np.ndarray) for a in jax.tree.leaves((bias, mask_operands)))
    xp: Any = np if known else jnp
    height = min(queries, TILE_QUERIES)

    def hides_the_future(first_row: Any) -> Any:
        penalty, _ = _scores(_Tile(first_row, height, keys), np.zeros(keys), bias, mask_operands, scoring, xp)
        diagonal = first_row + np.arange(height, dtype=np.int32)[:, None] + max(keys - queries, 0)
        future = xp.where(np.arange(keys, dtype=np.int32) > diagonal, penalty, -np.inf)
        highest = future.max(-1)
        return ((highest < penalty.max(-1) - HOPELESS_GAP) | ((highest == -np.inf) & scoring.zero_if_all_masked)).all()

    first_rows = np.minimum(np.arange(0, queries, height, dtype=np.int32), queries - height)
    return all(map(hides_the_future, first_rows.tolist())) if known else lax.map(hides_the_future, first_rows).all()


def has_staircase(queries: int, keys: int) -> bool:
    """Whether knowing that the attention is causal would save any work."""
    return _bands(queries, keys, causal=True)[0].width < keys


@dataclass(frozen=True)
class _Tile:
    """A run of queries against the first keys. Its methods take the arrays of one group of heads."""

    first_row: int | Array
    height: int
    width: int

    def rows(self, a: Array) -> Array:
        if a.shape[-2] in (1, self.height):
            return a
        if isinstance(self.first_row, int):
            return a[..., self.first_row : self.first_row + self.height, :]
        return lax.dynamic_slice_in_dim(a, self.first_row, self.height, -2, allow_negative_indices=False)

    def keys(self, a: Array) -> Array:
        return a[..., : self.width, :]

    def entries(self, a: Array) -> Array:
        """The tile's part of an array with an entry per score."""
        return self.rows(a[..., : self.width])

    def widen(self, part: Array, keys: int) -> Array:
        """Pad the last axis with zeros for the keys that the tile does not reach."""
        return jnp.pad(part, [(0, 0)] * (part.ndim - 1) + [(0, keys - part.shape[-1])])

    def sum_into(self, part: Array, whole: Array) -> Array:
        """The transpose of `entries`, and of the broadcast that follows it."""
        part = part.sum([axis for axis, n in enumerate(whole.shape) if n == 1], keepdims=True)
        part = self.widen(part, whole.shape[-1])
        if part.shape == whole.shape:
            return part
        return lax.dynamic_update_slice_in_dim(jnp.zeros_like(whole), part, self.first_row, whole.ndim - 2)


def _scores(
    tile: _Tile, products: Any, bias: Any, mask_operands: Sequence[Any], scoring: Scoring, xp: Any = jnp
) -> tuple[Array, Array | None]:
    """The products of queries and keys after the bias and the mask, and that mask."""
    scores = products if bias is None else products + tile.entries(bias)
    if scoring.mask is None:
        return scores, None
    mask = scoring.mask(*jax.tree.map(tile.entries, mask_operands))
    return xp.where(mask, scores, scoring.fill), mask


def _exponentials(scores: Array, scoring: Scoring) -> tuple[Array, Array, Array]:
    """`exp(scores - peak)`, the peak of each row, and the row's sum."""
    peak = lax.stop_gradient(scores).max(-1, keepdims=True)
    if scoring.zero_if_all_masked:
        peak = jnp.where(peak == -np.inf, 0, peak)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return weights, peak, jnp.where(total == 0, 1, total) if scoring.zero_if_all_masked else total


def _widened(inputs: Inputs) -> Inputs:
    """The inputs that have a cotangent, in one dtype that is float32 at least."""
    dtype = functools.reduce(
        np.promote_types, [a.dtype for a in jax.tree.leaves(inputs[:4]) if a.dtype.itemsize > 2], np.dtype(np.float32)
    )
    return Inputs(*jax.tree.map(lambda a: a.astype(dtype), inputs[:4]), *inputs[4:])


def _dropped(tile: _Tile, weights: Array, inputs: Inputs) -> Array:
    for factor in inputs.dropout:
        weights = weights * tile.entries(factor).astype(weights.dtype)
    return weights


class _Band(NamedTuple):
    """Consecutive runs of queries whose tiles have one shape, and so share one loop."""

    first_rows: range  # its step is the height of a tile
    width: int


def _bands(queries: int, keys: int, *, causal: bool) -> list[_Band]:
    """Cover the scores, or only a staircase that holds the diagonal and everything below it."""
    runs = math.ceil(queries / (TILE_QUERIES if causal else 2 * TILE_QUERIES))
    height = math.ceil(queries / runs)
    even = queries - queries % height
    step = math.ceil(runs / MOST_STEPS) * height if causal else even
    bands = [range(top, min(top + step, even), height) for top in range(0, even, step)]
    if even < queries:
        bands.append(range(even, queries, queries - even))
    # With more keys than queries, the diagonal may end in the last corner rather than begin in the first.
    return [_Band(rows, min(keys, rows.stop + max(keys - queries, 0)) if causal else keys) for rows in bands]


# From a tile and the arrays of its heads: results with a row per query, and terms of sums over the tiles.
_Visit = Callable[..., tuple[Any, Any]]


def _over_tiles(visit: _Visit, causal: bool | Array, inputs: Inputs, *others: Any, sums_like: Any) -> tuple[Any, Any]:
    """Join the results of `visit(tile, inputs, *others)` over all tiles."""

    def cover(*, causal: bool) -> tuple[Any, Any]:
        bands = _bands(inputs.query.shape[2], inputs.key.shape[2], causal=causal)
        batch, heads = inputs.query.shape[:2]
        room = TILE_SCORES // (batch * bands[0].first_rows.step * bands[-1].width)
        group = max(n for n in range(1, heads + 1) if heads % n == 0 and n <= max(room, 1))
        return _over_heads(functools.partial(_over_rows, visit, bands), group, (inputs, *others), sums_like)

    if isinstance(causal, bool):
        return cover(causal=causal)
    return lax.cond(causal, lambda: cover(causal=True), lambda: cover(causal=False))


def _over_heads(work: _Visit, group: int, arrays: Any, sums_like: Any) -> tuple[Any, Any]:
    """Run `work(arrays, zeros)` on `group` heads at a time. An array with one head is shared by all."""
    batch, heads = arrays[0].query.shape[:2]
    # XLA copies the operands of a product whose batch has an axis of size 1, so tiles have no such axis.
    lone_axes = [axis for axis, n in enumerate((batch, group)) if n == 1]

    def by_group(a: Array) -> Array | None:
        return a.reshape(len(a), -1, group, *a.shape[2:]).swapaxes(0, 1) if a.shape[1] == heads > group else None

    def step(parts: Any) -> tuple[Any, Any]:
        own = lambda whole, part: lax.squeeze(whole if part is None else part, lone_axes)
        local_arrays, local_sums = jax.tree.map(own, (arrays, sums_like), parts)
        return jax.tree.map(
            lambda a: lax.expand_dims(a, lone_axes), work(local_arrays, jax.tree.map(jnp.zeros_like, local_sums))
        )

    def joined(groups: Array) -> Array:
        return groups.swapaxes(0, 1).reshape(groups.shape[1], heads, *groups.shape[-2:])

    parts = jax.tree.map(by_group, (arrays, sums_like))
    if group == heads:
        return step(parts)
    rows, sums = lax.map(step, parts)
    total = lambda like, groups: joined(groups) if like.shape[1] == heads else groups.sum(0)
    return jax.tree.map(joined, rows), jax.tree.map(total, sums_like, sums)


def _over_rows(visit: _Visit, bands: list[_Band], arrays: Any, sums: Any) -> tuple[Any, Any]:
    """Visit the tiles of one group of heads, stacking their rows and adding their terms to `sums`."""

    def step(band: _Band, sums: Any, first_row: int | Array) -> tuple[Any, Any]:
        rows, terms = visit(_Tile(first_row, band.first_rows.step, band.width), *arrays)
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
