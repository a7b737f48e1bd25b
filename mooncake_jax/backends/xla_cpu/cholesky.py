"""The pullback of a Cholesky factorisation, in blocks."""

import jax.numpy as jnp
from jax import Array

from ...numerics.matrices import product, solve_left, solve_right


def cholesky_pullback(lower: Array, cotangent: Array, block: int) -> Array:
    """The symmetric gradient ``S`` by ``A = L Lᵀ``, which solves ``tril(2 S L) = tril(cotangent)``.

    Halving the matrix turns that into matrix products, with a fifth of the arithmetic of the closed form, which is
    left to blocks of at most ``block`` rows. The strictly upper part of ``cotangent`` is ignored.

    LAPACK stores by columns and XLA multiplies by rows, so solves read ``L`` and products read ``Lᵀ``: the same memory.
    """
    # Taking the triangle again stops XLA from folding the transposition into products of a slower kind.
    return _halved_pullback(lower, jnp.triu(lower.mT), cotangent.mT, block)


def _halved_pullback(lower: Array, upper: Array, cotangent: Array, block: int) -> Array:
    """``cotangent`` is that of ``upper``."""
    size = lower.shape[-1]
    if size <= block:
        inner = jnp.triu(product(jnp.triu(cotangent), upper.mT)) / 2
        inner = inner + jnp.triu(inner, 1).mT
        return solve_right(solve_left(lower, inner, lower=True, adjoint=True), lower, lower=True)
    half = size // 2
    head, tail = (..., slice(half), slice(half)), (..., slice(half, None), slice(half, None))
    corner = upper[..., :half, half:]
    trailing = _halved_pullback(lower[tail], upper[tail], cotangent[tail], block)
    known = cotangent[..., :half, half:] / 2 - product(corner, trailing)
    mixed = solve_right(known.mT, lower[head], lower=True)
    leading = _halved_pullback(lower[head], upper[head], cotangent[head] - 2 * product(corner, mixed), block)
    return jnp.concatenate([jnp.concatenate([leading, mixed.mT], -1), jnp.concatenate([mixed, trailing], -1)], -2)
