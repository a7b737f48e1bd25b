"""Factorisations into triangles: Cholesky and LU."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from ...numerics.matrices import (
    as_column,
    as_row,
    halve_diagonal,
    hermitian_from,
    identity,
    on_diagonal,
    pad_to,
    product,
    solve_left,
    solve_right,
    take_rows,
)
from .define import Point, same_derivative_as, tangent_map


def _cholesky_tangent(lower: Any, da: Any) -> Any:
    """``L⁻¹ dA L⁻ᴴ`` is the lower triangular ``L⁻¹ dL`` plus its adjoint."""
    whitened = solve_left(lower, solve_right(da, lower, lower=True, adjoint=True), lower=True)
    return product(lower, halve_diagonal(jnp.tril(whitened)))


@tangent_map("cholesky")
def cholesky(point: Point, da: Any) -> list[Any]:
    return [_cholesky_tangent(jnp.tril(point.factors[0]), hermitian_from(da))]


@tangent_map("cholesky_update")
def cholesky_update(point: Point, dr: Any, dw: Any) -> list[Any]:
    """The result is the upper Cholesky factor of ``RᵀR + w wᵀ``."""
    r, w = point.args
    half = product(jnp.triu(r).mT, jnp.triu(dr)) + as_column(w) * as_row(dw)
    return [_cholesky_tangent(jnp.triu(point.factors[0]).mT, half + half.mT).mT]


same_derivative_as("symmetric_product", lambda a, c, *, alpha, beta: alpha * product(a, a.mT) + beta * c)


def without_last_pivot(upper: Any) -> Any:
    """A square triangle with 1 for its last pivot, for a solve whose last column is not needed."""
    is_last = lax.broadcasted_iota("int32", on_diagonal(upper).shape, upper.ndim - 1) == upper.shape[-1] - 1
    return jnp.where(on_diagonal(upper) & is_last, 1, upper)


def lu_tangent(packed: Any, da: Any) -> Any:
    """The tangent of ``A = L U``, with both packed into one matrix as LAPACK does.

    In the leading square, ``L⁻¹ dA U⁻¹`` is the strictly lower ``L⁻¹ dL`` plus the upper ``dU U⁻¹``.
    """
    rows, columns = packed.shape[-2:]
    size = min(rows, columns)
    square, upper = packed[..., :size, :size], jnp.triu(packed[..., :size, :])
    reduced = solve_left(square, da[..., :size, :], lower=True, unit=True)
    # The last pivot divides nothing in the square, so a matrix that is singular only there has a derivative.
    mixing = jnp.tril(solve_right(reduced[..., :size], without_last_pivot(square), lower=False), -1)
    d_upper = jnp.triu(reduced - product(mixing, upper))
    d_lower = product(jnp.tril(square, -1) + identity(square), mixing)
    top = d_upper + pad_to(d_lower, size, columns)
    if rows == size:
        return top
    bottom = solve_right(da[..., size:, :] - product(packed[..., size:, :], d_upper), square, lower=False)
    return jnp.concatenate([top, bottom], -2)


@tangent_map("lu")
def lu(point: Point, da: Any) -> list[Any]:
    packed, _, permutation = point.factors
    return [lu_tangent(packed, take_rows(da, permutation))]
