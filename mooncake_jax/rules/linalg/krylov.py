"""Conjugate gradients, BiCGSTAB and GMRES from a zero start, to a relative residual.

A vector is a list of arrays. Their leading axes run over independent systems, each with its own steps and its own stop.
JAX's solvers take one system, and an operator that ``vmap`` has already traced cannot be taken apart again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...ir.types import vary_like
from ...numerics.matrices import as_column, as_row, identity, product, solve_left

Vector = list[Any]
Operator = Callable[[Vector], Vector]


def _spread(scalars: Any, like: Any) -> Any:
    return lax.expand_dims(scalars, range(scalars.ndim, like.ndim))


def _choose(which: Any, first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(_spread(which, a), a, b), first, second)


def _times(factor: Any, x: Vector) -> Vector:
    return [(_spread(factor, leaf) * leaf).astype(leaf.dtype) for leaf in x]


def _plus(x: Vector, factor: Any, y: Vector) -> Vector:
    return list(map(jnp.add, x, _times(factor, y)))


def _contract(a: Any, b: Any, a_axes: Any, b_axes: Any, rank: int) -> Any:
    numbers = (tuple(a_axes), tuple(b_axes)), (tuple(range(rank)),) * 2
    return lax.dot_general(a, b.astype(a.dtype), numbers, precision=lax.Precision.HIGHEST)


def inner(x: Vector, y: Vector, rank: int) -> Any:
    """For each system, the product of ``y`` with ``x``, or with each of a stack of vectors."""
    return sum(
        _contract(a.conj(), b, range(a.ndim - b.ndim + rank, a.ndim), range(rank, b.ndim), rank) for a, b in zip(x, y)
    )


def norm(x: Vector, rank: int) -> Any:
    return jnp.sqrt(inner(x, x, rank).real)


@dataclasses.dataclass(frozen=True)
class Systems:
    apply: Operator
    precondition: Operator
    maxiter: Any  # this and `tol` have an element for each system
    tol: Any

    @property
    def rank(self) -> int:
        return self.tol.ndim

    def solve(self, method: Callable[..., Vector], b: Vector) -> Vector:
        """``method(self, b)``, with ``b`` scaled so that its squared norm neither underflows nor overflows."""
        sizes = [jnp.abs(leaf).max(range(self.rank, leaf.ndim), initial=0) for leaf in b]
        largest = functools.reduce(jnp.maximum, sizes)
        info = jnp.finfo(largest.dtype)
        scale = jnp.clip(largest, 4 * float(info.tiny), 0.25 / float(info.tiny))
        systems = dataclasses.replace(self, tol=jnp.maximum(self.tol, float(info.eps)).astype(scale.dtype))
        # An iteration stops at once on a residual that is not finite, and would return its zero start.
        return _times(jnp.where(jnp.isfinite(largest), scale, jnp.nan), method(systems, _times(1 / scale, b)))

    def _iterate(self, step: Callable[..., Any], goes_on: Callable[..., Any], limit: Any, *start: Any) -> Any:
        """``state = step(number, *state)`` for each system, up to ``limit`` times while ``goes_on(*state)``."""

        def running(carry: Any) -> Any:
            return (carry[0] < limit) & goes_on(*carry[1])

        def body(carry: Any) -> Any:
            after = tuple(step(carry[0], *carry[1]))
            return carry[0] + 1, _choose(running(carry), after, carry[1]) if self.rank else after

        start = jax.tree.map(lambda leaf: vary_like(leaf, jax.typeof(self.tol)), start)
        return lax.while_loop(lambda carry: running(carry).any(), body, (0, start))[1]

    def cg(self, b: Vector) -> Vector:
        """It also stops if the residual grows again from the level of rounding, as it does for a singular operator."""
        dot = functools.partial(inner, rank=self.rank)
        first, z = norm(b, self.rank), self.precondition(b)
        goal, floor = self.tol * first, 100 * float(jnp.finfo(first.dtype).eps) * first

        def step(_: Any, x: Vector, r: Vector, p: Vector, rho: Any, size: Any, least: Any) -> Any:
            v = self.apply(p)
            alpha = rho / dot(p, v).real
            r = _plus(r, -alpha, v)
            z = self.precondition(r)
            next_rho, least = dot(r, z).real, jnp.minimum(least, size)
            return _plus(x, alpha, p), r, _plus(z, next_rho / rho, p), next_rho, norm(r, self.rank), least

        def goes_on(*state: Any) -> Any:
            size, least = state[-2:]
            return (size > goal) & ((least > floor) | (size < 10 * least))

        start = list(map(jnp.zeros_like, b)), b, z, dot(b, z).real, first, first
        return self._iterate(step, goes_on, self.maxiter, *start)[0]

    def bicgstab(self, b: Vector) -> Vector:
        """It starts afresh when the residual becomes orthogonal to its shadow, where JAX's gives up.

        A cotangent with a single nonzero entry often gets there in one step.
        """
        dot, size = (functools.partial(f, rank=self.rank) for f in (inner, norm))
        goal, eps = self.tol * size(b), float(jnp.finfo(self.tol.dtype).eps)

        def step(_: Any, x: Vector, r: Vector, shadow: Vector, p: Vector, rho: Any) -> Any:
            along = self.precondition(p)
            v = self.apply(along)
            alpha = rho / dot(shadow, v)
            s = _plus(r, -alpha, v)
            across = self.precondition(s)
            t = self.apply(across)
            omega = jnp.where(size(s) <= goal, 0, dot(t, s) / dot(t, t))
            x, r = _plus(_plus(x, alpha, along), omega, across), _plus(s, -omega, t)
            next_rho = dot(shadow, r)
            p = _plus(r, next_rho / rho * alpha / omega, _plus(p, -omega, v))
            is_stuck = (jnp.abs(next_rho) <= eps * size(shadow) * size(r)) | (omega == 0)
            return x, r, *_choose(is_stuck, (r, r, dot(r, r)), (shadow, p, next_rho))

        start = list(map(jnp.zeros_like, b)), b, b, b, dot(b, b)
        return self._iterate(step, lambda _, r, *__: size(r) > goal, self.maxiter, *start)[0]

    def gmres(self, b: Vector, *, restart: int, is_incremental: bool) -> Vector:
        """Preconditioned from the left. Unless it ``is_incremental``, a cycle goes on past the tolerance, as in JAX.

        It stops after a cycle that gains nothing, as one does once rounding has put the tolerance out of reach.
        """
        r = self.precondition(b)
        first = norm(r, self.rank)
        goal, floor = self.tol * jnp.minimum(first, norm(b, self.rank)), 4 * float(jnp.finfo(first.dtype).eps) * first

        def step(_: Any, x: Vector, r: Vector, size: Any, __: Any) -> Any:
            change = self._cycle(r, size, restart, jnp.maximum(goal, floor) if is_incremental else floor)
            x = list(map(jnp.add, x, change))
            r = self.precondition(list(map(jnp.subtract, b, self.apply(x))))
            return x, r, norm(r, self.rank), size

        start = list(map(jnp.zeros_like, b)), r, first, jnp.full_like(first, jnp.inf)
        goes_on = lambda _, __, size, before: (size > jnp.maximum(goal, floor)) & (size < before)
        return self._iterate(step, goes_on, self.maxiter, *start)[0]

    def _cycle(self, r: Vector, size: Any, length: int, goal: Any) -> Vector:
        """Arnoldi's iteration from ``r``. Plane rotations keep its Hessenberg matrix triangular as it grows."""
        rank, dtype = self.rank, jnp.result_type(*r)
        places = lax.broadcasted_iota("int32", (*size.shape, length + 1), rank)

        def combine(basis: Vector, weights: Any) -> Vector:
            return [_contract(stack, weights, [rank], [rank], rank) for stack in basis]

        def with_vector(basis: Vector, index: Any, x: Vector, size: Any) -> Vector:
            units = _times(jnp.where(size > 0, 1 / size, 0), x)
            return [lax.dynamic_update_index_in_dim(stack, unit, index, rank) for stack, unit in zip(basis, units)]

        def step(k: Any, basis: Vector, triangle: Any, rotation: Any, count: Any, _: Any) -> Any:
            w = self.precondition(self.apply([lax.dynamic_index_in_dim(stack, k, rank, False) for stack in basis]))
            column = jnp.zeros_like(places, dtype)
            for _ in range(2):  # once leaves too much of the basis in it
                parts = inner(basis, w, rank)
                w, column = list(map(jnp.subtract, w, combine(basis, parts))), column + parts
            below, column = norm(w, rank), product(rotation, as_column(column))[..., 0]
            diagonal = lax.dynamic_index_in_dim(column, k, -1, False)
            pivot = jnp.hypot(jnp.abs(diagonal), below)
            cosine, sine = (as_column(x / pivot).astype(dtype) for x in (diagonal, below))
            upper, lower = (lax.dynamic_index_in_dim(rotation, row, -2, False) for row in (k, k + 1))
            rows = jnp.stack([cosine.conj() * upper + sine * lower, cosine * lower - sine * upper], -2)
            column = jnp.where(places == k, as_column(pivot), column)
            return (
                with_vector(basis, k + 1, w, below),
                lax.dynamic_update_index_in_dim(triangle, column, k, -1),
                lax.dynamic_update_slice_in_dim(rotation, rows, k, -2),
                count + 1,
                size * jnp.abs(rows[..., 1, 0]),
            )

        empty = [jnp.repeat(jnp.expand_dims(jnp.zeros_like(leaf), rank), length + 1, rank) for leaf in r]
        unit = identity((as_row(places) * as_column(places)).astype(dtype))
        start = with_vector(empty, 0, r, size), unit, unit, jnp.zeros_like(size, "int32"), size
        basis, triangle, rotation, count, _ = self._iterate(step, lambda *state: state[-1] > goal, length, *start)
        rhs = jnp.where(places < as_column(count), as_column(size) * rotation[..., 0], 0)
        return combine(basis, solve_left(triangle, as_column(rhs), lower=False)[..., 0])
