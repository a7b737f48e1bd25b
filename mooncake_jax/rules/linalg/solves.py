"""Linear solves. For ``A x = b`` the tangent solves ``A dx = db - dA x``, and the pullback solves with ``Aᵀ``."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...ad.cotangents import Cotangent, Masked, keep_live, masked, unmask
from ...ad.define import both, total
from ...ad.site import Site
from ...numerics.matrices import as_column, below_diagonal, product
from ..builders import direct


def _used_systems(cotangent: Cotangent, axis: int) -> Any:
    """A mask of the right-hand sides, which lie along ``axis``, of whose solution anything is used."""
    _, live = unmask(cotangent)
    return None if live is None else live.any(axis, keepdims=True)


def _triangle_read(site: Site, a: Any) -> Any:
    depth = below_diagonal(a) if site.params["lower"] else -below_diagonal(a)
    return depth > 0 if site.params["unit_diagonal"] else depth >= 0


def _as_applied(site: Site, a: Any) -> Any:
    a = a.mT if site.params["transpose_a"] else a
    return jnp.conj(a) if site.params["conjugate_a"] else a


@direct("forward", "triangular_solve")
def triangular_solve_forward(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    (a, b), (da, db) = primals, tangents
    x, terms = site.bind(a, b), [] if db is None else [db]
    if da is not None:
        da = _as_applied(site, keep_live(da, _triangle_read(site, a)))
        terms.append(product(da, -x) if site.params["left_side"] else product(-x, da))
    return x, site.bind(a, total(terms))


@direct("reverse", "triangular_solve", masks=True)
def triangular_solve_reverse(site: Site, a: Any, b: Any) -> Any:
    left = site.params["left_side"]
    transposed = {**site.params, "transpose_a": not site.params["transpose_a"]}
    x = site.bind(a, b)

    def pullback(cotangent: Cotangent) -> list[Cotangent]:
        used = _used_systems(cotangent, -2 if left else -1)
        db = keep_live(lax.linalg.triangular_solve(a, unmask(cotangent)[0], **transposed), used)
        minus_x = keep_live(-x, used)
        da = _as_applied(site, _outer_sum(db, minus_x) if left else _outer_sum(minus_x.mT, db.mT))
        read = _triangle_read(site, a)
        matrices = None if used is None else used.any((-2, -1), keepdims=True)
        return [Masked(keep_live(da, read), both(read, matrices, a.ndim)), masked(db, used)]

    return x, pullback


def _outer_sum(x: Any, y: Any) -> Any:
    """``x yᵀ``. For single columns it is elementwise, and so fuses with what reads it."""
    return x * y.mT if x.shape[-1] == 1 else product(x, y.mT)


def _shift(x: Any, steps: int, axis: int) -> Any:
    """``x`` moved one place towards the end of an axis, or towards its start, with a zero coming in."""
    edges = [(0, 0, 0)] * x.ndim
    edges[axis] = (steps, -steps, 0)
    return lax.pad(x, jnp.zeros((), x.dtype), edges) if x.shape[axis] != 0 else x


def _neighbours(x: Any) -> list[Any]:
    """The rows of ``x`` that the lower, main and upper diagonals multiply."""
    return [_shift(x, 1, -2), x, _shift(x, -1, -2)]


def _inside_matrix(diagonal: Any) -> list[Any]:
    """Masks for the three diagonals: the first of the lower and the last of the upper are never read."""
    position = lax.broadcasted_iota("int32", (*[1] * (diagonal.ndim - 1), diagonal.shape[-1]), diagonal.ndim - 1)
    return [position > 0, None, position < diagonal.shape[-1] - 1]


@direct("forward", "tridiagonal_solve")
def tridiagonal_solve_forward(site: Site, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    x = site.bind(*primals)
    each = zip(tangents, _inside_matrix(primals[1]), _neighbours(x))
    terms = [-as_column(keep_live(t, inside)) * rows for t, inside, rows in each if t is not None]
    return x, site.bind(*primals[:3], total(terms if tangents[3] is None else [*terms, tangents[3]]))


@direct("reverse", "tridiagonal_solve", masks=True)
def tridiagonal_solve_reverse(site: Site, lower: Any, main: Any, upper: Any, b: Any) -> Any:
    x = site.bind(lower, main, upper, b)

    def pullback(cotangent: Cotangent) -> list[Cotangent]:
        used = _used_systems(cotangent, -2)
        db = keep_live(site.bind(_shift(upper, 1, -1), main, _shift(lower, -1, -1), unmask(cotangent)[0]), used)
        matrices = None if used is None else used.any(-1)
        each = zip(_neighbours(keep_live(x, used)), _inside_matrix(main))
        diagonals = [masked(-(db * rows).sum(-1), both(inside, matrices, main.ndim)) for rows, inside in each]
        return [*diagonals, masked(db, used)]

    return x, pullback
