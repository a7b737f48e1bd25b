"""Scaled dot-product attention: the bias, then the mask, then the softmax, then dropout."""

import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..ad.registry import BUILT_IN
from ..api.primitive import built_in_primitive
from ..api.rules import overlay
from ..ops import attention as kernels
from . import _checks

__all__ = ["dot_product_attention", "dot_product_attention_scores", "make_causal_mask"]


def dot_product_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout: ArrayLike = 0.0,
    key: Array | None = None,
    nheads: int | None = None,
    return_weights: bool = False,
) -> Array | tuple[Array, Array]:
    """Attend with queries ``(*batch, queries, heads, depth)`` to keys and values ``(*batch, keys, key_heads, depth)``.

    Each key head serves a run of ``heads // key_heads`` query heads, and the values may have a depth of their own.
    With ``nheads``, as in NNlib, arrays are ``(*batch, length, heads * depth)`` instead, and so is the result.

    ``bias`` and ``mask`` broadcast to ``(*batch, heads, queries, keys)``, and ``True`` in the mask keeps a key.
    ``is_causal`` also hides from query ``i`` the keys after ``i``. A query that sees no key, because of the mask or a
    bias of minus infinity, gives zeros. ``scale`` defaults to ``1 / sqrt(depth)``. ``dropout`` is the chance of
    dropping each weight, and needs the PRNG ``key``.

    On a CPU, memory is linear in the lengths unless a mask, a bias or dropout is not, or ``return_weights`` asks for
    ``(result, weights)``.
    """
    where = _checks.describe("dot_product_attention", q=q, k=k, v=v, bias=bias, mask=mask)
    q, k, v = _heads(where, nheads, q, k, v)
    arrays, options = _checked(where, q, k, bias, mask, is_causal, scale, dropout, key)
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"{where}: v must have the batch, length and heads of k.")
    values = _heads_first(v, arrays.query.shape[1])
    weights = _weights(arrays, **options) if return_weights else None
    out = _attend(arrays, values, **options) if weights is None else weights @ values
    depth = (*q.shape[-2:-1], v.shape[-1]) if nheads is None else (q.shape[-2] * v.shape[-1],)
    out = out.swapaxes(1, 2).reshape(*q.shape[:-2], *depth).astype(q.dtype)
    return out if weights is None else (out, _restored(weights, q))


def dot_product_attention_scores(
    q: ArrayLike,
    k: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    dropout: ArrayLike = 0.0,
    key: Array | None = None,
    nheads: int | None = None,
) -> Array:
    """The weights of ``dot_product_attention``, ``(*batch, heads, queries, keys)``, after dropout."""
    where = _checks.describe("dot_product_attention_scores", q=q, k=k, bias=bias, mask=mask)
    q, k = _heads(where, nheads, q, k)
    arrays, options = _checked(where, q, k, bias, mask, is_causal, scale, dropout, key)
    return _restored(_weights(arrays, **options), q)


def make_causal_mask(x: ArrayLike, *, axis: int = 1) -> Array:
    """The square mask that lets each position see itself and those before it.

    ``x`` is the length, or an array whose ``axis`` is the sequence.
    """
    where = _checks.describe("make_causal_mask", x=x)
    shape = jnp.shape(x)
    length = shape[_checks.axes(where, "axis", axis, len(shape))[0]] if shape else _checks.integer(where, "x", x, 0)
    return jnp.tri(length, dtype=bool)


class _Arrays(NamedTuple):
    """In the kernel's layout, with one batch axis, and in float32 at least."""

    query: Array
    key: Array
    bias: Array | None
    mask: Array | None
    kept: Array | None  # by dropout
    boost: Any  # of the weights that dropout keeps


def _heads(where: str, nheads: int | None, *arrays: ArrayLike) -> list[Array]:
    """The queries, the keys and any values, in one dtype and with an axis for the heads."""
    q, *others = (_checks.real(where, name, array) for name, array in zip("qkv", arrays))
    found = [array.astype(jnp.result_type(q, *others)) for array in (q, *others)]
    if any(array.ndim != q.ndim for array in others) or q.ndim < (3 if nheads is None else 2):
        layout = "(*batch, length, heads, depth)" if nheads is None else "(*batch, length, heads * depth)"
        raise ValueError(f"{where}: q, k and v must all be {layout}.")
    if nheads is None:
        return found
    nheads = _checks.integer(where, "nheads", nheads)
    depth = q.shape[-1] // nheads
    key_heads = others[0].shape[-1] // max(depth, 1)
    counts = [nheads, *[key_heads] * len(others)]
    if any(count == 0 or array.shape[-1] % count for array, count in zip(found, counts)):
        raise ValueError(f"{where}: the features do not divide into nheads={nheads} heads.")
    return [array.reshape(*array.shape[:-1], count, array.shape[-1] // count) for array, count in zip(found, counts)]


def _heads_first(array: Array, heads: int) -> Array:
    array = _checks.widened(array).reshape(math.prod(array.shape[:-3]), *array.shape[-3:]).swapaxes(1, 2)
    return array if array.shape[1] == heads else jnp.repeat(array, heads // array.shape[1], 1)


def _restored(weights: Array, q: Array) -> Array:
    return weights.reshape(*q.shape[:-3], *weights.shape[1:]).astype(q.dtype)


def _checked(
    where: str, q: Array, k: Array, bias: Any, mask: Any, is_causal: bool, scale: Any, dropout: Any, key: Any
) -> tuple[_Arrays, dict[str, Any]]:
    batch, (queries, heads, depth) = q.shape[:-3], q.shape[-3:]
    if k.shape[:-3] != batch or k.shape[-1] != depth:
        raise ValueError(f"{where}: k must have the batch and the depth of q.")
    if k.shape[-2] == 0 or heads % k.shape[-2]:
        raise ValueError(f"{where}: {heads} query heads do not divide among {k.shape[-2]} key heads.")
    if scale is not None and not isinstance(scale, numbers.Real):
        raise TypeError(f"{where}: scale must be a number that is not traced, but got {scale!r}. Multiply q instead.")
    if mask is not None and jnp.result_type(mask) != np.bool_:
        raise TypeError(f"{where}: mask must be boolean, but has dtype {jnp.result_type(mask)}. Is it a bias?")
    query, scores = _heads_first(q, heads), (*batch, heads, queries, k.shape[-3])

    def per_score(name: str, value: Any) -> Any:
        _checks.broadcasts_to(where, name, value, scores)
        array = jnp.expand_dims(jnp.asarray(value), range(len(scores) - jnp.ndim(value)))
        leading = batch if math.prod(array.shape[:-3]) != 1 else array.shape[:-3]
        return jnp.broadcast_to(array, (*leading, *array.shape[-3:])).reshape(math.prod(leading), *array.shape[-3:])

    bias = None if bias is None else per_score("bias", _checks.real(where, "bias", bias).astype(query.dtype))
    mask = None if mask is None else per_score("mask", mask)
    p, kept, boost = _checks.probability(where, "dropout", dropout), None, None
    if not isinstance(p, float) or p > 0:
        kept = per_score("dropout", jax.random.bernoulli(_checks.key(where, key), 1 - p, scores))
        boost = lax.stop_gradient(1 / jnp.where(p == 1, 1, 1 - jnp.asarray(p, query.dtype)))
    options = {"scale": max(depth, 1) ** -0.5 if scale is None else float(scale), "is_causal": bool(is_causal)}
    return _Arrays(query, _heads_first(k, heads), bias, mask, kept, boost), options


def _mask_operands(arrays: _Arrays, is_causal: bool) -> tuple[Any, ...]:
    positions = (jnp.arange(n, dtype=np.int32) for n in (arrays.query.shape[2], arrays.key.shape[2]))
    rows, columns = (a.reshape(shape) for a, shape in zip(positions, [(1, 1, -1, 1), (1, 1, 1, -1)]))
    return arrays.mask, arrays.bias, *((rows, columns) if is_causal else (None, None))


def _visible(mask: Any, bias: Any, rows: Any, columns: Any) -> Any:
    visible = mask
    for condition in (None if bias is None else bias != -np.inf, None if rows is None else rows >= columns):
        if condition is not None:
            visible = condition if visible is None else visible & condition
    return visible


def _weights(arrays: _Arrays, *, scale: float, is_causal: bool) -> Array:
    scores = jnp.einsum("bhqd,bhkd->bhqk", arrays.query, arrays.key) * scale
    scores = scores if arrays.bias is None else scores + arrays.bias
    visible = _visible(*_mask_operands(arrays, is_causal))
    if visible is None:
        weights = jax.nn.softmax(scores)
    else:  # a finite fill keeps NaN out of the row of a query that sees nothing
        weights = jnp.where(visible, jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min)), 0)
    return weights if arrays.kept is None else jnp.where(arrays.kept, weights * arrays.boost, 0)


@built_in_primitive()
def _attend(arrays: _Arrays, values: Array, *, scale: float, is_causal: bool) -> Array:
    """Differentiation sees the formula, which on a CPU the pipeline turns into the same kernel op."""
    lengths = (*arrays.query.shape[2:], *values.shape[2:])
    queries, depth, keys, value_depth = lengths
    is_known = all(isinstance(n, int) for n in lengths) and 0 not in values.shape
    if not is_known or not kernels.suits_tiles(queries, keys, max(depth, value_depth)):
        return _attend_whole(arrays, values, scale=scale, is_causal=is_causal)
    operands = _mask_operands(arrays, is_causal)
    mask = None if all(operand is None for operand in operands) else _visible
    scoring = kernels.Scoring(scale, mask, causal=is_causal, zero_if_all_masked=True)
    dropout = () if arrays.kept is None else (arrays.kept, jnp.reshape(arrays.boost, (1, 1, 1, 1)))
    inputs = kernels.Inputs(arrays.query, arrays.key, values, arrays.bias, dropout, operands)
    return kernels.attention(inputs, scoring)[0]


@overlay(_attend, rules=BUILT_IN)
def _attend_whole(arrays: _Arrays, values: Array, *, scale: float, is_causal: bool) -> Array:
    return jnp.einsum("bhqk,bhkd->bhqd", _weights(arrays, scale=scale, is_causal=is_causal), values)
