"""Sorts, searches for an extreme, and running totals."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .... import tuning


def _comparable(x: Array, is_canonical: bool) -> Array:
    """Integers in the order of the floats. ``is_canonical`` makes the zeros equal, and every NaN the greatest."""
    if x.dtype.kind != "f":
        return x
    x = jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x)) if is_canonical else x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _order(keys: Sequence[Array], axis: int, count: int) -> Array:
    """The first ``count`` indices of a stable sort. An element's rank is the number of those that come before it."""
    here, there = (lambda x: jnp.expand_dims(x, axis)), (lambda x: jnp.expand_dims(x, axis + 1))
    numbers = lax.broadcasted_iota("int32", keys[0].shape, axis)
    is_before = there(numbers) < here(numbers)
    for key in reversed(keys):
        is_before = (there(key) < here(key)) | ((there(key) == here(key)) & is_before)
    ranks, wanted = is_before.sum(axis, dtype="int32"), lax.slice_in_dim(numbers, 0, count, axis=axis)
    return jnp.where(there(ranks) == here(wanted), there(numbers), 0).sum(axis, dtype="int32")


def _taken(x: Array, order: Array, axis: int) -> Array:
    return jnp.take_along_axis(x, order.astype("uint32"), axis, mode="promise_in_bounds")


def sort(*operands: Array, dimension: int, num_keys: int, is_stable: bool) -> list[Array]:
    order = _order([_comparable(x, True) for x in operands[:num_keys]], dimension, operands[0].shape[dimension])
    return [_taken(x, order, dimension) for x in operands]


def top_k(x: Array, *, k: int, axis: int, is_stable: bool = True) -> tuple[Array, Array]:
    order = _order([~_comparable(x, False)], axis, k)
    return _taken(x, order, axis), order


def extreme_index(extreme: Callable[..., Array], x: Array, *, axes: Sequence[int], index_dtype: Any) -> Array:
    """The first of the extreme elements, or the first NaN."""
    (axis,) = axes
    is_extreme = (x == extreme(x, axis, keepdims=True)) | (x != x)
    return jnp.where(is_extreme, lax.broadcasted_iota(index_dtype, x.shape, axis), x.shape[axis] - 1).min(axis)


def running(combine: Callable[[Array, Array], Array], x: Array, *, axis: int, reverse: bool) -> Array:
    if x.size == 0:
        return x
    rows = jnp.moveaxis(x, axis, 0)
    if len(rows) <= tuning.NATIVE_TINY_SIDE:
        return jnp.moveaxis(lax.associative_scan(combine, rows, reverse), 0, axis)
    # XLA's sums are pairwise, and so lose fewer digits than a single running total.
    dtype = np.dtype("float64") if x.dtype == np.float32 and len(rows) > 64 else x.dtype

    def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], Array]:
        is_first, total = state
        total = jnp.where(is_first, row.astype(dtype), combine(total, row.astype(dtype)))
        return (jnp.zeros((), bool), total), total.astype(x.dtype)

    with jax.enable_x64(True):
        totals = lax.scan(step, (jnp.ones((), bool), jnp.zeros(rows.shape[1:], dtype)), rows, reverse=reverse)[1]
    return jnp.moveaxis(totals, 0, axis)
