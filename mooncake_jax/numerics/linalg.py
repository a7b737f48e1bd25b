"""Dense algorithms that the linear algebra rules need and LAPACK, as JAX exposes it, lacks."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .matrices import (
    as_column,
    as_row,
    dagger,
    diagonal,
    identity,
    on_diagonal,
    pad_to,
    product,
    solve_left,
    take_rows,
)


def products_without_each(x: Array) -> Array:
    """For each element along the last axis, the product of the others, with no division."""
    axis, one = x.ndim - 1, jnp.ones_like(x[..., :1])
    before = lax.cumprod(jnp.concatenate([one, x[..., :-1]], axis), axis)
    return before * lax.cumprod(jnp.concatenate([x[..., 1:], one], axis), axis, reverse=True)


def triangular_adjugate(upper: Array) -> Array:
    """The adjugate of an upper triangle of any rank, with no division.

    That of ``[[A, B], [0, D]]`` is ``[[det D adj A, -adj A B adj D], [0, det A adj D]]``. All the diagonal blocks
    of one size are joined at once, starting from single elements.
    """
    *batch, size, _ = upper.shape
    padded = 1 << (size - 1).bit_length()
    filled = pad_to(upper, padded, padded)
    blocks = jnp.where(pad_to(jnp.ones_like(upper, bool), padded, padded), filled, identity(filled))[..., None, :, :]
    corners = []
    while (half := blocks.shape[-1] // 2) > 0:
        corners.append(blocks[..., :half, half:])
        halves = jnp.stack([blocks[..., :half, :half], blocks[..., half:, half:]], -3)
        blocks = halves.reshape(*batch, 2 * blocks.shape[-3], half, half)
    determinants, adjugates = blocks, jnp.ones_like(blocks)
    for corner in reversed(corners):
        (det_a, det_d), (adj_a, adj_d) = ((x[..., 0::2, :, :], x[..., 1::2, :, :]) for x in (determinants, adjugates))
        top = jnp.concatenate([det_d * adj_a, -product(adj_a, corner, adj_d)], -1)
        adjugates = jnp.concatenate([top, jnp.concatenate([jnp.zeros_like(corner), det_a * adj_d], -1)], -2)
        determinants = det_a * det_d
    return adjugates[..., 0, :size, :size]


def cofactors(a: Array) -> Array:
    """The matrix of cofactors, the gradient of the determinant, at any rank. It is ``P L⁻ᵀ adj(U)ᵀ`` up to sign."""
    packed, pivots, permutation = lax.linalg.lu(a)
    upper = jnp.triu(packed)
    # With the pivots scaled to 1, and their sizes multiplied as logarithms, no partial product overflows.
    pivot_sizes, row_sizes = jnp.abs(diagonal(upper)), jnp.abs(upper).max(-1)
    scales = jnp.where(pivot_sizes > 0, pivot_sizes, jnp.where(row_sizes > 0, row_sizes, 1))
    logs = jnp.log(scales)
    others = jnp.exp(logs.sum(-1, keepdims=True) - logs).astype(a.dtype)
    adjugate = triangular_adjugate(upper / as_column(scales).astype(a.dtype)) * as_row(others)
    swaps = jnp.sum(pivots != lax.broadcasted_iota(pivots.dtype, pivots.shape, pivots.ndim - 1), -1, keepdims=True)
    signed = jnp.where(as_row(swaps % 2 == 1), -adjugate, adjugate)
    shuffled = lax.linalg.triangular_solve(
        packed, signed.mT, left_side=True, lower=True, transpose_a=True, unit_diagonal=True
    )
    return take_rows(shuffled, jnp.argsort(permutation, -1))


def column_of(a: Array, index: Array) -> Array:
    return lax.dynamic_slice_in_dim(a, index, 1, -1)


def fill_columns(next_column: Callable[[Array, Array], Array], like: Array) -> Array:
    """The matrix whose column ``j`` is ``next_column(matrix so far, j)``, the later columns being still zero."""

    def step(index: Array, filled: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(filled, next_column(filled, index), index, -1)

    return lax.fori_loop(0, like.shape[-1], step, jnp.zeros_like(like))


def shifted(triangle: Array, index: Array, sign: int) -> Array:
    """``triangle`` with its diagonal element ``index``, times ``sign``, added along the diagonal."""
    shift = sign * column_of(as_row(diagonal(triangle)), index)
    return jnp.where(on_diagonal(triangle), triangle + shift, triangle)


def solve_anticommutator(triangle: Array, basis: Array, rhs: Array) -> Array:
    """``X`` such that ``S X + X S = rhs``, from the complex Schur form ``S = basis triangle basisᴴ``."""
    rotated = product(dagger(basis), rhs, basis)

    def next_column(filled: Array, index: Array) -> Array:
        known = column_of(rotated, index) - product(filled, column_of(triangle, index))
        return solve_left(shifted(triangle, index, 1), known, lower=False)

    return product(basis, fill_columns(next_column, rotated), dagger(basis))
