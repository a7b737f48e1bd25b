"""QR, and the Householder reflectors that it is made of."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ad.cotangents import keep_live
from ...numerics.matrices import (
    as_column,
    as_row,
    below_diagonal,
    dagger,
    diagonal,
    identity,
    inverse_of,
    on_diagonal,
    pad_to,
    product,
    real_part,
    solve_left,
    solve_right,
    take_columns,
)
from .define import Point, same_derivative_as, tangent_map
from .triangular import lu_tangent, without_last_pivot


def _thin_tangents(q: Any, r: Any, da: Any, needed: Any = None, a: Any = None) -> tuple[Any, Any]:
    """``Qᴴ dA R⁻¹`` is the skew-Hermitian ``Qᴴ dQ`` plus the upper triangular ``dR R⁻¹``, whose diagonal is real.

    Column ``j`` of ``dQ`` and row ``j`` of ``dR`` need the columns of ``Q`` and the pivots up to ``j`` only.
    ``needed`` marks those, and the others are kept out of second order too, which takes ``a`` itself.
    """
    size, is_square = q.shape[-1], q.shape[-1] == q.shape[-2]
    leading = r[..., :size]
    if needed is not None:
        q, leading = keep_live(q, as_row(needed)), jnp.where(as_row(needed), leading, identity(leading))
    if is_square and not jnp.iscomplexobj(q):  # the other columns determine the last
        leading = without_last_pivot(leading)
    scaled = solve_right(da[..., :size], leading, lower=False)
    inside = product(dagger(q), scaled)
    spin = jnp.tril(inside, -1) - dagger(jnp.tril(inside, -1))
    if jnp.iscomplexobj(q):
        spin = jnp.where(on_diagonal(spin), inside - real_part(inside), spin)
    dq = product(q, spin) if is_square and needed is None else product(q, spin - inside) + scaled
    turned = -product(spin, r) if needed is None else product(dagger(dq), a)
    return dq, jnp.triu(product(dagger(q), da) + turned)


def complement_tangent(basis: Any, d_basis: Any, complement: Any) -> Any:
    """The least change to an orthonormal complement that keeps it orthogonal to a moving basis."""
    return -product(basis, product(dagger(d_basis), complement))


def _complement_spin(q: Any, dq: Any, complement: Any) -> Any:
    """How Householder's complement turns within its own span.

    With ``E`` the identity's leading columns, ``Q - E = [T; B]`` and ``Z = B T⁻¹``, the complement is the identity's
    other columns plus ``(Q - E) Zᴴ``. ``T`` is singular where a reflector is skipped. The complement then jumps, and
    only its span has a derivative.
    """
    size = q.shape[-1]
    moved = q - identity(q)
    top = moved[..., :size, :]
    is_smooth = as_column(as_column(jnp.all(diagonal(lax.linalg.lu(lax.stop_gradient(top))[0]) != 0, -1)))
    inverse = inverse_of(jnp.where(is_smooth, top, identity(top)))
    z = product(moved[..., size:, :], inverse)
    dz = product(dq[..., size:, :] - product(z, dq[..., :size, :]), inverse)
    spin = product(dagger(complement), dq, dagger(z)) + product(dagger(complement), moved, dagger(dz))
    return jnp.where(is_smooth, spin, 0)


def _needed_pivots(point: Point, size: int) -> Any:
    """The pivots up to the last used column of Q or row of R, or ``None`` for all."""
    in_r = point.used(1)
    rows = None if in_r is None else jnp.any(in_r & (below_diagonal(point.factors[1]) <= 0), -1)
    masks: list[Any] = [mask for mask, wanted in zip((point.used(0, -2), rows), point.site.wanted) if wanted]
    if any(mask is None for mask in masks):
        return None
    full = [jnp.broadcast_to(mask, (*mask.shape[:-1], point.factors[0].shape[-1])) for mask in masks]
    used = functools.reduce(jnp.logical_or, full).astype("int32")
    return lax.cummax(used, used.ndim - 1, reverse=True)[..., :size] > 0


@tangent_map("qr")
def qr(point: Point, da: Any) -> list[Any]:
    q, r, *permutation = point.factors
    size = min(da.shape[-2:])
    a, da = (take_columns(x, *permutation) if permutation else x for x in (point.args[0], da))
    thin, complement = q[..., :size], q[..., size:]
    dq, dr = _thin_tangents(thin, r[..., :size, :], da, _needed_pivots(point, size), a)
    if q.shape[-1] == size:
        return [dq, dr]
    turning = product(complement, _complement_spin(thin, dq, complement))
    return [jnp.concatenate([dq, complement_tangent(thin, dq, complement) + turning], -1), pad_to(dr, *r.shape[-2:])]


def _reflectors(packed: Any, taus: Any) -> tuple[Any, Any]:
    """``Y`` and ``W`` such that the product of the reflectors is ``I - Y W``."""
    stored = packed[..., : taus.shape[-1]]
    vectors = jnp.tril(stored, -1) + identity(stored)
    scaled = as_column(taus) * dagger(vectors)
    return vectors, solve_left(product(scaled, vectors), scaled, lower=False, unit=True)


def _householder_product(packed: Any, taus: Any) -> Any:
    vectors, weights = _reflectors(packed, taus)
    return identity(packed) - product(vectors, weights[..., : packed.shape[-1]])


def _apply_reflectors(packed: Any, taus: Any, c: Any, *, left: bool, transpose: bool) -> Any:
    first, second = _reflectors(packed, taus)
    if transpose:
        first, second = dagger(second), dagger(first)
    return c - (product(first, product(second, c)) if left else product(c, first, second))


same_derivative_as("householder_product", _householder_product)
same_derivative_as("ormqr", _apply_reflectors)


def reflector_tangents(packed: Any, taus: Any, dq: Any) -> tuple[Any, Any]:
    """The tangents of the reflectors' vectors and of ``taus``, from that of the leading columns of their product.

    ``I - Q = Y W`` is an LU factorisation of those columns, and the diagonal of ``W`` is ``taus``.
    """
    vectors, weights = _reflectors(packed, taus)
    upper = pad_to(jnp.triu(weights[..., : taus.shape[-1]]), *vectors.shape[-2:])
    moved = lu_tangent(jnp.tril(vectors, -1) + upper, -dq)
    return pad_to(jnp.tril(moved, -1), *packed.shape[-2:]), diagonal(moved)


def _packed_tangents(packed: Any, taus: Any, da: Any) -> tuple[Any, Any]:
    size = taus.shape[-1]
    dq, dr = _thin_tangents(_householder_product(packed[..., :size], taus), jnp.triu(packed[..., :size, :]), da)
    d_vectors, d_taus = reflector_tangents(packed, taus, dq)
    return d_vectors + pad_to(dr, *packed.shape[-2:]), d_taus


@tangent_map("geqrf")
def geqrf(point: Point, da: Any) -> list[Any]:
    packed, taus = point.factors
    return list(_packed_tangents(packed, taus, da))


@tangent_map("geqp3")
def geqp3(point: Point, da: Any, _: Any) -> list[Any]:
    packed, order, taus = point.factors
    d_packed, d_taus = _packed_tangents(packed, taus, take_columns(da, order - 1))  # LAPACK counts from 1
    return [d_packed, None, d_taus]
