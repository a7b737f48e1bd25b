"""Factorisations and solves of small matrices, with LAPACK's results. Any leading axes are a batch.

Each step works on the whole matrix under a mask. In a tiny one the steps are written out and the masks are constants,
so that only the usual arithmetic remains.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .... import tuning
from ..arrays.plans import MATRICES_IN_VECTOR

T = TypeVar("T")


def in_vectors(function: Callable[..., Any], *matrices: Array, **params: Any) -> Any:
    """A long batch goes a vector of matrices at a time, which then stay in the cache through all the steps."""
    batch = matrices[0].shape[:-2]
    count = math.prod(batch)
    if count < 2 * MATRICES_IN_VECTOR or max(matrices[0].shape[-2:]) <= tuning.NATIVE_TINY_SIDE:
        return function(*matrices, **params)

    def grouped(x: Array) -> Array:
        x = x.reshape(count, *x.shape[len(batch) :])
        x = lax.pad(x, np.zeros((), x.dtype), [(0, -count % MATRICES_IN_VECTOR, 0), *[(0, 0, 0)] * (x.ndim - 1)])
        return x.reshape(-1, MATRICES_IN_VECTOR, *x.shape[1:])

    found = lax.map(lambda group: function(*group, **params), [*map(grouped, matrices)])
    return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count].reshape(*batch, *x.shape[2:]), found)


def _steps(count: int, step: Callable[[Any, T], T], state: T) -> T:
    if count > tuning.NATIVE_TINY_SIDE:
        return lax.scan(lambda state, k: (step(k, state), None), state, lax.iota("int32", count))[0]
    for k in range(count):
        state = step(k, state)
    return state


def _line(x: Array, k: Any, axis: int) -> Array:
    """Row or column ``k``, with its axis kept."""
    if isinstance(k, int):
        return lax.index_in_dim(x, k, x.ndim + axis)
    return lax.dynamic_index_in_dim(x, k, x.ndim + axis, allow_negative_indices=False)


def _positions(x: Array) -> tuple[Array, Array]:
    """The numbers of the rows, as a column, and of the columns, as a row."""
    ones = (1,) * (x.ndim - 2)
    shapes = (*ones, x.shape[-2], 1), (*ones, 1, x.shape[-1])
    return lax.broadcasted_iota("int32", shapes[0], x.ndim - 2), lax.broadcasted_iota("int32", shapes[1], x.ndim - 1)


def _swapped(x: Array, k: Any, other: Array) -> Array:
    """With rows ``k`` and ``other`` exchanged."""
    rows, _ = _positions(x)
    chosen = jnp.where(rows == other, x, 0).sum(-2, keepdims=True, dtype=x.dtype)
    return jnp.where(rows == k, chosen, jnp.where(rows == other, _line(x, k, -2), x))


def _unpermuted(batch: tuple[int, ...], size: int) -> Array:
    return lax.broadcasted_iota("int32", (*batch, size, 1), len(batch))


def lu(a: Array) -> tuple[Array, Array, Array]:
    (rows, columns), batch, count = _positions(a), a.shape[:-2], min(a.shape[-2:])

    def step(k: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, order = state
        sizes = jnp.where(rows >= k, abs(_line(a, k, -1)), -1)
        is_largest = (rows >= k) & ~(sizes < sizes.max(-2, keepdims=True))
        pivot = jnp.where(is_largest, rows, a.shape[-2] - 1).min(-2, keepdims=True)
        a = _swapped(a, k, pivot)
        row, column = _line(a, k, -2), _line(a, k, -1)
        corner = _line(row, k, -1)
        multiples = column / jnp.where(corner == 0, 1, corner)
        below = jnp.where(columns > k, a - multiples * row, jnp.where(columns == k, multiples, a))
        return (
            jnp.where(rows > k, below, a),
            jnp.where(_positions(pivots)[0] == k, pivot, pivots),
            _swapped(order, k, pivot),
        )

    a, pivots, order = _steps(count, step, (a, _unpermuted(batch, count), _unpermuted(batch, a.shape[-2])))
    return a, pivots[..., 0], order[..., 0]


def pivots_to_permutation(pivots: Array, *, permutation_size: int) -> Array:
    step = lambda k, order: _swapped(order, k, _line(pivots[..., None], k, -2))
    return _steps(pivots.shape[-1], step, _unpermuted(pivots.shape[:-1], permutation_size))[..., 0]


def cholesky(a: Array) -> Array:
    """All NaN unless the matrix is positive definite. Only the lower triangle is read."""
    rows, columns = _positions(a)

    def step(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, is_definite = state
        corner = _line(_line(a, k, -1), k, -2)
        column = jnp.where(rows == k, jnp.sqrt(corner), _line(a, k, -1) / jnp.sqrt(corner))
        a = jnp.where(columns > k, a - column * column.mT, jnp.where(columns == k, column, a))
        return a, is_definite & (corner > 0)

    a, is_definite = _steps(a.shape[-1], step, (a, jnp.ones((*a.shape[:-2], 1, 1), bool)))
    return jnp.where(is_definite, jnp.where(rows >= columns, a, 0), jnp.nan)


def triangular_solve(
    a: Array, b: Array, *, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Array:
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    (rows, _), count = _positions(b), a.shape[-1]

    def step(k: Any, b: Array) -> Array:
        k = k if lower else count - 1 - k
        column, found = _line(a, k, -1), _line(b, k, -2)
        found = found if unit_diagonal else found * (1 / _line(column, k, -2))
        return jnp.where(rows == k, found, jnp.where(rows > k if lower else rows < k, b - column * found, b))

    solved = _steps(count, step, b)
    return solved if left_side else solved.mT


def _reflected(x: Array, reflector: Array, scale: Array) -> Array:
    return x - reflector * (scale * (reflector * x).sum(-2, keepdims=True))


def householder_factors(a: Array) -> tuple[Array, Array]:
    """``geqrf``: R, with the reflectors under it, and their scales."""
    (rows, columns), count = _positions(a), min(a.shape[-2:])

    def step(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, scales = state
        column = _line(a, k, -1)
        corner, tail = _line(column, k, -2), jnp.where(rows > k, column, 0)
        longest = abs(tail).max(-2, keepdims=True)
        is_done, unit = longest == 0, jnp.maximum(longest, abs(corner))  # the unit keeps the squares in range
        length = unit * jnp.sqrt((corner / unit) ** 2 + ((tail / unit) ** 2).sum(-2, keepdims=True))
        diagonal = jnp.where(is_done, corner, jnp.where(jnp.signbit(corner), length, -length))
        scale = jnp.where(is_done, 0, (diagonal - corner) / diagonal)
        reflector = jnp.where(rows > k, column / jnp.where(is_done, 1, corner - diagonal), rows == k)
        own = jnp.where(rows > k, reflector, diagonal)
        changed = jnp.where(columns > k, _reflected(a, reflector, scale), jnp.where(columns == k, own, a))
        return jnp.where(rows >= k, changed, a), jnp.where(_positions(scales)[1] == k, scale, scales)

    a, scales = _steps(count, step, (a, jnp.zeros((*a.shape[:-2], 1, count), a.dtype)))
    return a, scales[..., 0, :]


def householder_product(a: Array, scales: Array) -> Array:
    (rows, columns), count = _positions(a), scales.shape[-1]

    def step(k: Any, q: Array) -> Array:
        k = count - 1 - k
        reflector = jnp.where(rows > k, _line(a, k, -1), rows == k)
        return _reflected(q, reflector, _line(scales[..., None, :], k, -1))

    return _steps(count, step, jnp.broadcast_to(rows == columns, a.shape).astype(a.dtype))
