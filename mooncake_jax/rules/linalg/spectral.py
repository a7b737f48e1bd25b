"""Eigenvalues and singular values, and their vectors.

Vector ``j`` moves towards vector ``i`` at a rate divided by the gap between their values. Where a gap is zero that
has no limit, and the derivative is NaN unless vector ``j`` is discarded.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...ad.cotangents import keep_live
from ...ad.site import Site
from ...numerics.matrices import (
    as_column,
    as_row,
    dagger,
    hermitian_from,
    inverse_of,
    largest,
    on_diagonal,
    product,
    real_part,
)
from ..slopes import zero_with_no_slope
from .define import Point, tangent_map
from .qr import complement_tangent


def _tie_tolerance(like: Any) -> float:
    return max(4 * float(jnp.finfo(like.dtype).eps), 1e-12)


def are_tied(first: Any, second: Any) -> Any:
    """Whether two values are so close that dividing by their difference would give mostly rounding error."""
    return jnp.abs(first - second) <= _tie_tolerance(first) * jnp.maximum(jnp.abs(first), jnp.abs(second))


def first_order_at_ties(da: Any, values: Any) -> Any:
    """``da``, for a tangent map whose own derivative goes through every vector, and so must be NaN at a tie.

    ``are_tied`` would miss repeated zeros, which rounding splits by as much as their own size.
    """
    row = as_row(values)
    is_close = jnp.abs(row - as_column(values)) <= _tie_tolerance(values) * largest(row)
    has_tie = jnp.any(is_close & ~on_diagonal(is_close), (-2, -1), keepdims=True)
    return da * (1 + zero_with_no_slope(row[..., :1], has_tie)).astype(da.dtype)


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


def _used_columns(point: Point, size: int, *results: tuple[int, int | None]) -> Any:
    """The values of which any of these results is used. Each is an index and the axis that its vectors lie along."""
    masks = [point.used(index, along) for index, along in results if point.site.wanted[index]]
    if any(mask is None for mask in masks):
        return None
    nothing = jnp.zeros((*[1] * (point.args[0].ndim - 2), size), bool)
    return functools.reduce(jnp.logical_or, [mask[..., :size] for mask in masks], nothing)


def _along(vectors: Any, x: Any) -> Any:
    """The part of each column of ``x`` that lies along that column of ``vectors``."""
    return vectors * as_row((jnp.conj(vectors) * x).sum(-2))


def _scale_of(values: Any) -> Any:
    size = largest(as_row(lax.stop_gradient(values)))
    return jnp.where(size > 0, size, 1)


def _solve_hermitian(operator: Callable[[Any], Any], solve: Callable[[Any], Any], rhs: Any) -> Any:
    """``solve(rhs)``, differentiated further through ``operator`` alone.

    The solver expands in all the vectors, which have no derivative at a tie. The operator needs only those used.
    """

    def conjugate(x: Any) -> Any:
        return jax.tree.map(jnp.conj, x)

    is_real = not any(map(jnp.iscomplexobj, jax.tree.leaves(rhs)))
    return lax.custom_linear_solve(
        operator, rhs, lambda _, b: solve(b), lambda _, b: conjugate(solve(conjugate(b))), symmetric=is_real
    )


@tangent_map("eigh", obstacle=_partial_spectrum)
def eigh(point: Point, da: Any) -> list[Any]:
    """``(λ - A) dv = dA v - dλ v``. Adding a multiple of ``v vᴴ`` to the operator makes it regular."""
    vectors, values = point.factors
    a, da = (hermitian_from(x, point.site.params["lower"]) for x in (point.args[0], da))
    if not point.site.wanted[0]:
        return [None, _paired(vectors, da, vectors, point.used(1)).real]
    used, scale = point.used(0, -2), _scale_of(values).astype(a.dtype)
    needed = _columns(vectors, _used_columns(point, values.shape[-1], (0, -2), (1, None)))
    moved, own, shifts = product(da, needed), _columns(vectors, used), _columns(as_row(values), used).astype(a.dtype)

    def operator(x: Any) -> Any:
        return x * shifts - product(a, x) + scale * _along(own, x)

    def solve(b: Any) -> Any:
        inside = product(dagger(vectors), b)
        return product(vectors, jnp.where(on_diagonal(a), inside / scale, _over_gaps(inside, values, used)))

    d_vectors = _solve_hermitian(operator, solve, _columns(moved, used) - _along(own, moved))
    return [d_vectors, (jnp.conj(needed) * moved).sum(-2).real]


def _with_singular_vectors(site: Site, a: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """Values alone need the thin vectors, and no more."""
    more = {} if site.params["compute_uv"] else {"compute_uv": True, "full_matrices": False}
    factors = site.op.eqn.primitive.bind(a, **{**site.params, **more})
    return factors[: len(site.wanted)], factors


@tangent_map("svd", evaluate=_with_singular_vectors, obstacle=_partial_spectrum)
def svd(point: Point, da: Any) -> list[Any]:
    values, u, vh = point.factors
    size, wanted = values.shape[-1], point.site.wanted
    thin = u[..., :size], dagger(vh[..., :size, :])
    if not any(wanted[1:]):
        return [_paired(thin[0], da, thin[1], point.used(0)).real]
    needed = _used_columns(point, size, (0, None), (1, -2), (2, -1))
    left, right = (_columns(vectors, needed) for vectors in thin)
    moved = product(da, right), product(dagger(da), left)
    stretch = (jnp.conj(left) * moved[0]).sum(-2)
    du, dv = _thin_vectors_tangents(point, thin, moved)
    if jnp.iscomplexobj(da):  # as in JAX, U takes all of the phase that a pair of vectors shares
        # At a zero value the phase has no derivative, which shows only beside the vector that it is shared with.
        used = _used_columns(point, size, (1, -2))
        counts = used if wanted[2] else values != 0 if used is None else used & (values != 0)
        du += left * as_row(_divide(stretch - real_part(stretch), values, counts))
    du = _with_complement(du, u, values, da, thin[1], point.used(1, -2))
    dv = _with_complement(dv, dagger(vh), values, dagger(da), thin[0], point.used(2, -1))
    return [stretch.real, du, dagger(dv)]


def _thin_vectors_tangents(point: Point, thin: Sequence[Any], moved: Sequence[Any]) -> Any:
    """``du`` and ``dv``, orthogonal to ``u`` and ``v``, from ``moved``, which is ``dA v`` and ``dAᴴ u``.

    They solve ``s du - A dv = dA v`` and ``s dv - Aᴴ du = dAᴴ u``, with the parts along ``u`` and ``v`` set aside.
    """
    (a,), values = point.args, point.factors[0]
    size, scale = values.shape[-1], _scale_of(values).astype(a.dtype)
    used = _used_columns(point, size, (1, -2), (2, -1))
    each_used = _used_columns(point, size, (1, -2)), _used_columns(point, size, (2, -1))
    own = [_columns(vectors, used) for vectors in thin]
    shifts = as_row(values)
    if a.shape[-2] != a.shape[-1]:  # the longer vector of a zero value has no derivative for the shorter to follow
        shifts += zero_with_no_slope(shifts, shifts <= _tie_tolerance(values) * scale.real)
    shifts = _columns(shifts, used).astype(a.dtype)

    def across(side: int, x: Any) -> Any:
        return _columns(x, used) - _along(own[side], x)

    def operator(pair: Sequence[Any]) -> Any:
        coupled = product(a, pair[1]), product(dagger(a), pair[0])
        return [across(i, x * shifts - coupled[i]) + scale * _along(own[i], x) for i, x in enumerate(pair)]

    def solve(pair: Sequence[Any]) -> Any:
        inside = [product(dagger(vectors), b) for vectors, b in zip(thin, pair)]
        stretch, twist = (inside[0] + inside[1]) / 2, (inside[0] - inside[1]) / 2
        shared = _over_gaps(stretch, values, used)
        opposed = _divide(twist, as_row(values) + as_column(values), _off_diagonal(twist, used))
        solution = []
        for vectors, b, part, spin, is_used in zip(thin, pair, inside, (shared + opposed, shared - opposed), each_used):
            x = product(vectors, jnp.where(on_diagonal(part), part / scale, spin))
            if vectors.shape[-2] > size:
                counts = None if is_used is None else as_row(is_used | (values > 0))
                x += _divide(b - product(vectors, part), as_row(values), counts)
            solution.append(x)
        return solution

    return _solve_hermitian(operator, solve, [across(side, x) for side, x in enumerate(moved)])


def _with_complement(d_thin: Any, u: Any, values: Any, da: Any, right: Any, used: Any) -> Any:
    """The tangent of a full ``U``, whose other columns follow the span of the thin ones, whatever their ties."""
    size = values.shape[-1]
    if u.shape[-1] == size:
        return d_thin
    is_followed = None if used is None else as_row(used[..., size - u.shape[-1] :].any(-1, keepdims=True))
    thin, complement, right = (keep_live(x, is_followed) for x in (u[..., :size], u[..., size:], right))
    leaning = _divide(product(da, right), as_row(values), is_followed)
    return jnp.concatenate([d_thin, complement_tangent(thin, leaning, complement)], -1)


def _with_right_vectors(site: Site, a: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    # With the second option, JAX can differentiate our derivative.
    more = {"compute_right_eigenvectors": True, "enable_eigvec_derivs": True}
    factors = site.op.eqn.primitive.bind(a, **{**site.params, **more})
    return factors[: len(site.wanted)], factors


@tangent_map("eig", evaluate=_with_right_vectors)
def eig(point: Point, da: Any) -> list[Any]:
    values, *left, right = point.factors
    a, da = point.args[0].astype(values.dtype), first_order_at_ties(da.astype(values.dtype), values)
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
