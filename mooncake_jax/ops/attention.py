"""Attention one tile of scores at a time, so that memory is linear in the length of the sequence.

A tile stays in cache between its matrix products, and the pullback computes it again from two numbers saved
for each query.

Queries, keys and values are `(batch, heads, length, depth)`. Whatever has an entry per score is
`(batch, heads, queries, keys)`, with size 1 along the axes on which it is constant.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..backends.xla_cpu import tiles
from ..backends.xla_cpu.exponentials import shared_decay, tanh_slope
from ..backends.xla_cpu.tiles import Skipped, Tile, Window, over_tiles

# A key whose bias or mask puts it this far below another has a weight of exactly zero.
HOPELESS_GAP = 1e8

# Tiles pay once the scores outgrow the cache, and while computing a score again costs less than keeping it.
LEAST_SCORES = 2**18
LEAST_QUERIES, LEAST_KEYS, MOST_DEPTH = 16, 64, 256


class Inputs(NamedTuple):
    """The arrays of `(softmax(where(mask, scale * query @ key.T + bias, fill)) * prod(dropout)) @ value`."""

    query: Any
    key: Any
    value: Any
    bias: Any = None
    dropout: Sequence[Any] = ()  # factors, of which a boolean one selects
    mask_operands: Sequence[Any] = ()

    @property
    def scores_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:3], self.key.shape[2]


@dataclass(frozen=True)
class Scoring:
    """The static parts of that formula."""

    scale: float = 1.0
    # An elementwise function of `mask_operands`, so that a causal mask is two vectors of positions.
    mask: Callable[..., Array] | None = None
    fill: float = -math.inf
    # If it is set, the scaled products `s` give way to `cap * tanh(s)`.
    cap: float | None = None
    # Whether no key beyond the diagonal has any weight, or none outside a window; `None` finds out at run time.
    causal: bool | Window | None = False
    # Otherwise a query whose scores are all minus infinity gives NaN, as the formula says.
    zero_if_all_masked: bool = False


class Saved(NamedTuple):
    """What the pullback needs beside the inputs and the output."""

    peak: Array  # each query's highest score, `(batch, heads, queries, 1)`
    total: Array  # its sum of `exp(score - peak)`
    skipped: Skipped


def is_worth_tiling(scores: int, queries: int, keys: int, depth: int, *, is_masked: bool) -> bool:
    """A mask or a bias costs the plain rules more passes over the scores, so tiles then pay sooner."""
    is_large = scores >= LEAST_SCORES * (1 if is_masked else 8)
    return is_large and queries >= LEAST_QUERIES and keys >= LEAST_KEYS and depth <= min(keys, MOST_DEPTH)


def all_weights(products: Array, inputs: Inputs, scoring: Scoring) -> Array:
    """The weights of every query at once, from the products of queries and keys."""
    tile = Tile(0, *products.shape[-2:])
    weights, _, total = _exponentials(_scores(tile, products * scoring.scale, inputs, scoring)[0], scoring)
    return _dropped(tile, weights / total, inputs)


def attention(inputs: Inputs, scoring: Scoring) -> tuple[Array, Saved]:
    """The output, `(batch, heads, queries, depth)`, in float32 at least."""

    def attend(tile: Tile, inputs: Inputs) -> tuple[Any, Any]:
        products = (tile.rows(inputs.query) * scoring.scale) @ tile.keys(inputs.key).mT
        weights, peak, total = _exponentials(_scores(tile, products, inputs, scoring)[0], scoring)
        return (_dropped(tile, weights, inputs) @ tile.keys(inputs.value) / total, peak, total), ()

    skipped = is_causal(inputs, scoring) if scoring.causal is None else scoring.causal
    (out, peak, total), _ = over_tiles(attend, skipped, inputs.scores_shape, [_widened(inputs)])
    return out, Saved(peak, total, skipped)


def attention_pullback(
    inputs: Inputs, scoring: Scoring, out: Array, saved: Saved, dout: Array, *, by_bias: bool, live: Array | None = None
) -> tuple[Any, ...]:
    """The cotangents of the queries, the keys, the values and, if asked for, the bias.

    Only the queries that are `live` count, `(batch, heads, queries, 1)`: the others may be NaN.
    """

    def pull_back(tile: Tile, inputs: Inputs, rows: Sequence[Array], dmixed: Array, live: Any) -> Any:
        peak, mean_slope, certain = map(tile.rows, rows)
        query, key, dmixed = tile.rows(inputs.query) * scoring.scale, tile.keys(inputs.key), tile.rows(dmixed)
        products = query @ key.mT
        scores, mask = _scores(tile, products, inputs, scoring)
        weights = shared_decay(scores - peak)
        if live is not None:
            weights = jnp.where(tile.rows(live), weights, 0)
        dweights = _dropped(tile, dmixed @ tile.keys(inputs.value).mT, inputs)
        dscores = jnp.where(weights > certain, 0, weights) * (dweights - mean_slope)
        dproducts = dscores if scoring.cap is None else dscores * (scoring.cap * tanh_slope(products))
        if mask is not None:
            dscores, dproducts = jnp.where(mask, dscores, 0), jnp.where(mask, dproducts, 0)
        # These two come out transposed, so that XLA transposes the small operand and not the tile.
        dkey = tile.widen(query.mT @ dproducts, inputs.key.shape[-2])
        dvalue = tile.widen(dmixed.mT @ _dropped(tile, weights, inputs), inputs.value.shape[-2])
        dbias = tile.sum_into(dscores, inputs.bias) if by_bias else None
        return dproducts @ key * scoring.scale, (dkey, dvalue, dbias)

    originals, inputs, dout = inputs[:4], _widened(inputs), dout.astype(out.dtype)
    # The weights above are not normalised: dividing the cotangent does it with far fewer divisions.
    dmixed = dout / saved.total
    mean_slope = (out * dout).sum(-1, keepdims=True) / saved.total
    if live is not None:
        query, dmixed, mean_slope = (jnp.where(live, a, 0) for a in (inputs.query, dmixed, mean_slope))
        inputs = inputs._replace(query=query)
    sums_like = (inputs.key.mT, inputs.value.mT, inputs.bias if by_bias else None)
    # A key with all of a query's weight has no slope. The difference above would leave its rounding, for a large key
    # to magnify.
    certain = jnp.where(saved.total == 1, 0.5, np.inf).astype(out.dtype)
    arrays = (inputs, (saved.peak, mean_slope, certain), dmixed, live)
    dquery, (dkey, dvalue, dbias) = over_tiles(pull_back, saved.skipped, inputs.scores_shape, arrays, sums_like)
    return tuple(d if d is None else d.astype(a.dtype) for d, a in zip((dquery, dkey.mT, dvalue.mT, dbias), originals))


def is_causal(inputs: Inputs, scoring: Scoring) -> Array:
    """Whether no key beyond the diagonal has any weight. Only the bias and the mask's operands are read."""
    *_, queries, keys = inputs.scores_shape
    last = lax.map(lambda first_row: _reach(first_row, inputs, scoring, jnp)[1], _first_rows(queries))
    return last.max() <= max(keys - queries, 0)


def known_skipping(inputs: Inputs, scoring: Scoring) -> bool | Window:
    """The least that tiles must cover, for a bias and a mask's operands that are NumPy arrays."""
    *_, queries, keys = inputs.scores_shape
    firsts, lasts = zip(*(_reach(first_row, inputs, scoring, np) for first_row in _first_rows(queries).tolist()))
    window = Window(int(min(firsts)), int(max(lasts)))
    causal = window.last <= max(keys - queries, 0)
    visited = [tiles.scores_visited(queries, keys, skipped) for skipped in (window, causal)]
    return window if window.first <= window.last and visited[0] < 0.85 * visited[1] else causal


def _first_rows(queries: int) -> np.ndarray:
    height = min(queries, tiles.TILE_QUERIES)
    return np.minimum(np.arange(0, queries, height, dtype=np.int32), queries - height)


def _reach(first_row: Any, inputs: Inputs, scoring: Scoring, xp: Any) -> tuple[Any, Any]:
    """The least and the greatest of `key - query` over the weights of a run of queries that may not be zero.

    A query that sees no key may weigh them all alike.
    """
    *_, queries, keys = inputs.scores_shape
    height = min(queries, tiles.TILE_QUERIES)
    penalty, _ = _scores(Tile(first_row, height, keys), np.zeros((1, 1, 1, keys)), inputs, scoring, xp)
    is_hopeless = penalty < penalty.max(-1, keepdims=True) - HOPELESS_GAP
    is_hidden = is_hopeless | ((penalty == -np.inf) & scoring.zero_if_all_masked)
    lead = (np.arange(keys) - np.arange(height)[:, None]).astype(np.int32)[None, None] - first_row
    return xp.where(is_hidden, keys, lead).min(), xp.where(is_hidden, -queries, lead).max()


def _scores(tile: Tile, products: Any, inputs: Inputs, scoring: Scoring, xp: Any = jnp) -> tuple[Array, Array | None]:
    """The products of queries and keys after the cap, the bias and the mask, and that mask."""
    scores = products if scoring.cap is None else scoring.cap * xp.tanh(products)
    scores = scores if inputs.bias is None else scores + tile.entries(inputs.bias)
    if scoring.mask is None:
        return scores, None
    mask = scoring.mask(*jax.tree.map(tile.entries, inputs.mask_operands))
    return xp.where(mask, scores, scoring.fill), mask


def _exponentials(scores: Array, scoring: Scoring) -> tuple[Array, Array, Array]:
    """`exp(scores - peak)`, the peak of each row, and the row's sum."""
    peak = lax.stop_gradient(scores).max(-1, keepdims=True)
    if scoring.zero_if_all_masked:
        peak = jnp.where(peak == -np.inf, 0, peak)
    weights = shared_decay(scores - peak)
    total = weights.sum(-1, keepdims=True)
    return weights, peak, jnp.where(total == 0, 1, total) if scoring.zero_if_all_masked else total


def _widened(inputs: Inputs) -> Inputs:
    """The inputs that have a cotangent, in one dtype that is float32 at least."""
    dtype = max(np.dtype(np.float32), *(a.dtype for a in jax.tree.leaves(inputs[:4])), key=lambda dtype: dtype.itemsize)
    query, key, value, bias = jax.tree.map(lambda a: a.astype(dtype), inputs[:4])
    return inputs._replace(query=query, key=key, value=value, bias=bias)


def _dropped(tile: Tile, weights: Array, inputs: Inputs) -> Array:
    # Selections come last, as a factor need not be finite where its weight is dropped.
    for factor in sorted(map(tile.entries, inputs.dropout), key=lambda factor: factor.dtype == bool):
        weights = jnp.where(factor, weights, 0) if factor.dtype == bool else weights * factor.astype(weights.dtype)
    return weights
