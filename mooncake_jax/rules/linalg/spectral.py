"""Eigenvalues and singular values, and their vectors.

Vector ``j`` moves towards vector ``i`` at a rate divided by the gap between their values. Where a gap is zero that
has no limit, and the derivative is NaN unless vector ``j`` is discarded.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...engine.cotangents import keep_live
from ...engine.site import Site
from ...kernels.matrices import (
    as_column,
    as_row,
    dagger,
    diagonal,
    hermitian_from,
    inverse_of,
    largest,
    on_diagonal,
    product,
)
from .define import Point, tangent_map
from .qr import complement_tangent


def are_tied(first: Any, second: Any) -> Any:
    """Whether two values are so close that dividing by their difference would give mostly rounding error."""
    tolerance = max(4 * float(jnp.finfo(first.dtype).eps), 1e-12)
    return jnp.abs(first - second) <= tolerance * jnp.maximum(jnp.abs(first), jnp.abs(second))


def _divide(x: Any, divisor: Any, counts: Any) -> Any:
    """``x / divisor`` where ``counts``, and zero elsewhere. ``None`` is everywhere."""
    divisor = divisor if counts is None else jnp.where(counts, divisor, 1)
    return keep_live(x / divisor.astype(x.dtype), counts)


def _off_diagonal(like: Any, used: Any) -> Any:
    return ~on_diagonal(like) if used is None else ~on_diagonal(like) & as_row(used)


def _over_gaps(x: Any, values: Any, used: Any) -> Any:
    """``x[i, j] / (values[j] - values[i])`` off the diagonal, in the ``used`` columns."""
    counts = _off_diagonal(x, used)
    # Rounding splits most ties. The quotient is then noise, so it is made to overflow unless it is exactly zero.
    is_noise = are_tied(as_row(values), as_column(values)) & counts
    huge = jnp.where(is_noise, jnp.finfo(x.dtype).max, jnp.ones((), x.real.dtype)).astype(x.dtype)
    return _divide(x, as_row(values) - as_column(values), counts) * huge * huge


def _columns(vectors: Any, used: Any) -> Any:
    """The used columns, so that the derivatives of the others stay out of second order."""
    return keep_live(vectors, None if used is None else as_row(used))


def _paired(left: Any, da: Any, right: Any, used: Any) -> Any:
    """The diagonal of ``leftᴴ dA right``."""
    return (jnp.conj(_columns(left, used)) * product(da, _columns(right, used))).sum(-2)


def _partial_spectrum(site: Site) -> str | None:
    subset = site.params["subset_by_index"]
    if subset is None or subset == (0, min(site.avals[0].shape[-2:])) or not site.params.get("compute_uv", True):
        return None
    return "the derivative of a vector needs all the others, so slice the results instead of using subset_by_index"


@tangent_map("eigh", obstacle=_partial_spectrum)
def eigh(point: Point, da: Any) -> list[Any]:
    vectors, values = point.factors
    da = hermitian_from(da, point.site.params["lower"])
    if not point.site.wanted[0]:
        return [None, _paired(vectors, da, vectors, point.used(1)).real]
    inside = product(dagger(vectors), da, vectors)
    return [product(vectors, _over_gaps(inside, values, point.used(0, -2))), diagonal(inside).real]


def _with_singular_vectors(site: Site, a: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Values alone need the thin vectors, and no more."""
    more = {} if site.params["compute_uv"] else {"compute_uv": True, "full_matrices": False}
    factors = site.op.eqn.primitive.bind(a, **{**site.params, **more})
    return factors[: len(site.wanted)], factors


@tangent_map("svd", evaluate=_with_singular_vectors, obstacle=_partial_spectrum)
def svd(point: Point, da: Any) -> list[Any]:
    values, u, vh = point.factors
    size, wanted = values.shape[-1], point.site.wanted
    left, right = u[..., :size], dagger(vh[..., :size, :])
    if not any(wanted[1:]):
        return [_paired(left, da, right, point.used(0)).real]
    inside = product(dagger(left), da, right)
    phase = None
    if jnp.iscomplexobj(da):  # as in JAX, U takes all of the phase that a pair of vectors shares
        phase = 1j * diagonal(inside).imag.astype(da.dtype)
    du = _singular_vectors_tangent(u, values, inside, product(da, right), point.used(1, -2), phase, wanted[2])
    dv = _singular_vectors_tangent(dagger(vh), values, dagger(inside), product(dagger(da), left), point.used(2, -1))
    return [diagonal(inside).real, du, dagger(dv)]


def _singular_vectors_tangent(
    u: Any, values: Any, inside: Any, moved: Any, used: Any, phase: Any = None, has_partner: bool = False
) -> Any:
    """``dU``, from ``inside = Uᴴ dA V`` and ``moved = dA V``. ``dV`` is the same for the adjoint of ``A``."""
    size = values.shape[-1]
    thin, complement = u[..., :size], u[..., size:]
    in_thin = None if used is None else used[..., :size]
    stretch, twist = (inside + dagger(inside)) / 2, (inside - dagger(inside)) / 2
    sums = as_row(values) + as_column(values)
    spin = _over_gaps(stretch, values, in_thin) + _divide(twist, sums, _off_diagonal(twist, in_thin))
    du = product(thin, spin)
    if phase is not None:
        # At a zero value the phase has no derivative, which shows only beside the vector that it is shared with.
        counts = in_thin if has_partner else values != 0 if in_thin is None else in_thin & (values != 0)
        du += thin * as_row(_divide(phase, values, counts))
    if u.shape[-2] == size:
        return du
    outside = moved - product(thin, inside)
    du += _divide(outside, as_row(values), None if in_thin is None else as_row(in_thin))
    if u.shape[-1] == size:
        return du
    # The complement follows the span of the thin vectors, whatever ties there are among those.
    is_followed = None if used is None else as_row(used[..., size - u.shape[-1] :].any(-1, keepdims=True))
    leaning = _divide(outside, as_row(values), is_followed)
    return jnp.concatenate([du, complement_tangent(thin, leaning, complement)], -1)


def _with_right_vectors(site: Site, a: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    # With the second option, JAX can differentiate our derivative.
    more = {"compute_right_eigenvectors": True, "enable_eigvec_derivs": True}
    factors = site.op.eqn.primitive.bind(a, **{**site.params, **more})
    return factors[: len(site.wanted)], factors


@tangent_map("eig", evaluate=_with_right_vectors)
def eig(point: Point, da: Any) -> list[Any]:
    values, *left, right = point.factors
    a, da = point.args[0].astype(values.dtype), da.astype(values.dtype)
    inverse, is_basis = _inverse_of_vectors(a, values, right)
    # Beside a defective eigenvalue, a simple one still has its derivative if its row is a left eigenvector.
    residual = jnp.abs(product(inverse, a) - as_column(values) * inverse).max(-1)
    is_left = residual <= _loose_tolerance(a) * jnp.abs(inverse).max(-1) * largest(a)[..., 0]
    is_simple = are_tied(as_row(values), as_column(values)).sum(-1) == 1
    rows = jnp.where(as_column(is_basis[..., 0] | (is_left & is_simple)), inverse, jnp.nan)
    pushed = [_paired(dagger(rows), da, right, point.used(0))]
    if left:
        pushed.append(_eigenvectors_tangent(dagger(a), dagger(da), jnp.conj(values), left[0], point.used(1, -2)))
    if point.site.params["compute_right_eigenvectors"]:
        pushed.append(_eigenvectors_tangent(a, da, values, right, point.used(-1, -2)))
    return pushed


def _loose_tolerance(like: Any) -> float:
    return float(jnp.finfo(like.dtype).eps) ** 0.25


def _inverse_of_vectors(a: Any, values: Any, vectors: Any) -> tuple[Any, Any]:
    """The inverse of the eigenvectors, and whether they diagonalise ``a``, as they do not if it is defective."""
    inverse = inverse_of(vectors)
    error = product(vectors * as_row(values), inverse) - a
    return inverse, largest(error) <= _loose_tolerance(a) * largest(a)


def _eigenvectors_tangent(a: Any, da: Any, values: Any, vectors: Any, used: Any) -> Any:
    inverse, is_basis = _inverse_of_vectors(a, values, vectors)
    inside = product(jnp.where(is_basis, inverse, jnp.nan), da, vectors)
    moved = product(vectors, _over_gaps(inside, values, used))
    # Each vector keeps its unit length, and its largest element stays real.
    score = jnp.abs(vectors.real) - jnp.abs(vectors.imag)
    position = lax.broadcasted_iota("int32", vectors.shape, vectors.ndim - 2)
    is_anchor = position == as_row(lax.argmax(score, vectors.ndim - 2, "int32"))
    stretch = (jnp.conj(vectors) * moved).real.sum(-2)
    turn = keep_live(moved.imag, is_anchor).sum(-2) / keep_live(vectors.real, is_anchor).sum(-2)
    return moved - vectors * as_row(lax.complex(stretch, turn))
