"""The notation of matrix algebra, for stacks of matrices: the last two axes are rows and columns."""

import functools

import jax.numpy as jnp
from jax import Array, lax


def product(*matrices: Array) -> Array:
    """The matrix product, from the left, at the full precision of the factorisations that it is used with."""
    return functools.reduce(functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST), matrices)


def dagger(a: Array) -> Array:
    """The conjugate transpose."""
    return jnp.conj(a.mT)


def as_row(vector: Array) -> Array:
    return lax.expand_dims(vector, [-2])


def as_column(vector: Array) -> Array:
    return lax.expand_dims(vector, [-1])


def below_diagonal(like: Array) -> Array:
    """How far each element is below the diagonal, with size 1 along the batch axes."""
    shape = (*[1] * (like.ndim - 2), *like.shape[-2:])
    return lax.broadcasted_iota("int32", shape, like.ndim - 2) - lax.broadcasted_iota("int32", shape, like.ndim - 1)


def on_diagonal(like: Array) -> Array:
    return below_diagonal(like) == 0


def identity(like: Array) -> Array:
    return jnp.where(on_diagonal(like), 1, jnp.zeros_like(like))


def inverse_of(a: Array) -> Array:
    """Unlike ``jnp.linalg.inv``, this accepts a stack that is explicitly sharded."""
    return jnp.linalg.solve(a, identity(a))


def diagonal(a: Array) -> Array:
    return jnp.where(on_diagonal(a), a, 0).sum(-2 if a.shape[-1] <= a.shape[-2] else -1)


def real_part(a: Array) -> Array:
    """The real part, in the dtype of ``a``."""
    return a.real.astype(a.dtype)


def hermitian_from(a: Array, lower: bool = True) -> Array:
    """The Hermitian matrix that LAPACK sees when it reads one triangle of ``a``."""
    strict = jnp.tril(a, -1) if lower else jnp.triu(a, 1)
    return jnp.where(on_diagonal(a), real_part(a), strict + dagger(strict))


def halve_diagonal(a: Array) -> Array:
    return jnp.where(on_diagonal(a), a / 2, a)


def solve_left(triangle: Array, b: Array, *, lower: bool, adjoint: bool = False, unit: bool = False) -> Array:
    """``triangle⁻¹ b``, or ``triangle⁻ᴴ b``."""
    return lax.linalg.triangular_solve(
        triangle, b, left_side=True, lower=lower, transpose_a=adjoint, conjugate_a=adjoint, unit_diagonal=unit
    )


def solve_right(b: Array, triangle: Array, *, lower: bool, adjoint: bool = False, unit: bool = False) -> Array:
    """``b triangle⁻¹``, or ``b triangle⁻ᴴ``."""
    return lax.linalg.triangular_solve(
        triangle, b, left_side=False, lower=lower, transpose_a=adjoint, conjugate_a=adjoint, unit_diagonal=unit
    )


def take_rows(a: Array, permutation: Array) -> Array:
    return jnp.take_along_axis(a, as_column(permutation), -2, mode="promise_in_bounds")


def take_columns(a: Array, permutation: Array) -> Array:
    return jnp.take_along_axis(a, as_row(permutation), -1, mode="promise_in_bounds")


def pad_to(a: Array, rows: int, columns: int) -> Array:
    """``a`` as the top left corner of a matrix of zeros."""
    edges = [*[(0, 0, 0)] * (a.ndim - 2), (0, rows - a.shape[-2], 0), (0, columns - a.shape[-1], 0)]
    return lax.pad(a, jnp.zeros((), a.dtype), edges)


def largest(a: Array) -> Array:
    """The largest magnitude in each matrix, keeping both axes."""
    return jnp.max(jnp.abs(a), (-2, -1), keepdims=True, initial=0)
