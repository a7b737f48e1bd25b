"""Unitary similarities ``A = Q T Qᴴ`` (Schur, Hessenberg and tridiagonal forms).

With ``Ω = Qᴴ dQ``, which is skew-Hermitian, ``dT = Qᴴ dA Q + T Ω - Ω T``. That ``dT`` must keep the zeros of ``T``
settles the lower triangle of ``Ω``, one column after another.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ad.site import Site
from ...numerics.linalg import column_of, fill_columns, shifted
from ...numerics.matrices import (
    as_column,
    as_row,
    below_diagonal,
    dagger,
    diagonal,
    hermitian_from,
    identity,
    largest,
    on_diagonal,
    product,
    real_part,
    solve_left,
)
from .define import Point, tangent_map
from .qr import reflector_tangents
from .spectral import are_tied


def _similar_tangents(form: Any, basis: Any, inside: Any, lower_spin: Any) -> tuple[Any, Any]:
    spin = lower_spin - dagger(jnp.tril(lower_spin, -1))
    return inside + product(form, spin) - product(spin, form), product(basis, spin)


def _rows(like: Any) -> Any:
    return below_diagonal(like)[..., :1]


def _with_schur_vectors(site: Site, a: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    factors = site.op.eqn.primitive.bind(a, **{**site.params, "compute_schur_vectors": True})
    return factors[: len(site.wanted)], factors


@tangent_map("schur", evaluate=_with_schur_vectors)
def schur(point: Point, da: Any) -> list[Any]:
    form, basis = point.factors
    values = diagonal(form)
    # No derivative is given at a repeated eigenvalue, nor for a real form with a 2x2 block.
    has_tie = jnp.any(are_tied(as_row(values), as_column(values)) & ~on_diagonal(form), (-2, -1), keepdims=True)
    inside = product(jnp.where(has_tie | (largest(jnp.tril(form, -1)) > 0), jnp.nan, dagger(basis)), da, basis)

    def next_column(spin: Any, index: Any) -> Any:
        is_below = _rows(form) > index
        trailing = jnp.where(is_below, shifted(form, index, -1), identity(form))
        known = product(spin, column_of(form, index)) - column_of(inside, index)
        return jnp.where(is_below, solve_left(trailing, known, lower=False), 0)

    d_form, d_basis = _similar_tangents(form, basis, inside, fill_columns(next_column, inside))
    return [jnp.triu(d_form), d_basis][: len(point.site.wanted)]


def _reduction_tangents(packed: Any, taus: Any, form: Any, da: Any) -> tuple[Any, Any, Any]:
    """The tangents of a Hessenberg ``form``, of the reflectors stored below it, and of ``taus``."""
    stored, edges = packed[..., 1:, :-1], [(0, 0)] * (packed.ndim - 2)
    if packed.shape[-1] == 1:
        return da, jnp.zeros_like(da), jnp.zeros_like(taus)
    corner = jnp.pad(lax.linalg.householder_product(stored, taus), [*edges, (1, 0), (1, 0)])
    basis = jnp.where(_rows(form) == 0, identity(form), corner)
    inside = product(dagger(basis), da, basis)

    def next_column(spin: Any, index: Any) -> Any:
        last = jnp.maximum(index - 1, 0)
        column = column_of(form, last)
        known = column_of(inside, last) + product(form, column_of(spin, last)) - product(spin, column)
        found = known / jnp.where(index == 0, 1, column_of(column.mT, index))
        # The subdiagonal stays real, and the first column of the basis is fixed.
        found = jnp.where(_rows(form) == index, found - real_part(found), found)
        return jnp.where((_rows(form) >= index) & (index > 0), found, 0)

    d_form, d_basis = _similar_tangents(form, basis, inside, fill_columns(next_column, inside))
    d_stored, d_taus = reflector_tangents(stored, taus, d_basis[..., 1:, 1:])
    return jnp.triu(d_form, -1), jnp.pad(d_stored, [*edges, (1, 0), (0, 1)]), d_taus


@tangent_map("hessenberg")
def hessenberg(point: Point, da: Any) -> list[Any]:
    packed, taus = point.factors
    d_form, d_stored, d_taus = _reduction_tangents(packed, taus, jnp.triu(packed, -1), da)
    return [d_form + d_stored, d_taus]


@tangent_map("tridiagonal")
def tridiagonal(point: Point, da: Any) -> list[Any]:
    def mirrored(x: Any) -> Any:
        """Reducing the upper triangle is reducing the lower one of the matrix in reverse order."""
        return x if point.site.params["lower"] else jnp.flip(x, range(da.ndim - 2, x.ndim))

    packed, taus, given = mirrored(point.factors[0]), mirrored(point.factors[3]), mirrored(da)
    form = hermitian_from(jnp.triu(packed, -1))
    d_form, d_stored, d_taus = _reduction_tangents(packed, taus, form, hermitian_from(given))
    d_packed = jnp.tril(d_form) + d_stored + jnp.triu(given, 1)  # the other triangle passes through
    return list(map(mirrored, [d_packed, diagonal(d_form).real, diagonal(d_form[..., 1:, :-1]).real, d_taus]))
