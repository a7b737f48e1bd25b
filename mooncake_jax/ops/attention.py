"""Attention and its pullback as two kernel ops. The pullback computes the scores again from two numbers per query.

Both are written for one tile of scores. The reference body takes all the scores as that tile. A CPU takes many, each of
which stays in cache between its matrix products, so that memory is linear in the length of the sequence.

Queries, keys and values are `(batch, heads, length, depth)`. Whatever has an entry per score is
`(batch, heads, queries, keys)`, with size 1 along the axes on which it is constant.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .. import _compat, tuning
from ..backends.xla_cpu import tiles
from ..backends.xla_cpu.tiles import Tile, Window, over_tiles
from ..target import Target
from .elementary import shared_decay, tanh_slope
from .kernel import KernelOp, kernel_op

# A key whose bias or mask puts it this far below another has a weight of exactly zero.
HOPELESS_GAP = 1e8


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


def attention(inputs: Inputs, scoring: Scoring) -> Sequence[Array]:
    """The output, `(batch, heads, queries, depth)`, and each query's highest score and sum of `exp(score - peak)`.

    They are in float32 at least.
    """
    leaves, tree = jax.tree.flatten(inputs)
    return attention_op(*_compat.match_varying_axes(*leaves), tree=tree, scoring=scoring)


def attention_pullback(
    results: Sequence[Array], dout: Array, inputs: Inputs, scoring: Scoring, *, by_bias: bool, live: Array | None
) -> Sequence[Array]:
    """The cotangents of the queries, the keys, the values and, if asked for, the bias.

    Only the queries that are `live` count, `(batch, heads, queries, 1)`: the others may be NaN.
    """
    leaves, tree = jax.tree.flatten((*results, dout, inputs, live))
    return pullback_op(*_compat.match_varying_axes(*leaves), tree=tree, scoring=scoring, by_bias=by_bias)


def suits_tiles(queries: Any, keys: Any, depth: Any) -> bool:
    """Whether computing a score again costs less than keeping it."""
    is_long = queries >= tuning.ATTENTION_LEAST_QUERIES and keys >= tuning.ATTENTION_LEAST_KEYS
    return is_long and depth <= min(keys, tuning.ATTENTION_MOST_DEPTH)


# ---- the formulas. `cover(visit, inputs, scoring, arrays, sums_like)` joins `visit(tile, *arrays)` over its tiles.


def _forward(cover: Callable[..., Any], *arrays: Array, tree: Any, scoring: Scoring) -> Sequence[Array]:
    def attend(tile: Tile, inputs: Inputs) -> tuple[Any, Any]:
        products = (tile.rows(inputs.query) * scoring.scale) @ tile.keys(inputs.key).mT
        weights, peak, total = _exponentials(_scores(tile, products, inputs, scoring)[0], scoring)
        return (_dropped(tile, weights, inputs) @ tile.keys(inputs.value) / total, peak, total), ()

    inputs = tree.unflatten(arrays)
    return cover(attend, inputs, scoring, [_widened(inputs)])[0]


def _pullback(cover: Callable[..., Any], *leaves: Array, tree: Any, scoring: Scoring, by_bias: bool) -> Sequence[Array]:
    def pull_back(tile: Tile, inputs: Inputs, rows: Sequence[Array], dout: Array, live: Any) -> Any:
        peak, total, mean_slope, certain = map(tile.rows, rows)
        query, key = tile.rows(inputs.query) * scoring.scale, tile.keys(inputs.key)
        # The weights below are not normalised: dividing the cotangent does it with far fewer divisions.
        dmixed = tile.rows(dout) / total
        products = query @ key.mT
        scores, mask = _scores(tile, products, inputs, scoring)
        weights = shared_decay(scores - peak)
        if live is not None:
            weights, dmixed = (jnp.where(tile.rows(live), a, 0) for a in (weights, dmixed))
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

    out, peak, total, dout, inputs, live = tree.unflatten(leaves)
    originals, inputs, dout = inputs[:4], _widened(inputs), dout.astype(out.dtype)
    mean_slope = (out * dout).sum(-1, keepdims=True) / total
    if live is not None:
        query, mean_slope = (jnp.where(live, a, 0) for a in (inputs.query, mean_slope))
        inputs = inputs._replace(query=query)
    sums_like = (inputs.key.mT, inputs.value.mT, inputs.bias if by_bias else None)
    # A key with all of a query's weight has no slope. The difference above would leave its rounding, for a large key
    # to magnify.
    certain = jnp.where(total == 1, 0.5, np.inf).astype(out.dtype)
    arrays = (inputs, (peak, total, mean_slope, certain), dout, live)
    dquery, (dkey, dvalue, dbias) = cover(pull_back, inputs, scoring, arrays, sums_like)
    return [d.astype(a.dtype) for d, a in zip((dquery, dkey.mT, dvalue.mT, dbias), originals) if d is not None]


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


def _one_tile(visit: Callable[..., Any], inputs: Inputs, scoring: Scoring, arrays: Any, sums_like: Any = ()) -> Any:
    return visit(Tile(0, *inputs.scores_shape[2:]), *arrays)


# ---- in tiles, on a CPU


def _in_tiles(formula: Callable[..., Any], target: Target, *leaves: Array, tree: Any, **params: Any) -> Any:
    """``None`` if the scores are too few. A mask or a bias costs more passes over them, so tiles then pay sooner."""
    inputs = next(x for x in jax.tree.leaves(tree.unflatten(leaves), _is_inputs) if _is_inputs(x))
    (batch, heads, queries, keys), per_score = inputs.scores_shape, jax.tree.leaves(inputs[3:])
    is_masked = inputs.bias is not None or params["scoring"].mask is not None
    size = batch * heads * queries * keys
    if not isinstance(size, int) or size < tuning.ATTENTION_LEAST_SCORES * (1 if is_masked else 8):
        return None
    run = functools.partial(formula, functools.partial(_many_tiles, target), tree=tree, **params)
    # A tile holds the whole batch, which may be sharded. If not, a large one is taken as more heads, unless that would
    # repeat an operand that has an entry for each pair of query and key.
    is_repeated = any(1 not in x.shape[2:] and x.shape[:2] not in ((1, 1), (batch, heads)) for x in per_score)
    if target.partitioned or target.exported or is_repeated or not tiles.overflows_tile(batch, queries, keys):
        return run(*leaves)

    def merged(x: Array) -> Array:
        whole = x if x.shape[:2] == (1, 1) else jnp.broadcast_to(x, (batch, heads, *x.shape[2:]))
        return whole.reshape(1, -1, *x.shape[2:])

    results = [y if y.shape[1] == 1 else y.reshape(batch, heads, *y.shape[2:]) for y in run(*map(merged, leaves))]
    if params.get("by_bias"):
        results[-1] = results[-1].sum([axis for axis in (0, 1) if inputs.bias.shape[axis] == 1], keepdims=True)
    return results


def _is_inputs(node: Any) -> bool:
    return isinstance(node, Inputs)


def _many_tiles(target: Target, visit: Any, inputs: Inputs, scoring: Scoring, arrays: Any, sums_like: Any = ()) -> Any:
    skipped: Any = scoring.causal
    if skipped is None:  # looking through a sharded batch would take a collective
        is_sharded = target.partitioned and any(
            len(x) > 1 for x in jax.tree.leaves((inputs.bias, inputs.mask_operands))
        )
        skipped = False if is_sharded else _is_causal(inputs, scoring)
    return over_tiles(visit, skipped, inputs.scores_shape, arrays, sums_like)


def _natively(formula: Callable[..., Any], target: Target, *leaves: Array, tree: Any, **params: Any) -> Any:
    """``None`` if the scores are so few that they may as well be one array."""
    inputs = next(x for x in jax.tree.leaves(tree.unflatten(leaves), _is_inputs) if _is_inputs(x))
    is_few = math.prod(inputs.scores_shape) < tuning.ATTENTION_LEAST_SCORES // 4
    return None if is_few else formula(_head_by_head, *leaves, tree=tree, **params)


def _head_by_head(visit: Any, inputs: Inputs, scoring: Scoring, arrays: Any, sums_like: Any = ()) -> Any:
    skipped = _is_causal(inputs, scoring) if scoring.causal is None else scoring.causal
    return tiles.over_heads_apart(visit, skipped, inputs.scores_shape, arrays, sums_like)


def _is_causal(inputs: Inputs, scoring: Scoring) -> Array:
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
    height = min(queries, tuning.TILE_QUERIES)
    return np.minimum(np.arange(0, queries, height, dtype=np.int32), queries - height)


def _reach(first_row: Any, inputs: Inputs, scoring: Scoring, xp: Any) -> tuple[Any, Any]:
    """The least and the greatest of `key - query` over the weights of a run of queries that may not be zero.

    A query that sees no key may weigh them all alike.
    """
    *_, queries, keys = inputs.scores_shape
    height = min(queries, tuning.TILE_QUERIES)
    penalty, _ = _scores(Tile(first_row, height, keys), np.zeros((1, 1, 1, keys)), inputs, scoring, xp)
    is_hopeless = penalty < penalty.max(-1, keepdims=True) - HOPELESS_GAP
    is_hidden = is_hopeless | ((penalty == -np.inf) & scoring.zero_if_all_masked)
    lead = (np.arange(keys) - np.arange(height)[:, None]).astype(np.int32)[None, None] - first_row
    return xp.where(is_hidden, keys, lead).min(), xp.where(is_hidden, -queries, lead).max()


# ---- the ops


def _batch(op: KernelOp, leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    """The mapped axis becomes more of the batch."""
    first = 4 if op is pullback_op else 0  # the position of the queries
    shares_scores = axes[first] is None and axes[first + 1] is None
    if shares_scores or any(0 in x.shape or jax.typeof(x).sharding.mesh.explicit_axes for x in leaves):
        return None
    mapped = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes)]
    count, batch = max(map(len, mapped)), mapped[first].shape[1]
    whole = first + 3 + params.get("by_bias", False)  # the operands before this one have a result of their shape

    def merged(index: int, x: Array) -> Array:
        x = x if index >= whole and x.shape[:2] == (1, 1) else jnp.broadcast_to(x, (count, batch, *x.shape[2:]))
        return lax.collapse(x, 0, 2)

    results = [
        y.reshape(count, batch, *y.shape[1:]) for y in op(*itertools.starmap(merged, enumerate(mapped)), **params)
    ]
    if params.get("by_bias") and mapped[whole - 1].shape[1] == 1:
        results[-1] = results[-1].sum(1, keepdims=True)
    return results, [0] * len(results)


def _op(name: str, formula: Callable[..., Any]) -> KernelOp:
    implementations = {
        "cpu": [functools.partial(_in_tiles, formula)],
        "native": [functools.partial(_natively, formula)],
    }
    return kernel_op(name, functools.partial(formula, _one_tile), _batch, implementations, multiple_results=True)


attention_op, pullback_op = _op("attention", _forward), _op("attention_pullback", _pullback)
